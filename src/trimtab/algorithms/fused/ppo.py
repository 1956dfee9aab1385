"""Runs PPO's update and value pass through the kernels, on a learner's own policy and optimiser."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trimtab.algorithms.fused.packing import Packed, aligned_zeros, covers
from trimtab.algorithms.fused.update import KL, REPORTED, Model, Objective, Optimizer, run_critic, run_epoch
from trimtab.compute.step import Tensors
from trimtab.envs.masks import MASK
from trimtab.kit import Batch, Part
from trimtab.spaces.layout import Arrays


class Kernel(Part):
    """The policy and `adam` hold the state between calls, so checkpoints and callbacks see nothing new."""

    def begin(self, iteration: int, touched: bool) -> None:
        if hasattr(self, "covered") and not touched:
            return
        learner, policy, adam = self.learner, self.learner.policy, self.learner.adam
        alike = policy.architecture.of_critic().hidden == policy.architecture.hidden and len(adam.rates) == 1
        whole = len(adam.trained) == len(list(policy.parameters())) and not any(adam.missed)
        usual = policy.network.critic is not None and not (
            learner.settings.adaptive_kl or learner.step.rewired
        )
        self.covered, self.chosen = alike and whole and usual and covers(policy), False
        fused = self.covered and learner.context.compute.allows_fused("update")
        learner.rollouts.faster_values = self.values if fused else None
        if self.covered:
            self._pack(Packed(policy, with_critic=True), adam)

    def serves(self, batch: Batch) -> bool:
        if not self.chosen:
            self.covered = self.learner.step.gives_way_to(self.update if self.covered else None, batch)
            self.learner.rollouts.faster_values, self.chosen = self.values if self.covered else None, True
        return self.covered

    def _pack(self, packed: Packed, adam: Any) -> None:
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
            {name: torch.from_numpy(inputs[name]) for name in self.learner.policy.input_spaces}
        )
        values = np.empty(len(observations), np.float32)
        self.model.weights[self.positions] = self.learner.adam.weights.numpy()
        run_critic(self.model, observations, np.arange(len(values)), values)
        return values

    def update(self, batch: Batch) -> Tensors:
        """The same as `PPOLearner.update`."""
        return {name: value[0] for name, value in self._run(batch, [batch.rows[None]])[0].items()}

    def optimize(self, batch: Batch, epochs: list[Tensor]) -> float:
        results, kl = self._run(batch, epochs)
        self.learner.record(results)
        return kl

    def _run(self, batch: Batch, epochs: list[Tensor]) -> tuple[Tensors, float]:
        """The results, each with an entry for every step, and the mean KL of the last epoch that was run."""
        optimizer, objective = self._optimizer(), self._objective(batch)
        rows = np.array([minibatches.numpy()[:, 0] for minibatches in epochs])
        counted = (rows >= 0) & batch.valid.numpy()[rows]
        # Padding and reset steps have no weight, so they are left out.
        kept = [(own[mask], mask.sum(1).cumsum()) for own, mask in zip(rows, counted, strict=True)]
        reports = []
        for own, tensor in self.copies:
            own[self.positions] = tensor.numpy()
        for epoch_rows, ends in kept:
            reports.append(np.zeros((len(ends), len(REPORTED))))
            run_epoch(self.model, optimizer, objective, epoch_rows, ends, reports[-1])
            kl = sum(reports[-1][:, KL].tolist()) / len(ends)
            if self.learner.settings.target_kl is not None and kl > self.learner.settings.target_kl:
                break
        for own, tensor in self.copies:
            own.take(self.positions, out=tensor.numpy(), mode="wrap")  # The default mode copies twice.
        self.learner.adam.count.numpy()[...], self.learner.adam.faults.numpy()[...] = optimizer.counts
        columns = np.concatenate(reports, dtype=np.float32).T
        return dict(zip(REPORTED, map(torch.from_numpy, columns), strict=True)), kl

    def _optimizer(self) -> Optimizer:
        adam = self.learner.adam
        counts, rate = np.array([int(adam.count), int(adam.faults)]), float(adam.rates[""])
        return Optimizer(self.first, self.second, self.trainable, counts, rate, *adam.constants.tolist())

    def _objective(self, batch: Batch) -> Objective:
        inputs, floats = batch.inputs, self.learner.floats
        return Objective(
            self._encoded(inputs),
            inputs[MASK].numpy() if MASK in inputs else np.ones(batch.acted.shape, np.bool_),
            samples=batch.sample.numpy(),
            log_probs=self.learner.policy.distribution.log_prob(batch.acted, batch.sample).numpy(),
            advantages=batch.advantage.numpy(),
            targets=batch.target.numpy(),
            normalize_advantages=self.learner.settings.normalize_advantages,
            clip_range=math.inf if floats.clip_range is None else float(floats.clip_range),
            value_coef=float(self.learner.settings.value_coef),
            entropy_coef=float(floats.entropy_coef),
        )

    def _encoded(self, inputs: Tensors) -> np.ndarray:
        (vector,) = self.learner.policy.transforms(inputs).values()
        return np.ascontiguousarray(vector.numpy())
