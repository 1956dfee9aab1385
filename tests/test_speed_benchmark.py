"""The benchmark's plumbing and arithmetic. No test asserts a time."""

import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark pins processes, on Linux only")


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")


def test_ratios_are_of_medians_and_the_latest_row_counts():
    from timing.tables import render

    rates = [("trimtab", [1]), ("trimtab", [500, 600, 9000]), ("SB3", [100]), ("SBX", [200]), ("RLlib", [50])]
    rows = [{"section": "workloads", "case": "train W1", "contender": c, "values": v} for c, v in rates]
    text = render([*rows, {"section": "workloads", "case": "train W1", "contender": "X", "error": "no"}])
    assert "| trimtab / SB3 | 6.00 |" in text and "| trimtab / fastest other peer | 3.00 |" in text
    assert "- X failed on train W1: no" in text


def test_a_contender_that_fails_is_reported_and_the_rest_go_on():
    from timing.processes import Contender, interleave

    contenders = [Contender("absent", "with_nothing"), Contender("ceiling", "with_gymnasium")]
    [(_, rates)] = interleave(["train W4"], contenders, repeats=2, seconds=0.01)
    assert "No module named" in rates["absent"] and len(rates["ceiling"]) == 2
