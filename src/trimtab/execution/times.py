"""Dates and times in the spellings that vendors and spreadsheets use. What is ambiguous is asked for."""

from typing import Literal

import polars as pl

from trimtab.errors import TrimtabError
from trimtab.execution.tables import Table

DateOrder = Literal["dmy", "mdy", "ymd"]

_MONTH_NAMES = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTHS = {name: str(number) for number, name in enumerate(_MONTH_NAMES, start=1)}
_STAMP = (
    r"(?-u)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
    r"(?P<a>\d{1,4}|[a-z]{3,9})[-/., ]+(?P<b>\d{1,2}|[a-z]{3,9})[-/., ]+(?P<c>\d{4}|\d{1,2})"
    r"(?:[t_, ]+(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r" *(?P<half>[ap]m)? *(?P<zone>[a-z][a-z/_]*)? *(?:(?P<sign>[-+])(?P<zh>\d\d?):?(?P<zm>\d\d)?)?)?$"
)
_COMPACT_DATE = r"^((?:19|20)\d\d)(\d\d)(\d\d)($|[t ]|\d{4}$|\d{6}$)"
_COMPACT_CLOCK = r"^(\d{4}-\d\d-\d\d)[t ]*(\d\d)(\d\d)(\d\d)?($|[^\d:])"
_SPREADSHEET_DAYS_AT_1970 = 25_569


def check_zone(name: str, option: str) -> str:
    try:
        pl.Series([0], dtype=pl.Datetime).dt.replace_time_zone(name or "?")
    except pl.exceptions.PolarsError:
        raise TrimtabError(
            f"{option} {name!r} is not a time zone. Use UTC or a name like Europe/Paris."
        ) from None
    return name


def read_times(table: Table, column: str, date_order: DateOrder | None) -> tuple[pl.Series, pl.Series]:
    """The clock times as written, and their minutes east of UTC: null where the file does not say."""
    text = table.cells[column].str.to_lowercase()
    text = text.str.replace(_COMPACT_DATE, "$1-$2-$3 $4").str.strip_chars()
    number = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    if number.null_count() <= len(number) / 2:
        return _from_numbers(table, column, number)
    text = text.str.replace(_COMPACT_CLOCK, "$1 $2:$3:$4$5").str.replace(r":($|\D)", ":00$1")
    parts = text.str.extract_groups(_STAMP).struct.unnest()
    problem = "is not a date or time that can be read. Write it like 2024-01-31 09:30:00."
    table.refuse(parts["a"].is_null(), column, problem)

    def whole(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Int32).fill_null(0)

    year, month, day = _date_fields(table, column, parts, date_order)
    hour = whole("hour") % 12 + 12 * (pl.col("half") == "pm")
    hour = pl.when(pl.col("half").is_null()).then(whole("hour")).otherwise(hour)
    seconds = hour * 3600 + whole("minute") * 60 + whole("second")
    micros = pl.col("fraction").str.pad_end(6, "0").str.slice(0, 6).cast(pl.Int64).fill_null(0)
    date = pl.format("{}-{}-{}", year, month, day).str.to_datetime("%Y-%m-%d", time_unit="us", strict=False)
    possible = (seconds <= 86_400) & (whole("minute") < 60) & (whole("second") < 60) & (whole("zh") < 15)
    east = (whole("zh") * 60 + whole("zm")) * pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    # Other letters, such as IST or CST, name several zones each.
    marked = pl.col("sign").is_not_null() | pl.col("zone").is_in(["z", "utc", "gmt"])
    clock, offset = parts.select(
        clock=pl.when(possible).then(date + pl.duration(seconds=seconds, microseconds=micros)),
        offset=pl.when(marked).then(east),
    )
    table.refuse(clock.is_null(), column, "is no real date and time. Correct it, or check --date-order.")
    return clock, offset


def to_utc(table: Table, column: str, clock: pl.Series, offset: pl.Series, zone: str | None) -> pl.Series:
    """Instants in UTC; `zone` is that of the stamps without an offset."""
    marked = pl.select(clock - pl.duration(minutes=pl.lit(offset))).to_series().dt.replace_time_zone("UTC")
    if not offset.null_count():
        return marked
    if zone is None:
        table.refuse(
            offset.is_null(), column, "has no time zone. Pass --timezone, such as UTC or Asia/Tokyo."
        )
    local = clock.dt.replace_time_zone(zone, ambiguous="null", non_existent="null")
    times = marked.fill_null(local.dt.convert_time_zone("UTC"))
    problem = f"is skipped or repeated when clocks change in {zone}. Check --timezone, or export in UTC."
    table.refuse(times.is_null(), column, problem)
    return times


def _from_numbers(table: Table, column: str, number: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Spreadsheet day numbers, or time since 1970 in any unit: from 1974 to 2100, no two overlap."""
    value = pl.col("value")
    is_days = value.is_between(27_000, 73_000)
    seconds = pl.when(is_days).then(((value - _SPREADSHEET_DAYS_AT_1970) * 86_400).round())
    for unit in (1, 1e3, 1e6, 1e9):
        seconds = seconds.when((value / unit).is_between(1.2e8, 4.1e9)).then(value / unit)  # type: ignore[assignment]
    clock, offset = number.to_frame("value").select(
        clock=((seconds * 1000).round().cast(pl.Int64) * 1000).cast(pl.Datetime("us")),
        offset=pl.when(~is_days).then(0),
    )
    table.refuse(clock.is_null(), column, "is not a time since 1970 or a spreadsheet's day number.")
    rounded = table.cells[column].str.contains(r"^\d([.,]\d{0,5})?[eE]\+(09|1\d)$")
    if rounded.all():
        table.refuse(
            rounded, column, "was rounded by a spreadsheet. Export the times again with every digit."
        )
    table.notes.append("spreadsheet day numbers" if offset.null_count() else "times since 1970 (UTC)")
    return clock, offset


def _date_fields(
    table: Table, column: str, parts: pl.DataFrame, order: DateOrder | None
) -> tuple[pl.Expr, pl.Expr, pl.Expr]:
    """Year, month and day, from the three fields of each date."""
    named = [parts[name].str.contains("^[a-z]") for name in "ab"]
    a, b, c = (parts[name].str.replace(r"^([a-z]{3}).*", "$1") for name in "abc")
    a, b, c = (field.replace(_MONTHS).cast(pl.Int32, strict=False) for field in (a, b, c))
    year_first = parts["a"].str.contains(r"^\d{4}")
    unsettled = ~(year_first | named[0] | named[1])
    if order is None and unsettled.any():
        ask = "Pass --date-order dmy (day first), mdy (month first) or ymd."
        table.refuse(unsettled & (c < 100), column, f"has a two-digit year, so its order is unclear. {ask}")
        day_first, month_first = (unsettled & (a > 12)).sum(), (unsettled & (b > 12)).sum()
        if not day_first and not month_first:
            table.refuse(unsettled & (a != b), column, f"could have the day or the month first. {ask}")
        order = "dmy" if day_first >= month_first else "mdy"
        table.notes.append("day first" if order == "dmy" else "month first")
    year_first |= (c < 100) & ~named[0] & (order == "ymd")
    leads_with_month = named[0] | (unsettled & (order == "mdy"))
    year = pl.when(year_first).then(a).otherwise(c)
    return (
        pl.when(year < 69).then(year + 2000).when(year < 100).then(year + 1900).otherwise(year),
        pl.when(leads_with_month).then(a).otherwise(b),
        pl.when(year_first).then(c).when(leads_with_month).then(b).otherwise(a),
    )
