"""Attacks that use the counterpart generator, whose weights the server has, to identify the input."""

import math
from typing import NamedTuple

import numpy as np

from renn_tf.audit.attack import AttackContext, Guess, NotApplicable, attack, from_phases, ordered
from renn_tf.audit.attack_models.linear import compute_principal_axes, fit_ridge
from renn_tf.audit.attack_models.phase_descent import separate_components
from renn_tf.audit.attack_models.phase_scorer import orient
from renn_tf.audit.batching import map_chunks
from renn_tf.audit.simulation.context import shared
from renn_tf.audit.simulation.phase_geometry import compute_angles, extend_to_basis, normalize

_FITTING_ITERATIONS = 3
# Fitted latents are not normally distributed, and too many of them would fail the entropy guard's histogram.
_MAX_LATENTS_PER_REQUEST = 2
_ENTROPY_JITTER = 2.0**-22


class _GeneratorSamples(NamedTuple):
    """Latents `(count, latent_size)`, and the counterparts `(count, n)` generated from them."""

    latents: np.ndarray
    counterparts: np.ndarray


@attack(
    "generator_range",
    "Generator's range",
    "What lies outside the generator's range must be the input.",
    both_paths=True,
)
def run_generator_range_attack(context: AttackContext) -> Guess:
    _require_generator(context)
    feature_size = context.target.feature_size
    validation = context.validation
    max_axis_count = min(context.effort.pca_size, max(1, feature_size // 2))
    axes = compute_principal_axes(_sample_generator(context).counterparts, max_axis_count)

    def find_residual_phases(features: np.ndarray, pca_size: int) -> np.ndarray:
        def find_top_direction(chunk: np.ndarray) -> np.ndarray:
            flat = chunk.reshape(-1, feature_size)
            leading_axes = axes[:pca_size]
            projection = flat @ leading_axes.T @ leading_axes
            residual = (flat - projection).reshape(chunk.shape)
            directions = np.linalg.eigh(residual @ residual.transpose(0, 2, 1)).eigenvectors
            return directions[:, None, :, -1]  # largest eigenvalue

        return map_chunks(find_top_direction, features)

    def compute_validation_error(pca_size: int) -> float:
        return np.sin(
            compute_angles(find_residual_phases(validation.features, pca_size), validation.phases)
        ).mean()

    pca_size = min((len(axes), len(axes) // 4, len(axes) // 16), key=compute_validation_error)
    phases = orient(context, context.intercepted, find_residual_phases(context.intercepted, pca_size))
    return from_phases(context, extend_to_basis(phases))


@attack(
    "generator_latent",
    "Generator's latent",
    "The input is the candidate that no latent can reproduce.",
    both_paths=True,
)
def run_generator_latent_attack(context: AttackContext) -> Guess:
    """Fit each candidate's latent by quasi-Newton iteration, since an exported generator has no gradient."""
    _require_generator(context)
    samples = _sample_generator(context)
    to_latents = fit_ridge(samples.counterparts, samples.latents, context.effort.pca_size)

    def fit_counterpart_phases(features: np.ndarray, phases: np.ndarray) -> np.ndarray:
        candidates = phases @ features
        target_latents = to_latents(candidates.reshape(-1, features.shape[2]))
        latents = target_latents
        for _ in range(_FITTING_ITERATIONS):
            fitted = _generate_counterparts(context, latents)
            latents = latents + target_latents - to_latents(fitted)
        fitted = fitted.reshape(features.shape)
        residual_norms = np.linalg.norm(fitted - candidates, axis=2)
        inverse_gram = np.linalg.pinv(features @ features.transpose(0, 2, 1), hermitian=True)
        fitted_phases = normalize(fitted @ features.transpose(0, 2, 1) @ inverse_gram)
        return ordered(fitted_phases, -residual_norms)[:, 1:]  # the worst fit is the input

    # The fitted counterparts give more accurate phases, and the input's phase is orthogonal to them.
    counterpart_phases = map_chunks(fit_counterpart_phases, context.intercepted, separate_components(context))
    input_phases = orient(context, context.intercepted, extend_to_basis(counterpart_phases)[:, -1:])
    return from_phases(context, np.concatenate([input_phases, counterpart_phases], axis=1))


def _require_generator(context: AttackContext) -> None:
    if context.target.counterparts != "generated":
        raise NotApplicable("The counterparts do not come from a generator.")


@shared
def _sample_generator(context: AttackContext) -> _GeneratorSamples:
    entropy_slice = context.target.get_entropy_slice("counterparts")
    latent_size = (entropy_slice.stop - entropy_slice.start) // (context.target.d - 1)
    shape = (context.effort.train_count // 2, latent_size)
    latents = context.rng("latents").standard_normal(shape, dtype=np.float32)
    return _GeneratorSamples(latents, _generate_counterparts(context, latents))


def _generate_counterparts(context: AttackContext, latents: np.ndarray) -> np.ndarray:
    """Run the encoder's generator on `latents`: choose entropy that yields them, then invert the rotation."""
    target = context.target
    entropy_slice = target.get_entropy_slice("counterparts")
    latents_per_request = min(target.d - 1, _MAX_LATENTS_PER_REQUEST)
    request_count = math.ceil(len(latents) / latents_per_request)
    used_size = latents_per_request * latents.shape[1]
    rng = context.rng("generator")
    entropy = target.sample_entropy(request_count, rng)
    normals = rng.standard_normal((request_count, entropy_slice.stop - entropy_slice.start))
    normals[:, :used_size] = np.resize(latents, (request_count, used_size))
    # Very large or very small latents round to runs of equal values, which the entropy guard rejects.
    jitter = np.resize([0.0, _ENTROPY_JITTER], normals.shape[1])
    entropy[:, entropy_slice] = _invert_box_muller(normals) * (1 - _ENTROPY_JITTER) + jitter
    dummy_images = np.broadcast_to(context.train.images[0], (request_count, *target.image_shape))
    features, keys = target.encode(dummy_images, entropy)
    counterparts = keys.transpose(0, 2, 1)[:, 1 : 1 + latents_per_request] @ features
    return counterparts.reshape(-1, target.feature_size)[: len(latents)]


def _invert_box_muller(normals: np.ndarray) -> np.ndarray:
    """Return the uniform values that the encoder's Box-Muller transform maps to `normals`."""
    x, y = np.split(normals, 2, axis=1)
    radius_uniforms = np.exp(-(x**2 + y**2) / 2)
    angle_uniforms = np.arctan2(y, x) / (2 * np.pi) % 1
    return np.concatenate([radius_uniforms, angle_uniforms], axis=1)
