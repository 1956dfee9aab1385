import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from scipy import stats

import trimtab as tt
from trimtab.envs.builtin import register
from trimtab.errors import TrimtabError
from trimtab.storage import load_tree, save_tree

register()
every_task = pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1"])


def make(name, count=3, **arguments):
    envs = gym.make_vec(f"trimtab/{name}", count, **arguments)
    envs.action_space.seed(5)
    return envs


@pytest.mark.parametrize(
    ("name", "endings"),
    [("CartPole-v1", {True, False}), ("Pendulum-v1", {False}), ("Acrobot-v1", {True, False})],
)
def test_every_step_matches_gymnasium(name, endings):
    envs, twins, seen = make(name), [gym.make(name) for _ in range(3)], set()
    assert (envs.single_observation_space, envs.single_action_space) == (
        twins[0].observation_space,
        twins[0].action_space,
    )
    observations, _ = envs.reset(seed=3)
    for twin in twins:
        twin.reset(seed=0)
    for _ in range(1100):
        # The first copy plays well and the others at random, so that episodes end in both ways.
        actions = envs.action_space.sample()
        if name == "CartPole-v1":
            actions[0] = observations[0] @ [0.1, 0.5, 10, 2] > 0
        elif name == "Acrobot-v1":
            actions[0] = 2 * (observations[0, 5] > 0)
        else:
            actions *= 2
        before = envs.state.copy()
        observations, rewards, terminated, truncated, info = envs.step(actions)
        assert ("final_obs" in info) == (terminated | truncated).any()
        for n, twin in enumerate(twins):
            twin.unwrapped.state = before[n]  # The systems are chaotic, so rounding must not add up.
            expected, reward, *ends, _ = twin.step(actions[n])
            assert [terminated[n], truncated[n]] == ends
            assert_allclose(rewards[n], reward, atol=1e-6)
            assert_allclose(info["final_obs"][n] if any(ends) else observations[n], expected, atol=1e-6)
            if any(ends):
                assert (abs(envs.state[n]) <= envs.start_spread).all()
                seen.add(ends[0])
                twin.reset()
    assert seen == endings


@every_task
def test_episodes_start_as_gymnasiums_do(name):
    single = gym.make(name)
    single.reset(seed=0)
    theirs = np.array([single.reset()[0] for _ in range(2000)])
    ours, _ = make(name, 2000).reset(seed=0)
    assert stats.ks_2samp(ours, theirs).pvalue.min() > 1e-3
    assert_allclose(np.corrcoef(ours.T), np.corrcoef(theirs.T), atol=0.15)


def test_a_copy_depends_on_its_own_seed_alone():
    seed = 2**63 - 1
    many, one = make("CartPole-v1"), make("CartPole-v1", 1)
    many.reset(seed=[1, seed, 2])
    one.reset(seed=seed)
    for _ in range(60):
        observations = many.step([0, 1, 1])[0]
        assert_array_equal(observations[1], one.step([1])[0][0])
        assert (observations[1] != observations[2]).any()


@every_task
def test_saved_state_continues_exactly(name, tmp_path):
    envs, restored = make(name, max_episode_steps=20), make(name, max_episode_steps=20)
    envs.reset(seed=1)
    for _ in range(27):
        envs.step(envs.action_space.sample())
    save_tree(tmp_path / "state", envs.state_dict())
    restored.load_state_dict(load_tree(tmp_path / "state"))
    for _ in range(50):
        actions = envs.action_space.sample()
        assert_equal(restored.step(actions), envs.step(actions))


def test_bad_input_is_named_and_changes_nothing():
    envs = make("CartPole-v1")
    envs.reset(seed=0)
    before = envs.state_dict()
    for mistake, message in [
        (lambda: envs.step([0, 1]), "shape"),
        (lambda: envs.step([0, 1, 2]), "Discrete"),
        (lambda: envs.step([0, 0.5, 1]), "Discrete"),
        (lambda: make("Pendulum-v1", 1).step([[np.nan]]), "Box"),
        (lambda: envs.reset(seed=[1]), "1 seeds for 3"),
        (lambda: envs.reset(options={"low": 0}), "options"),
        (lambda: envs.load_state_dict(make("CartPole-v1", 2).state_dict()), "3 copies"),
        (lambda: make("Pendulum-v1", g=9.8), "takes no 'g'"),
    ]:
        with pytest.raises(TrimtabError, match=message):
            mistake()
    assert_equal(envs.state_dict(), before)


def test_registering_twice_is_quiet_and_a_single_copy_is_gymnasiums_own():
    script = (
        "import gymnasium as gym; from trimtab.envs.builtin import register; register(); register();"
        "print(type(gym.make('trimtab/CartPole-v1').unwrapped).__module__)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout.strip(), result.stderr) == ("gymnasium.envs.classic_control.cartpole", "")


@every_task
def test_writing_straight_into_the_rollout_changes_nothing(name):
    """A wrapper sends the collector the general way. At a limit of 15, some poles fall as time runs out."""
    results = []
    for wrap in (lambda envs: envs, gym.vector.VectorWrapper):
        task = lambda: wrap(make(name, 16, max_episode_steps=15))  # noqa: B023, E731
        trainer = tt.Trainer(task, tt.PPO(rollout_steps=64, epochs=1), compile="off", progress=False)
        rollout = trainer.fit(iterations=2).rollout
        results.append(vars(rollout) | {"finals": rollout.successors()})
    assert_equal(*results)
