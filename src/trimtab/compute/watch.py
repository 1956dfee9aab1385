"""Notices when the user touches a module in a way that eager code would see and a trace would not."""

import functools
import inspect
import operator
import types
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
_WRAPPERS = property, staticmethod, classmethod, functools.partial, types.MethodType
_WRAPPED = "fget", "__func__", "__self__", "func", "args", "keywords"
_GLOBAL_HOOKS = every_module._global_forward_hooks, every_module._global_forward_pre_hooks


class Structure:
    """Which layers, hooks and tensors a module is made of, and which parameters are frozen."""

    def __init__(self, module: nn.Module) -> None:
        self._attributes = [vars(part) for part in module.modules()]
        self._code = [own[table] for own in self._attributes for table in _CODE] + list(_GLOBAL_HOOKS)
        self._tensors = [own[table] for own in self._attributes for table in _TENSORS]
        self._parameters = list(module.parameters())
        # Such as Normalize's clip. Users' layers are watched more closely.
        ours = [
            vars(part) for part in module.modules() if type(part).__module__ == "trimtab.policies.transforms"
        ]
        self._numbers = [(own, key) for own in ours for key in own if type(own[key]) in (int, float)]
        self._seen = self._look()
        self.hooks = [code for code in self._seen[0] if not isinstance(code, nn.Module)]

    def _look(self) -> tuple[list[Any], list[Any]]:
        code = [*chain.from_iterable(table.values() for table in self._code if table)]
        code += [own["forward"] for own in self._attributes if "forward" in own]
        code += [hook for p in self._parameters if p._backward_hooks for hook in p._backward_hooks.values()]
        tensors = [*chain.from_iterable(table.values() for table in self._tensors if table)]
        tensors += [own[key] for own, key in self._numbers]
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
            (name, key): _outline(_attribute(part, key), [])
            for name, part in users_layers(module).items()
            for key in vars(part)
            if key not in (*_TENSORS, *_CODE)
        }
        self._hooks = self.built.hooks and _outline(self.built.hooks, [])
        self.tracing = False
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
        self.tracing = bool(self.read or self._hooks)

    def departure(self) -> str | None:
        """What has changed that a trace would freeze, if anything."""
        self._tensors = []
        for (name, key), part in self.read.items():
            outline = _outline(_attribute(part, key), self._tensors)
            if self._values.setdefault((name, key), outline) != outline:
                return f"{name or type(part).__name__}.{key} has changed (keep such state in a buffer)"
        if self._hooks and _outline(self.built.hooks, self._tensors) != self._hooks:
            return "a value that a hook reads has changed (keep such state in a buffer)"
        return "a layer or a hook has been added or replaced" if self.built.code_changed() else None

    def touched(self) -> bool:
        """Whether anything has changed since this was last asked."""
        tensors = self._tensors
        if self.tracing and (self.departure() or not _identical(tensors, self._tensors)):
            self.read, self.tracing = {}, False
        elif not self._latest.changed():
            return False
        self._latest = Structure(self.module)
        return True


def _identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _outline(value: Any, tensors: list[Tensor], depth: int = 6, seen: set[int] | None = None) -> Any:
    """Equal for as long as code that reads the value computes the same. Tensors go into `tensors`."""
    seen = set() if seen is None else seen

    def each(values: Any, step: int = 1) -> list[Any]:
        return [_outline(item, tensors, depth - step, seen) for item in islice(values, 10_000)]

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
    if isinstance(value, nn.Module) or inspect.ismodule(value) or id(value) in seen:
        return id(value)
    seen.add(id(value))
    if isinstance(value, _WRAPPERS):
        return each((getattr(value, name, None) for name in _WRAPPED), 0)
    if inspect.isfunction(value) and not is_library(value.__module__):
        return value.__code__, each(_surroundings(value))
    if inspect.isclass(value) and not issubclass(value, nn.Module):
        own = (vars(kind) for kind in value.__mro__ if not is_library(kind.__module__))
        return value, each(
            item for table in own for key, item in table.items() if key[:2] != "__" or key == "__call__"
        )
    if is_record(value) or (hasattr(value, "__slots__") and not is_library(type(value).__module__)):
        slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
        return each(
            [type(value), getattr(value, "__dict__", None), [getattr(value, name, None) for name in slots]], 0
        )
    return id(value)


def _attribute(part: nn.Module, key: str) -> list[Any]:
    """Also what it overrides, which `super()` reaches."""
    return [table[key] for table in map(vars, (part, *type(part).__mro__)) if key in table]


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
