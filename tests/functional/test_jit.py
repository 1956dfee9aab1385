import importlib.util
import sys

import pytest

from trimtab.functional import jit

SOURCE = """
from trimtab.functional.jit import kernel

@kernel
def scale(x):
    return 2 * x
"""


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Imports a kernel afresh, as a new process would, calls it, and says whether it had to be compiled."""
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path / "cache"))
    (tmp_path / "scaling.py").write_text(SOURCE)

    def call():
        spec = importlib.util.spec_from_file_location("scaling", tmp_path / "scaling.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "scaling", module)
        spec.loader.exec_module(module)
        assert module.scale(21) == 42
        return bool(module.scale.stats.cache_misses)

    return call


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:200], lambda data: data[:900] + bytes(64) + data[964:]]
)
def test_a_damaged_cache_heals(compiles, tmp_path, damage):
    assert [compiles(), compiles()] == [True, False]
    (stored,) = (tmp_path / "cache" / "numba").iterdir()
    stored.write_bytes(damage(stored.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_a_change_to_a_neighbouring_file_compiles_again(compiles, tmp_path):
    assert compiles()
    (tmp_path / "callee.py").write_text("FACTOR = 3")
    jit._digest_of_sources.cache_clear()
    assert compiles()


def test_a_cache_that_cannot_be_written_costs_only_time(compiles, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert [compiles(), compiles()] == [True, True]
