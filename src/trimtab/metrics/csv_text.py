"""Text that a spreadsheet shows and never runs."""

from typing import Any


def csv_safe(cell: Any) -> Any:
    """Put an apostrophe before text that would be read as a formula. Numbers pass unchanged."""
    if isinstance(cell, str) and (cell.startswith(("\t", "\r")) or cell.lstrip().startswith(tuple("=+-@"))):
        return "'" + cell
    return cell
