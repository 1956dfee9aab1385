"""An MLP's forward and backward passes, over padded weights and a chunk of rows at a time.

A layer is stored as its transposed weight [inputs, columns], then its bias. Padding is zero and stays zero:
it neither adds to an output nor receives a gradient.
"""

import numpy as np

from trimtab.algorithms.fused.matmul import ROWS, multiply, multiply_add, view
from trimtab.functional.jit import subroutine

CHUNK = 64  # Rows at a time: few enough for their activations to stay in the processor's cache.
# A row of a network's table of layers is (offset, inputs, outputs padded to ROWS, outputs padded to COLUMNS).
INPUTS, WIDTH = 1, 3

_ZERO, _ONE = np.float32(0), np.float32(1)
# tanh(x) ≈ x P(x²) / Q(x²): a minimax fit on [-9, 9], with relative error 2e-8 before rounding.
_P1, _P2, _P3, _P4 = np.array([0.133839804, 0.0034989962, 2.06612646e-05, 1.34198249e-08], np.float32)
_Q1, _Q2, _Q3, _Q4 = np.array([0.467173019, 0.0258902068, 0.000329103858, 7.80473057e-07], np.float32)
_SATURATED = np.float32(9)


@subroutine
def load_rows(
    observations: np.ndarray, rows: np.ndarray, layers: np.ndarray, activations: np.ndarray
) -> None:
    inputs = view(activations[0], 0, (len(rows), observations.shape[1]), (layers[0, INPUTS], 1))
    for i in range(len(rows)):
        for j in range(observations.shape[1]):
            inputs[i, j] = observations[rows[i], j]


@subroutine
def forward(weights: np.ndarray, layers: np.ndarray, relu: bool, activations: np.ndarray, rows: int) -> None:
    """Run the `rows` inputs in `activations[0]` through the network. Its outputs land in the last row."""
    rows += -rows % ROWS
    for layer in range(len(layers)):
        offset, inputs, _, width = layers[layer]
        multiply(
            view(activations[layer], 0, (rows, inputs), (inputs, 1)),
            view(weights, offset, (inputs, width), (width, 1)),
            view(weights, offset + inputs * width, (rows, width), (0, 1)),
            view(activations[layer + 1], 0, (rows, width), (width, 1)),
        )
        if layer < len(layers) - 1:
            _activate(activations[layer + 1], rows * width, relu)


@subroutine
def _activate(values: np.ndarray, count: int, relu: bool) -> None:
    # Comparisons are written so that a NaN passes through.
    if relu:
        for i in range(count):
            values[i] = _ZERO if values[i] < _ZERO else values[i]
        return
    for i in range(count):
        x = _SATURATED if values[i] > _SATURATED else values[i]
        x = -_SATURATED if x < -_SATURATED else x
        s = x * x
        p = multiply_add(multiply_add(multiply_add(multiply_add(_P4, s, _P3), s, _P2), s, _P1), s, _ONE)
        q = multiply_add(multiply_add(multiply_add(multiply_add(_Q4, s, _Q3), s, _Q2), s, _Q1), s, _ONE)
        values[i] = x * p / q


@subroutine
def transpose(weights: np.ndarray, layers: np.ndarray, transposed: np.ndarray) -> None:
    """Copy the weights that `backward` reads, the other way round."""
    for layer in range(1, len(layers)):
        offset, inputs, outputs, width = layers[layer]
        source = view(weights, offset, (outputs, inputs), (1, width))
        target = view(transposed, offset, (outputs, inputs), (inputs, 1))
        for i in range(outputs):
            for j in range(inputs):
                target[i, j] = source[i, j]


@subroutine
def backward(
    transposed: np.ndarray,
    layers: np.ndarray,
    relu: bool,
    activations: np.ndarray,
    rows: int,
    deltas: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Add to `gradient`, given the loss's gradient by the outputs in `deltas[0]`.

    `deltas[1]` is scratch space, `deltas[2]` holds zeros and `deltas[3]` ones.
    """
    padded_rows = rows + -rows % ROWS
    delta, earlier, zeros, ones = deltas[0], deltas[1], deltas[2], deltas[3]
    for layer in range(len(layers) - 1, -1, -1):
        offset, inputs, outputs, width = layers[layer]
        seen = activations[layer]
        by_outputs = view(delta, 0, (rows, width), (width, 1))
        by_weight = view(gradient, offset, (inputs, width), (width, 1))
        multiply(view(seen, 0, (inputs, rows), (1, inputs)), by_outputs, by_weight, by_weight)
        # A bias is a weight whose input is 1. Every row of this product is the same, and lands in one place.
        by_bias = view(gradient, offset + inputs * width, (ROWS, width), (0, 1))
        multiply(view(ones, 0, (ROWS, rows), (0, 0)), by_outputs, by_bias, by_bias)
        if layer == 0:
            return
        multiply(
            view(delta, 0, (padded_rows, outputs), (width, 1)),
            view(transposed, offset, (outputs, inputs), (inputs, 1)),
            view(zeros, 0, (padded_rows, inputs), (0, 1)),
            view(earlier, 0, (padded_rows, inputs), (inputs, 1)),
        )
        for i in range(rows * inputs):
            y = seen[i]
            slope = (_ONE if y > _ZERO else _ZERO) if relu else multiply_add(-y, y, _ONE)
            earlier[i] *= slope
        delta, earlier = earlier, delta
