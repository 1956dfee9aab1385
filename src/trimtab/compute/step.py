"""A step is a function of tensors with static shapes, stated once and run eagerly or compiled."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trimtab.compute.checks import check_update, first_difference, movements
from trimtab.compute.cpu.cache import has_compiler
from trimtab.compute.cpu.memory import Uncompilable
from trimtab.compute.cpu.program import Loop, Program
from trimtab.compute.cuda import Graph
from trimtab.compute.optimizer import Adam
from trimtab.compute.scope import give_back_memory, in_step
from trimtab.compute.state import tensors_of, undone
from trimtab.compute.watch import Watch
from trimtab.devices import Column, Tensors, put, put_all
from trimtab.errors import TrimtabError, notify
from trimtab.peers import present
from trimtab.waiting import waiting

Mode = Literal["auto", "on", "off"]
Function = Callable[[Any], Tensors]
COMPILED = Program, Graph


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

    def step(self, name: str, function: Function, module: nn.Module, *, training: bool) -> "Step":
        """Wrap `function`, which reads, and may change in place, the tensors of `module`.

        A training step runs in train mode with gradients, any other in eval mode without.
        """
        return Step(self, name, function, module, training)

    def allows_fused(self, name: str) -> bool:
        """Kernels serve where there is no compiler, and in the runs that began with them."""
        return (
            self.mode != "off"
            and self.device.type == "cpu"
            and present().count == 1
            and (self.paths[name] == "fused" if name in self.paths else not has_compiler())
        )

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
        self, compute: Compute, name: str, function: Function, module: nn.Module, training: bool
    ) -> None:
        self.compute, self.name, self.function, self.module = compute, name, function, module
        self.training = training
        self.settle()

    def settle(self) -> None:
        """Take the module, as it is now, for how it was built."""
        self._modes, self._watch = _modes(self.module, self.training), Watch(self.module)
        self._run: Function | None = None
        self._frozen: list[tuple[dict[str, Any], str, Any]] = []

    def __call__(self, inputs: Tensors) -> Tensors:
        run = self._run
        if isinstance(run, COMPILED) and not run.follows():
            run = self._run = None
        return (self.chosen(lambda: inputs) if run is None or self._frozen else run)(inputs)

    def chosen(self, example: Callable[[], Tensors]) -> Function:
        """What runs the step now. A learner may have changed a number since the last call."""
        if self._frozen and any(owner[key] is not value for owner, key, value in self._frozen):
            self.refresh()
            self._note_frozen()
        if self._run is None:
            inputs = example()
            if self.training and self.compute.checks:
                self.check(inputs)
            with waiting():
                self._run = self._choose(inputs)
            self._note_frozen()
            give_back_memory()
        return self._run

    def _note_frozen(self) -> None:
        places = [(vars(part), key) for (_, key), part in self._watch.read.items() if key in vars(part)]
        self._frozen = [(owner, key, owner[key]) for owner, key in places if not callable(owner[key])]

    def repeat(self, fixed: Tensors, rows: Tensors, into: Tensors) -> "Repeated":
        """The step for a range of t: on `fixed` and row t of `rows`, with its results in row t of `into`.

        Results that `into` has no room for are added to it.
        """
        self._follow()
        return Repeated(self, fixed, rows, into)

    def _follow(self) -> None:
        if isinstance(self._run, COMPILED) and not self._run.follows(thoroughly=True):
            self._run = None

    def over(self, fixed: Tensors, /, **rows: Tensor) -> Tensors:
        """The results of a step for each row, stacked."""
        repeated = self.repeat(fixed, rows, {})
        repeated(0, repeated.length)
        return repeated.into

    @property
    def watches(self) -> bool:
        """Whether it holds values of users' layers, which may change while the structure does not."""
        return self._watch.tracing

    @property
    def decided(self) -> bool:
        return self._run is not None

    @property
    def rewired(self) -> bool:
        """Whether the module has other layers or hooks than it was built with."""
        return self._watch.built.code_changed()

    def refresh(self) -> bool:
        """Call it once the user's code may have run. True if the module was touched: the choice is open."""
        self._follow()
        if touched := self._watch.touched():
            self._modes, self._run = _modes(self.module, self.training), None
        return touched

    def reopen(self) -> None:
        """A setting has changed that a trace may have frozen: the next call chooses again how to run."""
        self._run = None
        self.compute.paths.pop(self.name, None)

    def rehearse(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        """The outputs of an eager call and the module's tensors after it, leaving no trace."""
        give_back_memory()
        with undone(self.module):
            outputs = _cloned(self._eager(_cloned(inputs)))
            give_back_memory()
            return outputs, _cloned(tensors_of(self.module))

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

    def _eager(self, inputs: Tensors) -> Tensors:
        for attributes, mode in self._modes:
            attributes["training"] = mode
        token = in_step.set(True)
        try:
            with torch.set_grad_enabled(self.training):
                outputs = self.function(inputs)
        finally:
            in_step.reset(token)
        return {key: value.detach() if value.requires_grad else value for key, value in outputs.items()}

    def _choose(self, inputs: Tensors) -> Function:
        self._watch.read, self._watch.tracing = {}, False
        compute, recorded = self.compute, self.compute.paths.get(self.name)
        if compute.mode == "off" or recorded == "eager":
            compute.paths[self.name] = "eager"
            return self._eager
        # A fault in the function itself is raised here, as it is.
        with undone(self.module) as changed, self._watch.reading():
            self._eager(_cloned(inputs))
        if departure := self._watch.departure():
            self._watch.read, self._watch.tracing = {}, False
            compute.fall_back(self.name, departure)
            return self._eager
        try:
            if changed:
                raise Uncompilable(f"it changes {', '.join(changed)} in Python (keep such state in a buffer)")
            compiled = self._compile(inputs)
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

    def _compile(self, inputs: Tensors) -> Function:
        device = self.compute.device
        if device.type != "cpu" and self.training and present().count > 1:
            raise Uncompilable("a graph would leave out the exchange with the other learners")
        try:
            with undone(self.module):
                if device.type == "cpu":
                    return Program(self.name, self._eager, _cloned(inputs))
                return Graph(self.name, self._eager, _cloned(inputs), device)
        except (RuntimeError, NotImplementedError) as error:
            raise Uncompilable(f"it could not be traced ({_summary(error)})") from error

    def _compare(self, compiled: Function, inputs: Tensors) -> None:
        with undone(self.module):
            # Adam's first step is about ±learning_rate even for a gradient that is rounding noise.
            # With a floor under the second moment, it is proportional to the gradient.
            for part in self.module.modules():
                if isinstance(part, Adam):
                    part.second.clamp_(min=1e-6)
            expected, expected_state = self.rehearse(inputs)
            moved = movements(expected_state, tensors_of(self.module))
            give_back_memory()
            try:
                actual = compiled(_cloned(inputs))
            except RuntimeError as error:
                raise Uncompilable(f"its compiled form failed ({_summary(error)})") from error
            state = tensors_of(self.module)
            name = first_difference(expected, actual) or first_difference(expected_state, state, moved)
        if name:
            raise Uncompilable(f"its compiled form gives a different '{name}'")


class Repeated:
    """Call it with a range of rows. Compiled for the CPU, it does not return to Python between them."""

    def __init__(self, step: Step, fixed: Tensors, rows: Tensors, into: Tensors) -> None:
        self.step, self.fixed, self.rows, self.into = step, fixed, rows, into
        self.length = min(tensor.shape[0] for tensor in (*rows.values(), *into.values()))
        self._run: Any = self  # As `step._run` never is.
        self._loop: Loop | None = None

    def loop(self, t: int) -> Loop | None:
        """Its compiled form, if it has one. Row t may serve as the example to compile it on."""
        step = self.step
        if (
            (loop := self._loop)
            and (loop.program.has_loose_parameters or step._watch.tracing)
            and loop.outdated
        ):
            step._run, self._run = step._run if loop.program.follows() else None, self
        if step._run is not self._run or step._frozen:
            run = step.chosen(lambda: self._inputs(t))
            if run is not self._run:
                self._run, self._loop = run, None
                if isinstance(run, Program):
                    into = {key: self._room(key, *layout) for key, layout in run.outputs.items()}
                    self._loop = Loop(run, self.fixed, self.rows, into, self.length)
        return self._loop

    def __call__(self, start: int, stop: int) -> None:
        if start < stop and (loop := self.loop(start)):
            return loop(start, stop)
        for t in range(start, stop):
            if isinstance(self._run, Graph):  # It keeps its own copy of `fixed`, which may be large.
                row = {key: rows[t] for key, rows in self.rows.items()}
                results = self._run.replay(self.fixed | row if t == start else row)
            else:
                results = self._run(self._inputs(t))
            for key, result in results.items():
                room = self._room(key, result.shape, result.dtype)
                room[t] = result.to(room.device)

    def _room(self, key: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        if key not in self.into:
            self.into[key] = torch.empty((self.length, *shape), dtype=dtype, device=self.step.compute.device)
        return self.into[key]

    def _inputs(self, t: int) -> Tensors:
        # Copies, as the last bit of a BLAS product can depend on where its operands lie in memory.
        device = self.step.compute.device
        row = {key: put(rows[t], device).clone() for key, rows in self.rows.items()}
        return type(self.fixed)(put_all(self.fixed, device) | row)


def tensors_over(columns: dict[str, Column]) -> Tensors:
    return {
        name: each if isinstance(each, Tensor) else torch.from_numpy(each) for name, each in columns.items()
    }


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
    return (type(tensors) if isinstance(tensors, dict) else dict)(
        (key, value.detach().clone(memory_format=torch.contiguous_format)) for key, value in tensors.items()
    )


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:160]}"
