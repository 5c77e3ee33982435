"""Sample an audit's images from the data splits. Each sample covers every class if its size allows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from renn_tf.audit.simulation.budget import AttackBudget
from renn_tf.audit.simulation.context import Labels
from renn_tf.data.dataset import Data, Split
from renn_tf.data.sampling import find_first_rows_per_class, sample_rows

# Accuracy is measured on this multiple of the attacked test images.
HELD_OUT_MULTIPLIER = 4
_TEST_TO_VALIDATION_RATIO = 3
_MAX_REPETITIONS = 10


class LabeledImages(NamedTuple):
    """Images as uint8, and their labels."""

    images: np.ndarray
    labels: Labels

    def take(self, rows: np.ndarray | slice) -> LabeledImages:
        """Return the images and labels at `rows`."""
        return LabeledImages(
            self.images[rows], {label_type: values[rows] for label_type, values in self.labels.items()}
        )

    def head(self, count: int) -> LabeledImages:
        """Return the first `count` rows."""
        return self.take(slice(count))

    def copy(self) -> LabeledImages:
        """Return a copy of the images, so that a slice does not keep the full array alive."""
        return LabeledImages(self.images.copy(), self.labels)

    def repeat_to(self, count: int) -> LabeledImages:
        """Cycle through the rows up to `count`, to sample a randomized encoder several times per image."""
        unique_count = len(self.images)
        if count <= unique_count:
            return self.head(count)
        return self.take(np.arange(min(count, _MAX_REPETITIONS * unique_count)) % unique_count)


@dataclass(kw_only=True)
class AuditSamples:
    """The images that an audit uses.

    Attributes:
        labeled: From the training split. It starts with one image of each class.
        test: From the test split. The first images are scored, and the next are the `distractors`.
        target_samples: The scored test images, interleaved with validation images that attacks cannot
            distinguish. The strongest attack is selected on the validation images and scored on the test
            images.
        is_test: A boolean mask of the `target_samples` that are test images.
        distractors: The gallery images that are not in `target_samples`.
    """

    budget: AttackBudget
    seed: int
    label_sizes: dict[str, int]
    labeled: LabeledImages
    validation: LabeledImages
    test: LabeledImages
    target_samples: LabeledImages
    is_test: np.ndarray
    distractors: np.ndarray

    @property
    def train(self) -> LabeledImages:
        """The images whose full requests the attackers store."""
        return self.labeled.head(self.budget.train_count)

    @property
    def held_out(self) -> LabeledImages:
        """The images on which the model's accuracy is measured."""
        return self.test.head(HELD_OUT_MULTIPLIER * self.budget.test_count)


def sample_splits(data: Data, budget: AttackBudget, seed: int, rng: np.random.Generator) -> AuditSamples:
    """Sample as many images from each split of `data` as `budget` allows."""
    max_image_count = budget.memory_bytes // (2 * math.prod(data.image_shape))
    labeled_count = max(budget.train_count, min(budget.labeled_count, max_image_count))
    labeled = _move_class_representatives_first(_sample_split(data.train, labeled_count, rng))

    selection_count = budget.test_count // _TEST_TO_VALIDATION_RATIO
    validation = _sample_split(data.validation, budget.validation_count, rng)
    validation = _order_for_class_coverage(validation, [selection_count], rng)

    held_out_count = HELD_OUT_MULTIPLIER * budget.test_count
    test = _sample_split(data.test, max(budget.gallery_size, held_out_count), rng)
    test = _order_for_class_coverage(test, [held_out_count, budget.test_count], rng)

    scored = test.head(budget.test_count)
    selection = validation.head(selection_count)
    target_samples, is_test = _interleave_samples(scored, selection)
    label_sizes = {"label": data.num_classes}
    if data.private_names and "private_label" in test.labels:
        label_sizes["private_label"] = len(data.private_names)
    return AuditSamples(
        budget=budget,
        seed=seed,
        label_sizes=label_sizes,
        labeled=labeled,
        validation=validation,
        test=test,
        target_samples=target_samples,
        is_test=is_test,
        distractors=test.images[len(scored.images) : budget.gallery_size - len(selection.images)],
    )


def _sample_split(split: Split, max_count: int, rng: np.random.Generator) -> LabeledImages:
    images, labels, private_labels = split.arrays(limit=max_count, seed=int(rng.integers(2**31)))
    labels_by_type = {"label": labels}
    if private_labels is not None:
        labels_by_type["private_label"] = private_labels
    return LabeledImages(images, labels_by_type).take(rng.permutation(len(images)))


def _move_class_representatives_first(sample: LabeledImages) -> LabeledImages:
    """Move one image of each class to the front of `sample`."""
    first_indices = [find_first_rows_per_class(values) for values in sample.labels.values()]
    return sample.take(_move_to_front(np.concatenate(first_indices), len(sample.images)))


def _order_for_class_coverage(
    sample: LabeledImages, prefix_sizes: list[int], rng: np.random.Generator
) -> LabeledImages:
    """Reorder `sample` so that the prefix of each size in `prefix_sizes` covers the classes.

    `prefix_sizes` must be in descending order.
    """
    order = np.arange(len(sample.images))
    current_size = len(order)
    for prefix_size in prefix_sizes:
        if prefix_size < current_size:
            labelings = [values[order[:current_size]] for values in sample.labels.values()]
            selected_rows = sample_rows(labelings, prefix_size, seed=int(rng.integers(2**31)), per_class=None)
            order[:current_size] = order[_move_to_front(selected_rows, current_size)]
            current_size = prefix_size
    return sample.take(order)


def _move_to_front(rows: np.ndarray, count: int) -> np.ndarray:
    """Return a permutation of `range(count)` that starts with the unique values of `rows`."""
    return np.array(list(dict.fromkeys([*rows.tolist(), *range(count)])))


def _interleave_samples(test: LabeledImages, validation: LabeledImages) -> tuple[LabeledImages, np.ndarray]:
    """Insert one validation image per three test images. Return the result and a mask of the test images.

    Every prefix needs both, since some attacks predict only for the first target samples.
    """
    test_positions = np.arange(len(test.images))
    # 1.5, 4.5, 7.5, ..., which sort between the integer positions of the test images.
    validation_positions = _TEST_TO_VALIDATION_RATIO * np.arange(len(validation.images)) + 1.5
    order = np.argsort(np.concatenate([test_positions, validation_positions]))
    labels = {
        label_type: np.concatenate([values, validation.labels[label_type]])
        for label_type, values in test.labels.items()
    }
    combined = LabeledImages(np.concatenate([test.images, validation.images]), labels)
    return combined.take(order), order < len(test.images)
