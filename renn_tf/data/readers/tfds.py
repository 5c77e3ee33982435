"""Read an image classification dataset through tensorflow-datasets.

One pass copies the encoded images to a disk cache. They are then read like the files of a directory: in any
order, by the same decoder, and without being held in memory.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from renn_tf.data.duplicates import compute_fingerprints
from renn_tf.data.examples import TEST, TRAIN, VALIDATION, Examples, Labels
from renn_tf.data.image_store import DiskCache, ImageStore, choose_image_shape
from renn_tf.data.labels import parse_labels
from renn_tf.errors import RennError
from renn_tf.images import read_image_shape

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder

PRIVATE_ATTRIBUTES = (
    "Attractive",
    "Bags_Under_Eyes",
    "Big_Lips",
    "Eyeglasses",
    "High_Cheekbones",
    "Narrow_Eyes",
    "Oval_Face",
    "Wearing_Lipstick",
    "Wearing_Necklace",
    "Wearing_Necktie",
)
MAX_IDENTITIES = 80

# A TFDS example, as nested dicts of arrays.
type Record = dict[str, Any]
type PathLike = str | os.PathLike[str]

_SPLIT_IDS = {"train": TRAIN, "validation": VALIDATION, "valid": VALIDATION, "val": VALIDATION, "test": TEST}
_IDENTITY_SHAPE = (64, 64, 3)

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _TaskSpec:
    """The name of a TFDS builder, and the feature keys of its image, labels and label name."""

    builder: str
    image: str = "image"
    label: str = "label"
    private: str | None = None
    label_name: str | None = None


_TASKS = {
    "caltech_birds2011": _TaskSpec(builder="caltech_birds2011", label_name="label_name"),
    "cifar100_coarse": _TaskSpec(builder="cifar100", label="coarse_label", private="label"),
    "celeb_a": _TaskSpec(builder="celeb_a", label="attributes"),
    "celeb_a_identities": _TaskSpec(builder="celeb_a", label="identity"),
}


@dataclass
class _CachedExamples:
    """The labeled examples of a dataset, with their encoded images in a disk cache."""

    cache: DiskCache = field(default_factory=DiskCache)
    split_ids: list[int] = field(default_factory=list)
    labels: list[int | np.ndarray] = field(default_factory=list)
    private: list[int] = field(default_factory=list)
    label_names: dict[int, str] = field(default_factory=dict)


def read_tfds(
    name: str, image_shape: Sequence[int] | None, data_dir: PathLike | None, manual_dir: PathLike | None
) -> Examples:
    """Read the dataset `name`, after downloading and preparing it if necessary."""
    from renn_tf.data.readers import tfds_download

    base_name, colon, version = name.partition(":")
    builder_name = _TASKS[base_name].builder if base_name in _TASKS else base_name
    builder = tfds_download.find_builder(builder_name + colon + version, data_dir)
    task = _TASKS.get(base_name) or _infer_task(builder, base_name)
    tfds_download.prepare(builder, manual_dir)
    log.info("Reading %s.", name)
    cached = _cache_examples(builder, task)
    count = len(cached.split_ids)
    if not count:
        raise RennError(f"{name} has no labeled images in a split called train, validation or test.")

    labels, private = _make_labels(builder, task, cached)
    if task.label == "identity":
        image_shape = image_shape or _IDENTITY_SHAPE
    has_variable_size = None in builder.info.features[task.image].shape
    shapes = (read_image_shape(cached.cache[row]) for row in range(count if has_variable_size else 1))
    image_store = ImageStore(cached.cache.__getitem__, count, choose_image_shape(image_shape, shapes))
    return Examples(
        images=image_store,
        labels=labels,
        split_ids=np.array(cached.split_ids),
        fingerprints=compute_fingerprints(cached.cache[row] for row in range(count)),
        private=private,
        fit=image_store.fit,
    )


def _infer_task(builder: DatasetBuilder, name: str) -> _TaskSpec:
    """Find the image and label features, or raise `RennError` if the task is not image classification."""
    import tensorflow_datasets as tfds

    features = dict(builder.info.features.items())
    for keys in (builder.info.supervised_keys or [], ("image", "label")):
        if len(keys) != 2 or not all(isinstance(key, str) for key in keys):
            continue
        image, label = keys
        is_image = isinstance(features.get(image), tfds.features.Image)
        if is_image and isinstance(features.get(label), tfds.features.ClassLabel):
            return _TaskSpec(builder=name, image=image, label=label)
    raise RennError(
        f"{name} is not an image classification dataset. Its features are: {', '.join(features)}."
    )


def _cache_examples(builder: DatasetBuilder, task: _TaskSpec) -> _CachedExamples:
    cached = _CachedExamples()
    for split_id, record in _iter_records(builder, task):
        label = record[task.label]
        if task.label == "identity":
            label = label["Identity_No"]
            split_id = TRAIN  # the official splits have disjoint identities
            if label > MAX_IDENTITIES:
                continue
        elif task.label == "attributes":
            label = np.array([label[attribute] for attribute in sorted(label)])
        elif label < 0:  # TFDS's value for a withheld label
            continue
        cached.cache[len(cached.split_ids)] = record[task.image]
        cached.split_ids.append(split_id)
        cached.labels.append(label)
        if task.private:
            cached.private.append(record[task.private])
        if task.label_name:
            cached.label_names[int(label)] = record[task.label_name].decode()
    return cached


def _iter_records(builder: DatasetBuilder, task: _TaskSpec) -> Iterator[tuple[int, Record]]:
    """Yield each example's split, and the features that the task needs. The image stays encoded."""
    import tensorflow as tf
    import tensorflow_datasets as tfds

    keys = {key for key in (task.image, task.label, task.private, task.label_name) if key}
    decoders = tfds.decode.PartialDecoding(keys, decoders={task.image: tfds.decode.SkipDecoding()})
    config = tfds.ReadConfig(try_autocache=False)
    for split, split_id in _SPLIT_IDS.items():
        if split not in builder.info.splits:
            continue
        dataset = builder.as_dataset(split=split, decoders=decoders, read_config=config)
        try:
            for batch in dataset.batch(256).as_numpy_iterator():
                for index in range(len(batch[task.image])):
                    yield split_id, _slice_record(batch, index)
        except tf.errors.DataLossError:
            raise RennError(
                f"The {split} records of {builder.name} are truncated or fail their checksum. "
                f"Delete {str(builder.data_dir)!r}, so that TFDS prepares them again."
            ) from None


def _slice_record(batch: Record, index: int) -> Record:
    return {
        key: _slice_record(item, index) if isinstance(item, dict) else item[index]
        for key, item in batch.items()
    }


def _make_labels(
    builder: DatasetBuilder, task: _TaskSpec, cached: _CachedExamples
) -> tuple[Labels, Labels | None]:
    """Return the task labels, and the private labels or None."""
    features = builder.info.features
    if task.label == "identity":
        return parse_labels(np.array(cached.labels)), None
    if task.label == "attributes":
        return _partition_attributes(np.array(cached.labels, np.float32), sorted(features[task.label].keys()))
    names = [cached.label_names.get(index, name) for index, name in enumerate(features[task.label].names)]
    private = None
    if task.private:
        private = Labels(np.array(cached.private, np.int64), list(features[task.private].names))
    return Labels(np.array(cached.labels, np.int64), names), private


def _partition_attributes(rows: np.ndarray, names: list[str]) -> tuple[Labels, Labels]:
    """Partition CelebA's 40 attributes into 30 task labels and 10 private labels."""
    is_private = np.isin(names, PRIVATE_ATTRIBUTES)
    public = Labels(rows[:, ~is_private], [name for name in names if name not in PRIVATE_ATTRIBUTES])
    private = Labels(rows[:, is_private], [name for name in names if name in PRIVATE_ATTRIBUTES])
    return public, private
