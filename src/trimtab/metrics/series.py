"""The values logged under one key, kept as a summary of bounded size."""

import math
from collections import deque
from collections.abc import Callable
from functools import reduce as fold
from numbers import Integral
from operator import add
from typing import Any, NamedTuple

import numpy as np

from trimtab.errors import TrimtabError, did_you_mean

MAX_WINDOW = 100_000

# Unlike the built-in min and max, these never hide a NaN.
_COMBINE: dict[str, Callable[[float, float], float]] = {
    "mean": add,
    "sum": add,
    "lifetime_sum": add,
    "throughput": add,
    "min": lambda old, new: new if new < old or new != new else old,
    "max": lambda old, new: new if new > old or new != new else old,
    "last": lambda old, new: new,
}
REDUCTIONS = (*_COMBINE, "ema", "percentiles")


class Rule(NamedTuple):
    """How a key's values become a result."""

    reduce: str
    window: int | None
    ema_weight: float
    percentiles: tuple[float, ...]

    def checked(self, key: str) -> "Rule":
        """This rule in plain numbers, or an error that says what is wrong with it."""
        reduce, window, weight, percentiles = self
        if reduce not in REDUCTIONS:
            problem = f"reduce={reduce!r} is not one of {', '.join(REDUCTIONS)}."
            problem += did_you_mean(str(reduce), REDUCTIONS)
        elif window is not None and reduce in ("ema", "lifetime_sum", "throughput"):
            problem = f"reduce={reduce!r} takes no window."
        elif window is not None and not (isinstance(window, Integral) and 1 <= int(window) <= MAX_WINDOW):
            problem = f"window must be a whole number from 1 to {MAX_WINDOW:,}, not {window!r}."
        elif not 0 < weight <= 1:
            problem = f"ema_weight must be above 0 and at most 1, not {weight!r}."
        elif not percentiles or not all(0 <= rank <= 100 for rank in percentiles):
            problem = f"percentiles must lie between 0 and 100, not {percentiles!r}."
        else:
            return Rule(reduce, window and int(window), float(weight), tuple(map(float, percentiles)))
        raise TrimtabError(f"Cannot log '{key}': {problem}")


class Series:
    """Values wait in `pending`, then join the summary one by one in the order logged.

    So no result depends on when they joined it: a peek or a save changes nothing, to the last bit.
    """

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.pending: list[Any] = []  # Numbers, and tensors not yet fetched from their device.
        self.count = 0
        self.value: float = 0  # The running total, extreme, last value or EMA.
        self.first: float = 0  # Where an EMA started, which merging needs.
        self.keeps_values = rule.window is not None or rule.reduce == "percentiles"
        self.values: deque[float] = deque(maxlen=rule.window or MAX_WINDOW)

    def settle(self) -> None:
        """Move the pending values into the summary."""
        new: list[float] = []
        for item in self.pending:
            if isinstance(item, float | int):
                new.append(item)
            else:
                new.extend(item.tolist())
        self.pending.clear()
        if not new:
            return
        if self.keeps_values:
            self.values.extend(new)
        elif self.count:
            self.value = fold(self._combine(), new, self.value)
        else:
            self.first, self.value = new[0], fold(self._combine(), new)
        self.count += len(new)

    def merge(self, other: "Series") -> None:
        """Go on as if the other's values had been logged here."""
        self.settle()
        if not other.count:
            return
        if self.keeps_values:
            self.values.extend(other.values)
        elif not self.count:
            self.first, self.value = other.first, other.value
        elif self.rule.reduce == "ema":
            # The other EMA started from its own first value; swap what is left of that start for ours.
            self.value = other.value + (1 - self.rule.ema_weight) ** other.count * (self.value - other.first)
        else:
            self.value = self._combine()(self.value, other.value)
        self.count += other.count

    def results(self, key: str, seconds: float) -> dict[str, float]:
        """This key's entries in a row that covers `seconds`: none, one, or one per percentile."""
        self.settle()
        if not self.count:
            return {}
        if self.rule.reduce == "percentiles":
            ranks = self.rule.percentiles
            with np.errstate(invalid="ignore"):
                points = np.percentile(np.array(self.values, float), ranks).tolist()
            return {f"{key}/p{rank:g}": point for rank, point in zip(ranks, points, strict=True)}
        value, count = self.value, self.count
        if self.keeps_values:
            value, count = fold(self._combine(), self.values), len(self.values)
        if self.rule.reduce == "throughput":
            return {key: value / seconds if seconds else math.nan}
        return {key: value / count if self.rule.reduce == "mean" else value}

    def end_iteration(self) -> None:
        if self.rule.window is None and self.rule.reduce not in ("ema", "lifetime_sum"):
            self.count = self.value = self.first = 0
            self.values.clear()

    def state_dict(self) -> dict[str, Any]:
        self.settle()
        rule = self.rule._asdict() | {"percentiles": list(self.rule.percentiles)}
        return rule | {
            "count": self.count,
            "value": self.value,
            "first": self.first,
            "values": [*self.values],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Series":
        series = cls(Rule(state["reduce"], state["window"], state["ema_weight"], tuple(state["percentiles"])))
        series.count, series.value, series.first = state["count"], state["value"], state["first"]
        series.values.extend(state["values"])
        return series

    def _combine(self) -> Callable[[float, float], float]:
        weight = self.rule.ema_weight
        return _COMBINE.get(self.rule.reduce, lambda old, new: (1 - weight) * old + weight * new)
