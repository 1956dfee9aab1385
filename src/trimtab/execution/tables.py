"""CSV and Parquet files as people save them, read into named columns of text that know their line."""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import polars as pl

from trimtab.errors import TrimtabError

MAX_TEXT_BYTES = 2**28  # Reading takes about fifteen times the size of the file in memory.
HEADER_SEARCH_LINES = 100
# The comma comes last, because it also turns up inside numbers and dates.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}
_JOINER = "\x1f"
_ABSENT = r"(?i)^(|nan|null|none|n/?a|#n/a|-)$"

Decimal = Literal["point", "comma"]
# Given the cells of a line, the names of its columns if it is the first row of a known headerless layout.
Layouts = Callable[[list[str]], Sequence[str] | None]


@dataclass
class Table:
    path: Path
    cells: pl.DataFrame
    """A column of text for each known name that the file has, and `line`."""
    titles: dict[str, str]
    """Those columns' names as the file spells them; empty if it has no header."""
    separator: str | None
    """None for Parquet."""
    notes: list[str] = field(default_factory=list)

    def place(self, row: int) -> str:
        return f"{self.path}, {'line' if self.separator else 'row'} {self.cells['line'][row]}"

    def refuse(self, wrong: pl.Series, column: str, problem: str) -> None:
        """Raise for the first row that is wrong, quoting its cell."""
        rows = wrong.arg_true()
        if len(rows):
            title, cell = self.titles.get(column) or column, self.cells[column][rows[0]]
            more = f" ({len(rows):,} rows are like this.)" if len(rows) > 1 else ""
            raise TrimtabError(f"{self.place(rows[0])}: {title} {cell[:60]!r} {problem}{more}")

    def require(self, columns: Sequence[str]) -> None:
        for name in columns:
            if name not in self.cells:
                raise TrimtabError(f"{self.path} has no '{name}' column. Add one, or give it that name.")

    def absent(self, column: str) -> pl.Series:
        return self.cells[column].str.contains(_ABSENT)

    def numbers(self, columns: Sequence[str], decimal: Decimal | None) -> dict[str, pl.Series]:
        """The columns as finite floats, under one decimal mark."""
        texts = {name: self.cells[name].str.replace_all(r"^[$€£¥]\s*|\s*[$€£¥]$", "") for name in columns}
        decimal = "point" if self.separator is None else decimal or self._decimal_mark(texts)
        mark, group = (r"\.", "[,'’ ]") if decimal == "point" else (",", "[.'’ ]")
        shape = rf"^[-+]?(\d*|[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}})({mark}\d*)?([eE][-+]?\d+)?$"
        if decimal == "comma":
            self.notes.append("decimal commas")
        numbers = {}
        for name, text in texts.items():
            plain = text.str.replace_all(group, "").str.replace(",", ".", literal=True)
            numbers[name] = values = plain.cast(pl.Float64, strict=False)
            good = text.str.contains(shape) & values.is_finite().fill_null(False)
            self.refuse(
                ~good, name, f"is not a number (with a decimal {decimal}). Correct or delete the row."
            )
        return numbers

    def _decimal_mark(self, texts: dict[str, pl.Series]) -> Decimal:
        every = pl.concat(list(texts.values()))
        # A mark is decimal if it cannot be grouping thousands, or if the other mark must be.
        proof = (
            r"{0}(\d{{1,2}}|\d{{4,}})($|[eE])|{0}\d+[eE]|(^[-+]?0?|\d{{4}}|[{1}'’ ]\d{{3}}){0}\d|{1}\d+{1}"
        )
        points = every.str.contains(proof.format(r"\.", ",")).sum()
        commas = every.str.contains(proof.format(",", r"\.")).sum()
        if points or commas:
            return "point" if points >= commas else "comma"
        for name, text in texts.items():
            self.refuse(
                text.str.contains(r"\d,\d{3}$" if self.separator == "," else r"\d[.,]\d{3}$"),
                name,
                "could have a decimal mark or a thousands mark. Pass --decimal point or --decimal comma.",
            )
        return "point"


def read_table(path: Path, names: Mapping[str, Sequence[str]], layouts: Layouts | None = None) -> Table:
    """`names` gives each wanted column's spellings, best first, in lower case and without punctuation."""
    try:
        with open(path, "rb") as file:
            start = file.read(4)
            if start == b"PAR1":
                return _read_parquet(path, names)
            if path.stat().st_size > MAX_TEXT_BYTES:
                raise TrimtabError(f"{path} is over 256 MiB. Split it into a folder of smaller files.")
            text = _decode(path, start + file.read())
    except OSError as error:
        raise TrimtabError(f"Could not read {path}: {error.strerror or error}.") from error
    return _read_text(path, text, names, layouts)


def _read_parquet(path: Path, names: Mapping[str, Sequence[str]]) -> Table:
    try:
        frame = pl.read_parquet(path, glob=False)
        titles = {name: frame.columns[i] for name, i in _match(path, frame.columns, names).items()}
        cells = frame.with_row_index("#", offset=1).select(
            line="#", **{name: pl.col(title).cast(pl.String).fill_null("") for name, title in titles.items()}
        )
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise TrimtabError(f"{path} is not a readable Parquet table: {error}") from error
    if cells.is_empty():
        raise TrimtabError(f"{path} has no rows.")
    return Table(path, cells, titles, None, ["Parquet"])


def _decode(path: Path, data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise TrimtabError(f"{path} is a workbook or an archive. Unpack it, or save it as CSV or Parquet.")
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        text = data.decode("utf-32", errors="replace")
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    elif data[:100].count(0) > len(data[:100]) / 3:
        text = data.decode("utf-16-le" if data[0] else "utf-16-be", errors="replace")
    else:
        try:
            text = data.decode("utf-8")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    # NFKC turns no-break spaces and full-width digits into plain ones.
    return unicodedata.normalize("NFKC", re.sub(f"[\0\ufeff\u200b{_JOINER}]", "", text)).replace("−", "-")


def _read_text(path: Path, text: str, names: Mapping[str, Sequence[str]], layouts: Layouts | None) -> Table:
    stream = io.StringIO(text, newline=None)
    top = [line for _ in range(HEADER_SEARCH_LINES) if (line := stream.readline())]
    if not text.strip():
        raise TrimtabError(f"{path} is empty.")
    skipped, separator, header, has_header = _find_start(path, top, names, layouts)
    columns = _match(path, header, names)
    notes = [f"separated by {SEPARATORS[separator]}"]
    notes.append(f"header on line {skipped + 1}" if has_header else f"no header: {', '.join(columns)}")
    stream.seek(0)
    skipped += has_header
    for _ in range(skipped):
        stream.readline()

    rows = pl.DataFrame(
        _records(path, stream, separator, skipped), {"line": pl.Int64, "text": pl.String}, orient="row"
    )
    parts = pl.col("text").str.split(_JOINER)
    rows = rows.filter(pl.col("text").str.contains(rf"[^\s{_JOINER}]")).select(
        "line",
        "text",
        surplus=parts.list.slice(len(header)).list.join("").str.strip_chars(),
        **{
            name: parts.list.get(i, null_on_oob=True).fill_null("").str.strip_chars()
            for name, i in columns.items()
        },
    )
    titles = {name: header[i].strip() for name, i in columns.items()} if has_header else {}
    rows = _drop_decoration(rows, titles, notes)
    if rows.is_empty():
        raise TrimtabError(f"{path} has a header but no rows.")
    table = Table(path, rows.drop("text", "surplus"), titles, separator, notes)
    if len(wide := (rows["surplus"] != "").arg_true()):
        raise TrimtabError(
            f"{table.place(wide[0])} has more than the table's {len(header)} cells. "
            f"Put quotes around values that contain {separator!r}."
        )
    return table


def _records(path: Path, stream: io.StringIO, separator: str, skipped: int) -> Iterator[tuple[int, str]]:
    """Each row's first line and its cells, joined: a list per row would take ten times the memory."""
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
    line = skipped + 1
    try:
        for cells in reader:
            text = _JOINER.join(cells)
            # An unclosed quote would swallow the rows below it without a word.
            if "\n" in text and text.partition("\n")[2].count(separator) > len(cells) / 2:
                raise csv.Error("a quote is never closed")
            yield line, text
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise TrimtabError(f"{path}, line {line} cannot be read ({error}). Check its quotes.") from error


def _find_start(
    path: Path, lines: list[str], names: Mapping[str, Sequence[str]], layouts: Layouts | None
) -> tuple[int, str, list[str], bool]:
    """The table's first line, its separator, its column names, and whether that line is a header."""
    known = {spelling for spellings in names.values() for spelling in spellings if spelling}
    splits = [
        (index, separator, next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), []))
        for index, line in enumerate(lines)
        for separator in SEPARATORS
    ]
    scores = [len(known.intersection(map(_spelling, cells))) for _, _, cells in splits]
    if max(scores) > 1:
        return *splits[scores.index(max(scores))], True
    for index, separator, cells in splits:
        if layouts and (header := layouts([cell.strip() for cell in cells])):
            # A full row above is a header in other words, or damaged data. Neither may be passed over.
            if any(sum(map(bool, line.strip().split(separator))) > 4 for line in lines[:index]):
                break
            return index, separator, list(header), False
    raise TrimtabError(
        f"{path} has no header that names its columns; it starts with {lines[0].strip()[:80]!r}. "
        f"Put one above the data, with names from: {', '.join(names)}."
    )


def _spelling(title: str) -> str:
    """'<Adj. Close> (USD)' becomes 'adjclose'."""
    return re.sub(r"(?<=\w)\s*[(\[].*|[\W_]", "", title.lower())


def _match(path: Path, header: Sequence[str], names: Mapping[str, Sequence[str]]) -> dict[str, int]:
    spelt = [_spelling(title) for title in header]
    columns = {}
    for name, spellings in names.items():
        for spelling in spellings:
            if spelling and spelt.count(spelling) > 1:
                raise TrimtabError(f"{path} has more than one '{spelling}' column. Keep one of them.")
            # Only the first column may go unnamed, as a data frame's index does.
            if spelling in (spelt if spelling else spelt[:1]):
                columns[name] = spelt.index(spelling)
                break
    return columns


def _drop_decoration(rows: pl.DataFrame, titles: dict[str, str], notes: list[str]) -> pl.DataFrame:
    """Leave out comments, repeated headers, units under the header and totals or remarks at the foot."""
    text = pl.col("text")
    has_number = text.str.contains(rf"(^|{_JOINER})\s*[-+$€£¥]?\d[-\d.,:/ eE+]*($|{_JOINER})")
    is_total = text.str.contains(rf"(?i)^[\s{_JOINER}]*((grand )?totals?|sum|summe|gesamt)\s*:?\s*{_JOINER}")
    for name in {"timestamp", "date", "time"}.intersection(rows.columns):
        is_total &= ~pl.col(name).str.contains(r"\d").fill_null(False)  # SUM is also a ticker.
    is_data = has_number & ~is_total
    is_remark = ~text.str.contains(rf"{_JOINER}\s*[^\s{_JOINER}]")
    outside = (is_data.cum_sum() == 0) | ((is_data.cum_sum(reverse=True) == 0) & (is_total | is_remark))
    # What starts with a digit is a damaged row, which must be reported.
    decoration = (outside & ~text.str.contains(r"^\s*\d")) | text.str.contains(r"^\s*(# |```)")
    if titles:
        decoration |= pl.all_horizontal(pl.col(name) == title for name, title in titles.items())
    if len(lines := rows.filter(decoration)["line"]):
        notes.append(f"not data: line {', '.join(map(str, lines[:5]))}{' and more' * (len(lines) > 5)}")
    return rows.filter(~decoration)
