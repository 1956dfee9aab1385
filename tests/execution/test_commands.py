import csv
import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from typer.testing import CliRunner

from trimtab.cli.app import app
from trimtab.errors import TrimtabError
from trimtab.execution.rules import Rules
from trimtab.execution.runs import STEPS, load_agent

DATES = ["--val-from", "2024-04-15", "--test-from", "2024-05-01"]


def run(*arguments):
    result = CliRunner().invoke(app, ["execution", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def training(bars, out, steps, *more):
    return ["train", str(bars), *DATES, "--out", str(out), "--steps", str(steps), "--compile", "off", *more]


@pytest.fixture(scope="module")
def bars(tmp_path_factory):
    path = tmp_path_factory.mktemp("bars") / "bars.csv"
    run("synthetic", path, "--days", 100, "--peak", "midday")
    return path


@pytest.fixture(scope="module")
def trained(bars):
    run(*training(bars, bars.parent / "run", 80_000))
    return bars.parent / "run"


def test_bars_shows_how_a_file_was_understood(bars):
    described = json.loads(run("bars", bars, "--json"))
    assert (described["rows"], described["first"]) == (2 * 100 * 78, "2024-01-01T14:30:00+00:00")
    assert described["total_volume"] == sum(
        float(line.split(",")[-1]) for line in bars.read_text().split("\n")[1:-1]
    )
    assert "SYNTHETIC_1, SYNTHETIC_2" in run("bars", bars)
    with pytest.raises(TrimtabError, match="already exists"):
        run("synthetic", bars)


def test_every_command_takes_the_reading_options(trained, tmp_path):
    path = tmp_path / "file.csv"
    options = ["--encoding", "cp1251", "--time-format", "%d%m%Y", "--columns"]
    path.write_text("Код,День,Цена,Объём\nСбер,02052024,10,5\n", encoding="cp1251")
    options_for_bars = [*options, "symbol,date,close,volume", "--timezone", "UTC"]
    described = json.loads(run("bars", path, "--json", *options_for_bars))
    assert (described["symbols"], described["first"][:10]) == (["Сбер"], "2024-05-02")
    with pytest.raises(TrimtabError, match="no volume during"):
        run(*training(path, tmp_path / "run", 1, *options_for_bars))
    path.write_text("symbol,День,side,quantity\nSYNTHETIC_1,02052024,buy,5\n", encoding="cp1251")
    run("backtest", trained, "--orders", path, "--out", tmp_path, *options, "date=День")
    assert "SYNTHETIC_1,2024-05-02,buy,5" in (tmp_path / "backtest-file.csv").read_text()


def test_the_agent_learns_to_trade_at_midday(trained):
    problem, policy = load_agent(trained)
    backtest = problem.backtest(policy)
    schedule = backtest.schedules()["agent"].mean(axis=0)
    assert np.argmax(schedule) in (5, 6, 7)
    assert schedule[4:9].sum() > 0.6  # TWAP trades 0.38 there.
    assert backtest.summary()["agent_saving_bp"] > 0.7 * backtest.summary()["profile_saving_bp"] > 0


def test_backtest_writes_a_row_per_order_and_a_plot(trained):
    summary = json.loads(run("backtest", trained, "--json"))
    rows = list(csv.DictReader((trained / "backtest-test.csv").read_text().splitlines()))
    assert summary["orders"] == len(rows) == 13 * 2 * 2
    for key in ("agent_saving_bp", "profile_saving_bp", "twap_cost_bp"):
        assert summary[key] == pytest.approx(np.mean([float(row[key]) for row in rows]))
    page = (trained / "backtest-test.html").read_text(encoding="utf-8")
    assert "Synthetic bars" in page and "<script src=" not in page[:2000]


def test_backtest_agrees_with_the_best_validation(trained):
    rows = map(json.loads, (trained / "metrics.jsonl").read_text().splitlines())
    best = min(row["val/cost_bp"] for row in rows if "val/cost_bp" in row)
    assert json.loads(run("backtest", trained, "--split", "val", "--json"))["agent_cost_bp"] == pytest.approx(
        best
    )


def test_backtest_of_one_order(trained, tmp_path):
    (tmp_path / "mine.csv").write_text("symbol,date,side,quantity\nSYNTHETIC_1,2024-05-02,buy,9000")
    table = run("backtest", trained, "--orders", tmp_path / "mine.csv", "--out", tmp_path / "new")
    assert "Orders: 1." in table and "Volume profile" in table
    assert (tmp_path / "new" / "backtest-mine.csv").exists()


def test_a_run_is_never_overwritten_or_changed(bars, trained, tmp_path):
    with pytest.raises(TrimtabError, match="Add --resume"):
        run(*training(bars, trained, 100))
    with pytest.raises(TrimtabError, match=r"other --fee-bp \(0.0\)"):
        run(*training(bars, trained, 100, "--resume", "--fee-bp", "2"))
    run("synthetic", tmp_path / "other.csv", "--days", 100)
    with pytest.raises(TrimtabError, match="other bars"):
        run(*training(tmp_path / "other.csv", trained, 100, "--resume"))
    with pytest.raises(TrimtabError, match="was not written by"):
        run("backtest", tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_stopped_and_killed_training_goes_on_to_the_same_agent(bars, trained, tmp_path):
    arguments = training(bars, tmp_path, 80_000, "--resume")
    metrics = tmp_path / "metrics.jsonl"
    for ending, rows in ((signal.SIGTERM, 3), (signal.SIGKILL, 8)):
        with subprocess.Popen([sys.executable, "-m", "trimtab", "execution", *arguments]) as process:
            while process.poll() is None and not (
                metrics.exists() and metrics.read_text().count("\n") >= rows
            ):
                time.sleep(0.02)
            process.send_signal(ending)
        assert process.returncode != 0
    run(*arguments)
    assert run("backtest", tmp_path, "--json") == run("backtest", trained, "--json")


def test_help_states_the_real_defaults():
    text = " ".join(run("train", "--help").split())
    defaults = Rules().model_dump(exclude_none=True) | {"steps": STEPS, "market_timezone": Rules().zone}
    for name, value in defaults.items():
        shown = text.split(f"--{name.replace('_', '-')} ")[1].split("[default: ")[1].split("]")[0]
        assert type(value)(shown) == value
