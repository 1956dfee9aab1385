"""What users' modules keep outside `state_dict`: numbers, arrays and tensors in plain attributes."""

import argparse
import io
import random
import sys
import types
import zlib
from collections import deque
from collections.abc import Iterator, Sized
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import Tensor, nn

from trimtab.devices import CPU, put

_LIBRARIES = {"torch", "numpy", "gymnasium", "trimtab", *sys.stdlib_module_names}
_BOOKKEEPING = set(vars(nn.Module()))
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "deque": deque}
_DEPTH = 8


def is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def is_record(value: Any) -> bool:
    """Whether it is an object of the user's, whose state is its attributes."""
    if isinstance(value, types.SimpleNamespace | argparse.Namespace | RunningMeanStd):
        return True
    ours = any(kind.__module__.startswith("trimtab.") for kind in type(value).__mro__)
    return isinstance(getattr(value, "__dict__", None), dict) and not (
        ours or is_library(type(value).__module__)
    )


def users_layers(module: nn.Module) -> dict[str, nn.Module]:
    """The modules that may have attributes which trimtab does not know of."""
    return {
        name: part
        for name, part in module.named_modules()
        if type(part) not in (nn.Linear, nn.Sequential, nn.ModuleList, nn.Tanh, nn.ReLU, nn.Identity)
        and not type(part).__module__.startswith("trimtab.")
    }


def _slots(module: nn.Module) -> Iterator[tuple[str, Any, Any, Any]]:
    """(place, owner, key, value) for each attribute, and for what is in those that are not plain data."""
    seen = {id(part) for part in (*module.modules(), *module.parameters())}

    def walk(place: str, owner: Any, keys: Any, depth: int) -> Iterator[tuple[str, Any, Any, Any]]:
        for key in keys:
            value = owner[key]
            if id(value) in seen or not isinstance(key, str | int):
                continue
            yield place, owner, key, value
            if depth and not _is_data(value) and _generator_state(value) is None:
                seen.add(id(value))
                inner = vars(value) if isinstance(value, nn.Module) or is_record(value) else value
                if isinstance(inner, dict | list | tuple):
                    names = list(inner) if isinstance(inner, dict) else range(min(len(inner), 1000))
                    yield from walk(f"{place}.{key}", inner, names, depth - 1)

    for name, part in users_layers(module).items():
        skipped = _BOOKKEEPING | getattr(part, "_transient", set()) | {"_transient"}
        yield from walk(name, vars(part), [key for key in vars(part) if key not in skipped], _DEPTH)
        yield from walk(f"{name}._buffers", part._buffers, sorted(part._non_persistent_buffers_set), 0)


def held_by(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each object, container and tensor in the plain attributes of users' layers, however deep, by name."""
    waiting = [(f"{place}.{key}".lstrip("."), value) for place, _, key, value in _slots(module)]
    for name, value in waiting:
        if not isinstance(value, bool | int | float | str | nn.Module | None):
            yield name, value
        if isinstance(value, dict | list | tuple | deque) and len(value) <= 1000 and _is_data(value):
            waiting += (
                (f"{name}.{k}", v)
                for k, v in (value.items() if isinstance(value, dict) else enumerate(value))
            )


def attributes_of(module: nn.Module) -> dict[str, dict[Any, Any]]:
    """The plain attributes of users' layers, as arrays and JSON values."""
    found: dict[str, dict[Any, Any]] = {}
    for place, _, key, value in _slots(module):
        state = value if _is_data(value) else _generator_state(value)
        if state is not None or value is None:
            found.setdefault(place, {})[key] = pack(state)
    return found


def load_attributes(module: nn.Module, stored: dict[str, dict[Any, Any]]) -> None:
    """In place wherever that can be, since compiled steps hold on to tensors."""
    owners = {name: vars(part) for name, part in users_layers(module).items()}
    owners |= {place: owner for place, owner, _, _ in _slots(module)}
    for place in stored.keys() & owners.keys():
        owner = owners[place]
        for key, packed in stored[place].items():
            present = key in owner if isinstance(owner, dict) else key < len(owner)
            old = owner[key] if present else None
            if _generator_state(old) is not None:
                _set_generator(old, unpack(packed, None))
                continue
            new = unpack(packed, old)
            if isinstance(owner, dict) or (present and isinstance(owner, list)):
                owner[key] = new


def hidden_parameters(module: nn.Module) -> list[str]:
    """Trainable parameters that `parameters()` misses, as in a plain list of layers."""
    return [
        f"{place}.{key}".replace("._parameters", "").replace("._modules", "")
        for place, _, key, value in _slots(module)
        if isinstance(value, nn.Parameter) and value.requires_grad
    ]


def opaque_state(module: nn.Module) -> dict[str, Any]:
    """For each attribute that `attributes_of` leaves out, a mark that differs once it has changed."""
    return {
        f"{place}.{key}".lstrip("."): _mark(value)
        for place, _, key, value in _slots(module)
        if not (_is_data(value) or isinstance(value, Tensor | np.ndarray) or callable(value))
        and _generator_state(value) is None
    }


def _mark(value: Any) -> Any:
    if isinstance(value, Iterator):
        return object()
    walked = (
        is_record(value) or isinstance(value, list | tuple) or type(value).__module__.startswith("trimtab.")
    )
    if not (walked or (isinstance(value, dict) and all(isinstance(key, str | int) for key in value))):
        with suppress(Exception):  # Files, locks and the like are no state to save.
            pickler = cloudpickle.Pickler(stream := io.BytesIO())
            pickler.fast = True  # So that the bytes depend on values alone.
            pickler.dump(value)
            return zlib.crc32(stream.getbuffer())
    return id(value), len(value) if isinstance(value, Sized) else None


def _is_data(value: Any, depth: int = _DEPTH) -> bool:
    if isinstance(value, Tensor):
        storable = value.layout is torch.strided and value.dtype is not torch.bfloat16
        # A parameter inside a container is looked at alone, as it may be a registered one.
        return (
            storable and not value.is_complex() and (depth == _DEPTH or not isinstance(value, nn.Parameter))
        )
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    if type(value) is dict:
        return depth > 0 and all(type(k) in (str, int) and _is_data(v, depth - 1) for k, v in value.items())
    if type(value) in _SEQUENCES.values():
        return depth > 0 and all(_is_data(item, depth - 1) for item in value)
    return value is None or type(value) in (bool, int, float, str)


def _generator_state(value: Any) -> Any:
    """The state of a random generator or a PyTorch optimiser; None for anything else."""
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState | torch.Generator):
        return value.get_state()
    if type(value) is random.Random:
        return value.getstate()
    return value.state_dict() if isinstance(value, torch.optim.Optimizer) else None


def _set_generator(value: Any, state: Any) -> None:
    if isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    else:
        next(filter(None, (getattr(value, n, None) for n in ("set_state", "setstate", "load_state_dict"))))(
            state
        )


def pack(value: Any) -> Any:
    """Tensors and containers become [kind, contents], as stored files keep neither apart."""
    if isinstance(value, Tensor):
        return ["tensor", value.detach().cpu().numpy().copy()]
    if isinstance(value, dict):
        return ["dict", {key: pack(item) for key, item in value.items()}]
    if isinstance(value, list | tuple | deque):
        return [type(value).__name__, [pack(item) for item in value]]
    return value.copy() if isinstance(value, np.ndarray) else value


def unpack(packed: Any, old: Any = None, device: torch.device = CPU) -> Any:
    """Into `old`, as far as that fits. Other tensors go to the device."""
    if not isinstance(packed, list):
        return packed.copy() if isinstance(packed, np.ndarray) else packed
    kind, contents = packed
    if kind == "tensor":
        new = put(torch.tensor(contents), old.device if isinstance(old, Tensor) else device)
        if not isinstance(old, Tensor) or (old.shape, old.dtype) != (new.shape, new.dtype):
            return new
        if not torch.equal(old, new):
            old.data.copy_(new)
        return old
    if kind == "dict":
        before = old if isinstance(old, dict) else {}
        entries = {key: unpack(item, before.get(key), device) for key, item in contents.items()}
        before.clear()
        before.update(entries)
        return before
    alike = type(old) is _SEQUENCES[kind]
    # Rows of a list that grows may share their tensors, so only one of the same length is filled in place.
    olds = old if alike and len(old) == len(contents) else [None] * len(contents)
    items = [unpack(item, before, device) for item, before in zip(contents, olds, strict=True)]
    if not alike or kind == "tuple":
        return _SEQUENCES[kind](items)
    old.clear()
    old.extend(items)
    return old
