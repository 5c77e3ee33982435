"""Map a dataset's classes to the output indices of a trained model."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from renn_tf.data.dataset import Data, Split
from renn_tf.data.provenance import DataProvenance
from renn_tf.data.split_restoration import restore_training_splits
from renn_tf.errors import RennError
from renn_tf.facts import STRETCH, ImageFit

log = logging.getLogger(__name__)


class Classifier(Protocol):
    """The interface shared by a split model, a bundle's manifest and an audit target."""

    @property
    def image_shape(self) -> Sequence[int]: ...

    @property
    def num_classes(self) -> int: ...

    @property
    def class_names(self) -> Sequence[str] | None: ...

    @property
    def multi_label(self) -> bool: ...


def get_data_provenance(model: Classifier) -> DataProvenance:
    """Return the model's record of its training data, which is empty if renn-tf did not train it."""
    return getattr(model, "data_origin", None) or DataProvenance()


def get_model_image_fit(model: Classifier) -> ImageFit:
    """Return how the model's clients resize an image to its input shape."""
    return getattr(model, "image_fit", STRETCH)


def match_model(data: Data, model: Classifier, *, uses_test_split: bool = True) -> Data:
    """Return `data` prepared for a split model or a bundle's manifest, or raise `RennError`.

    The result has the splits of the model's training run, the image fit of its clients, and its class order.
    For `uses_test_split`, see `restore_training_splits`.
    """
    provenance = get_data_provenance(model)
    data = restore_training_splits(data, provenance, uses_test_split=uses_test_split)
    data = data.with_fit(get_model_image_fit(model))
    # A model that recorded its training data took its class names from there, even if they are 0, 1, 2.
    has_explicit_names = bool(provenance)
    return _remap_classes(data, model.num_classes, model.class_names, model.multi_label, has_explicit_names)


def _remap_classes(
    data: Data,
    num_classes: int,
    class_names: Sequence[str] | None,
    multi_label: bool,
    has_explicit_names: bool,
) -> Data:
    """Return `data` relabeled so that label i corresponds to output i of the model.

    Classes are matched by name, and the data may lack some. If one side has only numeric names, they are
    matched by position, unless the order is ambiguous.
    """
    if data.multi_label != multi_label:
        raise RennError(
            f"The model predicts {_describe_task(multi_label)}, but {data.name} has "
            f"{_describe_task(data.multi_label)}."
        )
    output_indices, names = map_classes_to_outputs(
        data.class_names,
        num_classes,
        class_names,
        source_name=data.name,
        ordered=data.ordered,
        has_explicit_names=has_explicit_names,
    )
    if multi_label and len(output_indices) != num_classes:
        raise RennError(
            f"The model predicts {num_classes} labels, but {data.name} has {len(output_indices)}."
        )

    def remap_labels(split: Split) -> Split:
        if multi_label:
            return replace(split, labels=split.labels[:, np.argsort(output_indices)])
        return replace(split, labels=np.array(output_indices)[split.labels])

    return replace(
        data,
        class_names=names,
        ordered=True,
        train=remap_labels(data.train),
        validation=remap_labels(data.validation),
        test=remap_labels(data.test),
    )


def _describe_task(multi_label: bool) -> str:
    return "several labels for each image" if multi_label else "one class for each image"


def map_classes_to_outputs(
    data_classes: list[str],
    num_classes: int,
    class_names: Sequence[str] | None,
    source_name: str = "The data",
    ordered: bool = True,
    has_explicit_names: bool = False,
) -> tuple[list[int], list[str]]:
    """Return the model's output index for each of `data_classes`, and the name of each output.

    Args:
        source_name: The dataset's name in error messages.
        ordered: True if the source defines the class order, and False if the reader sorted the names.
        has_explicit_names: True if `class_names` are real names, even if they are 0, 1, 2.
    """
    index_names = [str(index) for index in range(num_classes)]
    output_names = index_names
    if class_names is not None and len(class_names):
        output_names = [str(name) for name in class_names]
    has_default_names = output_names == index_names

    if has_explicit_names or not has_default_names:
        output_indices = _find_indices_by_name(data_classes, output_names)
        if output_indices is not None:
            return output_indices, output_names

    output_indices = _find_indices_by_name(data_classes, index_names)
    if output_indices is not None:
        _check_zero_based(source_name, output_indices, num_classes)
        if has_default_names and not ordered:
            # Keras sorts directory names lexicographically, with "10" before "2". Unless they are
            # zero-padded, check the order of all the model's classes, including those that this data lacks.
            is_padded = len(data_classes[0]) >= len(index_names[-1])
            _check_order_unambiguous(source_name, data_classes if is_padded else index_names)
        return output_indices, output_names

    if has_default_names and len(data_classes) == num_classes:
        if not ordered:
            _check_order_unambiguous(source_name, data_classes)
        log.info("The model has no class names, so its outputs are matched to the classes by position.")
        return list(range(num_classes)), data_classes

    unmatched_name = next((name for name in data_classes if name not in output_names), data_classes[0])
    raise RennError(
        f"{source_name} has {len(data_classes)} classes and the model has {num_classes}, without "
        f"{unmatched_name!r}. Use the data and the `groups` that the model was trained with."
    )


def _find_indices_by_name(query_names: list[str], names: list[str]) -> list[int] | None:
    """Return the index in `names` of each query, or None if any is missing.

    As a fallback, "007" matches "7".
    """
    if query_names == names:
        return list(range(len(names)))
    for normalize in (str, _strip_leading_zeros):
        index_by_name: dict[str, int] = {}
        for index, name in enumerate(names):
            index_by_name.setdefault(normalize(name), index)
        output_indices = [index_by_name.get(normalize(name), -1) for name in query_names]
        if -1 not in output_indices and len(set(output_indices)) == len(output_indices):
            return output_indices
    return None


def _strip_leading_zeros(name: str) -> str:
    return (name.lstrip("0") or "0") if name.isdecimal() else name


def _check_zero_based(source_name: str, output_indices: list[int], num_classes: int) -> None:
    """Reject labels without 0, such as 1 to 9 for ten outputs: they could be zero-based or one-based."""
    min_index = min(output_indices)
    if min_index > 0:
        raise RennError(
            f"{source_name} has the labels {min_index} to {max(output_indices)} and the model has "
            f"{num_classes} outputs, so label 1 could be the first output or the second. Use the model's "
            "class names: in an .npz file, number the labels from 0 and add class_names, with a name for "
            "every output."
        )


def _check_order_unambiguous(source_name: str, names: list[str]) -> None:
    """Reject names whose natural order differs from the order of Keras, torchvision and scikit-learn."""
    for natural_name, lexicographic_name in zip(names, sorted(names), strict=True):
        if natural_name != lexicographic_name:
            raise RennError(
                f"The model has no class names, and the order of the classes of {source_name} is ambiguous: "
                f"an output is {natural_name!r} in natural order, and {lexicographic_name!r} in the order of "
                "Keras's image_dataset_from_directory. Set the model's `class_names` in its training order, "
                "or rename the classes so that both orders agree, as 01, 02, 10 do."
            )
