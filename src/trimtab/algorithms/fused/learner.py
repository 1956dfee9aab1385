"""Runs PPO's update and value pass through the kernels, on a learner's own policy and optimiser."""

import math

import numpy as np
import torch
from torch import Tensor

from trimtab.algorithms.base import Context
from trimtab.algorithms.fused.actor import FusedActor
from trimtab.algorithms.fused.packing import Packed, aligned_zeros, covers
from trimtab.algorithms.fused.update import KL, REPORTED, Model, Objective, Optimizer, run_critic, run_epoch
from trimtab.algorithms.ppo import PPO, PPOLearner
from trimtab.compute.optimizer import BETA1, BETA2, Adam
from trimtab.compute.step import Tensors
from trimtab.envs.masks import MASK
from trimtab.envs.rollout import Rollout
from trimtab.policies.policy import Policy
from trimtab.spaces.layout import Arrays


class FusedPPOLearner(PPOLearner):
    """A `PPOLearner` that hands its work to the kernels when they cover the run."""

    def __init__(self, settings: PPO, context: Context) -> None:
        super().__init__(settings, context)
        self.make_actor = FusedActor
        covered = covers(self.policy) and self.policy.network.critic is not None and not settings.adaptive_kl
        self.kernels = Kernels(self.policy, self.adam, settings) if covered else None
        self.chosen = False

    def state_values(self, inputs: Arrays) -> np.ndarray:
        if self.kernels and self.context.compute.allows_fused("update"):
            return self.kernels.values(inputs)
        return super().state_values(inputs)

    def learn(self, rollout: Rollout, start: int, stop: int) -> None:
        super().learn(rollout, start, stop)
        if self.kernels and self.kernels.reports:
            self.record(self.kernels.finish())

    def epoch(self, inputs: Tensors, minibatches: Tensor) -> Tensor | float:
        if not self.chosen:
            trial = inputs | {"#rows": minibatches[0]}
            if not self.step.gives_way_to(self.kernels.update if self.kernels else None, trial):
                self.kernels = None
            self.chosen = True
        return self.kernels.epoch(inputs, minibatches) if self.kernels else super().epoch(inputs, minibatches)


class Kernels:
    """Works on a padded copy of Adam's buffers, from a rollout's first epoch until `finish`.

    At all other times the policy and `adam` hold the state, so checkpoints and callbacks see nothing new.
    """

    def __init__(self, policy: Policy, adam: Adam, settings: PPO) -> None:
        self.policy, self.adam, self.settings = policy, adam, settings
        self.reports: list[np.ndarray] = []
        packed = Packed(policy, with_critic=True)
        # One further block takes Adam's own padding, which is zero too.
        weights, transposed, gradient, self.first, self.second, self.trainable = aligned_zeros(
            6, packed.size + 16
        )
        self.positions = np.full(len(adam.weights), packed.size)
        for parameter, positions in packed.positions.items():
            self.positions[adam.offset(parameter) :][: len(positions)] = positions
            self.trainable[positions] = 1
        self.copies = [(weights, adam.weights), (self.first, adam.first), (self.second, adam.second)]
        deltas = aligned_zeros(4, packed.activations.shape[1])
        deltas[3] = 1
        networks = packed.actor, packed.critic, packed.relu, packed.choices
        self.model = Model(*networks, weights, transposed, gradient, packed.activations, deltas)

    def values(self, inputs: Arrays) -> np.ndarray:
        observations = self._encoded(
            {name: torch.from_numpy(inputs[name]) for name in self.policy.input_spaces}
        )
        values = np.empty(len(observations), np.float32)
        self.model.weights[self.positions] = self.adam.weights.numpy()
        run_critic(self.model, observations, np.arange(len(values)), values)
        return values

    def update(self, inputs: Tensors) -> Tensors:
        """The same as `PPOLearner.update`."""
        self.epoch(inputs, inputs["#rows"][None])
        return {name: value[0] for name, value in self.finish().items()}

    def epoch(self, inputs: Tensors, minibatches: Tensor) -> float:
        """Take a step on each minibatch of row numbers, and return the mean KL."""
        if not self.reports:
            self._begin(inputs)
        rows = minibatches.numpy()[:, 0]
        counted = (rows >= 0) & self.valid[rows]
        report = np.zeros((len(rows), len(REPORTED)))
        run_epoch(self.model, self.optimizer, self.objective, rows[counted], counted.sum(1).cumsum(), report)
        self.reports.append(report)
        return sum(report[:, KL].tolist()) / len(report)

    def finish(self) -> Tensors:
        """Hand the state back to Adam, and return the results, each with an entry for every step."""
        for own, tensor in self.copies:
            own.take(self.positions, out=tensor.numpy(), mode="wrap")  # The default mode copies twice.
        self.adam.count.numpy()[...], self.adam.faults.numpy()[...] = self.optimizer.counts
        columns, self.reports = np.concatenate(self.reports).T, []
        return dict(zip(REPORTED, torch.from_numpy(columns).float(), strict=True))

    def _begin(self, inputs: Tensors) -> None:
        adam, self.valid = self.adam, inputs["#valid"].numpy()
        for own, tensor in self.copies:
            own[self.positions] = tensor.numpy()
        self.optimizer = Optimizer(
            *(self.first, self.second, self.trainable, np.array([int(adam.count), int(adam.faults)])),
            *(float(inputs["#learning_rate"]), BETA1, BETA2, float(adam.eps), float(adam.weight_decay)),
            float(adam.max_grad_norm or math.inf),
        )
        legal = inputs[MASK].numpy() if MASK in inputs else np.ones(inputs["#outputs"].shape, np.bool_)
        self.objective = Objective(
            self._encoded(inputs),
            legal,
            inputs["#sample"].numpy(),
            inputs["#log_prob"].numpy(),
            inputs["#advantage"].numpy(),
            inputs["#target"].numpy(),
            self.settings.normalize_advantages,
            float(inputs.get("#clip_range", math.inf)),
            float(self.settings.value_coef),
            float(inputs["#entropy_coef"]),
        )

    def _encoded(self, inputs: Tensors) -> np.ndarray:
        (vector,) = self.policy.transforms(inputs).values()
        return np.ascontiguousarray(vector.numpy())
