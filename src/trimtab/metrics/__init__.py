"""Logging, reductions and writers."""

from trimtab.metrics.console import ConsoleWriter
from trimtab.metrics.metrics import Metrics
from trimtab.metrics.writers import CsvWriter, JsonLinesWriter, TensorBoardWriter, Writer

__all__ = ["ConsoleWriter", "CsvWriter", "JsonLinesWriter", "Metrics", "TensorBoardWriter", "Writer"]
