"""Random sampling of rows that covers every class."""

import numpy as np


def find_first_rows_per_class(labels: np.ndarray, per_class: int = 1) -> np.ndarray:
    """Return the first `per_class` rows of each class, in ascending order.

    For multi-hot `labels`, each column counts as two classes: its positive rows and its negative rows.
    """
    if labels.ndim == 2:
        rows = [find_first_rows_per_class(column, per_class) for column in labels.T]
        return np.unique(np.concatenate(rows))
    sort_order = np.argsort(labels, kind="stable")
    sorted_labels = labels[sort_order]
    index_in_class = np.arange(len(labels)) - np.searchsorted(sorted_labels, sorted_labels)
    return np.sort(sort_order[index_in_class < per_class])


def sample_rows(label_arrays: list[np.ndarray], limit: int, seed: int, per_class: int | None) -> np.ndarray:
    """Return `limit` random rows in ascending order, including a row of each class of each label array.

    The rows are shuffled, the first row of each class is selected, and the remainder is filled from the
    front. A uniform sample that already covers every class is therefore returned unchanged.

    Args:
        label_arrays: The task labels and any private labels. If `limit` is too small for all their classes,
            the first array has priority.
        per_class: If set, select this many rows of each class, even if the total exceeds `limit`.
    """
    permutation = np.random.default_rng(seed).permutation(len(label_arrays[0]))
    is_selected = np.zeros(len(permutation), bool)
    for labels in label_arrays:
        required_rows = find_first_rows_per_class(labels[permutation], per_class or 1)
        required_rows = required_rows[~is_selected[required_rows]]
        if per_class is None:
            required_rows = required_rows[: limit - is_selected.sum()]
        is_selected[required_rows] = True
    remaining_count = max(limit - is_selected.sum(), 0)
    is_selected[np.flatnonzero(~is_selected)[:remaining_count]] = True
    return np.sort(permutation[is_selected])
