"""Bayesian inference for short codes, with the training images as the prior and the phase marginalized.

Let the sent feature be the code m plus Gaussian noise of variance s, among standard normal counterparts.
Up to a factor that does not depend on m, a request F `(d, n)` then has the likelihood

    exp(-|m|^2 / 2s) * mean over phases w of exp(w . F m / s - (1/s - 1) |w F|^2 / 2).

The mean is the normalizing constant of a Fisher-Bingham distribution. It would be a Bessel function of
|F m| only if s were 1; the quadratic term is what distinguishes a short code from its counterparts.
"""

import numpy as np
from scipy import special

from renn_tf.audit.attack_models.linear import compute_squared_distances
from renn_tf.audit.batching import map_chunks
from renn_tf.audit.measures import compute_sample_accuracy
from renn_tf.audit.simulation.context import AttackContext, Guess, shared

_NEWTON_STEPS = 6
_SMOOTHING_FRACTIONS = (0, 0.003, 0.01, 0.03, 0.1, 0.3)


def compute_log_likelihoods(features: np.ndarray, codes: np.ndarray, variance: float) -> np.ndarray:
    """Return log-likelihoods `(count, len(codes))` of `features` `(count, d, n)`, up to a row constant."""
    if features.shape[1] == 1:
        return -compute_squared_distances(features[:, 0], codes) / np.float32(2 * variance)
    norm_terms = np.einsum("ij,ij->i", codes, codes) / np.float32(2 * variance)

    def compute_marginal(chunk: np.ndarray) -> np.ndarray:
        eigenvalues, eigenvectors = np.linalg.eigh(chunk @ chunk.transpose(0, 2, 1))
        linear = eigenvectors.transpose(0, 2, 1) @ chunk @ codes.T / np.float32(variance)
        return compute_log_sphere_mean(eigenvalues * np.float32((1 / variance - 1) / 2), linear) - norm_terms

    return map_chunks(compute_marginal, features, chunk_size=max(1, 20000 // len(codes)))


def compute_log_sphere_mean(quadratic: np.ndarray, linear: np.ndarray) -> np.ndarray:
    """Return log of the mean over unit w of exp(linear . w - quadratic . w^2), up to a constant in each row.

    `quadratic` is `(count, d)` and `linear` `(count, d, k)`. The mean is proportional to the density at 1
    of a sum of squared Gaussians, and this is the second-order saddlepoint form of that density.
    """
    gaps = (quadratic - quadratic.min(axis=1, keepdims=True))[..., None]
    noncentrality = linear**2 / 4
    # K is the sum's cumulant generating function, and `first` to `fourth` are its derivatives.
    # The saddlepoint solves K'(u) = 1. Each term of K' alone gives a lower bound to start from.
    u = (0.25 + np.sqrt(0.0625 + noncentrality) - gaps).max(axis=1, keepdims=True)
    for _ in range(_NEWTON_STEPS):
        inverse = 1 / (gaps + u)
        weighted = noncentrality * inverse
        first = np.sum(inverse * (0.5 + weighted), axis=1, keepdims=True)
        second = np.sum(inverse**2 * (0.5 + 2 * weighted), axis=1, keepdims=True)
        u = u + 2 * first * (np.sqrt(first) - 1) / second
    inverse = 1 / (gaps + u)
    weighted = noncentrality * inverse
    square = inverse**2
    second = np.sum(square * (0.5 + 2 * weighted), axis=1)
    third = np.sum(square * inverse * (1 + 6 * weighted), axis=1)
    fourth = np.sum(square**2 * (3 + 24 * weighted), axis=1)
    correction = (fourth / second / 8 - 5 / 24 * (third / second) ** 2) / second
    exponent = np.sum(weighted + np.log(inverse) / 2, axis=1) + u[:, 0]
    return exponent - np.log(second) / 2 + correction


def infer_posterior(context: AttackContext, requests: np.ndarray) -> Guess:
    """Return the posterior means of the image and labels, and the log-likelihoods of the gallery.

    `requests` `(count, r, d, n)` holds r requests per image. With d = 1 there is no rotation.
    """
    flat_images = context.train.images.reshape(len(context.train.images), -1)
    variance = _estimate_noise_variance(context) + requests.shape[1] * _select_smoothing_variance(context)
    labels_and_images = np.concatenate([context.targets(), flat_images], axis=1)
    means = _compute_posterior_mean(context, requests, labels_and_images, variance)
    labels, images = np.split(means, [sum(context.label_sizes.values())], axis=1)
    return Guess(
        images=images.reshape(-1, 1, *context.target.image_shape) / 255,
        labels=context.split_labels(labels),
        gallery=_compute_joint_log_likelihoods(requests, context.gallery, _estimate_noise_variance(context)),
    )


def _compute_joint_log_likelihoods(requests: np.ndarray, codes: np.ndarray, variance: float) -> np.ndarray:
    """Return the log-likelihood of each code, given all `requests` for an image."""
    return np.sum(
        [compute_log_likelihoods(features, codes, variance) for features in requests.swapaxes(0, 1)], axis=0
    )


def _compute_posterior_mean(
    context: AttackContext, requests: np.ndarray, values: np.ndarray, variance: float
) -> np.ndarray:
    """Return the posterior-weighted mean of `values`, which has one row per training image."""

    def compute_means(chunk: np.ndarray) -> np.ndarray:
        log_likelihoods = _compute_joint_log_likelihoods(chunk, context.train.clean_features, variance)
        # Clipping avoids subnormal weights, which are very slow to multiply.
        clipped = np.maximum(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True), -40)
        return special.softmax(clipped, axis=1) @ values

    return map_chunks(compute_means, requests, chunk_size=100)


@shared
def _estimate_noise_variance(context: AttackContext) -> float:
    """Return the measured noise variance, with a small floor for noise-free codes."""
    train = context.train
    noise_variance = np.mean((train.input_features - train.clean_features) ** 2)
    signal_variance = train.clean_features.var(axis=0).mean()
    return float(noise_variance + 1e-5 * signal_variance + 1e-12)


@shared
def _select_smoothing_variance(context: AttackContext) -> float:
    """Return the added variance that best generalizes the training codes to the validation codes."""
    validation = context.validation
    targets = context.targets()
    signal_variance = float(context.train.clean_features.var(axis=0).mean())

    def compute_validation_accuracy(smoothing_variance: float) -> float:
        means = _compute_posterior_mean(
            context,
            validation.input_features[:, None, None],
            targets,
            _estimate_noise_variance(context) + smoothing_variance,
        )
        scores = context.split_labels(means)
        return sum(
            compute_sample_accuracy(scores[label_type], labels).mean()
            for label_type, labels in validation.labels.items()
        )

    return max(
        (fraction * signal_variance for fraction in _SMOOTHING_FRACTIONS), key=compute_validation_accuracy
    )
