import csv
import datetime as dt
import random

import numpy as np
import polars as pl
import pytest
from market_data import MARKET, needs_market

from trimtab.errors import TrimtabError
from trimtab.execution import ExecutionProblem, read_bars, synthetic_bars
from trimtab.execution.market import Market, Order
from trimtab.execution.rules import Rules
from trimtab.execution.simulator import PACES, OrderSimulator, follow

EVEN = PACES.index(1.0)
BARS = synthetic_bars(days=30)
LOCAL = pl.col("time").dt.convert_time_zone("America/New_York")


def problem(bars=BARS, **rules):
    dates = {"val_from": "2024-01-29", "test_from": "2024-02-05"}
    return ExecutionProblem.from_bars(bars, **dates | {"adv_days": 5} | rules)


def order(side="sell", prices=(10, 11, 12), volumes=(1000, 1000, 1000)):
    return Order("A", dt.date(2024, 1, 2), side, 90, 3000, prices, volumes)


def play(env, scenario, choose):
    observations, rewards, logs = [env.reset(options={"scenario": scenario})[0]], [], []
    for _ in scenario.prices:
        observation, reward, done, _, info = env.step(choose())
        observations.append(observation.tolist())
        rewards.append(reward)
        logs.append({key: value for key, (value, _) in info["log"].items()})
    assert done
    return [observations[0].tolist(), *observations[1:]], rewards, logs


def flat_bars(start, end, zone="UTC", every="30m"):
    time = pl.datetime_range(start, end, every, closed="left", time_zone=zone, eager=True)
    return pl.DataFrame({"time": time}).with_columns(
        symbol=pl.lit("A"), open=1.0, high=1.0, low=1.0, close=1.0, volume=1.0
    )


@pytest.mark.parametrize(("side", "sign"), [("sell", 1), ("buy", -1)])
@pytest.mark.parametrize(("weights", "bp"), [([1, 0, 0], -909.09), ([1, 1, 1], 0), ([0, 0, 1], 909.09)])
def test_x1_price_advantage_over_twap(side, sign, weights, bp):
    result = follow(order(side), Rules(impact_bp=0), weights).result
    assert result == pytest.approx({"price_advantage_bp": sign * bp, "cost_bp": 0, "fill_rate": 1}, abs=0.005)


def test_x2_an_order_that_fills_nothing_is_penalised_and_reported():
    silent = BARS.with_columns(volume=pl.col("volume") * (LOCAL.dt.date() != dt.date(2024, 2, 6)))
    rows = problem(silent, volume_cap=0.5).backtest(lambda observation: EVEN).rows
    empty = [row for row in rows if row["date"] == "2024-02-06" and row["side"] == "buy"]
    assert len(rows) == 20 and len(empty) == 2
    for row in empty:
        assert (row["agent_fill_rate"], row["agent_price_advantage_bp"], row["agent_saving_bp"]) == (0, 0, 0)
        assert row["agent_cost_bp"] == 250 == max(other["agent_cost_bp"] for other in rows)


def test_x2_holding_back_under_a_cap_never_pays():
    rules = Rules(volume_cap=1.0, impact_bp=500, fee_bp=30, unfilled_bp=0)
    costs = []
    for asked in np.linspace(0, 45, 10):
        simulator = OrderSimulator(order("buy", volumes=(45, 0, 0)), rules)
        for quantity in (asked, 0, 0):
            simulator.step(quantity)
        costs.append(simulator.result["cost_bp"])
    assert costs == sorted(costs, reverse=True) and costs[-1] > 0


@pytest.mark.parametrize("cap", [None, 0.02])
def test_x3_a_forced_finish_is_paid_once(cap):
    study = problem(volume_cap=cap, fee_bp=2)
    scenario = study.splits["test"][0]
    _, rewards, logs = play(study.task().make(), scenario, lambda: 0)
    assert rewards[:-1] == [0] * 12
    assert sum(rewards) == pytest.approx(-logs[-1]["cost_bp"])
    assert sum(rewards) == pytest.approx(-study.backtest(lambda observation: 0).rows[0]["agent_cost_bp"])
    assert logs[-1]["fill_rate"] == pytest.approx(
        cap * scenario.volumes[-1] / scenario.quantity if cap else 1
    )


def test_x3_rewards_sum_to_the_cost_under_any_actions():
    study, rng = problem(volume_cap=0.06, fee_bp=1), random.Random(0)
    for scenario in study.splits["train"]:
        _, rewards, logs = play(study.task().make(), scenario, lambda: rng.randrange(len(PACES)))
        assert sum(rewards) == pytest.approx(-logs[-1]["cost_bp"])
        assert 0 < logs[-1]["fill_rate"] <= 1


@pytest.mark.parametrize("now", [0, 1, 6, 12])
def test_x4_the_future_changes_neither_observation_nor_size(now):
    future = pl.col("time") >= dt.datetime(2024, 2, 5, 14, 30, tzinfo=dt.UTC) + dt.timedelta(minutes=30 * now)
    numbers = pl.col("open", "high", "low", "close", "volume")
    studies = problem(), problem(BARS.with_columns(numbers * pl.when(future).then(7).otherwise(1)))
    before, after = (study.splits["test"][0] for study in studies)
    assert before.quantity == after.quantity
    seen, changed = (play(studies[0].task().make(), o, lambda: EVEN)[0] for o in (before, after))
    assert seen[: now + 1] == changed[: now + 1]
    assert seen[now + 1] != changed[now + 1]
    assert studies[0].volume_profile().tolist() == studies[1].volume_profile().tolist()


def test_costs_by_hand():
    # 30 against 120, 3,000 and the floor of 0.01 × 3,000: 50, 10 and 100 bp.
    rules = Rules(fee_bp=2, volume_floor=0.01)
    result = follow(order(prices=(5, 5, 5), volumes=(120, 3000, 0)), rules, [1, 1, 1]).result
    assert result == pytest.approx({"cost_bp": 160 / 3 + 2, "price_advantage_bp": -160 / 3, "fill_rate": 1})


def test_actions_express_twap_and_a_heavy_last_step():
    even, late = (
        problem().backtest(lambda _, a=action: a).schedules() for action in (EVEN, PACES.index(0.4))
    )
    np.testing.assert_allclose(even["agent"], 1 / 13)
    np.testing.assert_allclose(even["twap"], 1 / 13)
    assert late["agent"][:, -1].min() > 0.25
    assert problem().backtest(lambda _: PACES.index(0.25)).schedules()["agent"][:, -1].min() > 1 / 3


def test_steps_and_sizes_match_a_plain_loop():
    bars = BARS.filter(pl.col("symbol") == "SYNTHETIC_2").sample(fraction=0.8, seed=0, shuffle=True)
    scenario = problem(bars).splits["val"][0]
    volumes, values, history = [0.0] * 13, [0.0] * 13, 0.0
    for _, time, _, high, low, close, volume in bars.with_columns(LOCAL).rows():
        if time.date() == scenario.date:
            step = (time.hour * 60 + time.minute - 570) // 30
            volumes[step] += volume
            values[step] += volume * (high + low + close) / 3
        history += volume * (dt.date(2024, 1, 22) <= time.date() < scenario.date)
    assert scenario.date == dt.date(2024, 1, 29)
    assert scenario.volumes == tuple(volumes)
    assert scenario.prices == pytest.approx(np.divide(values, volumes))
    assert scenario.quantity == pytest.approx(0.05 * history / 5)


def test_half_days_and_missing_bars(tmp_path):
    day, hour, first = LOCAL.dt.day(), LOCAL.dt.hour(), pl.col("symbol") == "SYNTHETIC_1"
    bars = BARS.filter(~((day == 7) & (hour >= 12) & first))  # One stock's quiet afternoon.
    after_hours = (day == 6) & (hour >= 13)
    study = problem(bars.with_columns(volume=pl.when(after_hours).then(1).otherwise("volume")))
    assert {scenario.date.day for scenario in study.splits["test"]} == {5, 7, 8, 9}
    quiet = study.splits["test"][4]
    assert quiet.volumes[5:] == (0,) * 8 and set(quiet.prices[4:]) == {quiet.prices[4]}

    (tmp_path / "orders.csv").write_text("symbol,date,side,quantity\nSYNTHETIC_1,2024-02-06,buy,700")
    schedule = study.backtest(lambda _: EVEN, orders=tmp_path / "orders.csv").schedules()["agent"]
    np.testing.assert_allclose(schedule, [[1 / 7] * 7 + [0] * 6])


@pytest.mark.parametrize("filler", ["flat", "earlier prices", "later prices", "copies"])
def test_filler_changes_no_order(filler):
    traded = BARS.filter(LOCAL.dt.date() != dt.date(2024, 1, 15))  # A holiday, beside the weekends.
    if filler != "copies":
        traded = traded.filter((LOCAL.dt.day() != 7) | (LOCAL.dt.hour() != 11))
    grid = traded.upsample("time", every="5m", group_by="symbol", maintain_order=True)
    grid = grid.with_columns(pl.col("symbol").forward_fill())
    prices = pl.col("open", "high", "low", "close")
    filled = {
        "flat": prices.fill_null(pl.col("close").forward_fill()),
        "later prices": prices.backward_fill(),
    }.get(filler, prices.forward_fill())
    volume = pl.col("volume").forward_fill() if filler == "copies" else pl.col("volume").fill_null(0)
    assert len(grid) > 4 * len(traded)
    assert problem(grid.with_columns(filled, volume)).splits == problem(traded).splits


def test_other_trading_hours():
    week = flat_bars(dt.datetime(2024, 3, 7, 12), dt.datetime(2024, 3, 12, 12))
    market = Market.from_bars(week, Rules(hours="24h"))
    assert market.volumes.shape == (6, 48)
    assert market.full.tolist() == [False, True, True, True, True, False]

    lunch = Market.from_bars(week, Rules(hours="09:00-11:30, 12:30-15:00", market_timezone="Asia/Tokyo"))
    assert lunch.volumes.tolist() == [[1] * 10] * 5

    night = Market.from_bars(week, Rules(hours="18:00-17:00", market_timezone="UTC", step_minutes=60))
    assert (night.date(1), night.volumes[1].tolist()) == (dt.date(2024, 3, 8), [2] * 23)

    # New York's clocks change on 10 March; the session follows them.
    shifted = Market.from_bars(synthetic_bars(symbols=1, days=60), Rules())
    assert shifted.volumes.sum() == synthetic_bars(symbols=1, days=60)["volume"].sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hours": "9-4"}, "should look like 09:30-16:00"),
        ({"hours": "09:30-12:00,11:00-16:00"}, "overlap"),
        ({"step_minutes": 60}, "do not divide"),
        ({"step_minutes": 13}, "bars of 5 minutes"),
        ({"market_timezone": "Asia/Tokyo"}, "--market-timezone"),
        ({"hours": "24h"}, "No day has a bar in the step from 00:00"),
        ({"impact": 3}, "Did you mean 'impact_bp'"),
        ({"adv_days": 30}, "smaller --adv-days"),
        ({"test_from": "2025-01-01"}, "test split has no orders.*2024-01-08 to 2024-02-09"),
        ({"test_from": "2024-01-01"}, "must come before"),
        ({"val_from": "1/2/2024"}, "Write it like"),
        ({"bars": BARS.with_columns(close=float("nan"))}, "missing value"),
        ({"bars": pl.concat([BARS, BARS])}, "same symbol and time"),
        ({"bars": "bars.csv"}, "Use read_bars"),
    ],
)
def test_impossible_problems_are_named(options, message):
    with pytest.raises(TrimtabError, match=message):
        problem(**options)


ORDERS = "symbol,date,side,quantity\nSYNTHETIC_2,2024-02-07,buy,1200.5\nSYNTHETIC_1,2024-02-05,sell,800\n"


def run_orders(folder, text, study=None, **options):
    (folder / "orders.csv").write_text(text)
    return (study or problem()).backtest(lambda _: 3, orders=folder / "orders.csv", **options)


def test_an_orders_file_from_a_spreadsheet(tmp_path):
    clean = run_orders(tmp_path, ORDERS).rows
    assert [tuple(row.values())[:4] for row in clean] == [
        ("SYNTHETIC_2", "2024-02-07", "buy", 1200.5),
        ("SYNTHETIC_1", "2024-02-05", "sell", 800),
    ]
    sheet = "\ufeffOrders\r\n\r\nQty;Side;Ticker;Date\r\n1.200,5;BUY; synthetic_2;07.02.2024\r\n"
    sheet += "800;S;SYNTHETIC_1;05.02.2024\r\n;;;\r\n"
    assert run_orders(tmp_path, sheet, date_order="dmy").rows == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("SYNTHETIC_1", "SYNTETIC_1", "line 3: .*Did you mean 'SYNTHETIC_1'"),
        ("02-05", "02-04", "line 3: SYNTHETIC_1 has no bars"),
        ("02-05", "01-02", "line 3: .*too little volume history"),
        ("02-05", "02-05 10:00", "line 3: .*time of day"),
        ("sell", "hold", "line 3: side 'hold'"),
        ("800", "-800", "line 3: quantity '-800'"),
        ("2024-02-05,sell,800", ",sell,", "line 3: date ''"),
        ("side", "kind", "no 'side' column"),
    ],
)
def test_bad_orders_name_their_line(old, new, message, tmp_path):
    with pytest.raises(TrimtabError, match=message):
        run_orders(tmp_path, ORDERS.replace(old, new))


def test_standard_errors_are_over_dates():
    backtest = problem().backtest(lambda _: 3)
    daily = (
        pl.DataFrame(backtest.rows).group_by("date").agg(pl.col("agent_saving_bp").mean())["agent_saving_bp"]
    )
    assert backtest.summary()["agent_saving_bp_se"] == pytest.approx(daily.std() / 5**0.5)


def test_a_symbol_cannot_become_a_formula(tmp_path):
    study = problem(BARS.with_columns(symbol="=cmd|" + pl.col("symbol")))
    study.backtest(lambda _: 0).to_csv(tmp_path / "out.csv")
    row = next(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert row["symbol"] == "'=cmd|SYNTHETIC_1"
    assert float(row["agent_saving_bp"]) < 0


@needs_market
def test_baselines_agree_with_the_reference():
    study = ExecutionProblem.from_bars(
        read_bars(MARKET / "stocks"), val_from="2024-08-01", test_from="2024-10-01"
    )
    summary = study.backtest(lambda _: EVEN).summary()
    assert summary["orders"] == 2 * 496
    assert summary["twap_cost_bp"] == pytest.approx(31.3, abs=0.1)
    assert summary["profile_saving_bp"] == pytest.approx(4.91, abs=0.05)
    assert summary["profile_saving_bp_se"] == pytest.approx(0.21, abs=0.01)
