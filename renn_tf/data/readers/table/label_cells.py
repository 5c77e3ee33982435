"""Parse a table's label cells into class indices or multi-hot rows."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from renn_tf.data import csv_parsing
from renn_tf.data.class_selection import ClassSelection
from renn_tf.data.examples import Labels
from renn_tf.data.labels import drop_excluded_rows, parse_class_names, parse_labels
from renn_tf.data.readers.table.label_columns import BOOLEAN_VALUES
from renn_tf.errors import RennError

_INTEGER = re.compile("-?[0-9]{1,18}")
_FRACTION = re.compile(r"-?[0-9]+[.,][0-9]*[1-9][0-9]*")
_LIST = re.compile(r"""[\[{]\s*["'{\[].*[\]}]""")  # a JSON or Python literal


@dataclass(frozen=True, kw_only=True)
class LabelEntry:
    """A table row that labels one image. `location` is its file and line, for error messages."""

    location: str
    path: str
    cells: tuple[str, ...]
    split_id: int


def check_label_cells(location: str, name: str, cells: tuple[str, ...], headers: tuple[str, ...]) -> None:
    """Raise `RennError` unless `cells` are one class, or one boolean for each of `headers`."""
    if headers:
        for header, cell in zip(headers, cells, strict=True):
            if cell not in BOOLEAN_VALUES and csv_parsing.to_key(cell) not in BOOLEAN_VALUES:
                raise RennError(f"{location}: {header!r} of {name!r} is {cell!r}. Write 0 or 1.")
        return
    (cell,) = cells
    if csv_parsing.MISSING_VALUE.fullmatch(cell):
        raise RennError(f"{location}: {name!r} has no label. Fill in the cell, or remove the row.")
    if _FRACTION.fullmatch(cell):
        raise RennError(f"{location}: a label must be a name or an integer. Received: label={cell!r}")
    if _LIST.fullmatch(cell):
        raise RennError(
            f"{location}: {name!r} has a list for a label. For several labels, give each a column of 0 and 1."
        )


def read_labels(
    entries: list[LabelEntry], headers: tuple[str, ...], is_user_specified: bool, selection: ClassSelection
) -> tuple[list[LabelEntry], Labels]:
    """Return the entries that are not excluded, and their labels.

    Args:
        headers: The names of the binary label columns, or an empty tuple for one column of classes.
        is_user_specified: True if the user specified the label columns.
    """
    values = _parse_boolean_cells(entries) if headers else _parse_class_cells(entries)
    rows, values, names = drop_excluded_rows(values, parse_class_names(headers or None), selection)
    included_entries = [entries[row] for row in rows]
    if not headers:
        _check_no_text_outlier(included_entries)
        values = _parse_class_cells(included_entries)  # without "unlabeled" and the like, all may be numeric
    labels = parse_labels(
        values,
        names,
        allow_rare_multi_label=is_user_specified,
        describe_row=lambda row: included_entries[row].location,
    )
    if not headers:
        _check_no_compound_labels(labels, included_entries)
    return included_entries, labels


def _parse_boolean_cells(entries: list[LabelEntry]) -> np.ndarray:
    distinct_cells = {cell for entry in entries for cell in entry.cells}
    flag_by_cell = {cell: BOOLEAN_VALUES[csv_parsing.to_key(cell)] for cell in distinct_cells}
    flags = np.array([[flag_by_cell[cell] for cell in entry.cells] for entry in entries], np.int8)
    if 0 in flags and -1 in flags:
        rarer_flag = min((0, -1), key=lambda flag: np.count_nonzero(flags == flag))
        row = np.flatnonzero((flags == rarer_flag).any(axis=1))[0]
        raise RennError(
            f"{entries[row].location}: the labels contain both 0 and -1, so one of them may mean 'unsure'. "
            "Write 0 or 1 in those cells, or remove their rows."
        )
    return flags


def _parse_class_cells(entries: list[LabelEntry]) -> np.ndarray:
    cells = [entry.cells[0] for entry in entries]
    counts = Counter(cells)
    keys = {cell: csv_parsing.to_key(cell) for cell in counts}
    if all(_INTEGER.fullmatch(key) for key in keys.values()):
        return np.array([int(keys[cell]) for cell in cells])
    # "Cat" and "cat" are one class, named by the more frequent spelling. The letters "A" and "a" are two.
    canonical_names = {}
    for cell in sorted(counts, key=lambda cell: (counts[cell], cell)):
        canonical_names[keys[cell]] = cell
    return np.array([cell if len(cell) == 1 else canonical_names[keys[cell]] for cell in cells], object)


def _check_no_text_outlier(entries: list[LabelEntry]) -> None:
    """Reject a single text cell, such as "about 1", in a numeric column, where it would become a class."""
    distinct_cells = {entry.cells[0] for entry in entries}
    text_cells = {cell for cell in distinct_cells if not _INTEGER.fullmatch(csv_parsing.to_key(cell))}
    outliers = [entry for entry in entries if entry.cells[0] in text_cells]
    if len(outliers) == 1 and len(entries) > 2:
        (outlier,) = outliers
        raise RennError(
            f"{outlier.location}: all other labels are integers. Received: label={outlier.cells[0]!r}"
        )


def _check_no_compound_labels(labels: Labels, entries: list[LabelEntry]) -> None:
    """Reject "cat;dog" as a class beside "cat" and "dog"."""
    class_names = set(labels.names)
    for index, name in enumerate(labels.names):
        tokens = re.split(r"[\s,;|]+", name)
        if len(tokens) > 1 and class_names.issuperset(tokens):
            location = entries[np.flatnonzero(labels.values == index)[0]].location
            raise RennError(
                f"{location}: {name!r} could be one class or several labels. For several labels, give each a "
                f"column of 0 and 1. For one class, write it as {'_'.join(tokens)!r}."
            )
