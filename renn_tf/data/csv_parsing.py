"""Parse CSV files as spreadsheets export them, and whitespace-delimited text files."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from renn_tf.errors import RennError

DELIMITERS = ",;\t|"
WHITESPACE = " "  # as a delimiter: any run of spaces or tabs
MAX_ROWS = 2_000_000
MAX_COLUMNS = 2000
MAX_CELLS = 20_000_000

# 1.000 may mean one or one thousand, so it is not parsed as a number.
NUMBER = re.compile(r"[0-9]{1,30}([.,]0{1,2}|([.,][0-9]+)?e\+[0-9]{2})?")
# The placeholders that users, spreadsheets and pandas write for a missing value.
MISSING_VALUE = re.compile(
    r"|-+|–|—|\?|n/a|<na>|nan|null|\[\]|\{\}|#n/a|#(ref|value|div/0|num|null)!|#name\?", re.IGNORECASE
)


class CsvRow(NamedTuple):
    """The one-based line number of a row, and its cells."""

    line: int
    cells: list[str]


def read_text(path: Path, max_bytes: int) -> str:
    """Return the text of a file in UTF-8, without any byte-order mark."""
    quoted_path = repr(str(path))
    if path.stat().st_size > max_bytes:
        raise RennError(f"{quoted_path} exceeds the limit of {max_bytes >> 20} MiB for this file type.")
    remedy = 'Save it as UTF-8, which a spreadsheet calls "CSV UTF-8".'
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise RennError(f"{quoted_path} is not UTF-8 text: see line {line}. {remedy}") from None
    if "\0" in text:
        raise RennError(f"{quoted_path} is not UTF-8 text: it contains null bytes, as UTF-16 does. {remedy}")
    if text.count("\n") > MAX_ROWS:
        raise RennError(f"{quoted_path} exceeds the limit of {MAX_ROWS:,} lines.")
    return text


def read_rows(path: Path, text: str, delimiter: str, limit: int | None = None) -> list[CsvRow]:
    """Return the nonempty rows, or the first `limit` of them, padded to the same length."""
    rows: list[CsvRow] = []
    column_count = 1
    for line, raw_cells in _iter_raw_rows(path, text, delimiter):
        column_count = max(column_count, len(raw_cells))
        if column_count > MAX_COLUMNS or column_count * (len(rows) + 1) > MAX_CELLS:
            raise RennError(
                f"{str(path)!r} exceeds the limit of {MAX_COLUMNS:,} columns or {MAX_CELLS:,} cells."
            )
        cells = [normalize_cell(cell) for cell in raw_cells]
        if any(cells):
            rows.append(CsvRow(line, cells))
        if len(rows) == limit:
            break
    for row in rows:
        row.cells.extend([""] * (column_count - len(row.cells)))
    return rows


def _iter_raw_rows(path: Path, text: str, delimiter: str) -> Iterator[CsvRow]:
    if delimiter == WHITESPACE:
        for line, line_text in enumerate(io.StringIO(text), 1):
            yield CsvRow(line, line_text.split())
        return
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield CsvRow(reader.line_num, cells)
    except csv.Error as error:
        raise RennError(f"{str(path)!r} is not a CSV file: {error}.") from None


def count_columns(rows: list[CsvRow]) -> int:
    """Return the number of columns."""
    return len(rows[0].cells) if rows else 1


def normalize_cell(cell: str) -> str:
    """Return `cell` in Unicode NFC form, with whitespace collapsed to single spaces."""
    return " ".join(unicodedata.normalize("NFC", cell).split())


def to_key(cell: str) -> str:
    """Return a comparison key that is invariant to a spreadsheet's reformatting of `cell`.

    Case, extra whitespace and the notation of an integer are ignored: "007" and "7.0" both give "7".
    """
    text = unicodedata.normalize("NFKC", normalize_cell(cell)).casefold().replace("’", "'").rstrip(".")
    sign = "-" if text.startswith("-") else ""
    digits = text.removeprefix(sign)
    if NUMBER.fullmatch(digits):
        number = Decimal(digits.replace(",", "."))
        if number == int(number):
            return sign + str(int(number))
    return text
