"""The text of a file that a person saved."""

import math

from charset_normalizer import from_bytes

# Lower is preferred. Statistics alone misread short files and tables of numbers, even in valid UTF-8.
_RANKS = {"utf_8": 0, "utf_16": 0, "utf_32": 0, "cp1252": 1, "latin_1": 2, "utf_16_le": 3, "utf_16_be": 3}


def decode(data: bytes) -> tuple[str, str]:
    """The text and its encoding. One that does not start with "utf" is an assumption: any bytes fit it."""
    readings = from_bytes(data, cp_isolation=list(_RANKS), threshold=math.inf, preemptive_behaviour=False)
    best = min(readings, key=lambda reading: (str(reading)[:100].count("\0") > 1, _RANKS[reading.encoding]))
    return str(best), best.encoding
