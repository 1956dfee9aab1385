"""Whole networks, wide heads, any activation, and critics with their own layers, rate and fields."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from toy_envs import same_weights

import trimtab as tt
from trimtab import kit
from trimtab.policies.architecture import Architecture
from trimtab.policies.pipeline import with_defaults

TINY = {"hidden": (8,), "rollout_steps": 16, "batch_size": 8, "learning_starts": 4, "epochs": 1}
OBSERVATIONS = {"observation": torch.linspace(-1, 1, 12).view(3, 4)}


def trainer(kind, env="CartPole-v1", settings=None, **changes):
    algorithm = kind(**{key: value for key, value in TINY.items() if key in kind.model_fields} | changes)
    return tt.Trainer(env, algorithm, compile="off", progress=False, **settings or {})


def assert_loads_alike(run, folder, **code):
    run.policy.save(folder / "policy")
    loaded = tt.load_policy(folder / "policy", **code)
    assert torch.equal(loaded.outputs(OBSERVATIONS)[0], run.policy.outputs(OBSERVATIONS)[0])


class Whole(kit.Network):
    def __init__(self, space, outputs, width=2):
        super().__init__(space, outputs)
        self.layers = nn.Sequential(nn.Linear(space.shape[0], width), nn.GELU(), nn.Linear(width, outputs))

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize("kind", [tt.PPO, tt.DQN, tt.SAC])
def test_a_whole_network_gives_the_outputs_and_is_stored_with_its_arguments(kind, tmp_path):
    run = trainer(kind, network=partial(Whole, width=5)).fit(iterations=2)
    encoded = run.policy.transforms(OBSERVATIONS)["vector"]
    assert torch.equal(run.policy.outputs(OBSERVATIONS)[0], run.policy.network.module(encoded))
    assert_loads_alike(run, tmp_path, network=Whole)


@pytest.mark.parametrize("dueling", [False, True])
def test_a_wide_head_acts_on_its_mean(dueling, tmp_path):
    architecture = Architecture(head_width=5, dueling=dueling, discrete="argmax", orthogonal=False)
    policy = tt.Policy(spaces.Box(-1, 1, (4,)), spaces.Discrete(3), architecture, with_defaults([], False))
    wide = policy.network.wide(policy.transforms(OBSERVATIONS))
    assert wide.shape == (3, 3, 5) and wide.std(-1).min() > 0
    policy.save(tmp_path / "policy")
    actions, _ = tt.load_policy(tmp_path / "policy").act_batch(OBSERVATIONS["observation"].numpy())
    assert actions.tolist() == wide.mean(-1).argmax(-1).tolist()


class Sine(nn.Module):
    def forward(self, x):
        return x.sin()


@pytest.mark.parametrize(
    "activation", ["GELU", nn.Mish, nn.LeakyReLU(0.3), partial(nn.ELU, 2.0), nn.PReLU, Sine]
)
def test_any_activation_trains_resumes_and_loads(activation, tmp_path, caplog):
    for iterations in (1, 2):
        with trainer(
            tt.SAC, settings={"run_dir": tmp_path / "run", "resume": True}, activation=activation
        ) as run:
            run.fit(iterations=iterations)
    assert same_weights(run, trainer(tt.SAC, activation=activation).fit(iterations=2))
    assert_loads_alike(run, tmp_path, **{"activation": Sine} if activation is Sine else {})
    assert not caplog.messages


def test_adams_constants_are_those_of_torchs():
    learner = trainer(tt.A2C, adam_betas=(0.5, 0.7), adam_eps=0.1, max_grad_norm=None)._training.learner
    twin = copy.deepcopy(learner.policy)
    theirs = torch.optim.Adam(twin.parameters(), 7e-4, (0.5, 0.7), 0.1)
    for _ in range(5):
        learner.adam.step(sum(p.sin().sum() for p in learner.policy.parameters()))
        theirs.zero_grad()
        sum(p.sin().sum() for p in twin.parameters()).backward()
        theirs.step()
    torch.testing.assert_close(learner.policy.state_dict(), twin.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("kind", [tt.PPO, tt.SAC])
@pytest.mark.parametrize("still", ["learning_rate", "critic_learning_rate"])
def test_critics_have_their_own_layers_and_rate(kind, still, tmp_path):
    rates = {"learning_rate": 0.01, "critic_learning_rate": 0.01} | {still: 0.0}
    run = trainer(kind, critic_network=lambda space: nn.Linear(4, 11), critic_hidden=(13,), **rates)
    trained = {name: p for name, p in run._training.learner.named_parameters() if p.requires_grad and p.ndim}
    before = copy.deepcopy(trained)
    run.fit(iterations=1)
    critics = {name for name in trained if "critic" in name or "value" in name}
    assert {size for name in critics for size in trained[name].shape} >= {11, 13}
    moved = {name for name in trained if not torch.equal(trained[name], before[name])}
    assert moved == (critics if still == "learning_rate" else trained.keys() - critics)
    assert_loads_alike(run, tmp_path)


class Secret(gym.Env):
    """It pays its secret, which the actor must not see."""

    observation_space = spaces.Dict(
        seen=spaces.Box(-1, 1, (2,)), hidden=spaces.Dict(pay=spaces.Box(-1, 1, (1,)), kind=spaces.Discrete(3))
    )
    action_space = spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        self.now = self.observation_space.sample()
        return self.now, {}

    def step(self, action):
        return self.now, float(self.now["hidden"]["pay"][0]), True, False, {}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [(tt.PPO, {"epochs": 4}), (tt.PPO, {"epochs": 4, "memory": "gru", "memory_size": 8}), (tt.SAC, {})],
)
def test_only_the_critic_sees_its_fields(kind, changes, tmp_path):
    settings = {"transforms": [tt.FrameStack(2)]}
    run = trainer(kind, Secret, settings, critic_fields=["hidden"], learning_rate=0.01, **changes)
    assert run.fit(iterations=15).metrics.peek("loss/value") < 0.05  # Blind, it would be 1/3 or more.
    inputs = {name: torch.from_numpy(array[0]) for name, array in run.rollout.inputs.items()}
    other = inputs | {"hidden/pay": -inputs["hidden/pay"], "hidden/kind": (inputs["hidden/kind"] + 1) % 3}
    assert torch.equal(run.policy.outputs(inputs)[0], run.policy.outputs(other)[0])

    run.policy.save(tmp_path / "policy")
    policy = tt.load_policy(tmp_path / "policy")
    assert policy.act({"seen": [0.1, 0.2]}) in (0, 1)
    without = partial(gym.wrappers.FilterObservation, filter_keys=["seen"])
    assert (
        tt.evaluate(policy, lambda: without(Secret())).mean_return == tt.evaluate(policy, Secret).mean_return
    )
    if kind is tt.SAC:
        onnxruntime = pytest.importorskip("onnxruntime")
        run = trainer(kind, Secret, critic_fields=["hidden"])
        run.policy.export_onnx(tmp_path / "policy.onnx")
        ports = onnxruntime.InferenceSession(tmp_path / "policy.onnx").get_inputs()
        assert [port.name for port in ports] == ["observation/seen"]


class Leak(tt.Transform):
    def forward(self, fields):
        return fields | {"seen": fields["seen"] + fields["hidden/pay"]}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: trainer(tt.PPO, Secret, critic_fields=["hiden/pay"]), "Did you mean 'hidden/pay'"),
        (lambda: trainer(tt.PPO, Secret, critic_fields=["hidden", "seen"]), "leave the actor a field"),
        (lambda: trainer(tt.PPO, Secret, {"transforms": [Leak()]}, critic_fields=["hidden"]), "mixes"),
        (lambda: trainer(tt.PPO, critic_hidden=(4,), shared_network=True), "shared_network=False"),
        (lambda: trainer(tt.Reinforce, critic_hidden=(4,), baseline=False), "has no critic"),
        (lambda: trainer(tt.PPO, network=Whole, memory="gru"), "no heads or memory"),
        (lambda: tt.PPO(activation="rellu"), "Did you mean 'relu'"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(tt.TrimtabError, match=message):
        mistake()


def test_sarsa_has_the_memory_that_it_is_given():
    run = trainer(tt.SARSA, memory="gru", memory_size=3).fit(iterations=2)
    assert np.abs(run.rollout.inputs["#memory"]).max() > 0
