"""Runs PPO's update and value pass through the kernels, on a learner's own policy and optimiser."""

import copy
import math

import numpy as np
import torch
from torch import Tensor

from trimtab.algorithms.base import Context
from trimtab.algorithms.fused.actor import FusedActor
from trimtab.algorithms.fused.packing import Packed, aligned_zeros, covers
from trimtab.algorithms.fused.update import REPORTED, Model, Objective, Optimizer, run_critic, run_epoch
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

    def epoch(self, rollout: Rollout, inputs: Tensors) -> Tensor:
        size = self.settings.minibatch_size
        if not self.chosen:
            # Drawn from a copy of the stream: a resumed run chooses again, in another iteration.
            rng, self.rng = self.rng, copy.deepcopy(self.rng)
            trial, self.rng = inputs | {"#rows": next(self.minibatches(rollout, size))}, rng
            if not self.step.gives_way_to(self.kernels.update if self.kernels else None, trial):
                self.kernels = None
            self.chosen = True
        if self.kernels is None:
            return super().epoch(rollout, inputs)
        results = self.kernels.epoch(inputs, torch.stack(list(self.minibatches(rollout, size))))
        self.record(results)
        return results["train/kl"].mean()


class Kernels:
    """The policy and `adam` hold the state between calls, so checkpoints and callbacks see nothing new."""

    def __init__(self, policy: Policy, adam: Adam, settings: PPO) -> None:
        self.policy, self.adam, self.settings = policy, adam, settings
        self.inputs: Tensors | None = None
        packed = Packed(policy, with_critic=True)
        # One further block takes Adam's own padding, which is zero too.
        size = packed.size + 16
        weights, transposed, gradient, self.first, self.second, self.trainable = aligned_zeros(6, size)
        self.positions = np.full(len(adam.weights), packed.size)
        for parameter, positions in packed.positions.items():
            self.positions[adam.offset(parameter) :][: len(positions)] = positions
            self.trainable[positions] = 1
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
        results = self.epoch(dict(inputs), inputs["#rows"][None])
        return {name: value[0] for name, value in results.items()}

    def _begin(self, inputs: Tensors) -> None:
        """Take in a rollout, with the present weights, for the epochs that follow."""
        adam, self.inputs, self.valid = self.adam, inputs, inputs["#valid"].numpy()
        for own, tensor in self._pairs():
            own[self.positions] = tensor
        self.optimizer = Optimizer(
            *(self.first, self.second, self.trainable, np.array([int(adam.count), int(adam.faults)])),
            *(float(inputs["#learning_rate"]), BETA1, BETA2, float(adam.eps), float(adam.weight_decay)),
            float(adam.max_grad_norm or math.inf),
        )
        legal = inputs[MASK].numpy() if MASK in inputs else np.ones(inputs["#outputs"].shape, np.bool_)
        columns = (inputs[name].numpy() for name in ("#sample", "#log_prob", "#advantage", "#target"))
        self.objective = Objective(
            *(self._encoded(inputs), legal, *columns),
            self.settings.normalize_advantages,
            float(inputs.get("#clip_range", math.inf)),
            float(self.settings.value_coef),
            float(inputs["#entropy_coef"]),
        )

    def epoch(self, inputs: Tensors, minibatches: Tensor) -> Tensors:
        """Take a step on each minibatch of row numbers. Each result has an entry for each step."""
        if inputs is not self.inputs:
            self._begin(inputs)
        rows = minibatches.numpy().reshape(len(minibatches), -1)
        counted = (rows >= 0) & self.valid[rows]
        report = np.zeros((len(rows), len(REPORTED)))
        run_epoch(self.model, self.optimizer, self.objective, rows[counted], counted.sum(1).cumsum(), report)
        for own, tensor in self._pairs():
            own.take(self.positions, out=tensor, mode="wrap")  # The default mode copies twice.
        self.adam.count.numpy()[...], self.adam.faults.numpy()[...] = self.optimizer.counts
        return dict(zip(REPORTED, torch.from_numpy(report.T.astype(np.float32)).unbind(), strict=True))

    def _pairs(self) -> list[tuple[np.ndarray, np.ndarray]]:
        adam = self.adam
        return [
            (self.model.weights, adam.weights.numpy()),
            (self.first, adam.first.numpy()),
            (self.second, adam.second.numpy()),
        ]

    def _encoded(self, inputs: Tensors) -> np.ndarray:
        (vector,) = self.policy.transforms(inputs).values()
        return np.ascontiguousarray(vector.numpy())
