"""From a function of tensors to a shared library. Every private PyTorch name is in this file.

Tracing imports Dynamo and Inductor, which takes seconds. So the cache key comes from a light record of the
operations in one eager call, and a warm start neither traces nor needs a compiler.
"""

import hashlib
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trimtab.errors import notify

Flat = Callable[[list[Tensor]], list[Tensor]]

_OPTIONS = {
    "compile_threads": 1,
    "fallback_random": True,  # Dropout then draws from torch's generator, exactly as it does eagerly.
    "cpp.vec_isa_ok": True,  # Spares a trial compilation for each instruction set.
    "aot_inductor.enable_line_tables": False,
    # They take 270 MB, and as long to build as they save over four steps.
    "aot_inductor.precompile_headers": False,
}
_MATMUL, _PRODUCTS = Path(__file__).with_name("matmul.cpp"), ("mm", "addmm", "bmm", "baddbmm")
_VECTOR_SETS = ("AVX2", "AVX512")
_VALUE_READERS = {"tolist", "numpy", "item", "__array__", "__bool__", "__float__", "__int__", "__index__"}


class Uncompilable(Exception):
    """This step cannot be compiled; the message says why."""


class _Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation imports Dynamo.


class _Recorder(_Mode):
    """Hashes every operation with its arguments, and finds the tensors that come from outside."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        self.outside: list[Tensor] = []
        self.labels: dict[Tensor, str] = {}
        for tensor in inputs:
            self._admit(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.lift_fresh.default:  # A literal, which the trace will hold by value.
            self.digest.update(repr(args[0].tolist()).encode())
            self._admit(args[0])
        self.note(str(func), args, kwargs)
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                self._admit(leaf)
        return result

    def note(self, *values: Any) -> None:
        self.digest.update(repr(tree_map_only(Tensor, self._label, values)).encode())

    def _label(self, tensor: Tensor) -> str:
        if tensor not in self.labels:
            self.outside.append(tensor)
            self._admit(tensor)
            self.digest.update(f"outside{tensor.stride()}".encode())
        return self.labels[tensor]

    def _admit(self, tensor: Tensor) -> None:
        self.labels.setdefault(tensor, f"{len(self.labels)}:{tensor.dtype}{[*tensor.shape]}{tensor.device}")


class _Escapes(TorchFunctionMode):
    """Notices values that leave torch without an operation, which a trace would freeze."""

    found: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _VALUE_READERS:
            self.found = func.__name__.strip("_")
        return func(*args, **(kwargs or {}))


class _Substitute(_Mode):
    """Hands the tracer its own stand-in wherever the function uses a tensor from outside."""

    def __init__(self, stand_ins: dict[Tensor, Tensor]) -> None:
        super().__init__()
        self.stand_ins = stand_ins

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self.swap((args, kwargs or {}))
        return func(*args, **kwargs)

    def swap(self, values: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: self.stand_ins.get(tensor, tensor), values)


class Graph:
    """One call of `function`, recorded. Its library takes the inputs followed by `state`.

    `state` is every tensor that the function reached by itself: parameters, buffers and the like.
    """

    def __init__(self, function: Flat, inputs: list[Tensor]) -> None:
        self._function, self._inputs = function, inputs
        recorder, escapes = _Recorder(inputs), _Escapes()
        with escapes, recorder:
            outputs = function(inputs)
        if escapes.found:
            raise Uncompilable(f"it reads a tensor's value in Python, through {escapes.found}()")
        recorder.note(outputs)
        # Arguments that are written must not overlap, so parameters are cut from their flat buffer inside.
        self._views = {
            t: owner for t in recorder.outside if (owner := _owner(t, recorder.outside)) is not None
        }
        self.state = [tensor for tensor in recorder.outside if tensor not in self._views]
        recorder.note([(view, owner, _start(view, owner)) for view, owner in self._views.items()])
        recorder.note(torch.__version__, torch.get_num_threads(), _processor())
        recorder.digest.update(Path(__file__).read_bytes() + _MATMUL.read_bytes())
        self.key = recorder.digest.hexdigest()[:32]

    def build(self, scratch: Path) -> Path:
        """Trace and compile, writing only under `scratch`. Returns the library."""
        with _scratch_folder(scratch), warnings.catch_warnings(action="ignore"):
            if torch.get_num_threads() > 1 or torch.backends.cpu.get_cpu_capability() not in _VECTOR_SETS:
                return self._compile(self._trace())
            traced = self._trace()
            try:
                with _own_products():
                    library = self._compile(traced)
                load(library)  # A symbol that PyTorch no longer has shows only now.
            except Exception as error:
                if was_interrupted(error):
                    raise
                library = self._compile(self._trace())  # Compiling may change a trace.
                notify("trimtab's matrix products could not be built here, so this step uses BLAS.")
            return library

    def _arguments(self) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for tensor in (*self._inputs, *self.state))

    def _trace(self) -> torch.fx.GraphModule:
        from torch.fx.experimental.proxy_tensor import make_fx

        # Fake tensors have no values, so whatever depends on values fails here instead of being frozen.
        tracer = make_fx(self._with_stand_ins, tracing_mode="fake", _allow_non_fake_inputs=True)
        return tracer(*self._arguments())

    def _compile(self, traced: torch.fx.GraphModule) -> Path:
        from torch._inductor import aot_compile, list_options
        from torch._inductor.utils import clear_caches

        # Not every version of PyTorch has them all.
        options = {name: _OPTIONS[name] for name in list_options() if name in _OPTIONS}
        try:
            with torch.no_grad():
                return Path(str(aot_compile(traced, self._arguments(), options=options)))
        finally:
            clear_caches()  # They point into the scratch folder.

    def _with_stand_ins(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        count = len(self._inputs)
        stand_ins = dict(zip(self.state, arguments[count:], strict=True))
        for view, owner in self._views.items():
            stand_ins[view] = (
                stand_ins[owner].view(-1).narrow(0, _start(view, owner), view.numel()).view(view.shape)
            )
        with _Substitute(stand_ins) as substitute:
            outputs = self._function(list(arguments[:count]))
        return tuple(substitute.swap(outputs))


def load(library: Path) -> Flat:
    """Open a built library. It reads the .json file of the same name, if the build wrote one."""
    return torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1).run


def was_interrupted(error: BaseException | None) -> bool:
    """Ctrl-C reaches the compiler too. That must not leave the run on the eager path for good."""
    while error is not None and not isinstance(error, subprocess.CalledProcessError):
        error = error.__cause__ or error.__context__
    return error is not None and -error.returncode in (signal.SIGINT, signal.SIGTERM)


def require_compiler() -> None:
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    compiler = os.environ.get("CXX", default)
    if shutil.which(compiler) is None:
        raise Uncompilable(f"no C++ compiler was found (install {compiler}, or name another in CXX)")


@contextmanager
def _own_products() -> Iterator[None]:
    """Send the library's matrix products to matmul.cpp, where that is faster than BLAS."""
    from torch._inductor.codecache import AotCodeCompiler

    original, compile_sources = vars(AotCodeCompiler)["compile"], AotCodeCompiler.compile

    def with_own_products(graph: Any, wrapper: str, kernels: str, *args: Any, **kwargs: Any) -> Any:
        renames = "".join(f"#define aoti_torch_cpu_{name}_out trimtab_{name}_out\n" for name in _PRODUCTS)
        # The file needs the extensions of GCC and Clang.
        renames, products = (
            f"\n#ifdef __GNUC__\n{code}#endif\n" for code in (renames, _MATMUL.read_text("utf-8"))
        )
        return compile_sources(graph, renames + wrapper, kernels + products, *args, **kwargs)

    AotCodeCompiler.compile = with_own_products  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        AotCodeCompiler.compile = original  # type: ignore[method-assign]


@contextmanager
def _scratch_folder(scratch: Path) -> Iterator[None]:
    """Inductor's own cache does not survive a kill, so each build has a new one, as has the compiler."""
    before = {name: os.environ.get(name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TMPDIR")}
    temporary_before, tempfile.tempdir = tempfile.tempdir, str(scratch)
    os.environ.update(dict.fromkeys(before, str(scratch)))
    try:
        yield
    finally:
        tempfile.tempdir = temporary_before
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


def _start(view: Tensor, owner: Tensor) -> int:
    return (view.data_ptr() - owner.data_ptr()) // view.element_size()


def _owner(view: Tensor, tensors: list[Tensor]) -> Tensor | None:
    """The largest other tensor that `view` is a contiguous part of."""
    owners = [
        tensor
        for tensor in tensors
        if tensor.numel() >= view.numel() > 0
        and (tensor.dtype, tensor.device) == (view.dtype, view.device)
        and 0 <= _start(view, tensor) <= tensor.numel() - view.numel()
        and tensor.is_contiguous()
        and view.is_contiguous()
    ]
    largest = max(owners, key=Tensor.numel, default=view)
    return None if largest is view else largest


def _processor() -> str:
    """Libraries are built for this very processor, and a home folder may be shared by several kinds."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().partition("\n\n")[0].splitlines() if info.exists() else [platform.processor()]
    kind = [
        line for line in lines if line.startswith(("model", "flags", "Features", "CPU")) or ":" not in line
    ]
    return f"{platform.machine()} {platform.libc_ver()} {torch.backends.cpu.get_cpu_capability()} {kind}"
