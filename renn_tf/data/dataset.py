"""`Data`, the dataset that the loader returns, and `Split`, its training, validation or test subset."""

import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from renn_tf.data.image_store import ImageStore
from renn_tf.data.provenance import DataProvenance
from renn_tf.data.sampling import sample_rows
from renn_tf.data.split_hashes import HASH_DTYPE, SplitHashes, encode_hashes
from renn_tf.errors import RennError, escape_control_characters
from renn_tf.facts import ImageFit

if TYPE_CHECKING:
    import tensorflow as tf


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """A subset of a dataset's rows. Labels are held in memory, and images are read on demand.

    Labels are int64 `(n,)`, or multi-hot float32 `(n, labels)` for a multi-label task.
    """

    _images: np.ndarray | ImageStore
    _rows: np.ndarray
    labels: np.ndarray
    private_labels: np.ndarray | None
    _hashes: np.ndarray | None = None  # of every row of `_images`

    def __len__(self) -> int:
        return len(self._rows)

    def get_hashes(self) -> np.ndarray:
        """Return the hash of each image, or an empty array if the split has no hashes."""
        return np.empty(0, HASH_DTYPE) if self._hashes is None else self._hashes[self._rows]

    def images(self, positions: np.ndarray | slice) -> np.ndarray:
        """Return the images at these positions of the split, as uint8 `(n, height, width, channels)`."""
        return self._images[self._rows[positions]]

    def sample(self, limit: int | None, seed: int = 0, *, per_class: int | None = None) -> Split:
        """Return a seeded random sample of at most `limit` rows, in their original order.

        The sample covers every class and every private class, as far as `limit` allows.

        Args:
            per_class: Select at least this many rows of each class that has them, even beyond `limit`.

        Example:
            >>> sorted(data.load("sample").train.sample(10).labels.tolist())
            [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
        """
        if limit is None or limit >= len(self):
            return self
        label_arrays = [labels for labels in (self.labels, self.private_labels) if labels is not None]
        return self.take(sample_rows(label_arrays, limit, seed, per_class))

    def take(self, chosen: np.ndarray) -> Split:
        """Return the rows at these positions of the split."""
        private_labels = None if self.private_labels is None else self.private_labels[chosen]
        return replace(
            self, _rows=self._rows[chosen], labels=self.labels[chosen], private_labels=private_labels
        )

    def arrays(
        self, limit: int | None = None, seed: int = 0
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return uint8 images, labels and private labels (or None) of `sample(limit, seed)`, in memory."""
        sample = self.sample(limit, seed)
        return sample.images(slice(None)), sample.labels, sample.private_labels

    def batches(self, batch_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield uint8 images and their labels in order, one batch in memory at a time."""
        for start in range(0, len(self), batch_size):
            batch_slice = slice(start, start + batch_size)
            yield self.images(batch_slice), self.labels[batch_slice]

    # The annotation is quoted because `tf` is undefined at run time, and `inspect.signature` would raise.
    def dataset(self, batch_size: int, shuffle: bool = False, seed: int = 0) -> "tf.data.Dataset":  # noqa: UP037
        """Return a `tf.data.Dataset` of float32 images in 0..255 and labels.

        With `shuffle`, every epoch has a new order.
        """
        import tensorflow as tf

        def read_batch(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return self.images(positions).astype(np.float32), self.labels[positions]

        def load_batch(positions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            images, labels = tf.numpy_function(read_batch, [positions], (tf.float32, self.labels.dtype))
            return (
                tf.ensure_shape(images, (None, *self._images.shape[1:])),
                tf.ensure_shape(labels, (None, *self.labels.shape[1:])),
            )

        positions = tf.data.Dataset.range(len(self))
        if shuffle:
            positions = positions.shuffle(max(len(self), 1), seed=seed)
        return positions.batch(batch_size).map(load_batch).prefetch(2)

    def checksum(self) -> int:
        """Return a CRC-32 of every label and every image, in order. Files are read without decoding."""
        crc = zlib.crc32(self.labels.tobytes())
        for row in self._rows.tolist():
            if isinstance(self._images, ImageStore):
                image_bytes = self._images.read_encoded(row)
            else:
                image_bytes = self._images[row].tobytes()
            crc = zlib.crc32(image_bytes, crc)
        return crc

    def check(self) -> None:
        """Decode every image, so that a corrupt file raises `RennError` before a long job starts."""
        if isinstance(self._images, ImageStore):
            self._images.check(self._rows)


def concatenate_splits(*splits: Split) -> Split:
    """Return the images and labels of several splits of one dataset as one split."""
    rows = np.concatenate([split._rows for split in splits])
    return Split(splits[0]._images, rows, np.concatenate([split.labels for split in splits]), None)


def select_rows(splits: Sequence[Split], is_selected: np.ndarray) -> Split:
    """Return the selected rows of the concatenated `splits`, with their private labels, in source order."""
    private_labels = [split.private_labels for split in splits if split.private_labels is not None]
    concatenated = replace(
        concatenate_splits(*splits),
        private_labels=np.concatenate(private_labels) if private_labels else None,
        _hashes=splits[0]._hashes,
    )
    indices = np.flatnonzero(is_selected)
    return concatenated.take(indices[np.argsort(concatenated._rows[indices])])


@dataclass(frozen=True, eq=False)
class Data:
    """A labeled image dataset. No image is in two splits, and `validation` never comes from `test`.

    Attributes:
        private_names: The classes of a second label that the server should not be able to infer, if any.
        groups: The number of access groups, if they were assigned at random with `split_seed`.
        grouped: True if the classes are random or listed access groups. The private label is then the
            identity.
        ordered: False if the source defines no class order, as with directories, so that the names were
            sorted.
        drawn: The names of the splits that the source lacked, and that were sampled with `split_seed`.
        fit: How the images were resized to `image_shape`, or None for arrays that already had that size.
        pictures_checksum: A checksum of the images and labels that the test split was sampled from.
        lacks_marked: True if images were excluded as unlabeled or rejected. Release 0.1 kept them.
        excluded_classes, included_classes: The decisions on class names that were applied.
        inherited_hashes: The split of each image in the previous training runs of a model.
        split_restored: True if `inherited_hashes` changed a split.
        load_with_backups: If files such as `a.jpg.bak` were excluded, loads the data with them, for a model
            that was trained on them.
    """

    name: str
    image_shape: tuple[int, ...]
    class_names: list[str]
    private_names: list[str] | None
    train: Split
    validation: Split
    test: Split
    split_seed: int = 0
    groups: int | None = None
    ordered: bool = True
    drawn: tuple[str, ...] = ()
    fit: ImageFit | None = None
    grouped: bool = False
    pictures_checksum: int | None = None
    lacks_marked: bool = False
    _load_first_draw: Callable[[], Data] | None = None
    excluded_classes: tuple[str, ...] = ()
    included_classes: tuple[str, ...] = ()
    inherited_hashes: SplitHashes | None = None
    split_restored: bool = False
    load_with_backups: Callable[[], Data] | None = None

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def multi_label(self) -> bool:
        return self.train.labels.ndim == 2

    @cached_property
    def first_draw(self) -> Data | None:
        """For data with duplicate images, its splits for a model of release 0.1. Computed on first use."""
        return self._load_first_draw() if self._load_first_draw else None

    @property
    def splits(self) -> tuple[Split, Split, Split]:
        """The training, validation and test splits."""
        return self.train, self.validation, self.test

    @property
    def has_hashes(self) -> bool:
        """True if the three splits come from one source whose images are hashed."""
        hashes = self.train._hashes
        return hashes is not None and all(split._hashes is hashes for split in self.splits)

    def without_hashes(self) -> Data:
        """Return the same data, whose splits are neither recorded nor changed by a record."""
        train, validation, test = (replace(split, _hashes=None) for split in self.splits)
        load_first_draw = _compose(Data.without_hashes, self._load_first_draw)
        return replace(self, train=train, validation=validation, test=test, _load_first_draw=load_first_draw)

    def with_fit(self, fit: ImageFit) -> Data:
        """Return the same data, with its images resized to `image_shape` according to `fit`."""
        if self.fit is None or self.fit == fit:
            return self
        image_store = self.train._images
        if not isinstance(image_store, ImageStore):
            raise RennError(
                f"The arrays of {self.name} were resized with {self.fit}, but the model resizes its inputs "
                f"with {fit}. Load the data with fit=model.image_fit."
            )
        image_store = image_store.with_fit(fit)
        return replace(
            self,
            train=replace(self.train, _images=image_store),
            validation=replace(self.validation, _images=image_store),
            test=replace(self.test, _images=image_store),
            fit=fit,
            _load_first_draw=_compose(partial(Data.with_fit, fit=fit), self._load_first_draw),
        )

    def origin(self) -> DataProvenance:
        """Return the provenance that a model stores to reproduce these splits and random groups."""
        provenance = DataProvenance(name=self.name, split_seed=self.split_seed, groups=self.groups)
        if self.groups:
            provenance["people"] = zlib.crc32(repr(self.private_names).encode())
        elif self.grouped:
            provenance["listed_groups"] = True
        if self.pictures_checksum is not None:
            provenance["name_checksum"] = zlib.crc32(os.fsencode(self.name))
            provenance["pictures_checksum"] = self.pictures_checksum
        if self._load_first_draw is not None:
            provenance["copies_together"] = True
        if self.excluded_classes:
            provenance["excluded_classes"] = list(self.excluded_classes)
        if self.included_classes:
            provenance["included_classes"] = list(self.included_classes)
        if self.has_hashes or self.inherited_hashes:
            hashes_by_split = [split.get_hashes() for split in self.splits]
            provenance["split_hashes"] = encode_hashes(hashes_by_split, self.inherited_hashes)
        if self.split_restored:
            provenance["split_restored"] = True
        return provenance

    def __repr__(self) -> str:
        return (
            f"{escape_control_characters(self.name)}: {len(self.train):,} training, "
            f"{len(self.validation):,} validation and {len(self.test):,} test images of "
            f"{' x '.join(map(str, self.image_shape))}, "
            f"{self.num_classes} {'labels' if self.multi_label else 'classes'}"
        )


def _compose(transform: Callable[[Data], Data], load: Callable[[], Data] | None) -> Callable[[], Data] | None:
    """Return a loader that applies `transform` to the result of `load`. Unlike a lambda, it is picklable."""
    return None if load is None else partial(_load_and_transform, load, transform)


def _load_and_transform(load: Callable[[], Data], transform: Callable[[Data], Data]) -> Data:
    return transform(load())
