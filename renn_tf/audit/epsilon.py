"""Check AutoGAN-DRP's ε-DR privacy: the mean squared reconstruction error must be at least ε.

The paper measures the error of the training reconstructor, which the generator has learned to mislead.
Here ε counts as met only if it also holds against an attacker trained from scratch on the final encoder.
"""

import logging
import os
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from sklearn.neighbors import NearestNeighbors

from renn_tf import models, zoo
from renn_tf.audit.attack_models.inverter import FeatureImagePairs, fit_inverter, select_best_inverter
from renn_tf.audit.batching import ArrayFunction, map_chunks, predict_in_batches
from renn_tf.audit.evaluation.statistics import estimate_mean
from renn_tf.audit.measures import compute_rmse, normalize_pixels
from renn_tf.audit.simulation.budget import AttackBudget, get_budget
from renn_tf.audit.simulation.target import Target
from renn_tf.audit.simulation.target_loading import Source, load_target
from renn_tf.data import Data
from renn_tf.data.class_mapping import get_data_provenance
from renn_tf.data.dataset import Split
from renn_tf.data.split_restoration import restore_training_splits
from renn_tf.errors import RennError
from renn_tf.methods.autogan import AutoGanModel, Game

_NEIGHBOR_COUNTS = (1, 2, 4, 8, 16, 32, 64)
_MAX_NOISE_SAMPLES = 10
_TITLES = {
    "training_reconstructor": "Training reconstructor",
    "fresh_attacker": "Fresh attacker",
    "mean_image": "Mean image",
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Distance:
    """The mean squared error per pixel over the test images (pixels in [0, 1]), with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class EpsilonReport:
    """The reconstruction errors of three attackers, and the verdict on `epsilon`. `str()` gives a table.

    Attributes:
        epsilon: The required distance, or None.
        training_reconstructor: The error of the model's reconstructor. None unless the source is an `autogan`
            Keras model; a bundle has no reconstructor.
        fresh_attacker: The error of the newly trained attacker that did best on the validation split.
        mean_image: The error of predicting the mean image. No encoder can force a larger error on a competent
            attacker.
    """

    epsilon: float | None
    training_reconstructor: Distance | None
    fresh_attacker: Distance
    mean_image: Distance
    test_images: int
    effort: str

    @property
    def distances(self) -> dict[str, Distance]:
        """The distances that were measured, by name."""
        distances = {
            "training_reconstructor": self.training_reconstructor,
            "fresh_attacker": self.fresh_attacker,
            "mean_image": self.mean_image,
        }
        return {name: distance for name, distance in distances.items() if distance is not None}

    @property
    def largest_met(self) -> float:
        """The largest ε that would be reported as met: the minimum of the intervals' lower bounds.

        Any reconstruction refutes an ε above its error, so the other two distances can only lower the fresh
        attacker's bound.
        """
        return min(distance.low for distance in self.distances.values())

    @property
    def met(self) -> bool | None:
        """Whether `epsilon` is met beyond sampling error, or None if `epsilon` is None."""
        return None if self.epsilon is None else self.epsilon <= self.largest_met

    def as_json(self) -> dict[str, object]:
        """Return the fields, `met` and `largest_met` as JSON values."""
        return asdict(self) | {"met": self.met, "largest_met": self.largest_met}

    def __str__(self) -> str:
        lines = [f"Mean squared error per pixel on {self.test_images:,} test images, with 95% intervals:"]
        lines += [
            f"  {_TITLES[name]:<24}{distance.value:.4f}  ({distance.low:.4f} to {distance.high:.4f})"
            for name, distance in self.distances.items()
        ]
        caveat = (
            "A better attacker may come closer, and a distant reconstruction can still identify the person."
        )
        return "\n".join([*lines, self._format_verdict(), caveat])

    def _format_verdict(self) -> str:
        if self.epsilon is None:
            return f"The largest epsilon that is met against this attacker is {self.largest_met:.4f}."
        subject = f"Epsilon {self.epsilon:g} is"
        if self.met:
            return f"{subject} met against this fresh attacker, at effort {self.effort}."
        if self.epsilon > self.mean_image.high:
            return f"{subject} NOT met, and no encoder can meet it: the mean image alone comes closer."
        if self.epsilon > min(distance.high for distance in self.distances.values()):
            return f"{subject} NOT met. The largest that is met is {self.largest_met:.4f}."
        return f"{subject} NOT shown to be met: it lies within the sampling error of this test split."


def check_epsilon(
    source: Source,
    data: Data,
    epsilon: float | None = None,
    effort: str | AttackBudget = "quick",
    seed: int = 0,
) -> EpsilonReport:
    """Measure the error of reconstructing the test images from a model's codes.

    Args:
        source: A model without rotation or masking, its `.keras` file, or its bundle.
        data: The attacker is trained on the training split and selected on the validation split.
        epsilon: The required distance. Defaults to the value that an `autogan` Keras model was trained for,
            if any.
        effort: The attack budget, as for `audit.run`.
        seed: Seeds the sampling, the encoder's noise and the attacker.

    Example:
        >>> model = zoo.build("lenet", (28, 28, 1), 10, method="plain", width=0.125)
        >>> check_epsilon(model, data.load("sample"), epsilon=0.5, effort="tiny").met
        False
    """
    effort = get_budget(effort)
    if epsilon is not None:
        epsilon = Game(epsilon=epsilon).epsilon
    source = load_source(source)
    target = load_target(source)
    _check_compatibility(target, data)
    data = restore_training_splits(data, get_data_provenance(target)).with_fit(target.image_fit)
    rng = np.random.default_rng(seed)

    def encode_images(images: np.ndarray) -> FeatureImagePairs:
        features, _ = target.encode(images, target.sample_entropy(len(images), rng))
        return FeatureImagePairs(features.reshape(-1, *target.feature_shape), images)

    def sample_images(split: Split, max_count: int) -> np.ndarray:
        images, _, _ = split.arrays(max_count, seed)
        return images

    bytes_per_sample = 4 * target.feature_size + int(np.prod(data.image_shape))
    max_train_count = min(effort.train_count, max(effort.memory_bytes // bytes_per_sample, 2))
    train_images = sample_images(data.train, max_train_count)
    # With few images, the attacker benefits from several noise samples per image.
    noise_sample_count = (
        min(_MAX_NOISE_SAMPLES, max_train_count // len(train_images)) if target.is_noisy else 1
    )
    training = encode_images(np.concatenate([train_images] * noise_sample_count))
    validation = encode_images(sample_images(data.validation, effort.validation_count))
    test = encode_images(sample_images(data.test, effort.test_count))

    log.info("Training a fresh attacker on %d images.", len(train_images))
    attackers = [fit_inverter(training, validation, effort, rng)]
    if target.has_short_code:
        attackers += _fit_neighbor_inverters(training)
    fresh_attacker = select_best_inverter(attackers, validation)
    training_reconstructor = None
    if isinstance(source, AutoGanModel):
        training_reconstructor = _estimate_distance(
            predict_in_batches(source.reconstructor, test.features), test.images
        )
        if epsilon is None and source.game.epsilon:
            epsilon = source.game.epsilon
    return EpsilonReport(
        epsilon=epsilon,
        training_reconstructor=training_reconstructor,
        fresh_attacker=_estimate_distance(fresh_attacker(test.features), test.images),
        mean_image=_estimate_distance(
            train_images.mean(axis=0, dtype=np.float32, keepdims=True) / 255, test.images
        ),
        test_images=len(test.images),
        effort=effort.name,
    )


def load_source(source: Source) -> models.SplitModel | Target:
    """Load a bundle as a `Target`, and any other path as a Keras model, which retains its reconstructor."""
    if isinstance(source, str | os.PathLike) and not os.path.isdir(source):
        return zoo.load(source)
    if isinstance(source, str | os.PathLike) and Path(source, "model.keras").is_file():  # run directory
        return zoo.load(Path(source, "model.keras"))
    return source if isinstance(source, models.SplitModel) else load_target(source)


def _check_compatibility(target: Target, data: Data) -> None:
    if target.rounds == 0:
        raise RennError(f"{target.name} sends nothing, so there is nothing to reconstruct from.")
    if target.d != 1:
        raise RennError(
            "The epsilon check does not support models that rotate or mask their features. Use "
            f"`renn audit`, which attacks those. Received: method={target.method!r}"
        )
    if tuple(data.image_shape) != target.image_shape:
        raise RennError(
            f"`data` must have the model's image shape, {target.image_shape}. Load {data.name} with "
            f"`image_shape=model.image_shape`. Received: data.image_shape={tuple(data.image_shape)}"
        )
    if min(len(data.train), len(data.validation), len(data.test)) < 2:
        raise RennError(f"`data` must have at least 2 images in every split. Received: data={data!r}")


def _fit_neighbor_inverters(training: FeatureImagePairs) -> list[ArrayFunction]:
    """Return k-nearest-neighbor inverters for several k. They are hard to beat with few identities."""
    codes, images = training
    index = NearestNeighbors().fit(codes.reshape(len(codes), -1))

    def create_inverter(neighbor_count: int) -> ArrayFunction:
        def invert(chunk: np.ndarray) -> np.ndarray:
            neighbor_indices = index.kneighbors(
                chunk.reshape(len(chunk), -1), neighbor_count, return_distance=False
            )
            return images[neighbor_indices].mean(axis=1, dtype=np.float32) / 255

        return lambda values: map_chunks(invert, values, chunk_size=16)

    return [
        create_inverter(neighbor_count) for neighbor_count in _NEIGHBOR_COUNTS if neighbor_count <= len(codes)
    ]


def _estimate_distance(reconstructions: np.ndarray, images: np.ndarray) -> Distance:
    errors = compute_rmse(reconstructions, normalize_pixels(images)) ** 2
    if not np.isfinite(errors).all():
        raise RennError("A reconstruction contains NaN or infinity. Train the model again.")
    mean_error = estimate_mean(errors, baseline=0.0)
    return Distance(mean_error.value, max(mean_error.low, 0.0), mean_error.high)
