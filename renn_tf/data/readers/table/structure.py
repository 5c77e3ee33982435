"""Parse a label table, and infer its delimiter, its file column and its header row."""

import re
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from renn_tf.data import csv_parsing
from renn_tf.data.csv_parsing import CsvRow
from renn_tf.data.exclusion_labels import to_alphanumeric
from renn_tf.data.readers.directory_tree import has_image_suffix
from renn_tf.data.readers.table.file_index import FileIndex
from renn_tf.errors import RennError

MAX_TABLE_BYTES = 64 * 2**20

_SAMPLE_ROW_COUNT = 200  # enough to infer the delimiter and the file column
_FILE_HEADER = re.compile(r"(file|path|image|img|photo|picture)s?(file)?(name|path|id|url|number|no)?")
# A cell of a unit row or a horizontal rule between the header row and the data.
_UNIT_CELL = re.compile(r"[-–—=:]*|\(.*\)|\[.*\]")
# A column remains a candidate if it matches at least this fraction of the best column's match count.
_MIN_MATCH_FRACTION = 0.8


class UnrelatedTableError(RennError):
    """The table labels no image, so it may be unrelated to the dataset."""


@dataclass(frozen=True, kw_only=True)
class ColumnNames:
    """The user's `file_column` and `label_column` arguments: headers or one-based indices."""

    file: str | None = None
    labels: tuple[str, ...] = ()


AUTO_COLUMNS = ColumnNames()


@dataclass(frozen=True, kw_only=True)
class Table:
    """A table's data rows, its headers, which may be empty strings, and the index of its file column."""

    path: Path
    rows: list[CsvRow]
    headers: list[str]
    file: int

    def __str__(self) -> str:
        return repr(str(self.path))

    def get_column(self, column: int) -> list[str]:
        """Return the cells of `column`, in row order."""
        return [row.cells[column] for row in self.rows]

    def describe_column(self, column: int) -> str:
        """Return the quoted header of `column`, or else its one-based index, for use in a message."""
        return _describe_column(self.headers[column], column)

    def find_column(self, name: str) -> int:
        """Return the index of the column whose header, or else whose one-based index, is `name`."""
        matches = [column for column, header in enumerate(self.headers) if _is_same_header(header, name)]
        if len(matches) > 1:
            raise RennError(f"{self} has several columns {name!r}. Pass the column's one-based index.")
        if matches:
            return matches[0]
        if name.isdecimal() and 1 <= int(name) <= len(self.headers):
            return int(name) - 1
        descriptions = ", ".join(map(self.describe_column, range(min(len(self.headers), 20))))
        raise UnrelatedTableError(f"{self} has no column {name!r}. Its columns are {descriptions}.")


class _HeaderRank(IntEnum):
    """How strongly a header indicates a file column."""

    OTHER = 0
    ID = 1
    FILE = 2


class _DelimiterScore(NamedTuple):
    """The score of a candidate delimiter, compared field by field."""

    has_multiple_columns: bool
    matches_names: bool  # as opposed to only numbers
    match_count: int
    is_not_whitespace: bool  # whitespace ranks last, since it also occurs inside names
    column_count: int


@dataclass(frozen=True, kw_only=True)
class _FileColumnCandidate:
    """A column in which some cells match images of the directory."""

    column: int
    header: str
    images: list[list[str]]
    is_numeric: bool

    @property
    def header_rank(self) -> _HeaderRank:
        if _FILE_HEADER.fullmatch(to_alphanumeric(self.header)):
            return _HeaderRank.FILE
        if to_alphanumeric(self.header).endswith("id"):
            return _HeaderRank.ID
        return _HeaderRank.OTHER


def read_table(path: Path, index: FileIndex, file_column: str | None) -> Table:
    """Parse a table. If `file_column` is None, the column whose cells match the images is used."""
    text = csv_parsing.read_text(path, MAX_TABLE_BYTES)
    delimiter, first_rows, candidates = _choose_delimiter(path, text, index)
    if file_column is None:
        file_column_index = _choose_file_column(path, first_rows, candidates)
    else:
        file_column_index = _find_named_file_column(path, first_rows, candidates, file_column)

    rows = csv_parsing.read_rows(path, text, delimiter)
    start = _find_first_data_row(path, rows, file_column_index, index)
    preceding = [row.cells for row in rows[:start] if not all(map(_UNIT_CELL.fullmatch, row.cells))]
    headers = preceding[-1] if preceding else [""] * csv_parsing.count_columns(rows)
    rows = [row for row in rows[start:] if row.cells != headers]  # concatenated files repeat the header
    lacks_first_header = all(headers[:-1]) and not headers[-1]
    if delimiter == csv_parsing.WHITESPACE and file_column_index == 0 and lacks_first_header:
        headers = ["", *headers[:-1]]  # as in CelebA's lists, the file column has no header
    return Table(path=path, rows=rows, headers=headers, file=file_column_index)


def _choose_delimiter(
    path: Path, text: str, index: FileIndex
) -> tuple[str, list[CsvRow], list[_FileColumnCandidate]]:
    """Return the delimiter that matches the most images, the first rows, and the candidate file columns."""
    delimiters = list(csv_parsing.DELIMITERS)
    if path.suffix.lower() == ".txt":
        delimiters.append(csv_parsing.WHITESPACE)
    parses = []
    for delimiter in delimiters:
        rows = csv_parsing.read_rows(path, text, delimiter, _SAMPLE_ROW_COUNT)
        candidates = _find_candidates(path, rows, index)
        if candidates:
            parses.append((delimiter, rows, candidates))
    if not parses:
        raise UnrelatedTableError(
            f"{str(path)!r} references none of the {len(index.paths):,} images under {index.root}. It needs "
            "a file column and a label column, and must be in the images' directory or in an ancestor of it."
        )
    return max(parses, key=lambda parse: _score_delimiter(*parse))


def _score_delimiter(
    delimiter: str, rows: list[CsvRow], candidates: list[_FileColumnCandidate]
) -> _DelimiterScore:
    named_candidates = [candidate for candidate in candidates if not candidate.is_numeric]
    return _DelimiterScore(
        has_multiple_columns=csv_parsing.count_columns(rows) > 1,
        matches_names=bool(named_candidates),
        match_count=max(len(candidate.images) for candidate in named_candidates or candidates),
        is_not_whitespace=delimiter != csv_parsing.WHITESPACE,
        column_count=csv_parsing.count_columns(rows),
    )


def _find_candidates(path: Path, rows: list[CsvRow], index: FileIndex) -> list[_FileColumnCandidate]:
    candidates = []
    for column in range(csv_parsing.count_columns(rows)):
        cells = [row.cells[column] for row in rows]
        matches = {cell: index.find(cell, path) for cell in dict.fromkeys(cells)}
        matched_cells = [cell for cell, images in matches.items() if images]
        if matched_cells:
            preceding = [cell for cell in cells[: cells.index(matched_cells[0])] if _can_be_header(cell)]
            candidate = _FileColumnCandidate(
                column=column,
                header=preceding[-1] if preceding else "",
                images=[matches[cell] for cell in matched_cells],
                is_numeric=all(map(_is_number, matched_cells)),
            )
            candidates.append(candidate)
    return candidates


def _can_be_header(cell: str) -> bool:
    return not (_UNIT_CELL.fullmatch(cell) or _is_number(cell) or has_image_suffix(cell))


def _is_number(cell: str) -> bool:
    return csv_parsing.to_key(cell).isdecimal()


def _choose_file_column(path: Path, rows: list[CsvRow], candidates: list[_FileColumnCandidate]) -> int:
    """Return the index of the file column. Any numeric column can match numbered images by chance."""
    finalists = [candidate for candidate in candidates if not candidate.is_numeric] or candidates
    max_match_count = max(len(candidate.images) for candidate in finalists)
    finalists = [
        candidate
        for candidate in finalists
        if len(candidate.images) >= _MIN_MATCH_FRACTION * max_match_count
        or candidate.header_rank == _HeaderRank.FILE
    ]
    best_rank = max(candidate.header_rank for candidate in finalists)
    finalists = [candidate for candidate in finalists if candidate.header_rank == best_rank]
    chosen = finalists[0]
    chosen_description = _describe_column(chosen.header, chosen.column)
    for finalist in finalists:
        if finalist.images != chosen.images:
            raise RennError(
                f"The file column of {str(path)!r} is ambiguous: {chosen_description} or "
                f"{_describe_column(finalist.header, finalist.column)}. Set `file_column`."
            )
    if chosen.is_numeric:
        for cell in rows[-1].cells:
            if has_image_suffix(cell.partition("?")[0]):
                raise RennError(
                    f"{str(path)!r} references images such as {cell!r}, which are not in its directory. The "
                    f"numbers in {chosen_description} match the filenames, but possibly by chance. Fix the "
                    "names, or set `file_column` if those numbers do identify the files."
                )
    return chosen.column


def _find_named_file_column(
    path: Path, rows: list[CsvRow], candidates: list[_FileColumnCandidate], name: str
) -> int:
    for candidate in candidates:
        if _is_same_header(candidate.header, name):
            return candidate.column
    is_header = any(_is_same_header(cell, name) for row in rows for cell in row.cells if _can_be_header(cell))
    if not is_header and name in (str(candidate.column + 1) for candidate in candidates):
        return int(name) - 1
    descriptions = " and ".join(
        _describe_column(candidate.header, candidate.column) for candidate in candidates
    )
    raise UnrelatedTableError(
        f"{str(path)!r} has no column {name!r} that references images of its directory. Columns that do: "
        f"{descriptions}."
    )


def _find_first_data_row(path: Path, rows: list[CsvRow], file_column: int, index: FileIndex) -> int:
    start = next(
        (row_index for row_index, row in enumerate(rows) if _is_data_row(path, row, file_column, index)), 0
    )
    # Preceding rows may be data too: a name without an extension is not recognized if its image is missing.
    # Include each preceding row whose other cells all recur below, in the same columns.
    data_cells = {pair for row in rows[start : start + _SAMPLE_ROW_COUNT] for pair in enumerate(row.cells)}
    while start:
        cells = rows[start - 1].cells
        other_cells = [(column, cell) for column, cell in enumerate(cells) if cell and column != file_column]
        header = to_alphanumeric(cells[file_column])
        is_header = _FILE_HEADER.match(header) or header == "id"
        if is_header or not other_cells or not data_cells.issuperset(other_cells):
            break
        start -= 1
    return start


def _is_data_row(path: Path, row: CsvRow, file_column: int, index: FileIndex) -> bool:
    cell = row.cells[file_column]
    # CelebA's lists start with their row count, which is also the name of their last image.
    is_only_cell = len(row.cells) > 1 and row.cells.count("") == len(row.cells) - 1
    is_row_count = path.suffix.lower() == ".txt" and row.line == 1 and cell.isdecimal() and is_only_cell
    return not is_row_count and index.is_image_reference(cell, path)


def _is_same_header(header: str, name: str) -> bool:
    return bool(header) and csv_parsing.to_key(header) == csv_parsing.to_key(name)


def _describe_column(header: str, column: int) -> str:
    return repr(header) if header else str(column + 1)
