"""A step is a function of tensors with static shapes, stated once and run eagerly or compiled."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from trimtab.compute.checks import check_update
from trimtab.compute.state import tensors_of, undone

Mode = Literal["auto", "on", "off"]
Tensors = dict[str, Tensor]
Function = Callable[[Tensors], Tensors]


class Compute:
    """Makes a run's steps, and records in `paths` how each one runs: "fused", "compiled" or "eager"."""

    def __init__(
        self, mode: Mode, device: torch.device, *, checks: bool = True, paths: dict[str, str] | None = None
    ) -> None:
        self.mode = mode
        self.device = torch.device(device)
        self.checks = checks
        self.paths = dict(paths or {})

    def step(
        self,
        name: str,
        function: Function,
        module: nn.Module,
        *,
        training: bool,
        eager_reason: str | None = None,
    ) -> "Step":
        return Step(self, name, function, module, training, eager_reason)


class Step:
    def __init__(
        self,
        compute: Compute,
        name: str,
        function: Function,
        module: nn.Module,
        training: bool,
        eager_reason: str | None,
    ) -> None:
        self.compute, self.name, self.function, self.module = compute, name, function, module
        self.training, self.eager_reason = training, eager_reason
        self._run: Function = self._first_call
        self._modes = _modes(module, training)

    def __call__(self, inputs: Tensors) -> Tensors:
        return self._run(inputs)

    def rehearse(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        """The outputs of an eager call and the module's tensors after it, leaving no trace."""
        with undone(self.module, self.compute.device):
            return _cloned(self._eager(_cloned(inputs))), _cloned(tensors_of(self.module))

    def check(self, inputs: Tensors) -> None:
        """Name the parameters that this update cannot train, leaving no trace."""
        with undone(self.module, self.compute.device):
            check_update(self.module, lambda: self._eager(_cloned(inputs)))

    def _first_call(self, inputs: Tensors) -> Tensors:
        if self.training and self.compute.checks:
            self.check(inputs)
        self.compute.paths[self.name] = "eager"
        self._run = self._eager
        return self._run(inputs)

    def _eager(self, inputs: Tensors) -> Tensors:
        for attributes, mode in self._modes:
            attributes["training"] = mode
        with torch.set_grad_enabled(self.training):
            outputs = self.function(inputs)
        return {key: value.detach() if value.requires_grad else value for key, value in outputs.items()}


def _modes(module: nn.Module, training: bool) -> list[tuple[dict[str, object], bool]]:
    """The flags that `module.train(training)` sets. Writing them directly is far quicker than that call."""
    before = [(part, part.training) for part in module.modules()]
    module.train(training)
    modes = [(vars(part), part.training) for part, _ in before]
    for part, mode in before:
        part.training = mode
    return modes


def _cloned(tensors: Tensors) -> Tensors:
    return {key: value.detach().clone() for key, value in tensors.items()}
