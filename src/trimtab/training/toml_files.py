"""TOML files, as people really save them."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from trimtab.errors import TrimtabError
from trimtab.storage import write_atomically

LARGEST_FILE = 1 << 20
# What word processors and web pages put in place of plain characters.
_PLAIN = str.maketrans({"“": '"', "”": '"', "‘": "'", "’": "'", "\xa0": " ", "−": "-", "\u200b": ""})


def read_toml(path: str | Path) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise TrimtabError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > LARGEST_FILE:
        raise TrimtabError(f"{path} is larger than 1 MB, the limit for a settings file.")
    text = _decode(data).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    try:
        try:
            return tomllib.loads(text)
        except tomllib.TOMLDecodeError:
            return tomllib.loads(text.translate(_PLAIN))
    except RecursionError:
        raise TrimtabError(f"{path} is nested too deeply to be a settings file.") from None
    except ValueError as error:
        raise TrimtabError(f"{path} is not valid TOML: {error}.{_show_line(text, str(error))}") from None


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def _show_line(text: str, error: str) -> str:
    number = re.search(r"line (\d+)", error)
    line = (text.split("\n")[int(number[1]) - 1] if number else text.rstrip().split("\n")[-1]).strip()[:120]
    hints = {
        r"=\s*(True|False|TRUE|FALSE)\b": "Write true and false in lower case.",
        r"=\s*-?\d+,\d": "Write decimals with a point, and thousands with _ or nothing.",
        r"=\s*\"[^\"]*\\": "Put a path with backslashes in single quotes.",
        r"=\s*[A-Za-z]": "Put text in quotes.",
        r"^[\w.]+\s*:": "Write name = value.",
    }
    hint = next((f" {hint}" for pattern, hint in hints.items() if re.search(pattern, line)), "")
    return f" The line is `{line}`.{hint}"


def write_toml(path: str | Path, data: dict[str, Any]) -> None:
    write_atomically(Path(path), tomli_w.dumps(data).encode())
