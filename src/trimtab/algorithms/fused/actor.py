"""The acting step as one kernel: encode, forward, sample, and convert to the environment's action."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trimtab.algorithms.fused.matmul import view
from trimtab.algorithms.fused.mlp import CHUNK, INPUTS, WIDTH, forward
from trimtab.algorithms.fused.packing import Packed, covers
from trimtab.collect.actor import Exploration, TorchActor
from trimtab.compute.cpu.program import Loop
from trimtab.compute.step import Compute, Tensors
from trimtab.data.rollout import Rollout, mapped
from trimtab.devices import Column, fetch
from trimtab.envs.masks import MASK
from trimtab.functional.jit import kernel, subroutine
from trimtab.policies.distributions import MASKED
from trimtab.policies.policy import Policy
from trimtab.policies.transforms import Flatten, Normalize, RescaleActions
from trimtab.spaces.layout import Arrays

# The rows of the table that says how to make each input of the network. EQUALS is NaN unless it is one-hot.
SOURCE, EQUALS, MEAN, INVERSE_STD, CLIP = range(5)
# The rows of the table that says how to make each element of the action.
CENTRE, HALF_WIDTH, LOW, HIGH, WHOLE = range(5)


class FusedActor(TorchActor):
    """Acts through the kernel if that covers the policy, and else as a `TorchActor`."""

    def __init__(self, policy: Policy, compute: Compute, num_envs: int, exploration: Exploration) -> None:
        super().__init__(policy, compute, num_envs, exploration)
        self.explores = bool(exploration)
        self.chosen = False

    def begin(self, rollout: Rollout, noise: Column) -> None:
        super().begin(rollout, noise)
        if self.touched or not self.chosen:
            covered = not (self.explores or self.step.rewired) and covers(self.policy)
            self.packed = Packed(self.policy) if covered else None
            first = {name: rows[0] for name, rows in self.rows.rows.items()}
            if not self.step.gives_way_to(self._act_on_tensors if self.packed else None, first):
                self.packed = None
            self.chosen = True
        if self.packed:
            rows = mapped(rollout, fetch)
            (actions,) = rows.actions.values()
            self.bound = self._bind(rows.inputs, fetch(noise), rows.outputs, rows.samples, actions)

    def act(self, t: int) -> None:
        if self.packed:
            self.bound(t)
        else:
            super().act(t)

    def loop(self, t: int) -> Loop | None:
        return None if self.packed else super().loop(t)

    def _act_on_tensors(self, inputs: Tensors) -> Tensors:
        """The same as `TorchActor._act`."""
        arrays = {name: tensor.numpy()[None] for name, tensor in inputs.items()}
        size, distribution = arrays["#noise"].shape[:2], self.policy.distribution
        ((name, leaf),) = self.policy.actions.leaves.items()
        results = {
            "#outputs": np.zeros((*size, distribution.output_size), np.float32),
            "#samples": np.zeros((*size, distribution.sample_size), np.float32),
            name: np.zeros((*size, *leaf.shape), leaf.dtype),
        }
        self._bind(arrays, arrays["#noise"], *results.values())(0)
        return {name: torch.from_numpy(array[0]) for name, array in results.items()}

    def _bind(
        self, inputs: Arrays, noise: np.ndarray, outputs: np.ndarray, samples: np.ndarray, actions: np.ndarray
    ) -> Callable[[int], None]:
        """A function that acts on a row of these arrays, with the policy's present weights and statistics."""
        packed, (steps, size, _) = self.packed, noise.shape
        assert packed
        packed.refresh()
        encoding, columns = _encoding(self.policy)
        # Fields of every dtype pass through float64, so that the kernel is compiled only once.
        raw = np.zeros((size, max(part.stop for part in columns.values())))
        sources = [
            (raw[:, part], inputs[name].reshape(len(inputs[name]), size, -1))
            for name, part in columns.items()
        ]
        chosen = np.zeros((size, samples.shape[2]))
        targets = actions.reshape(steps, size, -1)
        legal = inputs[MASK] if MASK in inputs else np.ones(outputs.shape, np.bool_)
        network = packed.weights, packed.actor, packed.relu, packed.activations, packed.choices
        arguments = raw, encoding, *network, legal, noise, outputs, samples, _decoding(self.policy), chosen

        def act(t: int) -> None:
            for buffer, source in sources:
                buffer[...] = source[t]
            _act(t, *arguments)
            targets[t] = chosen

        return act


def _encoding(policy: Policy) -> tuple[np.ndarray, dict[str, slice]]:
    """What `Normalize` and `Flatten` do, as a table; and each field's columns among the raw values."""
    flatten = policy.transforms[Flatten]
    normalize: Any = next(iter(policy.transforms.find(Normalize)), None)
    blocks, columns, start = [], {}, 0
    for name, size in flatten.elements.items():
        one_hot = flatten.one_hot.get(name)
        block = np.empty((5, size if one_hot is None else one_hot.size))
        block[SOURCE] = start + (np.arange(size) if one_hot is None else one_hot.element.numpy())
        block[EQUALS] = np.nan if one_hot is None else one_hot.value.numpy()
        block[MEAN], block[INVERSE_STD], block[CLIP] = 0, 1, np.inf
        if normalize is not None and (of := normalize.statistics.get(name)) is not None:
            block[MEAN], block[INVERSE_STD] = of.mean.numpy().ravel(), of.inverse_std.numpy().ravel()
            block[CLIP] = normalize.clip
        blocks.append(block)
        columns[name], start = slice(start, start + size), start + size
    return np.concatenate(blocks, 1), columns


def _decoding(policy: Policy) -> np.ndarray:
    """What `Policy.to_actions` does, as a table."""
    table = np.empty((5, policy.distribution.sample_size))
    table[CENTRE] = policy.distribution.start.numpy()
    table[HALF_WIDTH], table[LOW], table[HIGH], table[WHOLE] = 1, -np.inf, np.inf, False
    for box in policy.transforms[RescaleActions].boxes.values():
        table[:WHOLE] = [part.numpy().ravel() for part in (box.centre, box.half_width, box.low, box.high)]
        table[WHOLE] = box.whole
    return table


@kernel
def _act(
    t: int,
    raw: np.ndarray,
    encoding: np.ndarray,
    weights: np.ndarray,
    layers: np.ndarray,
    relu: bool,
    activations: np.ndarray,
    choices: np.ndarray,
    legal: np.ndarray,
    noise: np.ndarray,
    outputs: np.ndarray,
    samples: np.ndarray,
    decoding: np.ndarray,
    actions: np.ndarray,
) -> None:
    size = samples.shape[2]
    for start in range(0, len(raw), CHUNK):
        count = len(raw[start : start + CHUNK])
        inputs = view(activations[0], 0, (count, encoding.shape[1]), (layers[0, INPUTS], 1))
        for i in range(count):
            for j in range(encoding.shape[1]):
                value = raw[start + i, np.int64(encoding[SOURCE, j])]
                if math.isnan(encoding[EQUALS, j]):
                    scaled = (value - encoding[MEAN, j]) * encoding[INVERSE_STD, j]
                    inputs[i, j] = _clamp(scaled, -encoding[CLIP, j], encoding[CLIP, j])
                else:
                    inputs[i, j] = value == encoding[EQUALS, j]
        forward(weights, layers, relu, activations, count)

        for n in range(start, start + count):
            output, sample, own_noise = outputs[t, n], samples[t, n], noise[t, n]
            for j in range(len(output)):
                output[j] = activations[-1, (n - start) * layers[-1, WIDTH] + j] if legal[t, n, j] else MASKED
            first = 0
            for j in range(size):
                if len(choices):
                    best = first
                    for k in range(first + 1, first + choices[j]):
                        if output[k] + own_noise[k] > output[best] + own_noise[best]:
                            best = k
                    sample[j], first = best - first, first + choices[j]
                else:
                    sample[j] = output[j] + math.exp(output[size + j]) * own_noise[j]
                value = decoding[CENTRE, j] + decoding[HALF_WIDTH, j] * sample[j]
                actions[n, j] = _clamp(
                    np.rint(value) if decoding[WHOLE, j] else value, decoding[LOW, j], decoding[HIGH, j]
                )


@subroutine
def _clamp(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value
