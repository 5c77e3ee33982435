"""Parse a label array of class indices, class names, one-hot rows or multi-hot rows."""

from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import ArrayLike

from renn_tf.data import exclusion_labels
from renn_tf.data.class_selection import ClassSelection
from renn_tf.data.csv_parsing import MISSING_VALUE
from renn_tf.data.examples import Labels, get_natural_sort_key
from renn_tf.errors import RennError

_NUMERIC_DTYPE_KINDS = "buif"  # bool, unsigned, signed integer and float
# Below this fraction, rows that are not one-hot are more likely errors than a multi-label task.
_MIN_MULTI_LABEL_FRACTION = 0.05


def parse_class_names(names: ArrayLike | None) -> list[str] | None:
    """Return the source's class names as strings, or None if it has none."""
    if names is None:
        return None
    strings = _to_strings(np.asarray(names).ravel())
    for name, count in Counter(strings).items():
        if count > 1:
            raise RennError(f"Class names must be unique, but {name!r} occurs twice.")
    return strings


def drop_excluded_rows(
    values: np.ndarray, names: list[str] | None, selection: ClassSelection
) -> tuple[np.ndarray, np.ndarray, list[str] | None]:
    """Return the indices and labels of the rows that are not excluded, and the remaining class names."""
    values = _squeeze_column(values)
    excluded_labels: set[object] = set()
    is_excluded: np.ndarray = np.zeros(len(values), bool)
    if values.ndim == 1 and values.dtype.kind not in _NUMERIC_DTYPE_KINDS:
        strings = _to_strings(values)
        excluded_labels.update(selection.find_excluded(strings))
        is_excluded = np.array([string in excluded_labels for string in strings], bool)
    elif values.ndim == 1:
        excluded_numbers = _find_excluded_numbers(values, names is not None, selection)
        excluded_labels.update(excluded_numbers)
        is_excluded = np.isin(values, excluded_numbers)

    excluded_names = selection.find_excluded(names or [])
    if names and excluded_names:
        excluded_labels.update(excluded_names)
        is_class = np.array([name not in excluded_names for name in names])
        if values.ndim == 2 and values.shape[1] == len(names):
            is_excluded = values[:, ~is_class].max(axis=1) > 0
            values = values[:, is_class]
        elif values.ndim == 1 and values.dtype.kind in _NUMERIC_DTYPE_KINDS:
            excluded_indices = np.flatnonzero(~is_class)
            is_excluded |= np.isin(values, excluded_indices)
            # Renumber: each class index decreases by the number of excluded classes below it.
            values = values - np.searchsorted(excluded_indices, values)
        names = [name for name in names if name not in excluded_names]

    if is_excluded.all():
        raise RennError("Every image is flagged as unlabeled or rejected.")
    exclusion_labels.warn_about_exclusions(int(is_excluded.sum()), excluded_labels)
    rows = np.flatnonzero(~is_excluded)
    return rows, values[rows], names


def _find_excluded_numbers(values: np.ndarray, has_names: bool, selection: ClassSelection) -> list[int]:
    """Return the numeric labels that are excluded. Without class names, a number is its class's name."""
    numbers = {
        str(int(value)): int(value) for value in np.unique(values).tolist() if float(value).is_integer()
    }
    excluded_names = set() if has_names else selection.find_excluded(numbers)
    decisions = {name: selection.get_decision(name) for name, number in numbers.items() if number < 0}
    excluded_names.update(name for name, is_excluded in decisions.items() if is_excluded)
    excluded_numbers = [numbers[name] for name in excluded_names]
    if None in decisions.values():
        ignore_index = exclusion_labels.find_ignore_index(values, has_names)
        if ignore_index is not None:
            excluded_numbers.append(ignore_index)
    return excluded_numbers


def parse_labels(
    values: np.ndarray,
    names: list[str] | None = None,
    *,
    multi_label: bool = False,
    allow_rare_multi_label: bool = False,
    describe_row: Callable[[int], str] = "row {} (counting from 0, over all splits)".format,
) -> Labels:
    """Return `values` as `Labels`. Numbers index `names`; without `names`, each distinct value is a class.

    Args:
        multi_label: Treat binary rows as multi-hot, even if all or nearly all are one-hot.
        allow_rare_multi_label: Treat a few rows with several labels as a multi-label task instead of an
            error.
        describe_row: Formats the location of a row in the source, for error messages.
    """
    values = _squeeze_column(values)
    if values.ndim == 2 and values.dtype.kind in _NUMERIC_DTYPE_KINDS:
        return _parse_label_rows(values, names, multi_label, allow_rare_multi_label, describe_row)
    if multi_label:
        raise RennError(
            f"`multi_label=True` requires labels of shape (n, labels). Received: shape={values.shape}"
        )
    if values.ndim != 1:
        raise RennError(f"Labels must have the shape (n,) or (n, classes). Received: shape={values.shape}")
    if values.dtype.kind in _NUMERIC_DTYPE_KINDS:
        return _parse_numeric_labels(values, names)
    return _parse_string_labels(_to_strings(values), names, describe_row)


def _squeeze_column(values: np.ndarray) -> np.ndarray:
    return values[:, 0] if values.ndim == 2 and values.shape[1] == 1 else values


def _to_strings(values: Iterable[object]) -> list[str]:
    try:
        return [item.decode() if isinstance(item, bytes) else str(item) for item in values]
    except UnicodeDecodeError as error:
        raise RennError(
            f"The label {error.object!r} is not UTF-8 text. Save the labels as strings."
        ) from None


def _parse_numeric_labels(values: np.ndarray, names: list[str] | None) -> Labels:
    if not np.isfinite(values).all() or (values != np.round(values)).any():
        raise RennError("Labels must be integers or names, but some are fractional or NaN.")
    indices = values.astype(np.int64)
    if names is None:
        distinct_values, indices = np.unique(indices, return_inverse=True)
        return Labels(indices, _to_strings(distinct_values))
    if indices.min() < 0 or indices.max() >= len(names):
        raise RennError(
            f"With {len(names)} class names, labels must lie in 0..{len(names) - 1}. Received: "
            f"min={indices.min()}, max={indices.max()}"
        )
    return Labels(indices, names)


def _parse_string_labels(
    strings: list[str], names: list[str] | None, describe_row: Callable[[int], str]
) -> Labels:
    distinct_values = set(strings)
    for string in sorted(distinct_values - set(names or ())):
        if names:
            raise RennError(f"The label {string!r} is not among the class names.")
        if len(string) != 1 and MISSING_VALUE.fullmatch(string):  # "?" and "-" can be character classes
            raise RennError(
                f"The label in {describe_row(strings.index(string))} is {string!r}. Label or remove it."
            )
    classes = names or sorted(distinct_values, key=get_natural_sort_key)
    index_by_name = {name: index for index, name in enumerate(classes)}
    return Labels(
        np.array([index_by_name[string] for string in strings], np.int64), classes, ordered=bool(names)
    )


def _parse_label_rows(
    rows: np.ndarray,
    names: list[str] | None,
    multi_label: bool,
    allow_rare_multi_label: bool,
    describe_row: Callable[[int], str],
) -> Labels:
    if not (np.isin(rows, (0, 1)).all() or np.isin(rows, (-1, 1)).all()):
        raise RennError("Labels with a column for each class must contain only 0 and 1, or only -1 and 1.")
    names = names or _to_strings(range(rows.shape[1]))
    if len(names) != rows.shape[1]:
        raise RennError(f"There are {len(names)} class names for {rows.shape[1]} columns of labels.")
    is_positive = rows > 0
    if multi_label:
        return Labels(is_positive.astype(np.float32), names)

    label_counts = is_positive.sum(axis=1)
    irregular_rows = np.flatnonzero(label_counts != 1)
    if not len(irregular_rows):
        return Labels(is_positive.argmax(axis=1), names)
    if label_counts.max() == 1 and 2 * len(irregular_rows) < len(rows):
        raise RennError(
            f"The labels are one-hot, except for {len(irregular_rows)} row(s) with no class, such as "
            f"{describe_row(irregular_rows[0])}. Label or remove those images, or add a column for 'none'."
        )
    are_rare = len(irregular_rows) < _MIN_MULTI_LABEL_FRACTION * len(rows) or (
        len(irregular_rows) == 1 and len(rows) >= 10
    )
    if are_rare and not allow_rare_multi_label:
        raise RennError(
            f"The labels are one-hot, except for {len(irregular_rows)} row(s), such as "
            f"{describe_row(irregular_rows[0])}. Fix those rows. If an image can have several labels, list a "
            "table's label columns in `label_column`, or set multi_label=True with the arrays."
        )
    return Labels(is_positive.astype(np.float32), names)
