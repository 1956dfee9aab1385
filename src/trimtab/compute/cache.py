"""The disk cache of compiled steps.

An entry is a folder named by the graph's key. Its checksum is written last, so an entry that was cut
short or damaged later is simply built again. One process builds an entry while the others wait for it.
"""

import hashlib
import shutil
import tempfile
from pathlib import Path

import filelock

from trimtab.compute.graph import Flat, Graph, load, require_compiler, was_interrupted
from trimtab.errors import notify
from trimtab.functional.jit import cache_folder
from trimtab.storage import write_atomically

_LIBRARY, _CHECKSUM = "step.so", "sha256"


def load_or_build(graph: Graph, name: str) -> Flat:
    entry = cache_folder().absolute() / "steps" / graph.key
    if _is_intact(entry):
        return load(entry / _LIBRARY)
    require_compiler()
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock = _lock(entry).acquire()
    except OSError as error:
        notify(f"Compiled code will not be kept: {error}. Set TRIMTAB_CACHE to a folder that can be written.")
        with tempfile.TemporaryDirectory(prefix="trimtab-", ignore_cleanup_errors=True) as folder:
            _build(graph, name, Path(folder))
            return load(Path(folder, _LIBRARY))
    with lock:
        if not _is_intact(entry):
            _remove_abandoned(entry.parent)
            shutil.rmtree(entry, ignore_errors=True)
            entry.mkdir(exist_ok=True)
            _build(graph, name, entry)
    return load(entry / _LIBRARY)


def _build(graph: Graph, name: str, entry: Path) -> None:
    notify(f"Compiling the {name} step. This takes some tens of seconds, once for these settings.")
    # The name is new each time, since the compiler of a killed build may still be writing to the last one.
    with tempfile.TemporaryDirectory(prefix="build-", dir=entry, ignore_cleanup_errors=True) as scratch:
        try:
            library = graph.build(Path(scratch))
        except Exception as error:
            if not was_interrupted(error):
                raise
            library = graph.build(Path(tempfile.mkdtemp(dir=scratch)))
        for file in (library, library.with_suffix(".json")):
            if file.exists():
                write_atomically((entry / _LIBRARY).with_suffix(file.suffix), file.read_bytes())
    write_atomically(entry / _CHECKSUM, _checksum(entry))


def _checksum(entry: Path) -> bytes:
    files = sorted(entry.glob("step.*"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest().encode()


def _is_intact(entry: Path) -> bool:
    try:
        return (entry / _CHECKSUM).read_bytes() == _checksum(entry)
    except OSError:
        return False


def _lock(entry: Path) -> filelock.BaseFileLock:
    """The system releases it when its holder dies."""
    return filelock.FileLock(entry.with_suffix(".lock"))


def _remove_abandoned(steps: Path) -> None:
    """Delete the scratch folders of builds that were killed."""
    for scratch in list(steps.glob("*/build-*")):
        try:
            with _lock(scratch.parent).acquire(blocking=False):
                shutil.rmtree(scratch, ignore_errors=True)
        except OSError:  # Includes the lock's timeout: that build is alive.
            continue
