"""The counterpart generator, which learns real features as the decoder of a variational autoencoder."""

import math

import keras
from keras import layers, ops

from renn_tf._utils.types import Tensor

LATENT_SIZE = 16

_HIDDEN_UNITS = 64  # for a vector
_CHANNELS = 16  # for a feature map
_MAX_INITIAL_SIZE = 8  # the maximum height and width of a generated feature map before upsampling
_POOLED_SIZE = 4
_MAX_LATENT_MAGNITUDE = 4  # of the mean and the log stddev, which keeps the exponential finite
_DIVERGENCE_WEIGHT = 0.1
_EPSILON = 1e-6


def build_generator(feature_shape: tuple[int, ...]) -> keras.Model:
    """Return a small model from standard normals to a feature. It ends in the same norm as the extractor."""
    latent = keras.Input((LATENT_SIZE,), name="latent")
    if len(feature_shape) == 1:
        x = layers.Dense(_HIDDEN_UNITS, activation="relu")(latent)
        x = layers.Dense(feature_shape[0])(x)
        x = layers.LayerNormalization(center=False, scale=False)(x)
        return keras.Model(latent, x, name="generator")

    height, width, channels = feature_shape
    upsampling_count = max(1, math.ceil(math.log2(max(height, width) / _MAX_INITIAL_SIZE)))
    rows = math.ceil(height / 2**upsampling_count)
    columns = math.ceil(width / 2**upsampling_count)
    x = layers.Dense(rows * columns * _CHANNELS, activation="relu")(latent)
    x = layers.Reshape((rows, columns, _CHANNELS))(x)
    for _ in range(upsampling_count - 1):
        x = layers.Conv2DTranspose(_CHANNELS, 4, strides=2, padding="same", activation="relu")(x)
    x = layers.Conv2DTranspose(channels, 4, strides=2, padding="same", use_bias=False)(x)
    if x.shape[1:3] != (height, width):
        x = layers.Cropping2D(((0, x.shape[1] - height), (0, x.shape[2] - width)))(x)
    x = layers.BatchNormalization(momentum=0.9, center=False, scale=False)(x)
    return keras.Model(latent, x, name="generator")


def build_vae_encoder(feature_shape: tuple[int, ...]) -> keras.Model:
    """Return the VAE's encoder, used only in training: it maps a feature to a mean and a log stddev."""
    feature = keras.Input(feature_shape, name="feature")
    x = feature
    if len(feature_shape) == 3:
        window = [math.ceil(size / _POOLED_SIZE) for size in feature_shape[:2]]
        x = layers.AveragePooling2D(window, padding="same")(x)
    x = layers.Flatten()(x)
    x = layers.Dense(2 * LATENT_SIZE, kernel_initializer="zeros", dtype="float32")(x)
    return keras.Model(feature, x, name="vae_encoder")


def generate_and_learn(
    generator: keras.Model,
    vae_encoder: keras.Model,
    examples: Tensor,
    count: Tensor,
    seed_generator: keras.random.SeedGenerator,
) -> tuple[Tensor, Tensor]:
    """Return `count` fresh counterparts, and the autoencoder's loss on the real features in `examples`.

    No gradient passes into the examples or out of the counterparts: the generator learns from this loss
    alone, so that the task cannot reward it for counterparts that are easy to distinguish.
    """
    examples = ops.stop_gradient(examples)
    example_count = ops.shape(examples)[0]
    encoded = _MAX_LATENT_MAGNITUDE * ops.tanh(vae_encoder(examples) / _MAX_LATENT_MAGNITUDE**2)
    mean, log_stddev = ops.split(encoded, 2, axis=1)

    # One call of the generator both reconstructs the examples and generates the counterparts.
    normals = keras.random.normal((example_count + count, LATENT_SIZE), dtype="float32", seed=seed_generator)
    example_latents = mean + ops.exp(log_stddev) * normals[:example_count]
    counterpart_latents = normals[example_count:]
    latents = ops.concatenate([example_latents, counterpart_latents])
    generated = ops.cast(generator(latents, training=True), "float32")

    # MSE rewards shrinking a poor reconstruction toward zero, so normalize it first. A second term keeps
    # the counterparts at the power of real features, with which the processor is mostly trained.
    reconstructions, counterparts = generated[:example_count], generated[example_count:]
    reconstruction_loss = ops.mean(
        ops.square(reconstructions * ops.rsqrt(_compute_mean_square(reconstructions) + _EPSILON) - examples)
    )
    power_loss = ops.square(1 - _compute_mean_square(counterparts))
    # The Kullback-Leibler divergence of the examples' latents from a standard normal.
    divergence = ops.mean(ops.square(mean) + ops.exp(2 * log_stddev) - 1 - 2 * log_stddev) / 2
    return ops.stop_gradient(counterparts), reconstruction_loss + power_loss + _DIVERGENCE_WEIGHT * divergence


def _compute_mean_square(values: Tensor) -> Tensor:
    """Return the mean square, or 0 for no values."""
    return ops.sum(ops.square(values)) / ops.cast(ops.maximum(ops.size(values), 1), "float32")
