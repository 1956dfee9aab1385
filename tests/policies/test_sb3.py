"""Imported models, against Stable-Baselines3 itself."""

import copy
import io
import json
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from typer.testing import CliRunner

import trimtab as tt
from trimtab.cli.app import app, main
from trimtab.cli.deployment import import_model

VECTOR, CHOICE = Box(-3, 3, (5,)), Discrete(4)
TORQUES = Box(np.float32([-2, 0, 10]), np.float32([2, 0.5, 30]))
# Sides that trimtab pads, one of them or both.
PHOTO, PLANES = Box(0, 255, (39, 44, 3), np.uint8), Box(0, 255, (2, 37, 47), np.uint8)
MIXED = Dict(
    [
        ("z", Discrete(3)),
        ("photo", PHOTO),
        ("grid", Box(-1, 1, (2, 2))),
        ("dials", MultiDiscrete([2, 3])),
        ("board", Box(0, 255, (8, 8), np.uint8)),
        ("bits", MultiBinary(3)),
    ]
)


class Noise(gym.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = copy.deepcopy(observations), actions

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def task(observations=VECTOR, actions=CHOICE):
    return lambda: Noise(observations, actions)


def draw(space, count=1000):
    batch = batch_space(space, count)
    batch.seed(1)
    return batch.sample()


def made(algorithm, kind, env, observations=None, **policy_kwargs):
    """With weights that are all different, and actions that depend on the observation."""
    small = {"n_steps": 64} if algorithm in (sb3.PPO, sb3.A2C) else {"buffer_size": 10}
    model = algorithm(kind, env, policy_kwargs=policy_kwargs, seed=0, device="cpu", **small)

    def standardize(layer, inputs, outputs):
        spread = outputs.std(0).mean()
        layer.weight /= spread
        layer.bias.copy_((layer.bias - outputs.mean(0)) / spread + 0.1 * torch.randn_like(layer.bias))
        return torch.nn.functional.linear(inputs[0], layer.weight, layer.bias)

    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
        layers = [part for part in model.policy.modules() if isinstance(part, torch.nn.Linear)]
        hooks = [layer.register_forward_hook(standardize) for layer in layers]
        model.predict(draw(model.observation_space, 32) if observations is None else observations)
    for hook in hooks:
        hook.remove()
    return model


def saved(model, folder):
    model.save(folder / "model.zip")
    return folder / "model.zip"


def assert_same(actions, expected):
    assert len(np.unique(expected, axis=0)) > 2
    np.testing.assert_allclose(actions, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "kind", "observations", "actions", "options"),
    [
        (sb3.PPO, "Mlp", VECTOR, TORQUES, {}),
        (sb3.PPO, "Mlp", Discrete(50), MultiDiscrete([3, 4]), {"net_arch": {"pi": [16], "vf": [8, 4]}}),
        (sb3.A2C, "Mlp", MultiDiscrete([7, 9]), MultiBinary(4), {"activation_fn": torch.nn.PReLU}),
        (sb3.A2C, "Mlp", Box(0, 255, (9, 8, 3), np.uint8), CHOICE, {"net_arch": []}),
        (sb3.DQN, "Mlp", MultiBinary(9), CHOICE, {"net_arch": [16] * 6}),
        (sb3.SAC, "Mlp", VECTOR, TORQUES, {"activation_fn": torch.nn.ELU}),
        (sb3.TD3, "Mlp", Box(-1, 1, (2, 3)), Box(-1, 3, (2, 2)), {}),
        (sb3.PPO, "Cnn", PHOTO, CHOICE, {}),
        (sb3.A2C, "Cnn", Box(-1, 1, (1, 36, 36)), CHOICE, {"normalize_images": False, "net_arch": [8]}),
        (sb3.DQN, "Cnn", PLANES, CHOICE, {"features_extractor_kwargs": {"features_dim": 32}}),
        (sb3.SAC, "Cnn", PLANES, TORQUES, {}),
        (sb3.PPO, "MultiInput", MIXED, TORQUES, {"share_features_extractor": False}),
        (sb3.TD3, "MultiInput", MIXED, TORQUES, {"net_arch": [16]}),
    ],
    ids=lambda value: getattr(value, "__name__", value if isinstance(value, str) else type(value).__name__),
)
def test_an_imported_policy_acts_alike(algorithm, kind, observations, actions, options, tmp_path, caplog):
    model = made(algorithm, f"{kind}Policy", Noise(observations, actions), **options)
    tt.load_sb3(saved(model, tmp_path), task(observations, actions)).save(tmp_path / "policy")
    policy, batch = tt.load_policy(tmp_path / "policy"), draw(observations)
    assert_same(policy.act_batch(batch)[0], model.predict(batch, deterministic=True)[0])
    assert not caplog.text
    if algorithm in (sb3.PPO, sb3.A2C):
        batch = draw(observations, 20)
        with torch.no_grad():
            expected = model.policy.predict_values(model.policy.obs_to_tensor(batch)[0])
            inputs = {name: torch.tensor(v) for name, v in policy.observations.flatten(batch, (20,)).items()}
            assert_same(policy.evaluate(inputs)[1], expected[:, 0])


@pytest.mark.parametrize("algorithm", [sb3.PPO, sb3.SAC])
def test_random_actions_spread_alike(algorithm, tmp_path):
    actions = Box(np.float32([-8, -40]), np.float32([8, 20]))
    model = made(algorithm, "MlpPolicy", Noise(VECTOR, actions), log_std_init=-1)
    batch = np.tile(draw(VECTOR, 1), (20_000, 1))
    ours = tt.load_sb3(saved(model, tmp_path), task(VECTOR, actions)).act_batch(batch, deterministic=False)[0]
    np.testing.assert_allclose(ours.std(0), model.predict(batch)[0].std(0), rtol=0.05)


@pytest.mark.parametrize(
    "frame", [VECTOR, Box(0, 255, (36, 40, 3), np.uint8), Box(0, 255, (36, 36), np.uint8)]
)
def test_frame_stacks(frame, tmp_path, caplog):
    shown = Box(0, 255, (*frame.shape, 1), np.uint8) if len(frame.shape) == 2 else frame  # As with Atari.
    env = VecFrameStack(DummyVecEnv([task(shown)]), 3)
    model = made(sb3.PPO, "MlpPolicy" if frame is VECTOR else "CnnPolicy", env)
    path = saved(model, tmp_path)
    with pytest.raises(tt.TrimtabError, match="VecFrameStack pass frames=3"):
        tt.load_sb3(path, task(frame))
    policy = tt.load_sb3(path, task(frame), frames=3)
    assert "first 2 steps" in caplog.text
    stacks = [env.reset()[0].copy()] + [env.step([0])[0][0].copy() for _ in range(40)]
    actions = [policy.act(stack[..., -shown.shape[-1] :].reshape(frame.shape)) for stack in stacks]
    assert_same(actions[2:], model.predict(np.array(stacks[2:]), deterministic=True)[0])


@pytest.mark.parametrize("space", [Box(5, 9, (3,)), Dict(a=Box(5, 9, (3,)), b=VECTOR)])
def test_vec_normalize_is_refused_until_it_is_given(space, tmp_path):
    keys = ["a"] if isinstance(space, Dict) else None
    env = VecNormalize(DummyVecEnv([task(space, TORQUES)]), clip_obs=1.2, epsilon=0.1, norm_obs_keys=keys)
    model = made(sb3.A2C, "MultiInputPolicy" if keys else "MlpPolicy", env).learn(1)
    path, batch = saved(model, tmp_path), draw(space)
    with pytest.raises(tt.TrimtabError, match="trained under VecNormalize"):
        tt.load_sb3(path, task(space, TORQUES))
    policy = tt.load_sb3(path, task(space, TORQUES), vec_normalize=env)
    assert_same(policy.act_batch(batch)[0], model.predict(env.normalize_obs(batch), deterministic=True)[0])
    with torch.no_grad():
        values = model.policy.predict_values(model.policy.obs_to_tensor(env.normalize_obs(batch))[0])
        inputs = {name: torch.tensor(v) for name, v in policy.observations.flatten(batch, (1000,)).items()}
        np.testing.assert_allclose(
            policy.evaluate(inputs)[1], env.unnormalize_reward(values[:, 0].numpy()), atol=1e-3
        )


def test_an_off_policy_file_cannot_tell_of_vec_normalize(tmp_path, caplog):
    path = saved(made(sb3.DQN, "MlpPolicy", task()()).learn(1), tmp_path)
    tt.load_sb3(path, task(), vec_normalize=False)
    assert not caplog.text
    tt.load_sb3(path, task())
    assert "does not show whether it was trained under VecNormalize" in caplog.text


class Doubling(FlattenExtractor):
    def forward(self, observations):
        return 2 * super().forward(observations)


class Own(ActorCriticPolicy):
    pass


class ReLU(torch.nn.Tanh):
    pass


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("MlpPolicy", {"use_sde": True}, "gSDE"),
        ("MlpPolicy", {"policy_kwargs": {"features_extractor_class": Doubling}}, "extractor is .*Doubling"),
        ("MlpPolicy", {"policy_kwargs": {"activation_fn": ReLU}}, "activation is .*ReLU"),
        ("MlpPolicy", {"policy_kwargs": {"activation_fn": lambda: ReLU()}}, "activation is <function"),
        (Own, {}, "its policy is a class from .*test_sb3"),
    ],
)
def test_what_is_code_is_named(kind, settings, message, tmp_path):
    path = saved(sb3.PPO(kind, Noise(VECTOR, TORQUES), **settings), tmp_path)
    with pytest.raises(tt.TrimtabError, match=message):
        tt.load_sb3(path, task(VECTOR, TORQUES))


@pytest.mark.parametrize(
    ("trained", "given", "message"),
    [
        ((VECTOR, CHOICE), (Box(-3, 3, (4,)), CHOICE), r"is Box\[5\], but the task's is Box\[4\]"),
        ((VECTOR, CHOICE), (Discrete(5), CHOICE), r"the task's is Discrete\[5\]"),
        ((VECTOR, CHOICE), (VECTOR, Discrete(4, start=1)), "counts from 0"),
        ((VECTOR, MultiDiscrete([2, 3])), (VECTOR, MultiDiscrete([3, 2])), r"MultiDiscrete\[3, 2\]"),
        ((VECTOR, Box(-1, 1, (3,))), (VECTOR, TORQUES), "'action' had the bounds"),
        ((Dict(a=VECTOR), CHOICE), (Dict(b=VECTOR), CHOICE), "the task's is missing"),
        ((PLANES, CHOICE), (Box(0, 1, PLANES.shape, np.uint8), CHOICE), "'observation' had the bounds"),
        ((PLANES, CHOICE), (Box(0, 255, PLANES.shape), CHOICE), "of uint8, but"),
    ],
)
def test_another_task_is_refused(trained, given, message, tmp_path):
    kind = "MultiInputPolicy" if isinstance(trained[0], Dict) else "MlpPolicy"
    path = saved(sb3.A2C(kind, Noise(*trained), policy_kwargs={"net_arch": []}), tmp_path)
    with pytest.raises(tt.TrimtabError, match=message):
        tt.load_sb3(path, task(*given))


def test_other_bounds_on_observations_are_named(tmp_path, caplog):
    tt.load_sb3(saved(sb3.A2C("MlpPolicy", task()()), tmp_path), task(Box(0, 1, (5,))))
    assert "'observation' had the bounds" in caplog.text


def rewritten(path, name, change):
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for each, data in (files | {name: change(files[name])}).items():
            archive.writestr(each, data)
    return path


def tensors_with(extra):
    def change(data):
        torch.save(torch.load(io.BytesIO(data)) | extra, file := io.BytesIO())
        return file.getvalue()

    return change


def test_nothing_is_unpickled(tmp_path):
    def without_pickles(data):
        return json.dumps(
            json.loads(
                data, object_hook=lambda table: table | {":serialized:": None} if ":type:" in table else table
            )
        )

    model = made(sb3.PPO, "MlpPolicy", task()())
    path, batch = rewritten(saved(model, tmp_path), "data", without_pickles), draw(VECTOR)
    assert_same(tt.load_sb3(path, task()).act_batch(batch)[0], model.predict(batch, deterministic=True)[0])
    with pytest.raises(tt.TrimtabError, match="holds more than tensors"):
        tt.load_sb3(rewritten(path, "policy.pth", tensors_with({"object": Own})), task())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("data", lambda data: data[:100], "damaged"),
        ("data", lambda data: b"[]", "damaged"),
        ("policy.pth", lambda data: data[:100], "damaged"),
        ("policy.pth", tensors_with({"mlp_extractor.shared_net.0.bias": torch.ones(1)}), "shared_net"),
        ("policy.pth", tensors_with({"action_net.bias": torch.ones(9)}), "not those of a default policy"),
        ("policy.pth", tensors_with({"action_net.bias": torch.full((4,), torch.nan)}), "NaN"),
    ],
)
def test_a_spoilt_file_is_refused(name, change, message, tmp_path):
    path = rewritten(saved(sb3.A2C("MlpPolicy", task()()), tmp_path), name, change)
    with pytest.raises(tt.TrimtabError, match=message):
        tt.load_sb3(path, task())


def test_import_then_evaluate_and_export(tmp_path, monkeypatch):
    def cli(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    model, out = made(sb3.SAC, "MlpPolicy", gym.make("Pendulum-v1"), net_arch=[16]), tmp_path / "imported"
    path = saved(model, tmp_path)
    with pytest.raises(tt.TrimtabError, match="Import it with `trimtab import"):
        tt.load_policy(path)
    monkeypatch.setattr("sys.argv", ["trimtab", "eval", str(path)])
    with pytest.raises(SystemExit, match="Import it with `trimtab import"):
        main()
    with pytest.raises(tt.TrimtabError, match="the task's is Discrete"):
        cli("import", path, "--env", "CartPole-v1", "--out", out)
    assert not out.exists()
    short = '{name = "gymnasium.wrappers:TimeLimit", max_episode_steps = 20}'
    cli(
        "import",
        tmp_path / "model",
        "--env",
        "Pendulum-v1",
        "--env-arg",
        "g=0.0",
        "--wrapper",
        short,
        "--out",
        out,
    )
    with pytest.raises(tt.TrimtabError, match="already holds a run"):
        cli("import", path, "--env", "Pendulum-v1", "--out", out)

    weightless = tt.Task("Pendulum-v1", env_args={"g": 0.0, "max_episode_steps": 20})
    expected = tt.evaluate(lambda seen: model.predict(seen, deterministic=True)[0], weightless, episodes=1)
    result = json.loads(cli("eval", out, "--episodes", 1, "--json").stdout)
    assert result["mean_return"] == pytest.approx(expected.mean_return, rel=1e-3)
    assert "acts as the policy does" in cli("export", out, "--onnx", tmp_path / "policy.onnx").stderr


@pytest.mark.parametrize(
    ("algorithm", "ours", "space"),
    [(sb3.SAC, tt.SAC, MIXED), (sb3.TD3, tt.TD3, VECTOR), (sb3.DDPG, tt.DDPG, VECTOR)],
)
def test_fine_tuning_starts_with_the_models_actor_and_critics(algorithm, ours, space, tmp_path, monkeypatch):
    monkeypatch.setitem(
        gym.registry, "Noise-v0", gym.envs.registration.EnvSpec("Noise-v0", task(space, TORQUES))
    )
    kind = "MultiInputPolicy" if space is MIXED else "MlpPolicy"
    model = made(algorithm, kind, Noise(space, TORQUES), net_arch={"pi": [16], "qf": [12, 8]})
    import_model(saved(model, tmp_path), "Noise-v0", tmp_path / "imported")
    start = {"initial_weights": tmp_path / "imported", "compile": "off", "progress": False}
    batch, actions = draw(space, 20), torch.rand(20, 3, generator=torch.Generator().manual_seed(0))
    with tt.Trainer(task(space, TORQUES), ours(buffer_size=10), **start) as trainer, torch.no_grad():
        policy = trainer.policy
        assert_same(policy.act_batch(batch)[0], model.predict(batch, deterministic=True)[0])
        inputs = {name: torch.tensor(v) for name, v in policy.observations.flatten(batch, (20,)).items()}
        expected = torch.cat(model.critic(model.policy.obs_to_tensor(batch)[0], actions), -1)
        assert_same(trainer.learner.critics(policy.transforms(inputs), actions).T, expected)
