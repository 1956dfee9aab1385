import copy

import pytest
import torch
from torch import nn

from trimtab.compute.optimizer import Adam, Target
from trimtab.errors import TrimtabError

RATE = torch.tensor(0.01)


@pytest.fixture
def net():
    torch.manual_seed(3)
    return nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 1))


@pytest.mark.parametrize(("clip", "decay", "eps"), [(None, 0.0, 1e-8), (0.1, 0.0, 1e-5), (0.5, 0.3, 1e-3)])
def test_agrees_with_torch_adamw_under_a_changing_rate(net, clip, decay, eps):
    twin = copy.deepcopy(net)
    ours = Adam(net.named_parameters(), max_grad_norm=clip, weight_decay=decay, eps=eps)
    theirs = torch.optim.AdamW(twin.parameters(), weight_decay=decay, eps=eps)
    for index in range(50):
        x, rate = torch.randn(16, 3), 0.02 / (1 + index)
        norm = ours.step((net(x) - 1).square().mean(), torch.tensor(rate))
        theirs.param_groups[0]["lr"] = rate
        theirs.zero_grad()
        (twin(x) - 1).square().mean().backward()
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(twin.parameters(), clip or torch.inf))
        theirs.step()
    torch.testing.assert_close(net.state_dict(), twin.state_dict())


@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize(
    "spoil",
    [lambda y: y * torch.nan, lambda y: y + torch.inf, lambda y: (y - y.detach()).sqrt(), lambda y: y * 1e30],
    ids=["nan", "loss only", "gradient only", "norm overflows"],
)
def test_a_non_finite_step_changes_only_the_fault_count(net, clip, earlier_steps, spoil):
    adam = Adam(net.named_parameters(), max_grad_norm=clip, weight_decay=0.1)
    for _ in range(earlier_steps):
        adam.step(net(torch.ones(3)).sum(), RATE)
    expected = copy.deepcopy(dict(adam.named_buffers())) | {"faults": torch.tensor(1)}
    adam.step(spoil(net(torch.ones(3)).sum()), RATE)
    torch.testing.assert_close(dict(adam.named_buffers()), expected, rtol=0, atol=0)


def test_parameters_become_aligned_views_once_each(net):
    net[0].bias.requires_grad_(False)
    before = copy.deepcopy(net.state_dict())
    adam = Adam([*net.named_parameters(), ("tied", net[2].weight)])
    torch.testing.assert_close(net.state_dict(), before)
    assert [adam.offset(p) for p in (net[0].weight, net[2].weight, net[2].bias)] == [0, 32, 48]
    assert net[2].bias.data_ptr() == adam.weights[48:].data_ptr()
    assert list(adam.parameters()) == []
    assert list(adam.state_dict()) == ["first", "second", "count", "faults"]


def test_a_parameter_that_leaves_the_flat_buffer_is_named(net):
    adam = Adam(net.named_parameters())
    net.load_state_dict(copy.deepcopy(net.state_dict()))
    adam.require_attached()
    net[2].weight.data = net[2].weight.data.clamp(-1, 1)
    with pytest.raises(TrimtabError, match=r"cut off from their optimiser: 2\.weight\. "):
        adam.require_attached()


def test_unusable_parameters_are_named(net):
    net[2].double()
    with pytest.raises(TrimtabError, match=r"'2\.weight' is torch\.float64"):
        Adam(net.named_parameters())
    with pytest.raises(TrimtabError, match="nothing to train"):
        Adam(net.requires_grad_(False).named_parameters())


@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize(("rate", "weight", "mean"), [(0.0, 1.0, 0.0), (0.25, 2.0, 7.0), (1.0, 5.0, 7.0)])
def test_target_follows(kind, rate, weight, mean):
    source = nn.BatchNorm1d(1)
    target = Target(source).train()
    source.weight.data.fill_(5.0)
    source.running_mean.fill_(7.0)
    target.follow(kind(rate))
    assert target(torch.tensor([[mean + 1]])).item() == pytest.approx(weight, rel=1e-4)
    assert target.module.running_mean.item() == mean
    assert not any(parameter.requires_grad for parameter in target.parameters())
