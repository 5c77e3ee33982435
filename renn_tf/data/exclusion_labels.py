"""Recognize exclusion labels, such as "unlabeled" or -1, which flag an image that has no usable label."""

import logging
import re
from collections.abc import Iterable

import numpy as np

from renn_tf.errors import RennError

_NO_LABEL = re.compile(
    r"(un|not|non)(labell?ed|annotated|sorted|categori[sz]ed|tagged|reviewed)(images|data)?"
    r"|nolabels?|tolabel|tobelabell?ed"
)
# The subset that is never a class name. "no_label" can be a bottle defect, and "unsorted" a type of waste.
_NOT_ANNOTATED = re.compile(r"(un|not|non)(labell?ed|annotated)(images|data)?|tolabel|tobelabell?ed")
_REJECTED = re.compile(r"reject(ed|s)?|skipped|ignored?|discard(ed)?|excluded?|cancell?ed|deleted")
# Next to one of these, "rejected" is a class that the model should learn, as in quality control.
_ACCEPTED = re.compile(r"accept(ed|s)?|approved?|pass(ed)?|ok|good|keep|kept|included?|selected")
# The conventional ignore indices: -1 in scikit-learn and TFDS, and -100 in PyTorch.
_IGNORE_INDICES = (-1, -100)

log = logging.getLogger(__name__)


def to_alphanumeric(text: str) -> str:
    """Return `text` in lowercase, without spaces, underscores or punctuation."""
    return re.sub(r"[\W_]+", "", text.casefold())


def is_exclusion_label(text: str) -> bool:
    """Return True for words such as "unlabeled", "_ignore_" and "Rejected"."""
    return bool(_NO_LABEL.fullmatch(to_alphanumeric(text)) or _REJECTED.fullmatch(to_alphanumeric(text)))


def is_unambiguous_exclusion(name: str, labels: set[str]) -> bool:
    """Return True for "unlabeled", unless another of `labels`, such as "mislabeled", makes it a class."""
    if not _NOT_ANNOTATED.fullmatch(to_alphanumeric(name)):
        return False
    return not any(
        "labeled" in to_alphanumeric(label).replace("ll", "l")
        for label in labels
        if not is_exclusion_label(label)
    )


def is_unambiguous_class(name: str, labels: set[str]) -> bool:
    """Return True for "rejected" beside "accepted", and for such a word as one of only two `labels`."""
    if not _REJECTED.fullmatch(to_alphanumeric(name)):
        return False
    has_opposite = any(_ACCEPTED.fullmatch(to_alphanumeric(label)) for label in labels)
    return len(labels) <= 2 or (has_opposite and to_alphanumeric(name).startswith("reject"))


def find_legacy_exclusions(names: Iterable[str]) -> set[str]:
    """Return the labels that were excluded from the data of a model that recorded no decision on them."""
    distinct_labels = set(names)
    unlabeled = {name for name in distinct_labels if _NO_LABEL.fullmatch(to_alphanumeric(name))}
    rejected = {name for name in distinct_labels if _REJECTED.fullmatch(to_alphanumeric(name))}
    classes = distinct_labels - unlabeled - rejected
    if len(classes) < 2 or any(_ACCEPTED.fullmatch(to_alphanumeric(name)) for name in classes):
        return unlabeled
    return unlabeled | rejected


def find_ignore_index(labels: np.ndarray, has_names: bool) -> int | None:
    """Return the integer label, such as -1, that denotes "no class" in `labels`, or None.

    Args:
        has_names: True if the source has a list of class names, which the other labels index.
    """
    distinct_labels = set(np.unique(labels).tolist())
    negative_labels = [label for label in distinct_labels if label < 0]
    if len(negative_labels) != 1 or negative_labels[0] not in _IGNORE_INDICES:
        return None
    if not has_names and distinct_labels == {-1, 1}:  # two classes, as for a support vector machine
        return None
    if not has_names and distinct_labels in ({-1, 0}, {-1, 0, 1}):
        raise RennError(
            f"The labels are {sorted(distinct_labels)}, so -1 could be a class or denote unlabeled images. "
            "Add -1 to `include_classes` or to `exclude_classes`."
        )
    return negative_labels[0]


def warn_about_exclusions(count: int, excluded_labels: Iterable[object]) -> None:
    """Log the number of excluded images, and up to five of their labels."""
    if count:
        label_list = ", ".join(sorted({repr(label) for label in excluded_labels})[:5])
        log.warning(
            "Excluded %d image(s) with the label %s. To keep a label, add it to `include_classes`.",
            count,
            label_list,
        )
