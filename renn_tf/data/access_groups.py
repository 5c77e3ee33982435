"""Assign identities to access groups, at random or from a CSV file of person and group.

The group becomes the task label, and the identity becomes the private label.
"""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from renn_tf.data.csv_parsing import (
    DELIMITERS,
    MISSING_VALUE,
    NUMBER,
    CsvRow,
    count_columns,
    read_rows,
    read_text,
    to_key,
)
from renn_tf.data.examples import Examples, Labels, get_natural_sort_key
from renn_tf.data.exclusion_labels import to_alphanumeric
from renn_tf.errors import RennError

MAX_TABLE_BYTES = 10 * 2**20

_IDENTITY_HEADER = re.compile("person|people|name|class|subject|identity")
_GROUP_HEADER = re.compile("(access|user|security)?groups?(name|id|number|no)?")

log = logging.getLogger(__name__)


def assign_groups(examples: Examples, groups: int | str | os.PathLike[str], seed: int) -> Examples:
    """Relabel by group. `groups` is a number of equal-sized random groups, or the path of a CSV file."""
    identities = examples.labels
    if identities.values.ndim != 1:
        raise RennError("`groups` requires one class for each image, but this data is multi-label.")
    if isinstance(groups, int):
        if not 2 <= groups <= len(identities.names):
            raise RennError(
                f"`groups` must be in [2, {len(identities.names)}], the number of classes. Received: "
                f"groups={groups}"
            )
        group_indices = np.random.default_rng(seed).permutation(len(identities.names)) % groups
        names = [f"group {index + 1}" for index in range(groups)]
    else:
        group_names = read_group_table(Path(groups), identities.names)
        names = sorted(set(group_names), key=get_natural_sort_key)
        group_indices = np.array([names.index(group) for group in group_names], np.int64)
        # A misspelled group appears in this log line as an extra group.
        log.info("Identities in each group: %r", {name: group_names.count(name) for name in names})
    labels = Labels(group_indices[identities.values], names, ordered=isinstance(groups, int))
    return replace(examples, labels=labels, private=identities)


class _ColumnScore(NamedTuple):
    """The score of a candidate identity column, compared field by field."""

    match_count: int
    has_header: bool


def read_group_table(path: Path, identities: Sequence[str]) -> list[str]:
    """Return the group of each of `identities`, which are matched regardless of case and whitespace.

    The delimiter and the identity column are those that match the most identities. Rows above the first match
    are titles and headers. An identity that is missing, or is in two groups, raises `RennError`.
    """
    quoted_path = repr(str(path))
    identity_by_key = {to_key(identity): identity for identity in identities}
    if len(identity_by_key) < len(identities):
        raise RennError(
            f"Two classes differ only in case, whitespace or leading zeros, so {quoted_path} cannot "
            "distinguish them."
        )
    if not path.is_file():
        raise RennError(
            f"`groups` must be a number or the path of an existing CSV file. Received: groups={quoted_path}"
        )
    text = read_text(path, MAX_TABLE_BYTES)
    parsed_tables = [read_rows(path, text, delimiter) for delimiter in DELIMITERS]
    rows = max(parsed_tables, key=lambda rows: max(_score_columns(rows, set(identity_by_key))))
    identity_column = _find_identity_column(quoted_path, rows, set(identity_by_key))
    data_rows = [row for row in rows if to_key(row.cells[identity_column]) in identity_by_key]
    if not data_rows or count_columns(data_rows) < 2:
        raise RennError(
            f"{quoted_path} must have a person column and a group column, with the identities named as in "
            f"the data, such as {identities[0]!r}."
        )
    header_rows = [row for row in rows if row.line < data_rows[0].line]
    group_column = _find_group_column(quoted_path, header_rows, data_rows, identity_column)

    group_by_key: dict[str, str] = {}
    group_by_identity: dict[str, str] = {}
    for line, cells in data_rows:
        identity = identity_by_key[to_key(cells[identity_column])]
        group_cell = cells[group_column]
        if MISSING_VALUE.fullmatch(group_cell):
            raise RennError(f"{quoted_path}, line {line}: {identity!r} has no group. Fill in the cell.")
        if NUMBER.fullmatch(group_cell.lower()):
            group_cell = to_key(group_cell)
        group = group_by_key.setdefault(to_key(group_cell), group_cell)
        if group_by_identity.setdefault(identity, group) != group:
            raise RennError(
                f"{quoted_path}, line {line}: {identity!r} is in both {group_by_identity[identity]!r} "
                f"and {group!r}."
            )

    missing_identities = [identity for identity in identities if identity not in group_by_identity]
    if missing_identities:
        raise RennError(
            f"{quoted_path} has no row for {len(missing_identities)} of the identities, such as "
            f"{missing_identities[0]!r}."
        )
    unmatched_count = len(rows) - len(header_rows) - len(data_rows)
    if unmatched_count:
        log.info("Skipped %d row(s) of %s that match no identity in the data.", unmatched_count, quoted_path)
    return [group_by_identity[identity] for identity in identities]


def _score_columns(rows: list[CsvRow], identities: set[str]) -> list[_ColumnScore]:
    scores = []
    for column in range(count_columns(rows)):
        cells = [to_key(row.cells[column]) for row in rows]
        first_match = next((index for index, cell in enumerate(cells) if cell in identities), len(cells))
        has_header = any(_IDENTITY_HEADER.search(cell) for cell in cells[:first_match])
        scores.append(_ColumnScore(len(identities.intersection(cells)), has_header))
    return scores


def _find_identity_column(quoted_path: str, rows: list[CsvRow], identities: set[str]) -> int:
    """Return the column with the most identities. Reject a tie, as between row numbers and numeric IDs."""
    scores = _score_columns(rows, identities)
    max_score = max(scores)
    best_columns = [column for column, score in enumerate(scores) if score == max_score]
    distinct_columns = {tuple(to_key(row.cells[column]) for row in rows) for column in best_columns}
    if max_score.match_count and len(distinct_columns) > 1:
        raise RennError(
            f"The identity column of {quoted_path} is ambiguous. Give exactly one column the header 'person'."
        )
    return best_columns[0]


def _find_group_column(
    quoted_path: str, header_rows: list[CsvRow], data_rows: list[CsvRow], identity_column: int
) -> int:
    """Return the column with the header "group", or else the only other nonempty column."""
    named_columns = []
    nonempty_columns = []
    for column in range(count_columns(data_rows)):
        if column == identity_column:
            continue
        if any(_GROUP_HEADER.fullmatch(to_alphanumeric(row.cells[column])) for row in header_rows):
            named_columns.append(column)
        if any(row.cells[column] for row in data_rows):
            nonempty_columns.append(column)
    candidates = named_columns or nonempty_columns
    if len(candidates) != 1:
        raise RennError(
            f"The group column of {quoted_path} is ambiguous. Give exactly one column the header 'group'."
        )
    return candidates[0]
