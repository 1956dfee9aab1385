"""An accelerator simulated in host memory, through PyTorch's slot for further back ends.

It computes what the CPU computes, and is as strict as a GPU: `.numpy()` fails, and so does an operation on
tensors of two devices. It counts what would make a GPU copy or wait, replays graphs on fixed addresses, and
can lack float64 as MPS does. `install` cannot be undone, so it is for a process of its own.
"""

import contextlib
import importlib
from collections import Counter
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
NAME = "simulated"
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
COPIES = {aten.copy_.default, aten._to_copy.default, aten._copy_from.default}
# These change how a tensor sees its memory, in the same way on every device.
VIEWS = "as_strided view _reshape_alias unfold set_.source_Storage_storage_offset set_.source_Tensor"


class Backend(_DummyBackendModule):
    traffic: ClassVar = Counter()
    """Of "uploads" and "reads", and of "replays"."""
    has_float64, free_bytes, capturing = True, 10**12, None
    default_generators = (torch.default_generator,)

    class CUDAGraph(list):
        def replay(self):
            Backend.traffic["replays"] += 1
            for operation, args, kwargs, results in self:
                for kept, new in zip(*map(tree_leaves, (results, operation(*args, **kwargs))), strict=True):
                    if kept is not new and kept is not None:
                        kept.data.copy_(new)

    @contextlib.contextmanager
    def graph(self, graph, **options):
        Backend.capturing = graph
        try:
            yield
        finally:
            Backend.capturing = None

    def Stream(self, *args):
        return self

    current_stream = Stream

    def stream(self, stream):
        return contextlib.nullcontext()

    device = stream

    def wait_stream(self, other): ...

    def get_sync_debug_mode(self): ...

    def set_sync_debug_mode(self, mode): ...

    def mem_get_info(self, device):
        return self.free_bytes, self.free_bytes

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def manual_seed(self, seed):
        torch.default_generator.manual_seed(seed)


def tree_leaves(node):
    if isinstance(node, list | tuple | dict):
        return [
            leaf for each in (node.values() if type(node) is dict else node) for leaf in tree_leaves(each)
        ]
    return [node]


def tree_map(function, node):
    """PyTorch's own takes most of an operation's time."""
    if type(node) is dict:
        return {key: tree_map(function, each) for key, each in node.items()}
    if isinstance(node, list | tuple):
        return (list if isinstance(node, list) else tuple)(tree_map(function, each) for each in node)
    return function(node)


def there(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def lowered(value):
    if there(value):
        memory = value.untyped_storage().host
        return torch.empty(0, dtype=value.dtype).set_(
            memory, value.storage_offset(), value.shape, value.stride()
        )
    return torch.device("cpu") if isinstance(value, torch.device) else value


def mirrored(host):
    device = torch.device(NAME, 0)
    memory = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes())
    memory.host = host
    return memory


def raised(tensor, made=None):
    if tensor.dtype == torch.float64 and not Backend.has_float64:
        raise TypeError("This device has no float64.")
    made = torch._C._acc.create_empty_tensor((0,), tensor.dtype) if made is None else made
    layout = mirrored(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, made, *layout)


def count(what):
    if Backend.capturing is not None:
        raise RuntimeError("operation not permitted when stream is capturing")
    Backend.traffic[what] += 1


def run(operation, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    name, on_host = operation.overloadpacket.__name__, [each for each in tensors if not there(each)]
    indices = (
        [each for each in args[1] if each is not None]
        if name.startswith(("index_put", "_index_put")) or name == "index"
        else []
    )
    masked = any(each.dtype == torch.bool for each in indices) and not (
        name != "index" and len(indices) == 1 and args[2].ndim == 0
    )
    if not Backend.has_float64 and any(each.dtype == torch.float64 for each in tensors):
        raise TypeError(f"This device has no float64, in {operation}.")
    if name == "copy_" and on_host:
        count("uploads" if there(args[0]) else "reads")
    elif masked or name in ("_local_scalar_dense", "equal", "nonzero", "masked_select"):
        count("reads")
    elif any(each.ndim for each in on_host):
        if not all(any(each is index for index in indices) for each in on_host if each.ndim):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}.")
        count("uploads")

    def lower(value):  # As on a GPU, a number from the host is passed by value.
        by_value = isinstance(value, torch.Tensor) and not there(value) and Backend.capturing is not None
        return value.clone() if by_value else lowered(value)

    low_args, low_kwargs = tree_map(lower, (args, kwargs))
    given = dict(zip(map(id, tree_leaves((low_args, low_kwargs))), tree_leaves((args, kwargs)), strict=True))
    results = operation(*low_args, **low_kwargs)
    if Backend.capturing is not None and not name.startswith("empty"):
        Backend.capturing.append((operation, low_args, low_kwargs, results))

    def back(result):
        if not isinstance(result, torch.Tensor):
            return result
        if id(result) not in given:
            return raised(result)
        own = given[id(result)]
        return own if own.shape == result.shape else raised(result, own)

    return tree_map(back, results)


def lstm_cell(x, state, w_ih, w_hh, b_ih=None, b_hh=None):
    i, f, g, o = (F.linear(x, w_ih, b_ih) + F.linear(state[0], w_hh, b_hh)).chunk(4, 1)
    cell = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def gru_cell(x, state, w_ih, w_hh, b_ih=None, b_hh=None):
    (r, z, n), own = F.linear(x, w_ih, b_ih).chunk(3, 1), F.linear(state, w_hh, b_hh).chunk(3, 1)
    return torch.lerp((n + (r + own[0]).sigmoid() * own[2]).tanh(), state, (z + own[1]).sigmoid())


def install():
    _setup_privateuseone_for_python_backend(NAME, Backend())
    clone = torch.UntypedStorage.clone  # A deep copy calls it, and the device has no allocator.
    torch.UntypedStorage.clone = lambda own: mirrored(clone(own.host)) if hasattr(own, "host") else clone(own)
    torch.autograd.set_multithreading_enabled(False)
    install.libraries = every, some = (
        torch.library.Library("_", "IMPL"),
        torch.library.Library("aten", "IMPL"),
    )
    every.fallback(run, "PrivateUse1")
    for cell in (lstm_cell, gru_cell):  # PyTorch would call fused forms that the CPU lacks.
        some.impl(cell.__name__, cell, "AutogradPrivateUse1")
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full in torch._C._dispatch_get_all_op_names():
        name, _, overload = full.removeprefix("aten::").partition(".")
        if not full.startswith("aten::") or has(full, "CompositeImplicitAutograd"):
            continue
        if full.removeprefix("aten::") in VIEWS.split():
            operation = getattr(getattr(aten, name), overload or "default")
            some.impl(full, lambda *a, op=operation, **k: op.redispatch(CPU_KERNEL, *a, **k), "PrivateUse1")
        elif has(full, "CPU") or name in ("copy_", "convolution", "convolution_backward"):
            operation = getattr(getattr(aten, name), overload or "default")
            some.impl(full, lambda *a, op=operation, **k: run(op, *a, **k), "PrivateUse1")


def call(module, name, arguments):
    """In the process that has the device: run a test, from inside its decorator."""
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)
