import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from trimtab.errors import TrimtabError
from trimtab.functional import discounted_return, gae, td0, td1, td_lambda, vtrace

REWARDS, VALUES, NEXT_VALUES = [1, 1, 1], [2, 2, 100], [2, 4, 6]
NEVER, SECOND = [False] * 3, [False, True, False]


def test_e1_truncation_bootstraps_and_termination_does_not():
    settings = {"gamma": 0.9, "lam": 0.8}
    assert_allclose(gae(REWARDS, VALUES, NEXT_VALUES, NEVER, SECOND, **settings), [2.672, 2.6, -93.6])
    assert_allclose(gae(REWARDS, VALUES, NEXT_VALUES, SECOND, NEVER, **settings), [0.08, -1, -93.6])
    assert_allclose(gae(REWARDS, VALUES, NEXT_VALUES, SECOND, SECOND, **settings), [0.08, -1, -93.6])


def test_e2_vtrace_targets():
    targets, _ = vtrace(REWARDS, VALUES, NEXT_VALUES, NEVER, SECOND, [1, 1, 1], gamma=0.9)
    assert_allclose(targets, [5.14, 4.6, 6.4])


def test_e3_value_targets_without_a_trace():
    values, next_values, flags = np.array([0.3, 0.8]), [0.8, 55], ([False, True], [False, False])
    assert_allclose(gae([0, 1], values, next_values, *flags, gamma=0.9, lam=0) + values, [0.72, 1])
    assert_allclose(td_lambda([0, 1], next_values, *flags, gamma=0.9, lam=0), [0.72, 1])
    assert_allclose(td0([0, 1], next_values, flags[0], gamma=0.9), [0.72, 1])


def forward_view(rewards, values, next_values, terminated, truncated, ratios, gamma, lam):
    """Each estimator from its definition as a sum over the future, for one environment."""
    steps = len(rewards)
    bootstrap = np.where(terminated, 0, next_values)
    errors = rewards + gamma * bootstrap - values
    rho, c = np.minimum(ratios, 1.2), lam * np.minimum(ratios, 0.9)
    ends = [
        next(k for k in range(t, steps) if terminated[k] or truncated[k] or k == steps - 1)
        for t in range(steps)
    ]
    rows = []
    for t, end in enumerate(ends):
        future = range(t, end + 1)
        plain = np.cumsum([gamma[t:k].prod() * rewards[k] for k in future])
        n_step = plain + [gamma[t : k + 1].prod() * bootstrap[k] for k in future]
        mixed = sum((1 - lam) * lam**n * n_step[n] for n in range(end - t)) + lam ** (end - t) * n_step[-1]
        advantage = sum((gamma[t:k] * lam).prod() * errors[k] for k in future)
        target = values[t] + sum((gamma[t:k] * c[t:k]).prod() * rho[k] * errors[k] for k in future)
        rows.append([plain[-1], n_step[0], n_step[-1], mixed, advantage, target])
    for t, end in enumerate(ends):
        after = bootstrap[t] if t == end else rows[t + 1][5]
        rows[t].append(rho[t] * (rewards[t] + gamma[t] * after - values[t]))
    return np.array(rows).T


@pytest.mark.parametrize("seed", range(12))
def test_every_estimator_matches_its_definition(seed):
    rng = np.random.default_rng(seed)
    shape = [(17,), (9, 3), (6, 2, 2), (1, 4)][seed % 4]
    rewards, values, next_values = rng.normal(size=(3, *shape))
    terminated, truncated = rng.random((2, *shape)) < 0.15
    ends = terminated, truncated
    next_values[:-1] = np.where((terminated | truncated)[:-1], next_values[:-1], values[1:])
    next_values[terminated] = [np.nan, np.inf][seed % 2]
    ratios, lam = rng.uniform(0, 2, shape), rng.random()
    gamma = rng.random(shape) if seed % 3 else 0.9
    results = [
        discounted_return(rewards, *ends, gamma=gamma),
        td0(rewards, next_values, terminated, gamma=gamma),
        td1(rewards, next_values, *ends, gamma=gamma),
        td_lambda(rewards, next_values, *ends, gamma=gamma, lam=lam),
        gae(rewards, values, next_values, *ends, gamma=gamma, lam=lam),
        *vtrace(rewards, values, next_values, *ends, ratios, gamma=gamma, lam=lam, rho_max=1.2, c_max=0.9),
    ]
    inputs = rewards, values, next_values, *ends, ratios, np.broadcast_to(gamma, shape)
    for env in np.ndindex(shape[1:]):
        expected = forward_view(*(x[:, *env] for x in inputs), lam)
        assert_allclose([x[:, *env] for x in results], expected, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_tensors_come_back_as_tensors(dtype):
    values = torch.tensor(VALUES, dtype=dtype, requires_grad=True)
    next_values, gamma = torch.tensor(NEXT_VALUES, dtype=dtype), torch.tensor(0.9)
    result = gae(
        torch.tensor(REWARDS), values, next_values, torch.zeros(3), torch.tensor(SECOND), gamma=gamma, lam=0.8
    )
    assert result.dtype == dtype and not result.requires_grad
    assert_allclose(result.float(), [2.672, 2.6, -93.6], rtol=1e-2)


def test_views_and_empty_inputs():
    rewards = np.arange(6, dtype=np.float32).reshape(2, 3).T
    never = np.broadcast_to(False, (3, 2))
    result = discounted_return(rewards, never, never, gamma=1)
    assert result.dtype == np.float32 and result.tolist() == [[3, 12], [3, 9], [2, 5]]
    assert td1(rewards[:0], rewards[:0], never[:0], never[:0], gamma=1).shape == (0, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": [[2], [2], [100]]}, r"values has shape \(3, 1\)"),
        ({"truncated": [False]}, "truncated has shape"),
        ({"gamma": [0.9, 0.9]}, "gamma has shape"),
        ({"gamma": 99}, "gamma must lie"),
        ({"lam": float("nan")}, "lam must lie"),
        ({"rewards": 1.0}, "time axis"),
        ({"rewards": ["a", "b", "c"]}, "real numbers"),
        ({"values": None}, "values must hold real numbers"),
    ],
)
def test_bad_input_is_named(change, message):
    good = {"rewards": REWARDS, "values": VALUES, "next_values": NEXT_VALUES, "gamma": 0.9, "lam": 0.8}
    with pytest.raises(TrimtabError, match=message):
        gae(**{**good, "terminated": NEVER, "truncated": NEVER, **change})
