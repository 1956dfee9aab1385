"""Calls and assignments on training environments, kept so that new environments can catch up."""

import copy
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from trimtab.errors import TrimtabError, did_you_mean, notify

Order = dict[str, Any]
"""`kind` ("call", "get" or "set"), `name`, `args`, `kwargs` and a `serial` number. To set, `args` has one
value for all environments or, with `each`, one for each of the run's. A journal adds `step`."""


def values_for(order: Order, indices: Iterable[int]) -> list[Any]:
    return [copy.deepcopy(order["args"][index if order["each"] else 0]) for index in indices]


def carry_out(order: Order, layers: list[Any], value: Any = None) -> Any:
    """On the outermost layer that has the name. Setting a new one would hide a misspelling."""
    name = order["name"]
    owner = next((layer for layer in layers if hasattr(layer, name)), None)
    if owner is None:
        raise no_attribute(name, layers)
    if order["kind"] == "set":
        return setattr(owner, name, value)
    if not callable(found := getattr(owner, name)):
        return found
    if order["kind"] == "get":
        raise TrimtabError(f"'{name}' is a method: use trainer.envs.call.")
    return found(*copy.deepcopy(order["args"]), **copy.deepcopy(order["kwargs"]))


def no_attribute(name: str, layers: list[Any]) -> TrimtabError:
    hint = did_you_mean(name, {known for layer in layers for known in dir(layer)})
    return TrimtabError(f"The environment has no attribute '{name}'.{hint}")


def repeat(owed: deque[Order], step: float, obey: Callable[[Order], Any]) -> None:
    """Take the orders that came at this step or before, and obey them again."""
    while owed and owed[0]["step"] <= step:
        order = owed.popleft()
        try:
            obey(order)
        except Exception as error:  # It may depend on an episode that is long over.
            notify(f"On restoring an environment, an earlier call of '{order['name']}' failed: {error!r}.")


def without_superseded(orders: list[Order], step: int) -> list[Order]:
    """Before this step, an assignment is of no account if another follows with no call between."""
    kept: list[Order] = []
    assigned: set[str] = set()
    for order in reversed(orders):
        if order["kind"] == "call":
            assigned.clear()
        elif order["name"] in assigned:
            continue
        elif order["step"] < step:
            assigned.add(order["name"])
        kept.append(order)
    return kept[::-1]
