"""Notices when the user touches a module in a way that eager code would see and a trace would not."""

import inspect
import operator
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from trimtab.compute.attributes import is_library, is_record, users_layers

_TENSORS = ("_parameters", "_buffers")
_CODE = ("_modules", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = every_module._global_forward_hooks, every_module._global_forward_pre_hooks


class Structure:
    """Which layers, hooks and tensors a module is made of, and which parameters are frozen."""

    def __init__(self, module: nn.Module) -> None:
        self._attributes = [vars(part) for part in module.modules()]
        self._code = [own[table] for own in self._attributes for table in _CODE] + list(_GLOBAL_HOOKS)
        self._tensors = [own[table] for own in self._attributes for table in _TENSORS]
        self._parameters = list(module.parameters())
        self._seen = self._look()

    def _look(self) -> tuple[list[Any], list[Any]]:
        code = [*chain.from_iterable(table.values() for table in self._code if table)]
        code += [own["forward"] for own in self._attributes if "forward" in own]
        code += [hook for p in self._parameters if p._backward_hooks for hook in p._backward_hooks.values()]
        tensors = [*chain.from_iterable(table.values() for table in self._tensors if table)]
        return code, tensors + [parameter.requires_grad for parameter in self._parameters]

    def changed(self) -> bool:
        return not all(map(_identical, self._look(), self._seen))

    def code_changed(self) -> bool:
        return not _identical(self._look()[0], self._seen[0])


class Watch:
    """Holds a module against how it was built, which is the same in a run that was resumed."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.built = self._latest = Structure(module)
        self._values = {
            (name, key): _outline(value, [])
            for name, part in users_layers(module).items()
            for key, value in vars(part).items()
            if key not in (*_TENSORS, *_CODE)
        }
        self.read: dict[tuple[str, str], nn.Module] = {}
        self._tensors: list[Tensor] = []

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Note the attributes and methods of users' layers that are read meanwhile."""
        names = {id(part): name for name, part in users_layers(self.module).items()}

        def spy(part: nn.Module, key: str) -> Any:
            if id(part) in names and key not in ("training", *_TENSORS, *_CODE) and key[:2] != "__":
                self.read[names[id(part)], key] = part
            return object.__getattribute__(part, key)

        nn.Module.__getattribute__ = spy  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            del nn.Module.__getattribute__

    def departure(self) -> str | None:
        """What has changed that a trace would freeze, if anything."""
        self._tensors = []
        for (name, key), part in self.read.items():
            outline = _outline(inspect.getattr_static(part, key, None), self._tensors)
            if self._values.setdefault((name, key), outline) != outline:
                return f"{name or type(part).__name__}.{key} has changed (keep such state in a buffer)"
        return "a layer or a hook has been added or replaced" if self.built.code_changed() else None

    def touched(self) -> bool:
        """Whether anything has changed since this was last asked."""
        tensors = self._tensors
        if self.read and (self.departure() or not _identical(tensors, self._tensors)):
            self.read = {}
        elif not self._latest.changed():
            return False
        self._latest = Structure(self.module)
        return True


def _identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _outline(value: Any, tensors: list[Tensor], depth: int = 5) -> Any:
    """Equal for as long as code that reads the value computes the same. Tensors go into `tensors`."""

    def each(values: Any) -> list[Any]:
        return [_outline(item, tensors, depth - 1) for item in islice(values, 10_000)]

    if value is None or isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, Tensor):
        tensors.append(value)
        return None
    if isinstance(value, np.ndarray):
        return value.shape, zlib.crc32(value.tobytes())
    if not depth:
        return None
    if isinstance(value, dict):
        return len(value), each(chain.from_iterable(value.items()))
    if isinstance(value, list | tuple | deque | set):
        return len(value), each(value)
    if isinstance(value, property) or inspect.ismethod(value):
        return each([getattr(value, "fget", None) or getattr(value, "__func__", None)])
    if inspect.isfunction(value) and not is_library(value.__module__):
        return value.__code__, each(_surroundings(value))
    if is_record(value) and not (isinstance(value, nn.Module) or inspect.ismodule(value)):
        return type(value), each([vars(value)])
    return id(value)


def _surroundings(function: Any) -> Iterator[Any]:
    """The closure and the globals that a function names, and what it names in users' modules and classes."""
    codes = [function.__code__]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    names = [name for code in codes for name in code.co_names]
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # Not assigned yet.
            continue
    for value in values:
        yield value
        home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
        if (inspect.ismodule(value) or inspect.isclass(value)) and not is_library(home):
            yield [vars(value)[name] for name in names if name in vars(value)]
