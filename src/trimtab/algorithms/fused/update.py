"""One epoch of PPO in a single call: gather, forward, loss, backward, clipping and Adam.

Matrices are float32. What is worked out once for each sample is float64, which costs nothing there.
"""

import math
from typing import NamedTuple

import numpy as np

from trimtab.algorithms.fused.matmul import COLUMNS, view
from trimtab.algorithms.fused.mlp import CHUNK, WIDTH, backward, forward, load_rows, transpose
from trimtab.functional.jit import kernel, subroutine

REPORTED = (
    "loss/policy",
    "loss/value",
    "train/entropy",
    "train/kl",
    "train/clip_fraction",
    "train/gradient_norm",
)
POLICY_LOSS, VALUE_LOSS, ENTROPY, KL, CLIP_FRACTION, GRADIENT_NORM = range(len(REPORTED))
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_ZERO, _TINY = np.float32(0), np.float32(1e-35)


class Model(NamedTuple):
    """The networks, and the memory that they work in."""

    actor: np.ndarray
    critic: np.ndarray
    relu: bool
    choices: np.ndarray
    """The number of choices in each part of the action; empty for a Normal."""
    weights: np.ndarray
    transposed: np.ndarray
    gradient: np.ndarray
    activations: np.ndarray
    deltas: np.ndarray


class Optimizer(NamedTuple):
    first: np.ndarray
    second: np.ndarray
    trainable: np.ndarray
    """1 for a parameter, and 0 for padding."""
    counts: np.ndarray
    """Steps taken, and steps skipped as non-finite."""
    learning_rate: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    max_grad_norm: float


class Objective(NamedTuple):
    """A row for each step of the rollout, and the loss's coefficients."""

    observations: np.ndarray
    masks: np.ndarray
    samples: np.ndarray
    log_probs: np.ndarray
    advantages: np.ndarray
    targets: np.ndarray
    normalize_advantages: bool
    clip_range: float
    value_coef: float
    entropy_coef: float


@kernel
def run_epoch(
    model: Model,
    optimizer: Optimizer,
    objective: Objective,
    rows: np.ndarray,
    ends: np.ndarray,
    report: np.ndarray,
) -> None:
    """Take a step for each minibatch: the `rows` up to the next of `ends`. Adds to its row of `report`."""
    actor, critic, relu, choices, weights, transposed, gradient, activations, deltas = model
    start = 0
    for minibatch in range(len(ends)):
        end, totals = ends[minibatch], report[minibatch]
        share, centre, spread = 1 / (end - start), 0.0, 1.0
        if objective.normalize_advantages and end - start > 1:
            centre, spread = _centre_and_spread(objective.advantages, rows[start:end])
        transpose(weights, actor, transposed)
        transpose(weights, critic, transposed)
        while start < end:
            chunk = rows[start:end][:CHUNK]
            count = len(chunk)
            load_rows(objective.observations, chunk, actor, activations)

            forward(weights, actor, relu, activations, count)
            shape, strides = (count, objective.masks.shape[1]), (actor[-1, WIDTH], 1)
            outputs, slopes = view(activations[-1], 0, shape, strides), view(deltas[0], 0, shape, strides)
            _clear(deltas[0], count * actor[-1, WIDTH])
            _policy_loss(objective, choices, chunk, share, centre, spread, outputs, slopes, totals)
            backward(transposed, actor, relu, activations, count, deltas, gradient)

            forward(weights, critic, relu, activations, count)
            _clear(deltas[0], count * COLUMNS)
            for i in range(count):
                error = activations[-1, i * COLUMNS] - objective.targets[chunk[i]]
                totals[VALUE_LOSS] += share * (error * error)
                deltas[0, i * COLUMNS] = 2 * objective.value_coef * share * error
            backward(transposed, critic, relu, activations, count, deltas, gradient)
            start += count

        loss = totals[POLICY_LOSS] + totals[VALUE_LOSS] + totals[ENTROPY]
        totals[GRADIENT_NORM] = _descend(weights, gradient, optimizer, loss)
        _clear(gradient, len(gradient))


@subroutine
def _clear(values: np.ndarray, count: int) -> None:
    for i in range(count):
        values[i] = 0


@subroutine
def _centre_and_spread(values: np.ndarray, rows: np.ndarray) -> tuple[float, float]:
    total = squares = 0.0
    for row in rows:
        total += values[row]
    centre = total / len(rows)
    for row in rows:
        squares += (values[row] - centre) * (values[row] - centre)
    return centre, math.sqrt(squares / len(rows)) + 1e-8


@subroutine
def _policy_loss(
    objective: Objective,
    choices: np.ndarray,
    rows: np.ndarray,
    share: float,
    centre: float,
    spread: float,
    outputs: np.ndarray,
    slopes: np.ndarray,
    totals: np.ndarray,
) -> None:
    """The clipped surrogate and the entropy bonus. Their gradient by the outputs goes into `slopes`."""
    low, high = 1 - objective.clip_range, 1 + objective.clip_range
    for i in range(len(rows)):
        row = rows[i]
        # Each leaves the log-probability's gradient in `slopes`, and the entropy's in place of `outputs`.
        if len(choices):
            log_prob, entropy = _categorical(
                outputs[i], choices, objective.masks[row], objective.samples[row], slopes[i]
            )
        else:
            log_prob, entropy = _normal(outputs[i], objective.samples[row], slopes[i])
        advantage = (objective.advantages[row] - centre) / spread
        log_ratio = log_prob - objective.log_probs[row]
        ratio = math.exp(log_ratio)
        clipped = low if ratio < low else high if ratio > high else ratio
        is_capped = clipped * advantage < ratio * advantage
        by_log_prob = 0.0 if is_capped else -share * advantage * ratio
        for j in range(outputs.shape[1]):
            slopes[i, j] = by_log_prob * slopes[i, j] - share * objective.entropy_coef * outputs[i, j]
        totals[POLICY_LOSS] -= share * advantage * (clipped if is_capped else ratio)
        totals[ENTROPY] += share * entropy
        totals[KL] += share * (ratio - 1 - log_ratio)
        totals[CLIP_FRACTION] += share * (ratio != clipped)


@subroutine
def _categorical(
    logits: np.ndarray, choices: np.ndarray, legal: np.ndarray, sample: np.ndarray, slopes: np.ndarray
) -> tuple[float, float]:
    log_prob = entropy = 0.0
    start = 0
    for part in range(len(choices)):
        end, chosen = start + choices[part], start + np.int64(sample[part])
        largest, total, weighted = -math.inf, 0.0, 0.0
        for j in range(start, end):
            if legal[j] and logits[j] > largest:
                largest = logits[j]
        for j in range(start, end):
            logits[j] = logits[j] - largest if legal[j] else 0.0
            slopes[j] = math.exp(logits[j]) if legal[j] else 0.0
            total += slopes[j]
            weighted += slopes[j] * logits[j]
        log_total, mean_logit = math.log(total), weighted / total
        log_prob += logits[chosen] - log_total
        entropy += log_total - mean_logit
        for j in range(start, end):
            probability = slopes[j] / total
            slopes[j] = (j == chosen) - probability
            logits[j] = probability * (mean_logit - logits[j])
        start = end
    return log_prob, entropy


@subroutine
def _normal(outputs: np.ndarray, sample: np.ndarray, slopes: np.ndarray) -> tuple[float, float]:
    log_prob = entropy = 0.0
    size = len(sample)
    for j in range(size):
        log_std = outputs[size + j]
        inverse_std = math.exp(-log_std)
        z = (sample[j] - outputs[j]) * inverse_std
        log_prob -= 0.5 * z * z + log_std + _HALF_LOG_TWO_PI
        entropy += 0.5 + log_std + _HALF_LOG_TWO_PI
        slopes[j], slopes[size + j] = z * inverse_std, z * z - 1
        outputs[j], outputs[size + j] = 0.0, 1.0
    return log_prob, entropy


@subroutine
def _descend(weights: np.ndarray, gradient: np.ndarray, optimizer: Optimizer, loss: float) -> float:
    """What `Adam.step` does with a gradient. Returns its norm."""
    first, second, trainable, counts, rate, beta1, beta2, eps, weight_decay, max_grad_norm = optimizer
    for i in range(len(gradient)):
        gradient[i] *= trainable[i]
    # Four sums side by side, as each addition waits for the one before. The length is a multiple of 16.
    a = b = c = d = _ZERO
    for i in range(0, len(gradient), 4):
        a, b = a + gradient[i] * gradient[i], b + gradient[i + 1] * gradient[i + 1]
        c, d = c + gradient[i + 2] * gradient[i + 2], d + gradient[i + 3] * gradient[i + 3]
    norm = math.sqrt(a + b + c + d)
    if not math.isfinite(norm + loss):
        counts[1] += 1
        return norm

    counts[0] += 1
    root_correction = math.sqrt(1 - math.pow(beta2, np.float64(counts[0])))
    step_size = np.float32(rate * root_correction / (1 - math.pow(beta1, np.float64(counts[0]))))
    scale = np.float32(max_grad_norm / (norm + 1e-6) if norm + 1e-6 > max_grad_norm else 1.0)
    floor, kept = np.float32(eps * root_correction), np.float32(1 - rate * weight_decay)
    first_rate, second_rate = np.float32(1 - beta1), np.float32(1 - beta2)
    for i in range(len(weights)):
        slope = gradient[i] * scale
        mean = first[i] + first_rate * (slope - first[i])
        square = second[i] + second_rate * (slope * slope - second[i])
        # A dead unit's moments would decay into denormal numbers, on which many processors crawl.
        first[i] = mean if abs(mean) > _TINY else _ZERO
        second[i] = square if square > _TINY else _ZERO
        weights[i] = weights[i] * kept - step_size * mean / (math.sqrt(square) + floor)
    return norm


@kernel
def run_critic(model: Model, observations: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    for start in range(0, len(rows), CHUNK):
        chunk = rows[start : start + CHUNK]
        load_rows(observations, chunk, model.critic, model.activations)
        forward(model.weights, model.critic, model.relu, model.activations, len(chunk))
        for i in range(len(chunk)):
            values[start + i] = model.activations[-1, i * COLUMNS]
