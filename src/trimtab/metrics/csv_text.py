"""Text that a spreadsheet shows and never runs."""

import numbers
from typing import Any


def csv_safe(cell: Any) -> Any:
    """Put an apostrophe before text that would be read as a formula. Numbers pass unchanged."""
    if cell is None or isinstance(cell, numbers.Number):
        return cell
    text = str(cell)
    return "'" + text if text.startswith(("\t", "\r")) or text.lstrip().startswith(tuple("=+-@")) else text
