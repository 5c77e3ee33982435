"""The entry points `load` and `from_arrays`: detect the source format, read it, and split it."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from pathlib import Path

from numpy.typing import ArrayLike

from renn_tf.data.class_selection import ClassDefaults, ClassSelection
from renn_tf.data.dataset import Data
from renn_tf.data.examples import TEST, TRAIN
from renn_tf.data.readers.arrays import Arrays, read_arrays
from renn_tf.data.readers.directory_tree import Directory
from renn_tf.data.readers.idx import find_idx_files, read_idx
from renn_tf.data.readers.image_directory import read_image_directory, read_image_table
from renn_tf.data.readers.npz import read_npz
from renn_tf.data.readers.table.reader import TABLE_SUFFIXES
from renn_tf.data.readers.table.structure import AUTO_COLUMNS, ColumnNames
from renn_tf.data.readers.tfds import read_tfds
from renn_tf.data.splitting import split_examples
from renn_tf.errors import RennError
from renn_tf.facts import STRETCH, ImageFit

SAMPLE_PATH = Path(__file__).parent / "sample" / "fashion_mnist.npz"
MAX_IMAGE_SIZE = 2048

type PathLike = str | os.PathLike[str]

_TFDS_NAME = re.compile(r"[a-z][a-z0-9_]*(/[\w.-]+)?(:[\d.*]+)?")

log = logging.getLogger(__name__)


class _SourceType(Enum):
    SAMPLE = "the sample"
    IMAGE_DIRECTORY = "an image directory"
    IDX = "a directory of IDX files"
    TABLE = "a table"
    NPZ = "an .npz file"
    TFDS = "a TFDS name"


def load(
    source: PathLike,
    image_shape: Sequence[int] | None = None,
    groups: int | PathLike | None = None,
    split_seed: int = 0,
    data_dir: PathLike | None = None,
    manual_dir: PathLike | None = None,
    *,
    file_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    fit: ImageFit = STRETCH,
    exclude_classes: str | Sequence[str] | None = None,
    include_classes: str | Sequence[str] | None = None,
    class_defaults: ClassDefaults | None = None,
) -> Data:
    """Load labeled images.

    Args:
        source: "sample", an image directory, a table of file and label, a directory of IDX files, an `.npz`
            file or a TFDS name.
        image_shape: The target (height, width) or (height, width, channels).
        groups: A number of random access groups, or a CSV file of person and group. The group is then the
            label, and the source's class the private label.
        split_seed: Seeds the random groups, and the splits that the source lacks.
        data_dir: The directory in which TFDS stores prepared datasets.
        manual_dir: The directory in which TFDS looks for manually downloaded files.
        file_column: The header or one-based index of a table's file column.
        label_column: The header or one-based index of its label column, or a list of binary label columns.
        fit: How images are resized to `image_shape`. For a model, pass its `image_fit`.
        exclude_classes: Labels whose images are excluded. A name such as "rejected", which could be a class
            or an exclusion label, must be in this list or in `include_classes`.
        include_classes: Labels that resemble an exclusion label, but are classes.
        class_defaults: A model's recorded decisions, for the names that neither list has.

    Example:
        >>> clothes = data.load("sample")
        >>> batches = clothes.train.dataset(64, shuffle=True)
        >>> images, labels, private_labels = clothes.test.arrays(limit=100)
        >>> images.shape
        (100, 28, 28, 1)
    """
    _check_image_shape(image_shape)
    path = Path(source).expanduser()
    source_type = _detect_source_type(source, path)
    if isinstance(label_column, str):
        label_column = [label_column]
    column_names = ColumnNames(file=file_column, labels=tuple(label_column or ()))
    quoted_source = repr(os.fspath(source))
    if column_names != AUTO_COLUMNS and source_type not in (_SourceType.TABLE, _SourceType.IMAGE_DIRECTORY):
        raise RennError(
            f"`file_column` and `label_column` apply only to a table, but {quoted_source} is "
            f"{source_type.value}."
        )
    if (data_dir or manual_dir) and source_type is not _SourceType.TFDS:
        raise RennError(
            f"`data_dir` and `manual_dir` apply only to a TFDS name, but {quoted_source} is "
            f"{source_type.value}."
        )

    if (exclude_classes or include_classes) and source_type is _SourceType.TFDS:
        raise RennError(
            "`exclude_classes` and `include_classes` do not apply to a TFDS name. Received: "
            f"source={quoted_source}"
        )
    selection = ClassSelection(exclude_classes, include_classes, class_defaults)
    tree_path = path.parent if source_type is _SourceType.TABLE else path

    def read_data(tree: Directory) -> Data:
        name = path.resolve().name
        match source_type:
            case _SourceType.SAMPLE:
                examples = read_npz(SAMPLE_PATH, image_shape, fit, selection)
                name = "sample"
            case _SourceType.IMAGE_DIRECTORY:
                examples = read_image_directory(tree, image_shape, column_names, selection)
            case _SourceType.IDX:
                examples = read_idx(path, image_shape, fit, selection)
            case _SourceType.TABLE:
                examples = read_image_table(path, tree, image_shape, column_names, selection)
            case _SourceType.NPZ:
                examples = read_npz(path, image_shape, fit, selection)
            case _SourceType.TFDS:
                name = os.fspath(source)
                examples = read_tfds(name, image_shape, data_dir, manual_dir)
        return split_examples(examples, name, groups, split_seed, selection).with_fit(fit)

    tree = Directory(tree_path)
    data = read_data(tree)
    if not tree.backups:
        return data
    log.warning("Excluded %d backup or disabled image(s), such as %r.", len(tree.backups), tree.backups[0])
    return replace(data, load_with_backups=lambda: read_data(Directory(tree_path, keeps_backups=True)))


def from_arrays(
    x_train: ArrayLike,
    y_train: ArrayLike,
    x_test: ArrayLike | None = None,
    y_test: ArrayLike | None = None,
    *,
    class_names: Sequence[str] | None = None,
    multi_label: bool = False,
    private_train: ArrayLike | None = None,
    private_test: ArrayLike | None = None,
    private_names: Sequence[str] | None = None,
    name: str | None = None,
    image_shape: Sequence[int] | None = None,
    groups: int | PathLike | None = None,
    split_seed: int = 0,
    fit: ImageFit = STRETCH,
    exclude_classes: str | Sequence[str] | None = None,
    include_classes: str | Sequence[str] | None = None,
) -> Data:
    """Build a dataset from in-memory arrays, with the rules of an `.npz` file and the options of `load`.

    Args:
        multi_label: Treat binary rows as multi-hot, even if nearly all of them are one-hot.
        name: The dataset's name in messages. With a name, a bundle also detects later changes to these
            arrays.

    Example:
        >>> images = np.random.default_rng(0).integers(0, 256, (40, 8, 8))
        >>> data.from_arrays(images, ["cat", "dog"] * 20).class_names
        ['cat', 'dog']
    """
    _check_image_shape(image_shape)
    arrays = Arrays(
        images=_index_by_split(x_train, x_test),
        labels=_index_by_split(y_train, y_test),
        private=_index_by_split(private_train, private_test),
        class_names=class_names,
        private_names=private_names,
        multi_label=multi_label,
    )
    selection = ClassSelection(exclude_classes, include_classes)
    examples = read_arrays(arrays, image_shape, fit, selection)
    data = split_examples(examples, name or "arrays", groups, split_seed, selection)
    # Without a name, modified arrays are indistinguishable from a different dataset.
    return data if name else replace(data, pictures_checksum=None)


def _detect_source_type(source: PathLike, path: Path) -> _SourceType:
    if source == "sample":
        return _SourceType.SAMPLE
    if path.is_dir():
        return _SourceType.IDX if find_idx_files(path) else _SourceType.IMAGE_DIRECTORY
    if path.is_file():
        return _SourceType.TABLE if path.suffix.lower() in TABLE_SUFFIXES else _SourceType.NPZ
    if (
        isinstance(source, str)
        and _TFDS_NAME.fullmatch(source)
        and path.suffix not in (".npz", *TABLE_SUFFIXES)
    ):
        return _SourceType.TFDS
    raise RennError(
        f"There is no file or directory {os.fspath(source)!r}. Pass an image directory, a CSV file, a "
        "directory of IDX files, an .npz file, a TFDS name or 'sample'."
    )


def _index_by_split(train: ArrayLike | None, test: ArrayLike | None) -> dict[int, ArrayLike]:
    return {split_id: array for split_id, array in ((TRAIN, train), (TEST, test)) if array is not None}


def _check_image_shape(shape: Sequence[int] | None) -> None:
    if shape is None:
        return
    if len(shape) not in (2, 3) or not all(1 <= size <= MAX_IMAGE_SIZE for size in shape):
        raise RennError(
            f"`image_shape` must be (height, width[, channels]), each in [1, {MAX_IMAGE_SIZE}]. Received: "
            f"image_shape={tuple(shape)}"
        )
