"""The one stored format: a tree of arrays and JSON values in a checksummed safetensors file."""

import hashlib
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from trimtab.errors import TrimtabError
from trimtab.migrations import FORMAT, migrated

PARTIAL_SUFFIX = ".partial"


class DamagedFile(TrimtabError):
    """A stored file is missing, cut short or altered."""


def write_atomically(path: Path, data: bytes) -> None:
    """Write aside, sync and rename: a kill or a full disk leaves the old file or the new, never a mix."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
        if sys.platform != "win32":
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
    except OSError as error:
        raise TrimtabError(
            f"Could not write {path}: {error.strerror or error}. Files saved earlier are intact."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def save_tree(path: Path, tree: Any) -> None:
    """Store nested dicts and lists of arrays, tensors and JSON values. Tensors come back as arrays."""
    arrays: dict[str, np.ndarray] = {}
    text = json.dumps(_split(tree, arrays, ""), separators=(",", ":"))
    metadata = {"format": str(FORMAT), "json": text, "sha256": _checksum(text, arrays)}
    try:
        write_atomically(path, safetensors.numpy.save(arrays, metadata))
    except safetensors.SafetensorError as error:
        raise TrimtabError(
            f"Could not write {path}: {error}. Lists and text may take 100 MB; keep large data in arrays."
        ) from error


def load_tree(path: Path) -> Any:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if int(metadata["format"]) > FORMAT:
                raise TrimtabError(
                    f"{path} has format version {metadata['format']}, and this trimtab reads up to "
                    f"version {FORMAT}. Upgrade trimtab to open it."
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        intact = int(metadata["format"]) > 0 and metadata["sha256"] == _checksum(metadata["json"], arrays)
    except (OSError, KeyError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise DamagedFile(f"{path} is damaged or is not a trimtab file ({error}).") from error
    if not intact:
        raise DamagedFile(f"{path} is damaged: its checksum does not match.")
    return migrated(_join(json.loads(metadata["json"]), arrays), int(metadata["format"]))


def check_storable(tree: Any, name: str) -> None:
    """Raise now what `save_tree` would raise later."""
    _split(tree, {}, name)


def _checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _split(node: Any, arrays: dict[str, np.ndarray], where: str) -> Any:
    """Move arrays out of the tree. What JSON lacks becomes a dict whose one key starts with '$'."""
    if isinstance(node, np.generic | np.ndarray) and node.dtype.kind in "mM":
        return {"$times": [str(node.dtype), _split(node.astype(np.int64), arrays, where)]}
    if isinstance(node, np.generic):
        if node.dtype.kind not in "biuf":
            return _split(node.item(), arrays, where)
        return {"$scalar": _split(np.asarray(node), arrays, where)}
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if hasattr(node, "detach"):
        node = node.detach().cpu().numpy()
    if isinstance(node, np.ndarray):
        if node.dtype.kind not in "biuf":
            return {"$objects": [node.shape, [_split(item, arrays, where) for item in node.flat]]}
        name = str(len(arrays))
        arrays[name] = np.require(node, requirements="C")
        return {"$array": name}
    if isinstance(node, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in node):
            return {key: _split(value, arrays, f"{where}/{key}") for key, value in node.items()}
        return {"$items": [_split([key, value], arrays, f"{where}/{key}") for key, value in node.items()]}
    if isinstance(node, list | tuple):
        items = [_split(item, arrays, where) for item in node]
        return items if isinstance(node, list) else {"$tuple": items}
    raise TrimtabError(
        f"'{where.lstrip('/')}' holds a value of type {type(node).__name__}, which cannot be checkpointed. "
        "Use arrays and JSON values (numbers, text, lists, dicts, None)."
    )


def _join(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    match node:
        case list():
            return [_join(item, arrays) for item in node]
        case {"$array": name}:
            return arrays[name]
        case {"$scalar": array}:
            return _join(array, arrays)[()]
        case {"$times": [dtype, counts]}:
            return _join(counts, arrays).astype(dtype)
        case {"$tuple": items}:
            return tuple(_join(items, arrays))
        case {"$items": items}:
            return dict(_join(items, arrays))
        case {"$objects": [shape, items]}:
            return np.fromiter(_join(items, arrays), dtype=object, count=len(items)).reshape(shape)
        case dict():
            return {key: _join(value, arrays) for key, value in node.items()}
    return node
