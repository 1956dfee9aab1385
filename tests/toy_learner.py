"""A small regression with everything that an update has: a target, two optimisers and a changing rate."""

import torch
from torch import nn

from trimtab.compute.optimizer import Adam, Target
from trimtab.compute.step import Compute


def mlp(*extra):
    return nn.Sequential(nn.Linear(5, 16), *extra, nn.ReLU(inplace=True), nn.Linear(16, 1))


class Learner(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net, self.target = net, Target(net)
        self.scale = nn.Parameter(torch.ones(()))
        self.adam = Adam(net.named_parameters(), max_grad_norm=0.5, weight_decay=0.01, eps=1e-5)
        self.scale_adam = Adam([("scale", self.scale)])

    def update(self, inputs):
        x, rate = inputs["x"], inputs["rate"]
        wanted = x[:, :1].sin() + 0.5 * self.target(x)
        loss = (self.net(x) - wanted).square().mean()
        norm = self.adam.step(loss, rate)
        self.target.follow(0.1)
        # Reads weights that have just changed, as SAC's actor does.
        self.scale_adam.step((self.scale - next(self.net.parameters()).data.sum()).square(), rate)
        return {"loss": loss, "norm": norm}


def batch(index):
    x = torch.randn(32, 5, generator=torch.Generator().manual_seed(index))
    return {"x": x, "rate": torch.tensor(0.01 / (1 + index / 10))}


def step_of(learner, mode, **options):
    compute = Compute(mode, torch.device("cpu"), **options)
    return compute.step("update", learner.update, learner, training=True)
