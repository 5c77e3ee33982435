"""Find a directory's label tables, and list the images and labels that they contain."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from renn_tf.data import csv_parsing
from renn_tf.data.class_selection import AmbiguousClassError, ClassSelection
from renn_tf.data.csv_parsing import CsvRow
from renn_tf.data.examples import TRAIN, FileListing
from renn_tf.data.readers.directory_tree import Directory
from renn_tf.data.readers.split_names import parse_split_name
from renn_tf.data.readers.table.file_index import FileIndex
from renn_tf.data.readers.table.label_cells import LabelEntry, check_label_cells, read_labels
from renn_tf.data.readers.table.label_columns import ColumnRoles, find_included_statuses, infer_column_roles
from renn_tf.data.readers.table.structure import ColumnNames, UnrelatedTableError, read_table
from renn_tf.errors import RennError

CSV_SUFFIXES = (".csv", ".tsv")
TABLE_SUFFIXES = (*CSV_SUFFIXES, ".txt")

log = logging.getLogger(__name__)


def find_tables(root: Directory, suffixes: tuple[str, ...]) -> list[Path]:
    """Return the tables in `root`, or else in its subdirectories.

    If a table is named for the training split, only the tables that are named for splits are returned.
    """
    for directories in ([root], root.subdirectories):
        files = [Path(file) for directory in directories for file in directory.files]
        table_paths = [
            path for path in files if path.suffix.lower() in suffixes and _can_contain_labels(path)
        ]
        if table_paths:
            split_ids = {path: _infer_table_split(path, root) for path in table_paths}
            if TRAIN in split_ids.values():
                return [path for path in table_paths if split_ids[path] is not None]
            return table_paths
    return []


def _can_contain_labels(path: Path) -> bool:
    """Return False for a readme, a license, and the placeholder labels of a sample_submission.csv."""
    name = path.name.lower()
    return "submission" not in name and not name.startswith(("readme.", "license.", "licence."))


def _infer_table_split(table: Path, root: Directory) -> int | None:
    split_id = parse_split_name(table.stem)
    if split_id is None and table.parent != root.path:
        return parse_split_name(table.parent.name)
    return split_id


def read_label_tables(
    index: FileIndex,
    paths: list[Path],
    column_names: ColumnNames,
    selection: ClassSelection,
    *,
    infer_split_from_filename: bool,
) -> FileListing:
    """List the images that the tables reference, in directory order regardless of the row order.

    Args:
        infer_split_from_filename: Assign a table such as `test.csv` to the split in its filename.
    """
    columns_by_split = _read_labeled_tables(index, paths, column_names, selection)
    all_headers = {_get_label_headers(columns) for columns in columns_by_split.values()}
    if len(all_headers) > 1:
        raise RennError(f"The tables in {index.root} differ in their columns of labels.")

    entry_by_path: dict[str, LabelEntry] = {}
    for split_id, columns in columns_by_split.items():
        for entry in iter_entries(columns, index, split_id, split_id if infer_split_from_filename else TRAIN):
            previous_entry = entry_by_path.setdefault(entry.path, entry)
            if (previous_entry.cells, previous_entry.split_id) != (entry.cells, entry.split_id):
                raise RennError(
                    f"{entry.location}: {entry.path!r} was listed before, with another label or split. Give "
                    "each image one row. For several labels, give each label a column of 0 and 1."
                )
    if not entry_by_path:
        raise RennError(f"Every row of the table in {index.root} is flagged as rejected.")
    unlisted_paths = [path for path in index.paths if path not in entry_by_path]
    if unlisted_paths:
        log.warning("Excluded %d image(s) with no label, such as %r.", len(unlisted_paths), unlisted_paths[0])

    ordered_entries = [entry_by_path[path] for path in index.paths if path in entry_by_path]
    entries, labels = read_labels(ordered_entries, all_headers.pop(), bool(column_names.labels), selection)
    has_rejections = any(columns.has_rejections for columns in columns_by_split.values())
    return FileListing(
        paths=[entry.path for entry in entries],
        labels=labels,
        split_ids=[entry.split_id for entry in entries],
        lacks_marked=has_rejections or len(entries) < len(ordered_entries),
    )


def iter_entries(
    columns: ColumnRoles, index: FileIndex, preferred_split_id: int, split_id: int
) -> Iterator[LabelEntry]:
    """Yield an entry for each row that is not flagged as rejected.

    Args:
        preferred_split_id: The split whose directory is searched first, unless the row specifies a split.
        split_id: The split of the images, unless the row specifies one.
    """
    table = columns.table
    headers = _get_label_headers(columns)
    rejections = []
    for row in table.rows:
        rejection = columns.get_rejection(row.cells)
        if rejection:
            rejections.append(rejection)
            continue
        location = f"{table}, line {row.line}"
        name = row.cells[table.file]
        if columns.split is not None:
            split_id = _parse_row_split(location, name, row, columns.split)
            preferred_split_id = split_id
        path = _resolve_image_path(location, name, index, table.path, preferred_split_id)
        cells = tuple(row.cells[column] for column in columns.labels)
        check_label_cells(location, name, cells, headers)
        yield LabelEntry(location=location, path=path, cells=cells, split_id=split_id)
    if rejections:
        log.warning(
            "Excluded %d row(s) of %s that are flagged with %r.", len(rejections), table, rejections[0]
        )


def check_directories_match_table(
    index: FileIndex, path: Path, class_by_path: dict[str, int], selection: ClassSelection
) -> set[str]:
    """Raise `RennError` if the table at `path` contradicts class directories such as `part_1/` and `part_2/`.

    Returns the paths of the images that the table flags as rejected or unlabeled.
    """
    try:
        columns = infer_column_roles(read_table(path, index, None), (), selection)
    except UnrelatedTableError:
        return set()
    except AmbiguousClassError:
        raise
    except RennError:
        columns = None
    if columns is None or not columns.labels:
        log.warning(
            "Using the directories as classes. To use the labels in %r, pass it as the data.", str(path)
        )
        return set()

    excluded_labels = selection.find_excluded(columns.table.get_column(columns.labels[0]))
    rejected_paths = set()
    pairs = set()
    for row in columns.table.rows:
        matches = index.find(
            row.cells[columns.table.file], path, _infer_table_split(path, index.root) or TRAIN
        )
        if len(matches) != 1 or matches[0] not in class_by_path:
            continue
        if columns.get_rejection(row.cells) or row.cells[columns.labels[0]] in excluded_labels:
            rejected_paths.add(matches[0])
        else:
            label = tuple(csv_parsing.to_key(row.cells[column]) for column in columns.labels)
            pairs.add((class_by_path[matches[0]], label))

    # A single column with another header, such as "photographer", is metadata and not a label.
    is_metadata_column = (
        len(columns.labels) == 1 and not columns.has_label_header and any(columns.table.headers)
    )
    if is_metadata_column:
        log.warning(
            "Using the directories as classes. To use the labels in %r, pass it as the data.", str(path)
        )
    elif len(pairs) > len({directory for directory, _ in pairs}):  # some directory has several labels
        raise RennError(
            f"The directories in {index.root} and the labels in {str(path)!r} define different classes. Pass "
            "that file as the data to use its labels, or move it out to use the directories."
        )
    return rejected_paths


def _read_labeled_tables(
    index: FileIndex, paths: list[Path], column_names: ColumnNames, selection: ClassSelection
) -> dict[int, ColumnRoles]:
    """Return the column roles of each table that labels images, by split ID."""
    labeled_tables: list[ColumnRoles] = []
    errors: list[RennError] = []
    for path in paths:
        try:
            columns = infer_column_roles(
                read_table(path, index, column_names.file), column_names.labels, selection
            )
        except UnrelatedTableError as error:
            errors.append(error)
            continue
        if columns.labels:
            labeled_tables.append(
                replace(columns, included_statuses=find_included_statuses(columns, selection))
            )
        else:
            errors.append(RennError(f"{str(path)!r} has a file column, but no label column."))
    if not labeled_tables:
        raise errors[0]
    columns_by_split = {
        _infer_table_split(columns.table.path, index.root) or TRAIN: columns for columns in labeled_tables
    }
    if len(columns_by_split) < len(labeled_tables):
        names = ", ".join(repr(columns.table.path.name) for columns in labeled_tables[:6])
        raise RennError(f"{index.root} has several tables for one split: {names}. Pass one as the data.")
    for skip_error in errors:
        log.warning("Skipped a table. %s", skip_error)
    return columns_by_split


def _get_label_headers(columns: ColumnRoles) -> tuple[str, ...]:
    """Return the label names if each label has its own column, or else an empty tuple."""
    if len(columns.labels) == 1:
        return ()
    return tuple(columns.table.headers[column] or str(column + 1) for column in columns.labels)


def _parse_row_split(location: str, name: str, row: CsvRow, column: int) -> int:
    split_id = parse_split_name(row.cells[column])
    if split_id is None:
        raise RennError(f"{location}: the split of {name!r} must be train, val or test.")
    return split_id


def _resolve_image_path(location: str, name: str, index: FileIndex, table: Path, split_id: int) -> str:
    matches = index.find(name, table, split_id)
    if not matches:
        raise RennError(f"{location}: there is no image {name!r} under {index.root}. Fix or remove the row.")
    if len(matches) > 1:
        raise RennError(f"{location}: {name!r} could be {matches[0]!r} or {matches[1]!r}. Write its path.")
    if index.is_from_other_split(name, matches[0], split_id):
        raise RennError(
            f"{location}: the only {name!r} is {matches[0]!r}, in another split. "
            "Remove the row, or write the path if that image is meant."
        )
    return matches[0]
