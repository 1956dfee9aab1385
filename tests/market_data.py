"""Real bars, which are not part of the repository."""

from pathlib import Path

import pytest

MARKET = Path(__file__).resolve().parents[2] / "shared" / "market"
needs_market = pytest.mark.skipif(not MARKET.is_dir(), reason="needs real bars in ../shared/market")
