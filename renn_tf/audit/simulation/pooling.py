"""Extract device features for many images, and pool them to vectors that a small classifier can train on."""

import math

import numpy as np

from renn_tf.audit.batching import ArrayFunction, identity, map_chunks
from renn_tf.audit.simulation.budget import compute_inference_batch_size
from renn_tf.audit.simulation.context import LabeledFeatures
from renn_tf.audit.simulation.samples import AuditSamples
from renn_tf.audit.simulation.target import Target

MAX_VECTOR_SIZE = 2048
_MAX_FLAT_FEATURE_SIZE = 8192


def downsample_maps(maps: np.ndarray, max_size: int) -> np.ndarray:
    """Average-pool `maps` `(count, H, W, C)` to at most `max_size` x `max_size`."""
    for axis in (1, 2):
        if maps.shape[axis] > max_size:
            bins = np.array_split(maps, max_size, axis)
            maps = np.stack([values.mean(axis=axis, dtype=np.float32) for values in bins], axis)
    return maps


def pool_features(target: Target, features: np.ndarray) -> np.ndarray:
    """Pool `features` `(count, n)` to each channel's mean and standard deviation, and a coarse grid."""
    shape = target.first_tensor_shape
    size = math.prod(shape)
    if len(shape) != 3:
        return np.ascontiguousarray(features[:, : min(size, _MAX_FLAT_FEATURE_SIZE)])
    cell_count = MAX_VECTOR_SIZE // shape[2] - 2  # the mean and standard deviation take two cells
    grid_size = math.isqrt(max(cell_count, 1))

    def pool_chunk(chunk: np.ndarray) -> np.ndarray:
        maps = chunk[:, :size].reshape(-1, *shape)
        statistics = [maps.mean(axis=(1, 2)), maps.std(axis=(1, 2))]
        if grid_size > 1:
            statistics.append(downsample_maps(maps, grid_size).reshape(len(maps), -1))
        return np.concatenate(statistics, axis=1)

    return map_chunks(pool_chunk, features)


def extract_device_features(
    target: Target, images: np.ndarray, rng: np.random.Generator, transform: ArrayFunction = identity
) -> np.ndarray:
    """Return the device features of `images`, with `transform` applied chunk by chunk."""
    chunk_size = compute_inference_batch_size(target, max_size=512)
    return map_chunks(
        lambda chunk: transform(target.extract_features(chunk, rng)), images, chunk_size=chunk_size
    )


def extract_pooled_features(target: Target, images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the pooled device features of `images`, without holding all unpooled features in memory."""
    return extract_device_features(target, images, rng, lambda features: pool_features(target, features))


def extract_labeled_features(
    target: Target, samples: AuditSamples, train_features: np.ndarray, rng: np.random.Generator
) -> LabeledFeatures:
    """Pool the features of all labeled images, reusing `train_features` for the training requests."""
    train_count = len(samples.train.images)
    features = [pool_features(target, train_features[:train_count])]
    if len(samples.labeled.images) > train_count:
        features.append(extract_pooled_features(target, samples.labeled.images[train_count:], rng))
    return LabeledFeatures(np.concatenate(features), samples.labeled.labels)
