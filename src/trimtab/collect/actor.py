"""The acting step: from one row of a rollout's inputs to that row's actions."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch

from trimtab.compute.step import Compute, Tensors
from trimtab.data.rollout import Rollout
from trimtab.policies.pipeline import example
from trimtab.policies.policy import MEMORY, Policy
from trimtab.spaces.layout import Arrays

Exploration = dict[str, float]
"""Optionally "level" (epsilon, a temperature or a noise scale), and "random" (the chance of any action)."""


class Actor(Protocol):
    def begin(self, rollout: Rollout, noise: np.ndarray) -> None:
        """Called before each rollout, once the policy is up to date. `noise` is [T, N, noise size]."""

    def explore(self, exploration: Exploration) -> None: ...

    def act(self, t: int) -> None:
        """Fill row t of `samples`, `outputs` and `actions`, and row t + 1 of the memory."""


ActorFactory = Callable[[Policy, Compute, int, Exploration], Actor]


def eager_reason(policy: Policy) -> str | None:
    """Why compiling does not pay for this policy, if it does not."""
    if policy.recurrent:
        return "recurrent networks take minutes to compile"
    return "convolutional networks gain little from compilation" if policy.convolutional else None


def blank_rollout(policy: Policy, inputs: Arrays, finals: Arrays, size: tuple[int, int]) -> Rollout:
    """A rollout of `size` (steps, environments) around these observations, with room for all else."""
    return Rollout(
        inputs=inputs,
        finals=finals,
        actions=policy.actions.allocate(*size),
        samples=np.zeros((*size, policy.distribution.sample_size), np.float32),
        outputs=np.zeros((*size, policy.distribution.output_size), np.float32),
        rewards=np.zeros(size),
        terminated=np.zeros(size, np.bool_),
        truncated=np.zeros(size, np.bool_),
        valid=np.ones(size, np.bool_),
    )


class TorchActor:
    """Acts with any policy, eagerly or compiled. `exploration` fixes which keys `explore` will get."""

    def __init__(self, policy: Policy, compute: Compute, num_envs: int, exploration: Exploration) -> None:
        self.policy, self.on_cpu = policy, compute.device.type == "cpu"
        self.device = compute.device
        # Fixed buffers, as a matrix product's last bit can depend on where its operands lie in memory.
        self.tensors = {name: value.clone() for name, value in example(policy.input_spaces, num_envs).items()}
        self.tensors["#noise"] = torch.zeros(num_envs, policy.distribution.noise_size)
        self.tensors |= {f"#{name}": torch.tensor(float(value)) for name, value in exploration.items()}
        self.arrays = {name: tensor.numpy() for name, tensor in self.tensors.items()}
        self.step = compute.step("act", self._act, policy, training=False, eager_reason=eager_reason(policy))

    def _act(self, inputs: Tensors) -> Tensors:
        policy = self.policy
        samples, outputs, memory = policy.choose(inputs, *map(inputs.get, ("#noise", "#level", "#random")))
        results = policy.to_actions(samples) | {"#samples": samples, "#outputs": outputs}
        return results if memory is None else results | {MEMORY: memory}

    def begin(self, rollout: Rollout, noise: np.ndarray) -> None:
        self.touched = self.step.refresh()
        self.sources = [(self.arrays[name], rollout.inputs[name]) for name in self.policy.input_spaces]
        self.sources.append((self.arrays["#noise"], noise))
        self.targets = rollout.actions | {"#samples": rollout.samples, "#outputs": rollout.outputs}
        if self.policy.recurrent:
            self.targets[MEMORY] = rollout.inputs[MEMORY][1:]

    def explore(self, exploration: Exploration) -> None:
        for name, value in exploration.items():
            self.arrays[f"#{name}"][...] = value

    def act(self, t: int) -> None:
        for buffer, source in self.sources:
            buffer[...] = source[t]
        if self.on_cpu:
            results = self.step(self.tensors)
        else:
            moved = {name: tensor.to(self.device) for name, tensor in self.tensors.items()}
            results = {name: tensor.cpu() for name, tensor in self.step(moved).items()}
        for name, target in self.targets.items():
            target[t] = results[name].numpy()
