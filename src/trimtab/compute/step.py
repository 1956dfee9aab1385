"""A step is a function of tensors with static shapes, stated once and run eagerly or compiled."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trimtab.compute.cache import load_or_build
from trimtab.compute.checks import check_update, first_difference
from trimtab.compute.graph import Flat, Graph, Uncompilable
from trimtab.compute.optimizer import Adam
from trimtab.compute.state import tensors_of, undone
from trimtab.compute.watch import Watch
from trimtab.errors import TrimtabError, notify

Mode = Literal["auto", "on", "off"]
Tensors = dict[str, Tensor]
Function = Callable[[Any], Tensors]


class Compute:
    """Makes a run's steps, and records in `paths` how each one runs: "fused", "compiled" or "eager".

    The paths differ in their last bits, so one that is already recorded is binding unless `mode` is "off".
    """

    def __init__(
        self, mode: Mode, device: torch.device, *, checks: bool = True, paths: dict[str, str] | None = None
    ) -> None:
        self.mode = mode
        self.device = torch.device(device)
        self.checks = checks
        self.paths = dict(paths or {})
        self._reasons_given: set[str] = set()

    def step(
        self,
        name: str,
        function: Function,
        module: nn.Module,
        *,
        training: bool,
        eager_reason: str | None = None,
    ) -> "Step":
        """Wrap `function`, which reads, and may change in place, the tensors of `module`.

        A training step runs in train mode with gradients, any other in eval mode without. `eager_reason`
        says why compiling would not pay, and keeps "auto" from trying.
        """
        return Step(self, name, function, module, training, eager_reason)

    def allows_fused(self, name: str) -> bool:
        return self.mode != "off" and self.paths.get(name, "fused") == "fused"

    def fall_back(self, name: str, reason: str) -> None:
        """Record that a step runs eagerly and say why, or raise if it has to be compiled."""
        if self.mode == "on":
            raise TrimtabError(f'The {name} step cannot be compiled: {reason}. Use compile="auto" or "off".')
        if reason not in self._reasons_given:
            self._reasons_given.add(reason)
            notify(f"The {name} step runs eagerly, which is slower: {reason}.")
        self.paths[name] = "eager"


class Step:
    """Call it with the same keys, shapes and dtypes each time. The first call decides how it runs."""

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
        self.settle()
        self._run: Function = self._first_call

    def settle(self) -> None:
        """Take the module, as it is now, for how it was built."""
        self._modes, self._watch = _modes(self.module, self.training), Watch(self.module)

    def __call__(self, inputs: Tensors) -> Tensors:
        return self._run(inputs)

    @property
    def rewired(self) -> bool:
        """Whether the module has other layers or hooks than it was built with."""
        return self._watch.built.code_changed()

    def refresh(self) -> bool:
        """Call it once the user's code may have run. True if the module was touched: the choice is open."""
        if touched := self._watch.touched():
            self._modes, self._run = _modes(self.module, self.training), self._first_call
        return touched

    def reopen(self) -> None:
        """A setting has changed that a trace may have frozen: the next call chooses again how to run."""
        self._run = self._first_call
        self.compute.paths.pop(self.name, None)

    def rehearse(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        """The outputs of an eager call and the module's tensors after it, leaving no trace."""
        return self._rehearse(self._eager, inputs)

    def check(self, inputs: Tensors) -> None:
        """Name the parameters that this update cannot train, leaving no trace."""
        with undone(self.module):
            check_update(self.module, lambda: self._eager(_cloned(inputs)))

    def gives_way_to(self, fused: Function | None, inputs: Tensors) -> bool:
        """Before the first call: whether to use `fused`, a hand-written form, in this step's place."""
        compute, recorded = self.compute, self.compute.paths.get(self.name)
        touched = self._watch.built.changed()
        if fused is None and touched and recorded == "fused":
            recorded = None
            del compute.paths[self.name]
        if not compute.allows_fused(self.name) or (fused is None and recorded is None):
            return False
        if fused is None:
            raise TrimtabError(
                f"This run's {self.name} step was fused, and here it cannot be. To go on eagerly, with "
                'results that differ in their last bits, override with compile="off".'
            )
        if self.training and compute.checks:
            self.check(inputs)
        try:
            if recorded is None:
                self._compare(fused, inputs)
        except Uncompilable as error:
            compute.fall_back(self.name, str(error))
            return False
        compute.paths[self.name] = "fused"
        return True

    def _rehearse(self, run: Function, inputs: Tensors) -> tuple[Tensors, Tensors]:
        with undone(self.module):
            return _cloned(run(_cloned(inputs))), _cloned(tensors_of(self.module))

    def _eager(self, inputs: Tensors) -> Tensors:
        for attributes, mode in self._modes:
            attributes["training"] = mode
        with torch.set_grad_enabled(self.training):
            outputs = self.function(inputs)
        return {key: value.detach() if value.requires_grad else value for key, value in outputs.items()}

    def _first_call(self, inputs: Tensors) -> Tensors:
        if self.training and self.compute.checks:
            self.check(inputs)
        self._run = self._choose(inputs)
        return self._run(inputs)

    def _choose(self, inputs: Tensors) -> Function:
        self._watch.read = {}
        compute, recorded = self.compute, self.compute.paths.get(self.name)
        if compute.mode == "off" or recorded == "eager":
            compute.paths[self.name] = "eager"
            return self._eager
        if compute.mode == "auto" and self.eager_reason and recorded != "compiled":
            compute.fall_back(self.name, self.eager_reason)
            return self._eager
        # A fault in the function itself is raised here, as it is.
        with undone(self.module) as changed, self._watch.reading():
            output_keys = list(self._eager(_cloned(inputs)))
        if departure := self._watch.departure():
            compute.fall_back(self.name, departure)
            return self._eager
        try:
            if changed:
                raise Uncompilable(f"it changes {', '.join(changed)} in Python (keep such state in a buffer)")
            compiled = self._compile(inputs, output_keys)
            # A recorded path has passed this, and a tie that tips the other way must not stop a resume.
            if recorded != "compiled":
                self._compare(compiled, inputs)
        except Uncompilable as error:
            if recorded == "compiled":
                raise TrimtabError(
                    f"This run's {self.name} step was compiled, and here it cannot be: {error}. To go on "
                    'eagerly, with results that differ in their last bits, override with compile="off".'
                ) from error
            compute.fall_back(self.name, str(error))
            return self._eager
        compute.paths[self.name] = "compiled"
        return compiled

    def _compile(self, inputs: Tensors, output_keys: list[str]) -> Function:
        if self.compute.device.type != "cpu":
            raise Uncompilable(
                f"steps are compiled for the CPU only, and the device is {self.compute.device}"
            )

        def flat(tensors: list[Tensor]) -> list[Tensor]:
            return list(self._eager(type(inputs)(zip(inputs, tensors, strict=True))).values())

        try:
            with undone(self.module):
                graph = Graph(flat, list(_cloned(inputs).values()))
                library = load_or_build(graph, self.name)
        except Uncompilable:
            raise
        except Exception as error:
            raise Uncompilable(f"PyTorch could not compile it ({_summary(error)})") from error
        return self._watching(self._bind(library, graph.state, inputs, output_keys))

    def _bind(self, library: Flat, state: list[Tensor], example: Tensors, output_keys: list[str]) -> Function:
        layout = [(key, tensor.shape, tensor.dtype) for key, tensor in example.items()]

        def run(inputs: Tensors) -> Tensors:
            # The library trusts its arguments, and would read past the end of a smaller one.
            arguments = []
            for key, shape, dtype in layout:
                tensor = inputs[key]
                if tensor.shape != shape or tensor.dtype is not dtype:
                    raise TrimtabError(
                        f"Input '{key}' of the {self.name} step was {dtype} {list(shape)} and is now "
                        f"{tensor.dtype} {list(tensor.shape)}. Pad or convert it: a step's inputs are static."
                    )
                arguments.append(tensor.contiguous())
            return dict(zip(output_keys, library(arguments + state)))  # noqa: B905 (strict is slower)

        return run

    def _watching(self, compiled: Function) -> Function:
        """`compiled`, with a look at each call, as a learner may change a number between two updates."""
        places = [(vars(part), key) for (_, key), part in self._watch.read.items() if key in vars(part)]
        frozen = [(owner, key, owner[key]) for owner, key in places if not callable(owner[key])]

        def run(inputs: Tensors) -> Tensors:
            for owner, key, value in frozen:
                if owner[key] is not value:
                    if self.refresh():
                        return self(inputs)
                    self._run = self._watching(compiled)
            return compiled(inputs)

        return run if frozen else compiled

    def _compare(self, compiled: Function, inputs: Tensors) -> None:
        with undone(self.module):
            # Adam's first step is about ±learning_rate even for a gradient that is rounding noise.
            # With a floor under the second moment, it is proportional to the gradient.
            for part in self.module.modules():
                if isinstance(part, Adam):
                    part.second.clamp_(min=1e-6)
            before = _cloned(tensors_of(self.module))
            expected, expected_state = self.rehearse(inputs)
            try:
                actual, actual_state = self._rehearse(compiled, inputs)
            except RuntimeError as error:
                raise Uncompilable(f"its compiled form failed ({_summary(error)})") from error
        name = first_difference(expected, actual) or first_difference(expected_state, actual_state, before)
        if name:
            raise Uncompilable(f"its compiled form gives a different '{name}'")


def _modes(module: nn.Module, training: bool) -> list[tuple[dict[str, object], bool]]:
    """The flags that `module.train(training)` sets. Writing them directly is far quicker than that call."""
    before = [(part, part.training) for part in module.modules()]
    module.train(training)
    for part in module.modules():  # A frozen BatchNorm keeps its statistics too.
        if (parameters := list(part.parameters())) and not any(p.requires_grad for p in parameters):
            part.eval()
    modes = [(vars(part), part.training) for part, _ in before]
    for part, mode in before:
        part.training = mode
    return modes


def _cloned(tensors: Tensors) -> Tensors:
    return type(tensors)(
        (key, value.detach().clone(memory_format=torch.contiguous_format)) for key, value in tensors.items()
    )


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:160]}"
