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
from trimtab.policies.policy import Policy
from trimtab.spaces.layout import Arrays


class FusedPPOLearner(PPOLearner):
    """A `PPOLearner` that hands its work to the kernels when they cover the run."""

    def __init__(self, settings: PPO, context: Context) -> None:
        super().__init__(settings, context)
        self.make_actor = FusedActor
        self.choose_again()

    def choose_again(self) -> None:
        policy, self.chosen = self.policy, False
        covered = covers(policy) and policy.network.critic is not None and not self.settings.adaptive_kl
        whole = len(self.adam.trained) == len(list(policy.parameters())) and not any(self.adam.missed)
        self.kernels = (
            Kernels(policy, self.adam, self.settings) if covered and whole and not self.step.rewired else None
        )

    def state_values(self, inputs: Arrays) -> np.ndarray:
        if self.kernels and self.context.compute.allows_fused("update"):
            return self.kernels.values(inputs)
        return super().state_values(inputs)

    def optimize(self, inputs: Tensors, epochs: list[Tensor]) -> Tensor | float:
        if not self.chosen:
            trial = inputs | {"#rows": epochs[0][0]}
            if not self.step.gives_way_to(self.kernels.update if self.kernels else None, trial):
                self.kernels = None
            self.chosen = True
        if self.kernels is None:
            return super().optimize(inputs, epochs)
        results, kl = self.kernels.optimize(inputs, epochs)
        self.record(results)
        return kl


class Kernels:
    """The policy and `adam` hold the state between calls, so checkpoints and callbacks see nothing new."""

    def __init__(self, policy: Policy, adam: Adam, settings: PPO) -> None:
        self.policy, self.adam, self.settings = policy, adam, settings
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
        results, _ = self.optimize(inputs, [inputs["#rows"][None]])
        return {name: value[0] for name, value in results.items()}

    def optimize(self, inputs: Tensors, epochs: list[Tensor]) -> tuple[Tensors, float]:
        """The results, each with an entry for every step, and the mean KL of the last epoch that was run."""
        optimizer, objective = self._optimizer(inputs), self._objective(inputs)
        rows = np.array([minibatches.numpy()[:, 0] for minibatches in epochs])
        counted = (rows >= 0) & inputs["#valid"].numpy()[rows]
        # Padding and reset steps have no weight, so they are left out.
        kept = [(own[mask], mask.sum(1).cumsum()) for own, mask in zip(rows, counted, strict=True)]
        reports = []
        for own, tensor in self.copies:
            own[self.positions] = tensor.numpy()
        for epoch_rows, ends in kept:
            reports.append(np.zeros((len(ends), len(REPORTED))))
            run_epoch(self.model, optimizer, objective, epoch_rows, ends, reports[-1])
            kl = sum(reports[-1][:, KL].tolist()) / len(ends)
            if self.settings.target_kl is not None and kl > self.settings.target_kl:
                break
        for own, tensor in self.copies:
            own.take(self.positions, out=tensor.numpy(), mode="wrap")  # The default mode copies twice.
        self.adam.count.numpy()[...], self.adam.faults.numpy()[...] = optimizer.counts
        columns = np.concatenate(reports, dtype=np.float32).T
        return dict(zip(REPORTED, map(torch.from_numpy, columns), strict=True)), kl

    def _optimizer(self, inputs: Tensors) -> Optimizer:
        adam = self.adam
        return Optimizer(
            self.first,
            self.second,
            self.trainable,
            counts=np.array([int(adam.count), int(adam.faults)]),
            learning_rate=float(inputs["#learning_rate"]),
            beta1=BETA1,
            beta2=BETA2,
            eps=float(adam.eps),
            weight_decay=float(adam.weight_decay),
            max_grad_norm=float(adam.max_grad_norm or math.inf),
        )

    def _objective(self, inputs: Tensors) -> Objective:
        return Objective(
            observations=self._encoded(inputs),
            masks=inputs[MASK].numpy() if MASK in inputs else np.ones(inputs["#outputs"].shape, np.bool_),
            samples=inputs["#sample"].numpy(),
            log_probs=inputs["#log_prob"].numpy(),
            advantages=inputs["#advantage"].numpy(),
            targets=inputs["#target"].numpy(),
            normalize_advantages=self.settings.normalize_advantages,
            clip_range=float(inputs.get("#clip_range", math.inf)),
            value_coef=float(self.settings.value_coef),
            entropy_coef=float(inputs["#entropy_coef"]),
        )

    def _encoded(self, inputs: Tensors) -> np.ndarray:
        (vector,) = self.policy.transforms(inputs).values()
        return np.ascontiguousarray(vector.numpy())
