"""Training and validation batches of one fixed shape, so that any Keras backend compiles one step."""

import functools
import itertools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import keras
import numpy as np

from renn_tf.data import Data, Split
from renn_tf.training.distillation import TeacherLogits
from renn_tf.training.feature_cache import FeatureCache
from renn_tf.training.recipe import Recipe

if TYPE_CHECKING:
    import tensorflow as tf

type Batch = tuple[np.ndarray, np.ndarray]

# One seed gives two independent streams of random numbers.
_ORDER_STREAM = 0
_AUGMENTATION_STREAM = 1

_PREFETCH_THREADS = 3


def shift_images(images: np.ndarray, offsets: np.ndarray, flipped: np.ndarray | bool = False) -> np.ndarray:
    """Move each image `(b, H, W, C)` up and left by its `offsets` `(b, 2)`, repeating its edge pixels.

    The images where `flipped` `(b,)` is true are then flipped from left to right.
    """
    if not offsets.any() and not np.any(flipped):
        return images
    image_count, height, width, channels = images.shape
    rows = (
        np.clip(np.arange(height) + offsets[:, :1], 0, height - 1) + height * np.arange(image_count)[:, None]
    )
    columns = np.clip(np.arange(width) + offsets[:, 1:], 0, width - 1)
    columns = np.where(np.reshape(flipped, (-1, 1)), columns[:, ::-1], columns)
    pixel_indices = (rows * width)[:, :, None] + columns[:, None, :]
    return images.reshape(-1, channels).take(pixel_indices, axis=0)


def apply_cutout(images: np.ndarray, centers: np.ndarray, size: int) -> None:
    """Fill a square around each of `centers` `(b, 2)` with that image's mean (DeVries and Taylor, 2017)."""
    means = images.reshape(len(images), -1).mean(axis=1, dtype=np.float32).astype(images.dtype)
    starts = centers - size // 2
    boxes = np.concatenate([np.maximum(starts, 0), starts + size], axis=1).tolist()
    for index, (top, left, bottom, right) in enumerate(boxes):
        images[index, top:bottom, left:right] = means[index]


class BatchDataset(keras.utils.PyDataset):
    """An epoch of `steps` batches of `batch_size`, computed with NumPy alone.

    Attributes:
        cache: If set, its features replace the images.
        teacher_logits: If set, a target is the one-hot labels followed by the teacher's logits.
    """

    batch_size: int
    steps: int

    def __init__(self, split: Split, data: Data, recipe: Recipe) -> None:
        super().__init__()
        self.split = split
        self.cache: FeatureCache | None = None
        self.teacher_logits: TeacherLogits | None = None
        self._class_indices = np.arange(data.num_classes)
        self._uses_label_smoothing = recipe.label_smoothing > 0

    def __getitem__(self, index: int) -> Batch:
        return self.get_batch(index, slice(None))

    def get_batch(self, index: int, rows: slice) -> Batch:
        """Return `rows` of the batch at `index`, such as one replica's."""
        raise NotImplementedError

    def _get_targets(self, indices: np.ndarray) -> np.ndarray:
        labels = self.split.labels[indices]
        if labels.ndim == 1:
            if not self._uses_label_smoothing and self.teacher_logits is None:
                return labels.astype(np.int32)
            labels = (labels[:, None] == self._class_indices).astype(np.float32)
        if self.teacher_logits is None:
            return labels
        return np.concatenate([labels, self.teacher_logits[indices]], axis=1)


@dataclass(frozen=True)
class _BatchPlan:
    """For each image of a batch: its index in the split, its shift, its flip and its cutout center."""

    indices: np.ndarray
    offsets: np.ndarray
    flipped: np.ndarray
    cutout_centers: np.ndarray
    cutout_size: int


class TrainingDataset(BatchDataset):
    """An infinite sequence of shuffled, augmented passes over the training split.

    A batch depends only on the seed and its index, so a resumed run equals an uninterrupted one. An epoch is
    rounded up to a multiple of `steps_per_execution`, and its last batch is filled from the next pass.
    """

    def __init__(self, data: Data, recipe: Recipe, seed: int, first_epoch: int = 0) -> None:
        super().__init__(data.train, data, recipe)
        self.batch_size = min(recipe.batch_size, len(data.train))
        steps = math.ceil(len(data.train) / self.batch_size)
        execution_count = math.ceil(steps / recipe.steps_per_execution)
        self.steps_per_execution = math.ceil(steps / execution_count)
        self.steps = execution_count * self.steps_per_execution
        self.first_epoch = first_epoch
        self._seed = seed
        self._image_shape = data.image_shape
        self._shift = recipe.shift
        self._flip = recipe.flip
        self._cutout = recipe.cutout

    @property
    def num_batches(self) -> None:
        return None

    def to_fit_input(self) -> Iterator[Batch] | tf.data.Dataset:
        """Return the batches in the form that suits `fit` on this backend."""
        if keras.backend.backend() != "tensorflow":
            return self._prefetch_batches()
        import tensorflow as tf

        def generate_batches() -> Iterator[Batch]:
            for index in itertools.count():
                yield self[index]

        # Keras would turn tf.data's autotuner on, whose thread can delay the end of `fit` by a minute.
        options = tf.data.Options()
        options.autotune.enabled = False
        signature = tuple(tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in self[0])
        dataset = tf.data.Dataset.from_generator(generate_batches, output_signature=signature)
        return dataset.prefetch(2).with_options(options)

    def _prefetch_batches(self) -> Iterator[Batch]:
        """Yield the batches in order, augmented by several threads, since one cannot keep up with a GPU."""
        with ThreadPoolExecutor(_PREFETCH_THREADS) as pool:
            yield from pool.map(self.__getitem__, itertools.count(), buffersize=2 * self.steps_per_execution)

    def cache_features(self, frozen_prefix: keras.Model, epochs: int) -> None:
        """Replace the images by the features of `frozen_prefix`, computing only the views that are used."""
        self.cache = FeatureCache(frozen_prefix, self.split)
        self._cached_steps = (epochs - self.first_epoch) * self.steps
        is_used = np.zeros((len(self.split), 2), bool)
        for index in range(self._cached_steps):
            plan = self._sample_batch_plan(index)
            is_used[plan.indices, plan.flipped.astype(int)] = True
        indices, flipped = is_used.nonzero()
        self.cache.fill(indices, flipped)

    def get_batch(self, index: int, rows: slice) -> Batch:
        if self.cache is not None:
            index %= self._cached_steps  # `fit` prefetches past its last step
        plan = self._sample_batch_plan(index)
        indices = plan.indices[rows]
        flipped = plan.flipped[rows]
        if self.cache is not None:
            inputs = shift_images(self.cache.get_features(indices, flipped), plan.offsets[rows])
        else:
            inputs = shift_images(self.split.images(indices), plan.offsets[rows], flipped)
        if plan.cutout_size:
            apply_cutout(inputs, plan.cutout_centers[rows], plan.cutout_size)
        return inputs, self._get_targets(indices)

    def _sample_batch_plan(self, index: int) -> _BatchPlan:
        step = self.first_epoch * self.steps + index
        image_count = len(self.split)
        pass_index, offset = divmod(step * self.batch_size, image_count)
        indices = _get_permutation(self._seed, pass_index, image_count)[offset : offset + self.batch_size]
        missing_count = self.batch_size - len(indices)
        if missing_count:
            indices = np.concatenate(
                [indices, _get_permutation(self._seed, pass_index + 1, image_count)[:missing_count]]
            )

        shape = self._image_shape if self.cache is None else self.cache.shape
        spatial_shape = shape[:2] if len(shape) == 3 else (0, 0)  # a vector is not augmented
        max_shift = round(self._shift * min(spatial_shape))
        generator = np.random.default_rng([self._seed, _AUGMENTATION_STREAM, step])
        offsets = generator.integers(-max_shift, max_shift + 1, (self.batch_size, 2))
        flipped = (generator.random(self.batch_size) < 0.5) & self._flip
        centers = (generator.random((self.batch_size, 2)) * spatial_shape).astype(int)
        return _BatchPlan(indices, offsets, flipped, centers, round(self._cutout * min(spatial_shape)))


class ValidationDataset(BatchDataset):
    """A fixed sample of the validation split, in equal batches. The remainder is dropped."""

    def __init__(self, data: Data, recipe: Recipe) -> None:
        image_count = min(len(data.validation), recipe.validation_limit)
        self.steps = math.ceil(image_count / recipe.batch_size)
        self.batch_size = image_count // max(self.steps, 1)
        super().__init__(data.validation.sample(self.steps * self.batch_size), data, recipe)

    @property
    def num_batches(self) -> int:
        return self.steps

    def cache_features(self, frozen_prefix: keras.Model) -> None:
        """Replace the images by the features of `frozen_prefix`."""
        self.cache = FeatureCache(frozen_prefix, self.split)
        self.cache.fill(np.arange(len(self.split)), flipped=np.zeros(len(self.split), bool))

    def get_batch(self, index: int, rows: slice) -> Batch:
        indices = np.arange(index * self.batch_size, (index + 1) * self.batch_size)[rows]
        if self.cache is None:
            inputs = self.split.images(indices)
        else:
            inputs = self.cache.get_features(indices, flipped=np.zeros(len(indices), bool))
        return inputs, self._get_targets(indices)


@functools.lru_cache(maxsize=2)
def _get_permutation(seed: int, pass_index: int, image_count: int) -> np.ndarray:
    return np.random.default_rng([seed, _ORDER_STREAM, pass_index]).permutation(image_count)
