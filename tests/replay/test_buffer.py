"""The stand-alone buffer as a user meets it."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from trimtab.errors import TrimtabError
from trimtab.replay import Prioritized, ReplayBuffer, Slices, WithoutReplacement
from trimtab.spaces import NonTensor

VECTOR, ACTION = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2)


def filled(steps, capacity=10, **settings):
    buffer = ReplayBuffer(VECTOR, ACTION, capacity, **settings)
    for step in range(steps):
        buffer.add([step, 0], 0, step, [step + 1, 0])
    return buffer


def test_frames_of_a_gymnasium_stack_are_stored_once():
    env = gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 4)
    buffer = ReplayBuffer(env.observation_space, env.action_space, 100, frame_stack=4)
    steps, (observation, _) = [], env.reset(seed=0)
    for step in range(150):
        following, reward, terminated, truncated, _ = env.step(step % 3 % 2)
        buffer.add(observation, step % 3 % 2, reward, following, terminated, truncated)
        steps.append((observation, following))
        observation = env.reset()[0] if terminated or truncated else following
    batch = buffer.sample(500)
    np.testing.assert_equal(
        np.stack([batch.observations, batch.next_observations], 1), np.array(steps)[batch.indices]
    )
    assert len(buffer._ring.frames["observation"].ravel()) == 104 * 4


def test_a_pass_without_replacement_visits_every_step_once():
    buffer = filled(10, sampler=WithoutReplacement())
    batches = [buffer.sample(4).indices.tolist() for _ in range(50)]
    assert all(len(set(batch)) == 4 for batch in batches)
    for start in range(0, 200, 10):
        assert sorted(np.ravel(batches)[start : start + 10]) == list(range(10))


@pytest.mark.parametrize("sampler", [WithoutReplacement, lambda: Slices(3), lambda: Prioritized(0.3, 0.7)])
def test_a_saved_sampler_goes_on_where_it_was(sampler, tmp_path):
    buffer = filled(25, sampler=sampler(), n_step=2, gamma=0.5)
    buffer.sample(3)
    buffer.save(tmp_path / "saved")
    loaded = ReplayBuffer.load(tmp_path / "saved", memmap_dir=tmp_path / "scratch")
    for _ in range(5):
        np.testing.assert_equal(vars(loaded.sample(4)), vars(buffer.sample(4)))


def test_saving_again_drops_overwritten_steps_and_another_folder_gets_everything(tmp_path):
    buffer = filled(0)
    for step in range(40):
        buffer.add([step, 0], 0, step, [step + 1, 0])
        if step % 5 == 4:
            buffer.save(tmp_path / "first")
    buffer.save(tmp_path / "second")
    assert len(list((tmp_path / "first").iterdir())) == 3
    for name in ("first", "second"):
        assert set(ReplayBuffer.load(tmp_path / name).sample(300).rewards) == set(range(30, 40))


def test_values_are_copied_on_the_way_in_and_out():
    space = spaces.Tuple([VECTOR, NonTensor(), spaces.Text(8)])
    buffer, observation = ReplayBuffer(space, ACTION, 4), (np.zeros(2, np.float32), ["a"], "text")
    buffer.add(observation, 0, 0, observation)
    observation[0][0] = 5
    observation[1].append("b")
    buffer.sample(1).observations[1][0].append("c")
    assert [part.tolist() for part in buffer.sample(1).observations] == [[[0, 0]], [["a"]], ["text"]]


def test_priorities_of_overwritten_steps_are_passed_over_and_zero_is_safe():
    buffer = filled(12, sampler=Prioritized(alpha=1))
    buffer.update_priorities([0, 1], torch.full((2,), 1e9, requires_grad=True))
    assert buffer.sample(50).weights.tolist() == [1] * 50
    buffer.update_priorities(range(2, 12), np.zeros(10))
    assert buffer.sample(50).weights.tolist() == [1] * 50


def test_a_capacity_that_cannot_fit_is_refused_with_its_size(tmp_path):
    image = spaces.Box(0, 255, (1000, 1000), np.uint8)
    with pytest.raises(TrimtabError, match=r"needs 1,000,032\.0 GB.*memory-mapped.*memmap_dir"):
        ReplayBuffer(image, ACTION, 10**9)
    with pytest.raises(TrimtabError, match=r"GB memory-mapped.*free"):
        ReplayBuffer(image, ACTION, 10**9, memmap_dir=tmp_path)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b: b.add([1], 0, 0, [1, 0]), "has shape"),
        (lambda b: b.add([1, 0], 0.5, 0, [1, 0]), "does not fit"),
        (lambda b: b.add([1, 0], 0, np.nan, [1, 0]), "NaN"),
        (lambda b: b.add([1, 0], 0, 1e300, [1, 0]), "too large"),
        (lambda b: b.add([1, 0], 0, 0, [1, 0], {}), "terminated should be"),
        (lambda b: b.add([1, 0], 0, 0, [1, 0], priority=-1), "priority must be"),
        (lambda b: b.extend([1, 0], 0, 0, [1, 0]), "use add"),
        (lambda b: b.update_priorities([0], [np.nan]), "priority must be"),
        (lambda b: b.update_priorities([0, 1], [[1], [2]]), "has shape"),
        (lambda b: b.update_priorities([3], [1]), "No step has"),
        (lambda b: b.sample(0), "at least 1"),
        (lambda b: filled(0).sample(1), "empty"),
        (lambda b: filled(0, capacity=1e3), "whole number"),
        (lambda b: filled(0, num_envs=11), "each of 11"),
        (lambda b: filled(0, sampler=b.sampler), "another buffer"),
        (lambda b: filled(0, sampler="uniform"), "must be one of"),
        (lambda b: filled(0, frame_stack=3), "first axis"),
        (lambda b: filled(2, frame_stack=2), "not a stack"),
        (lambda b: filled(1).update_priorities([0], [1]), "no priorities"),
        (lambda b: filled(2, sampler=Slices(3)).sample(1), "no 3 consecutive"),
        (lambda b: filled(2, sampler=WithoutReplacement()).sample(3), "without replacement"),
        (lambda b: ReplayBuffer.load("nowhere"), "no saved buffer"),
    ],
)
def test_mistakes_are_named_and_change_nothing(mistake, message):
    buffer, twin = filled(3, sampler=Prioritized()), filled(3, sampler=Prioritized())
    with pytest.raises(TrimtabError, match=message):
        mistake(buffer)
    np.testing.assert_equal(vars(buffer.sample(20)), vars(twin.sample(20)))
