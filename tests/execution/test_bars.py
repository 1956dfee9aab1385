import csv
import datetime as dt
import random

import polars as pl
import pytest
from market_data import MARKET, needs_market

from trimtab.errors import TrimtabError
from trimtab.execution import read_bars, synthetic_bars, tables
from trimtab.execution.bars import describe_bars

HEADER = "timestamp,open,high,low,close,volume"
ROWS = [
    "2024-01-15 14:30:00+00:00,1000.5,1002,999.25,1001,12000",
    "2024-01-15 14:35:00+00:00,1001,1003.75,1001,1003,800",
    "2024-01-15 14:45:00+00:00,1003,1003,1000,1000.5,1500",
]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
EXPECTED = [
    ("ACME", dt.datetime(2024, 1, 15, 14, 30, tzinfo=dt.UTC), 1000.5, 1002, 999.25, 1001, 12000),
    ("ACME", dt.datetime(2024, 1, 15, 14, 35, tzinfo=dt.UTC), 1001, 1003.75, 1001, 1003, 800),
    ("ACME", dt.datetime(2024, 1, 15, 14, 45, tzinfo=dt.UTC), 1003, 1003, 1000, 1000.5, 1500),
]


@pytest.fixture
def save(tmp_path):
    def save(content, name="ACME.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def stamped(*stamps):
    return "\n".join(["time;close;volume", *(f"{stamp};1;1" for stamp in stamps)])


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-le"),
    "windows code page": ("Société Générale\n" + EUROPEAN.replace("12000", "12\xa0000")).encode("cp1252"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace(";100", ";1.00").replace("12000", "12.000"),
    "thousands commas": CLEAN.replace("12000", '"12,000"').replace("1003.75", '"$1,003.75"'),
    "quoted": "\n".join('"' + line.replace(",", '", "') + '"' for line in [HEADER, *ROWS]),
    "letter case and units": CLEAN.replace(HEADER, "TimeStamp ,OPEN,<High>,Low,Close (USD),Volume"),
    "titles": 'sep=,\nACME 5" bars\nSymbol,ACME,Date,2024\n\n' + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,,,,\n  \n"),
    "units and totals": CLEAN.replace("volume", "volume\n,USD,USD,USD,USD,shares")
    + "Total,,,,,14300\nThe end",
    "newest first": "\n".join([HEADER, *ROWS[::-1]]),
    "two exports joined": CLEAN + CLEAN,
    "reversed columns": "\n".join(",".join(line.split(",")[::-1]) for line in [HEADER, *ROWS]),
    "a note over two lines": CLEAN.replace("volume", "volume,note").replace("800", '800,"one\ntwo"'),
    "no header": "\n".join(ROWS),
    "unnamed index": CLEAN.replace("timestamp", ""),
    "yfinance": CLEAN.replace("timestamp", "Price").replace(
        "volume", "volume\nTicker,A,A,A,A,A\nDatetime,,,,,"
    ),
    "resampled": CLEAN + "2024-01-15 14:40:00+00:00,,,,,0\n",
    "date and time apart": CLEAN.replace("timestamp", "date,time").replace("-15 ", "-15,"),
    "zone in the header": CLEAN.replace("timestamp", "Gmt time").replace("+00:00", ""),
}


@pytest.mark.parametrize("kind", SAME_AS_CLEAN)
def test_files_as_people_save_them(kind, save):
    assert read_bars(save(SAME_AS_CLEAN[kind])).rows() == EXPECTED


@pytest.mark.parametrize(
    "stamp",
    [
        *("2024-01-15T14:30:00Z", "2024-01-15 20:00+0530", "2024-01-15T09:30:00.000000000-05"),
        *("Mon, 15 Jan 2024 14:30:00 GMT", "15.01.2024 15:30:00.000 GMT+0100", "January 15, 2024 9:30 AM"),
        *(
            "1/15/2024 9:30",
            "15/01/2024 09:30",
            "2024.01.15 09:30",
            "15-Jan-24 09:30",
            "1/15/2024 2:30 PM UTC",
        ),
        *("20240115 093000", "202401150930", "20240115093000", "20240115T143000Z", "20240115 09:30:00 EST"),
        *("1705329000", "1705329000000", "1705329000000000", "1705329000000000000", "1705329000.0"),
        *("45306.395833333", "45306,39583"),
    ],
)
def test_spellings_of_one_instant(stamp, save):
    assert read_bars(save(stamped(stamp)), timezone="America/New_York")["time"][0] == EXPECTED[0][1]


def test_noon_and_midnight(save):
    bars = read_bars(save(stamped("1/15/2024 12:05 AM", "1/15/2024 12:05 PM")), timezone="UTC")
    assert bars["time"].dt.hour().to_list() == [0, 12]


def test_what_is_ambiguous_is_asked_for(save):
    path = save(stamped("01/02/2024 09:30Z"))
    with pytest.raises(TrimtabError, match=r"line 2.*--date-order"):
        read_bars(path)
    assert [read_bars(path, date_order=order)["time"][0].month for order in ("dmy", "mdy")] == [2, 1]

    path = save(stamped("24-01-15 09:30Z"))
    with pytest.raises(TrimtabError, match="--date-order"):
        read_bars(path)
    assert read_bars(path, date_order="ymd")["time"][0].date() == dt.date(2024, 1, 15)

    path = save(stamped("2024-01-15 09:30"))
    with pytest.raises(TrimtabError, match="--timezone"):
        read_bars(path)
    assert describe_bars(path)["first"] == "2024-01-15T09:30:00"

    path = save("time;close;volume\n2024-01-15 09:30Z;1.234;5")
    with pytest.raises(TrimtabError, match="--decimal"):
        read_bars(path)
    assert [read_bars(path, decimal=mark)["close"][0] for mark in ("point", "comma")] == [1.234, 1234]


def test_one_clear_date_settles_the_file(save):
    bars = read_bars(save(stamped("01/02/2024 09:30Z", "13/02/2024 09:30Z")))
    assert bars["time"].dt.month().to_list() == [2, 2]


BAD = {
    "line 5 has the same time as line 3": CLEAN + ROWS[1].replace("800", "801"),
    "line 5: close '-1003' is not a price": "Title\n\n" + CLEAN.replace("1003,800", "-1003,800"),
    "line 3: close '1004' is above the bar's high": CLEAN.replace("1003,800", "1004,800"),
    "line 2: open '999' is below the bar's low": CLEAN.replace("1000.5,1002", "999,1002"),
    "line 3: volume '-800' is negative": CLEAN.replace("800", "-800"),
    "line 3: volume 'inf' is not a number": CLEAN.replace("800", "inf"),
    "line 3: volume '8,00' is not a number": CLEAN.replace("800", '"8,00"'),
    "line 4: volume '' is not a number": CLEAN.removesuffix(",1500\n"),
    "line 2 has more than the table's 6 cells": CLEAN.replace("12000", "12,000"),
    "line 3 cannot be read": CLEAN.replace("volume", "volume,note").replace("800", '800,"open'),
    "line 2: timestamp '2024-02-30.* is no real date": CLEAN.replace("01-15", "02-30"),
    "line 3: time 'soon' is not a date": stamped("2024-01-15 09:30Z", "soon"),
    "line 3: time '01/13/2024' is no real date": stamped("13/01/2024", "01/13/2024"),
    "line 2: .* skipped or repeated when clocks change": stamped("2024-03-10 02:30"),
    "rounded by a spreadsheet": stamped("1.70533E+12", "1.70533E+12"),
    "no 'volume' column": CLEAN.replace("volume", "turnover"),
    "more than one 'close'": CLEAN.replace("open", "Close"),
    "no header that names its columns; it starts with 'Heure": CLEAN.replace(HEADER, "Heure,a,b,d,e,f"),
    "a header but no rows": HEADER,
    "is empty": "\n",
    "workbook or an archive": b"PK\x03\x04",
    "not a readable Parquet": b"PAR1 cut short",
}


@pytest.mark.parametrize("message", BAD)
def test_bad_files_name_the_cause(message, save):
    with pytest.raises(TrimtabError, match=message):
        read_bars(save(BAD[message]), timezone="America/New_York")


def test_missing_and_oversized_files_and_unknown_zones(save, tmp_path, monkeypatch):
    with pytest.raises(TrimtabError, match=r"holds no \.csv"):
        read_bars(tmp_path)
    with pytest.raises(TrimtabError, match="No such file"):
        read_bars(tmp_path / "absent.csv")
    with pytest.raises(TrimtabError, match="not a time zone"):
        read_bars(save(CLEAN), timezone="New York")
    monkeypatch.setattr(tables, "MAX_TEXT_BYTES", 10)
    with pytest.raises(TrimtabError, match="Split it"):
        read_bars(save(CLEAN))


def test_damage_gives_bars_or_a_message(save):
    rng, refused = random.Random(0), 0
    for _ in range(150):
        text = list(rng.choice([CLEAN, EUROPEAN, "\n".join(ROWS)]))
        for _ in range(rng.randint(1, 3)):
            text[rng.randrange(len(text))] = rng.choice([*'",;\n\r\0-.e9: ٣', "", "9" * 30])
        try:
            assert read_bars(save("".join(text)))["low"].min() > 0
        except TrimtabError:
            refused += 1
    assert 0 < refused < 150


def test_a_folder_joins_dated_files_and_passes_over_the_rest(save, tmp_path):
    save("\n".join(ROWS[:2]), "ACME-2024-01-15.csv")
    save("\n".join(ROWS[1:]), "ACME-2024-01-16.CSV")
    save(CLEAN, "B [1].csv")
    for name in ("._ACME.csv", "~$ACME.csv", "README.md"):
        save("not bars", name)
    assert read_bars(tmp_path).rows() == EXPECTED + [("B [1]", *row[1:]) for row in EXPECTED]


def test_parquet_and_csv_round_trips(tmp_path):
    bars = synthetic_bars(days=3)
    bars.with_columns(pl.col("time").dt.convert_time_zone("Asia/Tokyo")).write_parquet(
        tmp_path / "[a].parquet"
    )
    bars.write_csv(tmp_path / "b.csv")
    assert read_bars(tmp_path / "[a].parquet").equals(bars)
    assert read_bars(tmp_path / "b.csv").equals(bars)


def test_description(save):
    described = describe_bars(save(CLEAN), stamps="end", timezone="America/New_York")
    assert (described["first"], described["last"]) == (
        "2024-01-15T09:25:00-05:00",
        "2024-01-15T09:40:00-05:00",
    )
    assert [described[key] for key in ("rows", "total_volume", "bar_seconds", "gaps")] == [3, 14300, 300, 1]


@needs_market
@pytest.mark.parametrize(
    ("name", "separator", "close", "volume", "rows", "first", "seconds"),
    [
        ("binance_kline_ms_noheader_BTCUSDT_1m", ",", 4, 5, 2800, "2023-03-23T00:00", 60),
        ("binance_kline_us_noheader_BTCUSDT_1m", ",", 4, 5, 1440, "2025-01-02T00:00", 60),
        ("ninjatrader_semicolon_noheader_SPY_1m", ";", 4, 5, 3267, "2011-03-10T09:00", 60),
        ("semicolon_epochms_CPAY_1m", ";", 2, 7, 863, "2024-11-26T09:12", 60),
        ("relaid_yahoo_tzoffset_SW_5m", ",", 4, 6, 312, "2024-10-31T13:30", 300),
        ("relaid_mt5_tabs_BTCUSDT_5m", "\t", 5, 6, 864, "2024-09-02T00:00", 300),
    ],
)
def test_vendors_layouts(name, separator, close, volume, rows, first, seconds):
    path = MARKET / "layouts" / f"{name}.csv"
    raw = list(csv.reader(path.read_text().splitlines(), delimiter=separator))[-rows:]
    bars = read_bars(path, timezone="UTC")
    assert bars.select("close", "volume").rows() == [(float(r[close]), float(r[volume])) for r in raw]
    described = describe_bars(path)
    assert (described["rows"], described["first"][:16], described["bar_seconds"]) == (rows, first, seconds)


def test_the_ticker_sum_is_no_total(tmp_path):
    rows = [f"{name},2024-01-02 15:{minute}:00Z,10,5" for name in ("AAPL", "SUM") for minute in (30, 35)]
    (tmp_path / "bars.csv").write_text("\n".join(["symbol,timestamp,close,volume", *rows, "Sum,,40,20"]))
    assert describe_bars(tmp_path / "bars.csv")["rows"] == 4


def test_a_zone_that_the_file_states_is_never_overridden(tmp_path):
    path = tmp_path / "bars.csv"
    path.write_text("Gmt time,close,volume\n2024-01-02 14:30,10,5\n2024-01-02 14:35,10,5\n")
    assert describe_bars(path, timezone="America/New_York")["first"] == "2024-01-02T09:30:00-05:00"
    path.write_text("time,close,volume\n2024-01-02 09:30 America/New_York,10,5\n")
    assert describe_bars(path, timezone="America/New_York")["first"] == "2024-01-02T09:30:00-05:00"
    with pytest.raises(TrimtabError, match="other than UTC"):
        read_bars(path, timezone="UTC")
