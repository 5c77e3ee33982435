"""The output of every reader: a source's images and labels, before splitting."""

import re
from dataclasses import dataclass

import numpy as np

from renn_tf.data.image_store import ImageStore
from renn_tf.facts import ImageFit

TRAIN = 0
VALIDATION = 1
TEST = 2


@dataclass(frozen=True)
class Labels:
    """Class indices of shape `(n,)`, or multi-hot rows of shape `(n, len(names))`, with the class names.

    `ordered` is False if the source defines no class order, so that `names` was sorted by the reader.
    """

    values: np.ndarray
    names: list[str]
    ordered: bool = True


@dataclass(frozen=True)
class FileListing:
    """Image paths, with the label and the split ID of each. For `lacks_marked`, see `Examples`."""

    paths: list[str]
    labels: Labels
    split_ids: list[int]
    lacks_marked: bool = False


@dataclass(frozen=True, kw_only=True)
class Examples:
    """All images of a source.

    Attributes:
        split_ids: The split of each image, or TRAIN if the source specifies none.
        fingerprints: A content hash of each image. Duplicates have equal hashes, regardless of the target
            size.
        private: A second label, which the server should not be able to infer.
        fit: How the images are resized, or None for arrays that needed no resizing.
        paths: The path of each image, if the images are files.
        lacks_marked: True if images were excluded as unlabeled or rejected.
    """

    images: np.ndarray | ImageStore
    labels: Labels
    split_ids: np.ndarray
    fingerprints: np.ndarray
    private: Labels | None = None
    fit: ImageFit | None = None
    paths: list[str] | None = None
    lacks_marked: bool = False

    def describe_row(self, row: int) -> str:
        """Return the path or index that identifies `row` in a message."""
        return f"image {row}" if self.paths is None else repr(self.paths[row])


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a platform-independent sort key that orders "s2" before "s10"."""
    # `re.split` keeps the captured group, so the tokens at odd indices are numbers.
    tokens = re.split(r"([0-9]+)", name.casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], name
