"""One update with a user's own layers, compiled once: through a kill, by two processes at a time."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from torch import nn
from toy_learner import Learner, batch, mlp, step_of

from trimtab.compute import graph
from trimtab.compute import step as step_module
from trimtab.compute.graph import Graph
from trimtab.compute.scope import torch_scope
from trimtab.compute.step import Compute
from trimtab.errors import TrimtabError

pytestmark = pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "g++")), reason="needs a C++ compiler")


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.sharpness = 2.0
        self.unread = 0
        self.shift = torch.linspace(0, 1, 16)  # Not a buffer.

    def forward(self, x):
        return x * torch.sigmoid(self.sharpness * x + self.shift) * torch.tensor([0.5, 2.0]).repeat(8)


def new_learner():
    with torch_scope(0, 1, "cpu"):
        return Learner(mlp(nn.LayerNorm(16), Gate(), nn.BatchNorm1d(16), nn.Dropout(0.2)))


def train(step, indices):
    for index in indices:
        with torch_scope(index, 1, "cpu"):
            outputs = step(batch(index))
    return outputs


def start(cache, **environment):
    (cache.parent / "tmp").mkdir(exist_ok=True)
    environment |= {"TRIMTAB_CACHE": cache, "TMPDIR": cache.parent / "tmp"}
    return subprocess.Popen(
        [sys.executable, __file__],
        env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    cache = tmp_path_factory.mktemp("compiled") / "cache"
    with start(cache) as killed:
        while not list(cache.glob("steps/*/build-*/**/*.cpp")):
            assert killed.poll() is None, killed.stdout.read()
            time.sleep(0.05)
        os.killpg(killed.pid, signal.SIGKILL)
    return cache, [process.communicate()[0] for process in [start(cache), start(cache)]]


@pytest.fixture
def cache(built, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(built[0], tmp_path / "cache")


def test_after_a_kill_one_of_two_processes_builds_and_nothing_is_left_behind(built):
    cache, outputs = built
    assert sorted(output.count("Compiling the update step") for output in outputs) == [0, 1], outputs
    assert outputs[0].split()[-1] == outputs[1].split()[-1]
    assert not list(cache.glob("steps/*/build-*")) and not list((cache.parent / "tmp").iterdir())


def test_a_warm_start_needs_neither_compiler_nor_inductor(built):
    cache, outputs = built
    output = start(cache, CXX="no-such-compiler").communicate()[0]
    assert output.split() == ["imported=False", outputs[0].split()[-1]]


def test_compiled_agrees_with_eager_under_a_changing_rate(cache):
    compiled, eager = step_of(new_learner(), "on"), step_of(new_learner(), "off")
    torch.testing.assert_close(train(compiled, range(60)), train(eager, range(60)), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(compiled.module.state_dict(), eager.module.state_dict(), rtol=1e-3, atol=1e-4)
    assert compiled.compute.paths == {"update": "compiled"} and compiled.module.adam.count == 60


def test_a_later_first_call_changes_no_bit(cache):
    whole, first, second = (step_of(new_learner(), "on") for _ in range(3))
    train(whole, range(10))
    train(first, range(4))
    second.module.load_state_dict(first.module.state_dict())
    train(second, range(4, 10))
    torch.testing.assert_close(second.module.state_dict(), whole.module.state_dict(), rtol=0, atol=0)


def test_a_non_finite_loss_never_reaches_compiled_weights(cache):
    step = step_of(new_learner(), "on")
    train(step, range(2))
    adam = step.module.adam
    before = torch.cat([adam.weights, adam.first, adam.second])
    step(batch(0) | {"x": torch.full((32, 5), torch.nan)})
    assert torch.equal(before, torch.cat([adam.weights, adam.first, adam.second]))
    assert (adam.count, adam.faults) == (2, 1)


def test_inputs_may_be_strided_but_keep_their_shape_and_dtype(cache):
    plain, strided = step_of(new_learner(), "on"), step_of(new_learner(), "on")
    with torch_scope(0, 1, "cpu"):
        outputs = strided(batch(0) | {"x": batch(0)["x"].T.contiguous().T})
    assert outputs == train(plain, [0])
    for wrong in (torch.zeros(31, 5), torch.zeros(32, 5, dtype=torch.float64)):
        with pytest.raises(TrimtabError, match=r"Input 'x' of the update step was torch\.float32 \[32, 5\]"):
            plain(batch(0) | {"x": wrong})


def test_changes_between_calls_are_not_frozen(cache, caplog):
    compiled, eager = step_of(new_learner(), "auto"), step_of(new_learner(), "off")
    train(compiled, [0]), train(eager, [0])
    for step in (compiled, eager):
        step.module.net[2].shift.add_(3)
        step.module.net[2].unread += 1
    torch.testing.assert_close(train(compiled, [1]), train(eager, [1]))
    assert compiled.compute.paths == {"update": "compiled"}
    for step in (compiled, eager):
        step.module.net[2].sharpness = -1.0
    torch.testing.assert_close(train(compiled, [2]), train(eager, [2]))
    assert compiled.compute.paths == {"update": "eager"} and "net.2.sharpness has changed" in caplog.text


def test_a_library_that_disagrees_is_not_used(cache, monkeypatch, caplog):
    def with_a_frozen_rate(graph, name, load_or_build=step_module.load_or_build):
        library = load_or_build(graph, name)
        return lambda arguments: library([arguments[0], torch.tensor(0.02), *arguments[2:]])

    monkeypatch.setattr(step_module, "load_or_build", with_a_frozen_rate)
    step, eager = step_of(new_learner(), "auto"), step_of(new_learner(), "off")
    assert train(step, range(2)) == train(eager, range(2))
    assert "compiled form gives a different" in caplog.text


def test_matrix_products_of_every_layout_agree_with_float64(cache):
    def products(inputs):
        results = {}
        for index in range(len(shapes)):
            a, b, c = (inputs[f"{name}{index}"] for name in "abc")
            (_, rows, depth), columns = a.shape, b.shape[2]
            a_t, b_t = a[0].view(depth, rows).T, b[0].view(columns, depth).T
            forms = (
                a[0] @ b[0],
                a_t @ b[0],
                torch.addmm(c, a[0], b_t),
                torch.baddbmm(c, a[:1].expand_as(a), b),
            )
            results |= {f"{index} {form}": value for form, value in enumerate(forms)}
        return results | {"scaled": torch.addmm(c, a[0], b[0], beta=2), "double": a.double() @ b.double()}

    shapes = [(1, 37, 5), (40, 33, 1), (3, 513, 4), (9, 1, 17), (15, 35, 83), (8, 16, 101), (7, 512, 50)]
    shapes.append((131, 150, 203))  # Large enough that zeros are skipped.
    with torch_scope(0, 1, "cpu"):
        inputs = {}
        for index, (rows, depth, columns) in enumerate(shapes):
            sizes = {"a": (2, rows, depth), "b": (2, depth, columns), "c": (columns,)}
            inputs |= {f"{name}{index}": torch.randn(size) for name, size in sizes.items()}
        inputs[f"a{index}"].relu_()[:, 5] = 0
        actual = Compute("on", "cpu").step("products", products, nn.Module(), training=False)(inputs)
    expected = products({name: value.double() for name, value in inputs.items()})
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-4, check_dtype=False)


@pytest.mark.parametrize("fault", ["the patch", "the compiler", "the library"])
def test_a_step_whose_own_products_fail_is_compiled_with_blas(fault, built, tmp_path, monkeypatch, caplog):
    import torch._inductor
    from torch._inductor.codecache import AotCodeCompiler

    [library], unpatched = built[0].glob("steps/*/step.so"), vars(AotCodeCompiler)["compile"]

    def aot_compile(traced, arguments, options):
        assert "no_such_option" not in options and options["fallback_random"]
        if vars(AotCodeCompiler).get("compile", unpatched) is unpatched:
            return library
        if fault == "the compiler":
            raise subprocess.CalledProcessError(1, "g++")
        return tmp_path / "unloadable.so"

    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path))
    monkeypatch.setitem(graph._OPTIONS, "no_such_option", True)
    monkeypatch.setattr(graph, "_VECTOR_SETS", [torch.backends.cpu.get_cpu_capability()])
    monkeypatch.setattr(torch._inductor, "aot_compile", aot_compile)
    if fault == "the patch":
        monkeypatch.delattr(AotCodeCompiler, "compile")
    step = step_of(new_learner(), "auto")
    train(step, [0])
    assert step.compute.paths == {"update": "compiled"} and "uses BLAS" in caplog.text


@pytest.fixture
def instant_build(built, monkeypatch):
    """Stands in for the compiler, after raising whatever is put in the list."""
    [library], errors = built[0].glob("steps/*/step.so"), []

    def build(self, scratch):
        if errors:
            raise errors.pop()
        return library

    monkeypatch.setattr(Graph, "build", build)
    return errors


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:999] + b"?" + data[1000:]])
def test_a_damaged_entry_is_rebuilt(cache, instant_build, damage, caplog):
    [library] = cache.glob("steps/*/step.so")
    intact = library.read_bytes()
    library.write_bytes(damage(intact))
    train(step_of(new_learner(), "on"), [0])
    assert library.read_bytes() == intact and "Compiling" in caplog.text


def test_an_unwritable_cache_costs_only_time(tmp_path, instant_build, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path / "file"))
    train(step_of(new_learner(), "on"), [0])
    assert "will not be kept" in caplog.text


@pytest.mark.parametrize(("status", "path"), [(-signal.SIGINT, "compiled"), (1, "eager")])
def test_a_compiler_that_fails_means_eager_unless_it_was_interrupted(cache, instant_build, status, path):
    shutil.rmtree(cache)
    instant_build.append(subprocess.CalledProcessError(status, "g++"))
    step = step_of(new_learner(), "auto")
    train(step, [0])
    assert step.compute.paths == {"update": path}


if __name__ == "__main__":
    update = step_of(new_learner(), "on")
    train(update, range(5))
    imported = any(name.startswith(("torch._inductor", "torch._dynamo")) for name in sys.modules)
    print(f"{imported=}", update.module.adam.weights.numpy().tobytes().hex())
