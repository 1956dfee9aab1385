import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn

from trimtab.errors import TrimtabError
from trimtab.policies.history import FrameStack, PreviousAction, PreviousReward
from trimtab.policies.networks import Architecture
from trimtab.policies.pipeline import with_defaults
from trimtab.policies.policy import Policy
from trimtab.spaces import NonTensor, sample

VECTOR = spaces.Box(-3, 3, (4,))
EVERY_LEAF = spaces.Dict(
    action=spaces.Box(1e6, 1e6 + 5, (2,), np.float64),
    count=spaces.Box(0, 50, (), np.int16),
    day=spaces.Discrete(7, start=1),
    parts=spaces.Tuple([spaces.MultiBinary(3), spaces.MultiDiscrete([[2, 3], [4, 5]])]),
    flags=spaces.Box(0, 1, (2,), np.bool_),
    wide=spaces.Box(0, 900, (2,), np.uint16),
    label=spaces.Text(5),
    extra=NonTensor(),
)
EVERY_ACTION = spaces.Dict(
    amount=spaces.Box(0, 40, (2,)),
    bits=spaces.MultiBinary(2),
    count=spaces.Box(0, 9, (), np.int32),
    day=spaces.Discrete(3, start=-1),
    grid=spaces.MultiDiscrete([2, 3]),
)
MASKED = spaces.Dict(x=VECTOR, action_mask=spaces.MultiBinary(3))
IMAGE = spaces.Box(0, 255, (10, 10, 3), np.uint8)
HISTORY = [FrameStack(3), PreviousAction(), PreviousReward()]

CASES = {
    "everything": (EVERY_LEAF, EVERY_ACTION, {"memory": "lstm", "critic": "separate"}, HISTORY, "info"),
    "mask": (MASKED, spaces.Discrete(3), {"dueling": True, "discrete": "epsilon_greedy"}, [], "observation"),
    "image": (
        IMAGE,
        spaces.Box(-2, 2, (1,)),
        {"continuous": "tanh_normal", "memory": "gru"},
        HISTORY[:1],
        None,
    ),
    "beta": (spaces.Discrete(9), spaces.Box(0, 500, (2,), np.float64), {"continuous": "beta"}, [], None),
}


def make_policy(observations, actions, architecture, transforms=(), mask_source=None):
    with torch.random.fork_rng():
        torch.manual_seed(3)
        architecture = Architecture(orthogonal=False, **architecture)
        return Policy(observations, actions, architecture, with_defaults(transforms, True), mask_source)


def named(layout, value):
    fields = layout.flatten(value, (5,), numeric_only=True)
    return {f"{layout.root}/{name}" if layout.nested else name: part for name, part in fields.items()}


@pytest.mark.parametrize("case", CASES)
def test_onnxruntime_acts_like_the_policy(case, tmp_path, capfd):
    policy, path = make_policy(*CASES[case]), tmp_path / "policy.onnx"
    generator = torch.get_rng_state()
    policy.export_onnx(path)
    assert capfd.readouterr() == ("", "")
    assert torch.equal(generator, torch.get_rng_state())
    assert b".py" not in path.read_bytes()

    session, rng = onnxruntime.InferenceSession(path), np.random.default_rng(4)
    state, names = None, [output.name for output in session.get_outputs()]
    carried = {f"state/{name.lstrip('#')}": zeros for name, zeros in policy.initial_state(5).items()}
    for step in range(6):
        observations, mask, reward = sample(policy.observation_space, (5,), seed=step), None, None
        extra = {}
        if case == "mask":
            observations["action_mask"][:, step % 3] = 1
        if case == "everything":
            extra["action_mask"] = mask = np.ones((5, 12), bool)
            mask[:, step % 2 :: 4] = False
            extra["reward"] = reward = rng.standard_normal(5, np.float32)
        actions, state = policy.act_batch(observations, state, mask=mask, reward=reward)
        inputs = named(policy.observations, observations) | extra | carried
        outputs = dict(zip(names, session.run(None, inputs), strict=True))
        carried = {name: outputs[f"next_{name}"] for name in carried}
        for name, expected in named(policy.actions, actions).items():
            np.testing.assert_allclose(outputs[name], expected, rtol=1e-4, atol=1e-4, strict=True)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else -super().forward(x)


class Drifting(nn.Linear):
    def forward(self, x):
        return super().forward(x) + (5.0 if torch.compiler.is_exporting() else 0.0)


@pytest.mark.parametrize(("network", "message"), [(Branching, "cannot be converted"), (Drifting, "differs")])
def test_a_model_that_would_be_wrong_is_not_written(network, message, tmp_path, capfd):
    policy = make_policy(VECTOR, VECTOR, {"network": lambda space: network(4, 8)})
    path = tmp_path / "policy.onnx"
    path.write_bytes(b"earlier")
    with pytest.raises(TrimtabError, match=message):
        policy.export_onnx(path)
    assert path.read_bytes() == b"earlier"
    assert capfd.readouterr() == ("", "")


def test_a_bad_path_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "missing" / "policy.onnx"):
        with pytest.raises(TrimtabError, match="folder that exists"):
            make_policy(VECTOR, VECTOR, {}).export_onnx(path)
