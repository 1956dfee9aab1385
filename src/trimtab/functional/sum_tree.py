"""A binary tree over non-negative weights: proportional draws, minimum and maximum in logarithmic time."""

import numpy as np

from trimtab.functional.jit import kernel

_SUM, _MIN, _MAX = range(3)


class SumTree:
    """Slots start empty (weight 0). An empty slot is never found, and does not count in `minimum`.

    Parents are recomputed from their children, never adjusted by a difference. So rounding errors do not
    build up, and the weights alone determine every bit of the tree.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._first_leaf = 1 << (capacity - 1).bit_length()
        self._nodes = np.zeros((2 * self._first_leaf, 3))
        self._nodes[:, _MIN] = np.inf

    @property
    def weights(self) -> np.ndarray:
        """A view, to be read only."""
        return self._nodes[self._first_leaf : self._first_leaf + self.capacity, _SUM]

    @property
    def total(self) -> float:
        return float(self._nodes[1, _SUM])

    @property
    def minimum(self) -> float:
        return float(self._nodes[1, _MIN])

    @property
    def maximum(self) -> float:
        return float(self._nodes[1, _MAX])

    def set(self, slots: np.ndarray, weights: np.ndarray) -> None:
        """Give each slot (int64, below the capacity) its weight (float64). Of repeats, the last counts."""
        _set(self._nodes, slots, weights)

    def find(self, masses: np.ndarray) -> np.ndarray:
        """For each mass, the first slot whose running sum exceeds it; past the total, the last in use."""
        slots = np.empty(len(masses), np.int64)
        _find(self._nodes, masses, slots)
        return slots


@kernel
def _set(nodes: np.ndarray, slots: np.ndarray, weights: np.ndarray) -> None:
    for i in range(len(slots)):
        node = len(nodes) // 2 + slots[i]
        nodes[node, _SUM] = nodes[node, _MAX] = weights[i]
        nodes[node, _MIN] = weights[i] if weights[i] > 0 else np.inf
        while node > 1:
            node //= 2
            left, right = 2 * node, 2 * node + 1
            nodes[node, _SUM] = nodes[left, _SUM] + nodes[right, _SUM]
            nodes[node, _MIN] = min(nodes[left, _MIN], nodes[right, _MIN])
            nodes[node, _MAX] = max(nodes[left, _MAX], nodes[right, _MAX])


@kernel
def _find(nodes: np.ndarray, masses: np.ndarray, slots: np.ndarray) -> None:
    first_leaf = len(nodes) // 2
    for i in range(len(masses)):
        mass, node = masses[i], 1
        while node < first_leaf:
            node *= 2
            # Rounding can leave more mass than a subtree holds; it must not spill into an empty one.
            if mass >= nodes[node, _SUM] and nodes[node + 1, _SUM] > 0:
                mass -= nodes[node, _SUM]
                node += 1
        slots[i] = node - first_leaf
