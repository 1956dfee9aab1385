"""Order execution: learn when to trade a large order, from bars of price and volume."""

from trimtab.errors import import_extra

import_extra("polars", "execution")

from trimtab.execution.bars import read_bars  # noqa: E402
from trimtab.execution.problem import ExecutionProblem  # noqa: E402
from trimtab.execution.synthetic import synthetic_bars  # noqa: E402

__all__ = ["ExecutionProblem", "read_bars", "synthetic_bars"]
