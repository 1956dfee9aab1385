import math

import numpy as np
import pytest
import scipy.stats
import torch
import torch.distributions as td
import torch.nn.functional as F
from gymnasium import spaces
from torch.testing import assert_close

from trimtab.policies import distributions as d
from trimtab.policies.joint import ActionDistribution

LOW, HIGH = np.array([-1.0, 0.0]), np.array([1.0, 4.0])


def noise_for(distribution, count):
    return torch.from_numpy(distribution.draw_noise(np.random.default_rng(0), count))


def normal(outputs):
    return td.Independent(td.Normal(outputs[..., :2], outputs[..., 2:].exp()), 1)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (d.Categorical(4), lambda outputs: td.Independent(td.Categorical(logits=outputs[:, None]), 1)),
        (d.Bernoulli(4), lambda outputs: td.Independent(td.Bernoulli(logits=outputs), 1)),
        (d.Normal(2), normal),
    ],
)
def test_agrees_with_torch_distributions(ours, theirs):
    p, q = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0))
    sample = ours.sample(p, noise_for(ours, 5))
    assert_close(ours.log_prob(p, sample), theirs(p).log_prob(sample))
    assert_close(ours.entropy(p), theirs(p).entropy())
    assert_close(ours.kl(p, q), td.kl_divergence(theirs(p), theirs(q)))


@pytest.mark.parametrize(
    "distribution",
    [d.Categorical(4), d.Bernoulli(4), d.Normal(2), d.TanhNormal(LOW, HIGH), d.Beta(LOW, HIGH)],
)
def test_samples_reproduce_entropy_and_kl(distribution):
    p, q = torch.tensor([[0.5, -1.0, 0.2, -0.3], [0.0, 0.3, -0.1, 0.4]]).unsqueeze(1).expand(2, 100_000, 4)
    samples = distribution.sample(p, noise_for(distribution, 100_000))
    log_p, log_q = distribution.log_prob(p, samples), distribution.log_prob(q, samples)
    assert -log_p.mean() == pytest.approx(distribution.entropy(p[:1]).item(), abs=0.02)
    assert (log_p - log_q).mean() == pytest.approx(distribution.kl(p[:1], q[:1]).item(), abs=0.02)


def test_beta_samples_follow_scipy():
    beta, outputs = d.Beta(LOW[1:], HIGH[1:]), torch.tensor([-4.0, 2.0])
    actions = beta.to_action(beta.sample(outputs.expand(20_000, 2), noise_for(beta, 20_000)))
    expected = scipy.stats.beta(*(F.softplus(outputs) + 1).tolist(), scale=4)
    assert scipy.stats.kstest(actions[:, 0], expected.cdf).pvalue > 0.01
    assert beta.log_prob(outputs, torch.tensor([0.25])) == pytest.approx(expected.logpdf(1.0), rel=1e-5)


@pytest.mark.parametrize("batch", [3, 4])
def test_d1_multi_discrete(batch):
    distribution = ActionDistribution({"action": spaces.MultiDiscrete([[2, 3], [4, 5]])})
    logits = torch.zeros(batch, 14, requires_grad=True)
    samples = distribution.sample(logits, noise_for(distribution, batch))
    assert distribution.to_fields(samples)["action"].shape == (batch, 2, 2)
    log_prob = distribution.log_prob(logits, samples)
    assert_close(log_prob, torch.full((batch,), -math.log(120)))
    assert_close(distribution.entropy(logits), torch.full((batch,), math.log(120)))
    assert (torch.autograd.grad(log_prob.sum(), logits)[0] != 0).all()


def test_d3_tanh_normal_far_out_and_with_bounds():
    outputs = torch.tensor([20.0, 0.0], requires_grad=True)
    value = torch.tensor([20.0], requires_grad=True)
    log_prob = d.TanhNormal(LOW[:1], HIGH[:1]).log_prob(outputs, value)
    assert log_prob.item() == pytest.approx(37.69477, abs=1e-4)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(log_prob, [outputs, value]))
    wide = d.TanhNormal(np.array([-2.0]), np.array([2.0]))
    assert wide.log_prob(torch.zeros(2), torch.zeros(1)).item() == pytest.approx(-1.61209, abs=1e-5)


def test_d4_infinite_bounds_are_not_squashed():
    squashed = d.TanhNormal(np.array([-np.inf, 0]), np.array([np.inf, 4]))
    outputs = torch.tensor([3.0, 0.0, 0.0, 0.0])
    assert squashed.to_action(squashed.mode(outputs)).tolist() == [3, 2]
    assert (
        squashed.log_prob(outputs, squashed.mode(outputs)).isfinite() and squashed.entropy(outputs).isfinite()
    )


def test_d5_masked_entropy_and_gradients():
    categorical, logits = d.Categorical(1400), torch.zeros(1400, requires_grad=True)
    masked = categorical.masked(logits, torch.arange(1400) % 700 == 5)
    assert categorical.entropy(masked).item() == pytest.approx(math.log(2))
    total = categorical.entropy(masked) + categorical.kl(masked, masked.detach())
    assert torch.autograd.grad(total, logits)[0].isfinite().all()


@pytest.mark.parametrize("kind", ["categorical", "gumbel_softmax", "argmax", "epsilon_greedy", "boltzmann"])
def test_masks_bind_in_every_kind_of_choice(kind):
    distribution = ActionDistribution({"a": spaces.Discrete(3), "b": spaces.MultiBinary(2)}, discrete=kind)
    mask = torch.tensor([1, 0, 1, 0, 1, 1, 0], dtype=torch.bool)
    outputs = distribution.masked(torch.tensor([0.0, 1e4, 0.0, -50, 50]).expand(500, 5), mask)
    noise = noise_for(distribution, 500)
    for samples in (
        distribution.sample(outputs, noise, torch.tensor(1.0)),
        distribution.uniform(outputs, noise),
        distribution.mode(outputs),
    ):
        assert (samples[:, 0] != 1).all() and (samples[:, 1:] == torch.tensor([1, 0])).all()
    assert distribution.log_prob(outputs, samples).isfinite().all()


@pytest.mark.parametrize(
    ("explorer", "expected"),
    [
        (d.EpsilonGreedy(3), [1 / 6, 2 / 3, 1 / 6]),
        (d.Boltzmann(3), torch.tensor([0.0, 2, 1]).softmax(0).tolist()),
    ],
)
def test_exploration_frequencies(explorer, expected):
    values, level = torch.tensor([0.0, 1.0, 0.5]).expand(50_000, 3), torch.tensor(0.5)
    chosen = explorer.encode(explorer.sample(values, noise_for(explorer, 50_000), level))
    assert chosen.mean(0).tolist() == pytest.approx(expected, abs=0.01)
    assert explorer.probabilities(values[0], level).tolist() == pytest.approx(expected)


def test_gumbel_softmax_is_one_hot_with_the_soft_gradient():
    gumbel, logits = d.GumbelSoftmax(3), torch.tensor([[0.1, 0.5, -0.2]], requires_grad=True)
    noise = noise_for(gumbel, 1)
    relaxed = gumbel.relaxed(logits, noise, 0.5)
    assert sorted(relaxed[0].tolist()) == [0, 0, 1]
    soft = ((logits + noise) / 0.5).softmax(-1)
    assert_close(torch.autograd.grad(relaxed[0, 0], logits), torch.autograd.grad(soft[0, 0], logits))
