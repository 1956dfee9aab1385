"""Checks on a step: that an update can train every parameter, and that two of its forms agree."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from trimtab.compute.attributes import hidden_parameters
from trimtab.compute.optimizer import Adam
from trimtab.errors import TrimtabError


def check_update(module: nn.Module, update: Callable[[], object]) -> None:
    """Run one eager update and name the parameters that it cannot train. The caller undoes the update."""
    optimizers = [part for part in module.modules() if isinstance(part, Adam)]
    trainable: dict[Tensor, str] = {p: name for name, p in module.named_parameters() if p.requires_grad}
    owned = {parameter for optimizer in optimizers for parameter in optimizer.trained}
    _refuse(
        [name for parameter, name in trainable.items() if parameter not in owned],
        "No optimiser trains these parameters",
        "Create them before the optimiser is built, or freeze them with requires_grad_(False).",
    )

    _refuse(
        hidden_parameters(module),
        "These parameters are not registered with their module, so they would never learn",
        "Hold layers in an nn.ModuleList or nn.ModuleDict, or freeze them with requires_grad_(False).",
    )

    before = {parameter: parameter.detach().clone() for parameter in owned}
    for optimizer in optimizers:
        optimizer.witnessed = []
    update()

    unreached, stuck = [], []
    # An optimiser that took no step here belongs to another update of the same module.
    for optimizer in optimizers:
        steps, optimizer.witnessed = optimizer.witnessed, None
        if not steps:
            continue
        for index, (parameter, span) in enumerate(zip(optimizer.trained, optimizer.spans, strict=True)):
            name = trainable.get(parameter, optimizer.names[index])
            if not any(step.reached[index] for step in steps):
                unreached.append(name)
            # Judged by the optimiser's own result, so a step too small for the dtype is no alarm.
            elif any(step.moved[span].any() for step in steps) and torch.equal(parameter, before[parameter]):
                stuck.append(name)
    _refuse(
        unreached,
        "No loss's gradient reaches these parameters, so they would never learn",
        "Look for a detach(), a no_grad() or an unused layer, or freeze them with requires_grad_(False).",
    )
    _refuse(
        stuck,
        "These parameters did not move, although their gradient and learning rate are not zero",
        "Give each to one optimiser only, and do not replace, convert or overwrite it afterwards.",
    )


def _refuse(names: list[str], problem: str, way_out: str) -> None:
    if names:
        raise TrimtabError(f"{problem}: {', '.join(names)}. {way_out}")


def _norm(values: Tensor, counted: Tensor) -> Tensor:
    return (values if counted.all() else values.where(counted, 0)).norm()


def movements(after: dict[str, Tensor], before: dict[str, Tensor]) -> dict[str, Tensor]:
    floats = {name: tensor for name, tensor in after.items() if tensor.is_floating_point()}
    return {name: _norm(tensor - before[name].detach(), tensor.isfinite()) for name, tensor in floats.items()}


def first_difference(
    expected: dict[str, Tensor], actual: dict[str, Tensor], moved: dict[str, Tensor] | None = None
) -> str | None:
    """The first name whose tensors differ by more than rounding explains.

    State is judged against how far it `moved`, since one update barely changes a weight.
    """
    for name, wanted in expected.items():
        got = actual[name].detach()
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return name
        if not wanted.is_floating_point():
            agree = (got != wanted).sum() <= wanted.numel() // 20  # Rounding can tip a tie in an argmax.
        else:
            finite = wanted.isfinite()
            size = _norm(wanted, finite)
            allowed = 1e-3 * size + 1e-4
            if moved is not None:
                allowed = 2e-2 * moved[name] + 1e-6 * size + 1e-7
            agree = (got.isfinite() == finite).all() & (_norm(got - wanted, finite) <= allowed)
        if not agree:
            return name
    return None
