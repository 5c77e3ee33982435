"""Infer a table's label, split and review columns, and detect the rows that a review column rejects."""

import re
from collections import defaultdict
from dataclasses import dataclass

from renn_tf.data import csv_parsing, exclusion_labels
from renn_tf.data.class_selection import ClassSelection
from renn_tf.data.readers.split_names import parse_split_name, split_words
from renn_tf.data.readers.table.structure import Table
from renn_tf.errors import RennError

# The values of a boolean column, normalized by `to_key`. -1 means false, as in CelebA.
BOOLEAN_VALUES = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0, "-1": -1}

_LABEL_HEADER = re.compile(
    "(label|class|category|target|species|breed|diagnosis|choice)(e?s)?(name|id|index)?"
)
_SPLIT_HEADER = re.compile("split|set|subset|dataset|datasets|partition|usage")
_FOLD_HEADER = re.compile("k?fold|(is|in)(train|training|val|valid|validation|test)(image|set)?")
_STATUS_HEADER = re.compile("(review|annotation|label|task|qa)?(status|state|answer|decision|verdict)|review")
_REJECTED_HEADER = re.compile("(is|was)?(rejected|skipped|cancell?ed|ignored?|excluded?|discarded|deleted)")
_APPROVED_HEADER = re.compile("(is|was)?(approved|accepted)")
_MAX_NON_BOOLEAN_FRACTION = 0.05  # of a column's cells, for it to count as boolean


@dataclass(frozen=True, kw_only=True)
class ColumnRoles:
    """The roles of a table's columns.

    Attributes:
        labels: No column, one column of classes, or one binary column for each label.
        has_label_header: True if the user, or a header such as "label", identified the label columns.
        split: The column of train, val and test values, if any.
        reviews: The columns that can flag a row as rejected.
        included_statuses: The values in those columns that resemble an exclusion label, but denote a class.
    """

    table: Table
    labels: list[int]
    has_label_header: bool
    split: int | None
    reviews: list[int]
    included_statuses: frozenset[str] = frozenset()

    @property
    def has_rejections(self) -> bool:
        return any(self.get_rejection(row.cells) for row in self.table.rows)

    def get_rejection(self, cells: list[str]) -> str | None:
        """Return the "header = value" that rejects or skips a row, or None if the row is accepted."""
        for column in self.reviews:
            if cells[column] in self.included_statuses:
                continue
            if _is_rejection(_normalize_header(self.table.headers[column]), cells[column]):
                return f"{self.table.headers[column]} = {cells[column]}"
        return None


def infer_column_roles(
    table: Table, requested_names: tuple[str, ...], selection: ClassSelection, classes: set[str] | None = None
) -> ColumnRoles:
    """Infer the role of each column, or raise `RennError` if the label columns are ambiguous.

    Args:
        requested_names: The label columns that the user specified, if any.
        classes: The class names, if known. A column that contains only these is then the label column.
    """
    column_cells = {
        column: table.get_column(column)
        for column in range(len(table.headers))
        if column != table.file and any(table.get_column(column))
    }
    headers = {column: _normalize_header(table.headers[column]) for column in column_cells}
    split = next(
        (column for column in column_cells if _is_split_column(headers[column], column_cells[column])),
        None,
    )
    reviews = [column for column in column_cells if _is_review_column(headers[column], column_cells[column])]
    label_header_columns = [column for column in column_cells if _LABEL_HEADER.fullmatch(headers[column])]
    candidate_cells = {
        column: cells
        for column, cells in column_cells.items()
        if column in label_header_columns or not (column == split or _is_row_number_column(cells))
    }

    known_class_columns = []
    if classes and not requested_names:
        known_class_columns = [
            column for column, cells in candidate_cells.items() if classes.issuperset(cells)
        ]

    if requested_names:
        labels = [table.find_column(name) for name in requested_names]
        _check_label_columns(table, labels)
    elif known_class_columns:
        labels = known_class_columns[:1]
    elif label_header_columns:
        labels = _choose_by_header(table, candidate_cells, label_header_columns, reviews)
    else:
        label_columns = _find_included_review_columns(table, candidate_cells, reviews, selection)
        reviews = [column for column in reviews if column not in label_columns]
        labels = _choose_by_content(table, candidate_cells, reviews)
    reviews = [column for column in reviews if column not in labels]
    return ColumnRoles(
        table=table,
        labels=labels,
        has_label_header=bool(requested_names or label_header_columns),
        split=None if split in labels else split,
        reviews=reviews,
    )


def _find_included_review_columns(
    table: Table, candidate_cells: dict[int, list[str]], reviews: list[int], selection: ClassSelection
) -> list[int]:
    """Return the review columns that are labels, as `cancelled` can be in `file,paid,pending,cancelled`."""
    boolean_columns = [
        column
        for column in candidate_cells
        if _is_binary_label_column(table.headers[column], candidate_cells[column])
    ]
    if len(set(boolean_columns) - set(reviews)) < 2:
        return []
    return [
        column
        for column in boolean_columns
        if column in reviews and not selection.require_decision(table.headers[column], "a review column")
    ]


def find_included_statuses(columns: ColumnRoles, selection: ClassSelection) -> frozenset[str]:
    """Return the statuses that are classes. One is ambiguous if it would remove every row of some label."""
    table, labels = columns.table, columns.labels
    if len(labels) != 1:
        return frozenset()
    ambiguous_statuses = set()
    for column in columns.reviews:
        statuses_by_label = defaultdict(set)
        for label, status in zip(table.get_column(labels[0]), table.get_column(column), strict=True):
            statuses_by_label[csv_parsing.to_key(label)].add(status)
        for label, statuses in statuses_by_label.items():
            if not csv_parsing.MISSING_VALUE.fullmatch(label) and all(
                map(exclusion_labels.is_exclusion_label, statuses)
            ):
                ambiguous_statuses.update(statuses)
    return frozenset(
        status for status in sorted(ambiguous_statuses) if not selection.require_decision(status)
    )


def _normalize_header(header: str) -> str:
    return "".join(split_words(header))


def _is_split_column(header: str, cells: list[str]) -> bool:
    splits = [parse_split_name(cell) for cell in set(cells)]
    if _SPLIT_HEADER.fullmatch(header):
        return any(split is not None for split in splits)
    return not header and len(splits) > 1 and None not in splits


def _is_review_column(header: str, cells: list[str]) -> bool:
    if _REJECTED_HEADER.fullmatch(header) or _APPROVED_HEADER.fullmatch(header):
        return _is_boolean_column(cells)
    if header == "confidence":  # in Open Images, 0 means that a person verified the label as wrong
        return {csv_parsing.to_key(cell) for cell in set(cells)} == {"0", "1"}
    return bool(_STATUS_HEADER.fullmatch(header)) and any(
        map(exclusion_labels.is_exclusion_label, set(cells))
    )


def _is_rejection(header: str, cell: str) -> bool:
    if _STATUS_HEADER.fullmatch(header):
        return exclusion_labels.is_exclusion_label(cell)
    flag = BOOLEAN_VALUES.get(csv_parsing.to_key(cell))
    if _REJECTED_HEADER.fullmatch(header):
        return flag == 1
    return flag in (0, -1)


def _is_boolean_column(cells: list[str]) -> bool:
    """Return True if `cells` are boolean, except for blanks and a few values that are rejected later."""
    invalid_values = {cell for cell in set(cells) if cell and csv_parsing.to_key(cell) not in BOOLEAN_VALUES}
    invalid_count = sum(cell in invalid_values for cell in cells)
    boolean_count = len(cells) - cells.count("") - invalid_count
    return invalid_count <= max(1, _MAX_NON_BOOLEAN_FRACTION * len(cells)) and boolean_count > invalid_count


def _is_row_number_column(cells: list[str]) -> bool:
    """Return True for a column of row numbers, from 0 or from 1."""
    if len(cells) <= 2 or cells[0] not in ("0", "1"):
        return False
    return cells == [str(int(cells[0]) + row) for row in range(len(cells))]


def _check_label_columns(table: Table, labels: list[int]) -> None:
    if table.file in labels:
        raise RennError(
            f"Column {table.describe_column(table.file)} of {table} is the file column, not a label column."
        )
    if len(set(labels)) < len(labels):
        raise RennError(f"`label_column` must not list a column of {table} twice.")


def _choose_by_header(
    table: Table, candidate_cells: dict[int, list[str]], label_header_columns: list[int], reviews: list[int]
) -> list[int]:
    """Choose the label columns of a table in which some headers resemble "label" or "class"."""
    candidates = [column for column in candidate_cells if column not in reviews]
    boolean_columns = [
        column
        for column in candidates
        if table.headers[column] and _is_boolean_column(candidate_cells[column])
    ]
    if len(label_header_columns) == 1:
        # "target" may be one attribute of several.
        if label_header_columns[0] in boolean_columns and len(boolean_columns) > 2:
            raise _make_ambiguity_error(table, boolean_columns)
        return label_header_columns
    if boolean_columns == candidates:  # such as label_1, label_2 and label_3
        return boolean_columns
    # `class_id` and `class_name` are redundant, and the names are more informative.
    combinations = set(zip(*(candidate_cells[column] for column in label_header_columns), strict=True))
    if all(len(set(candidate_cells[column])) == len(combinations) for column in label_header_columns):
        name_columns = [
            column
            for column in label_header_columns
            if not csv_parsing.NUMBER.fullmatch(candidate_cells[column][0])
        ]
        return name_columns[:1] if name_columns else label_header_columns[:1]
    exact_matches = [
        column for column in label_header_columns if split_words(table.headers[column]) == ["label"]
    ]
    if len(exact_matches) == 1:
        return exact_matches
    raise _make_ambiguity_error(table, label_header_columns)


def _choose_by_content(table: Table, candidate_cells: dict[int, list[str]], reviews: list[int]) -> list[int]:
    """Choose the label columns if no header identifies them: the only column, or several boolean columns."""
    if len(candidate_cells) < 2:
        return list(candidate_cells)
    candidates = [column for column in candidate_cells if column not in reviews]
    boolean_columns = [
        column
        for column in candidates
        if _is_binary_label_column(table.headers[column], candidate_cells[column])
    ]
    if len(boolean_columns) < 2:
        raise _make_ambiguity_error(table, list(candidate_cells))
    for column in candidates:
        if column not in boolean_columns:
            raise RennError(
                f"{table} has {len(boolean_columns)} binary columns, and also "
                f"{table.describe_column(column)}. Remove that column, or list each label column in "
                "`label_column`. A split column must have the header 'split', and contain train, val or "
                "test."
            )
    return boolean_columns


def _is_binary_label_column(header: str, cells: list[str]) -> bool:
    normalized_header = _normalize_header(header)
    is_split_header = _SPLIT_HEADER.fullmatch(normalized_header) or _FOLD_HEADER.fullmatch(normalized_header)
    return bool(header) and not is_split_header and _is_boolean_column(cells)


def _make_ambiguity_error(table: Table, columns: list[int]) -> RennError:
    descriptions = ", ".join(map(table.describe_column, columns[:12]))
    return RennError(
        f"The label column of {table} is ambiguous: {descriptions}. Set `label_column`. For several binary "
        "label columns, list each of them."
    )
