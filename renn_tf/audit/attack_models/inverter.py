"""Inverters: models that reconstruct images from features."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from keras import ops

from renn_tf._utils.types import Tensor
from renn_tf.audit.attack_models import architectures
from renn_tf.audit.attack_models.downsampling import fit_downsampler
from renn_tf.audit.attack_models.linear import compute_principal_axes, fit_ridge
from renn_tf.audit.attack_models.training import AttackNetwork, train_network
from renn_tf.audit.batching import ArrayFunction, compute_chunk_size, identity, map_chunks, predict_in_batches
from renn_tf.audit.measures import compute_rmse, normalize_pixels
from renn_tf.audit.simulation.budget import AttackBudget
from renn_tf.audit.simulation.pooling import MAX_VECTOR_SIZE

# Bounds batch size x height x width, so larger feature maps get smaller batches.
_MAX_BATCH_POSITIONS = 32 * 32 * 32


class FeatureImagePairs(NamedTuple):
    """Features `(count, ...)`, and their images in [0, 255]."""

    features: np.ndarray
    images: np.ndarray


class _ImagePca:
    """A PCA of images, which gives a small regression a low-dimensional output space."""

    def __init__(self, images: np.ndarray, pca_size: int) -> None:
        self._mean = _compute_mean_image(images)
        self._axes = compute_principal_axes(self._center(images[: 8 * pca_size]), pca_size)
        self.size = len(self._axes)

    def to_coordinates(self, images: np.ndarray) -> np.ndarray:
        """Map `images` in [0, 255] to coordinates `(count, size)`."""
        return self._center(images) @ self._axes.T

    def to_images(self, coordinates: np.ndarray) -> np.ndarray:
        """Map `coordinates` back to images in [0, 1]."""
        return self._mean + (coordinates @ self._axes).reshape(-1, *self._mean.shape)

    def _center(self, images: np.ndarray) -> np.ndarray:
        centered = normalize_pixels(images)
        centered -= self._mean
        return centered.reshape(len(images), -1)


class _InverterConfig(NamedTuple):
    """A network's output tensor, the conversions between it and images, and its training hyperparameters."""

    output: Tensor
    to_targets: ArrayFunction
    to_images: ArrayFunction
    steps: int
    batch_size: int
    learning_rate: float


def fit_inverter(
    training: FeatureImagePairs,
    validation: FeatureImagePairs,
    budget: AttackBudget,
    rng: np.random.Generator,
    transform: ArrayFunction = identity,
) -> ArrayFunction:
    """Fit a ridge regression and a compact network, and return the better on `validation`.

    The result maps features to images in [0, 1]. `transform` is applied only to the network's input.
    """
    linear = _fit_linear_inverter(training, budget)
    return select_best_inverter(
        [linear, fit_network_inverter(training, validation, budget, rng, transform)], validation
    )


def select_best_inverter(inverters: list[ArrayFunction], validation: FeatureImagePairs) -> ArrayFunction:
    """Return the inverter with the lowest RMSE on `validation`."""
    true_images = normalize_pixels(validation.images)
    return min(inverters, key=lambda invert: compute_rmse(invert(validation.features), true_images).mean())


def fit_network_inverter(
    training: FeatureImagePairs,
    validation: FeatureImagePairs,
    budget: AttackBudget,
    rng: np.random.Generator,
    transform: ArrayFunction = identity,
    use_paper_network: bool = False,
) -> ArrayFunction:
    """Train a U-Net, or an MLP for flat features. `transform` maps a batch of features to its input."""
    features, images = training
    sample = transform(features[: compute_chunk_size(features)])
    downsample: ArrayFunction = identity
    if sample.ndim != 4 and sample[0].size > MAX_VECTOR_SIZE and not use_paper_network:
        downsample = fit_downsampler(map_chunks(transform, features), budget.pca_size)
    inputs, x = architectures.build_standardized_input(downsample(sample))
    config = _build_inverter_config(x, images, budget, use_paper_network)
    network = AttackNetwork(inputs, config.output)

    def reconstruct(chunk: np.ndarray) -> np.ndarray:
        return config.to_images(predict_in_batches(network, downsample(transform(chunk)))).clip(0, 1)

    true_images = normalize_pixels(validation.images)
    train_network(
        network,
        _compute_rmse_loss,
        get_batch=lambda rows: (downsample(transform(features[rows])), config.to_targets(images[rows])),
        validate=lambda: compute_rmse(map_chunks(reconstruct, validation.features), true_images).mean(),
        row_count=len(images),
        steps=config.steps,
        rng=rng,
        batch_size=config.batch_size,
        learning_rate=config.learning_rate,
    )
    # Shrink toward the mean image, so that an undertrained network scores no worse than that baseline.
    mean = _compute_mean_image(images)
    deviations = map_chunks(reconstruct, validation.features) - mean
    shrinkage_factors = np.linspace(0, 1, 11, dtype=np.float32)
    best_factor = min(
        shrinkage_factors, key=lambda factor: compute_rmse(mean + factor * deviations, true_images).mean()
    )
    return partial(map_chunks, lambda chunk: mean + best_factor * (reconstruct(chunk) - mean))


def _build_inverter_config(
    x: Tensor, images: np.ndarray, budget: AttackBudget, use_paper_network: bool
) -> _InverterConfig:
    image_shape = images.shape[1:]
    if use_paper_network:
        return _InverterConfig(
            output=architectures.build_paper_unet(x, image_shape, budget.width),
            to_targets=normalize_pixels,
            to_images=identity,
            steps=budget.inverter_steps,
            batch_size=int(np.clip(_MAX_BATCH_POSITIONS // math.prod(image_shape[:2]), 4, 32)),
            learning_rate=2e-3,
        )
    if len(x.shape) == 4:
        return _InverterConfig(
            output=architectures.build_compact_unet(x, image_shape, budget.width),
            to_targets=normalize_pixels,
            to_images=identity,
            steps=budget.inverter_steps,
            batch_size=int(np.clip(_MAX_BATCH_POSITIONS // math.prod(x.shape[1:3]), 4, 16)),
            learning_rate=1.5e-2,
        )
    pca = _ImagePca(images, budget.pca_size // 2)
    return _InverterConfig(
        output=architectures.build_mlp(x, pca.size, budget.width),
        to_targets=pca.to_coordinates,
        to_images=pca.to_images,
        steps=2 * budget.inverter_steps,
        batch_size=128,
        learning_rate=4e-3,
    )


def _fit_linear_inverter(training: FeatureImagePairs, budget: AttackBudget) -> ArrayFunction:
    pca = _ImagePca(training.images, budget.pca_size)
    predict = fit_ridge(training.features, map_chunks(pca.to_coordinates, training.images), budget.pca_size)
    return partial(map_chunks, lambda chunk: pca.to_images(predict(chunk)).clip(0, 1))


def _compute_mean_image(images: np.ndarray) -> np.ndarray:
    return images.mean(axis=0, dtype=np.float32) / 255


def _compute_rmse_loss(targets: Tensor, outputs: Tensor) -> Tensor:
    squares = ops.square(targets - outputs)
    return ops.sqrt(ops.mean(squares, axis=tuple(range(1, len(outputs.shape)))) + 1e-8)
