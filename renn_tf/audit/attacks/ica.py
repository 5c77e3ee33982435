"""Unmix a request by independent component analysis, treating its n elements as samples."""

import numpy as np
from sklearn.decomposition import FastICA

from renn_tf.audit.attack import AttackContext, Guess, NotApplicable, attack, from_phases, require_rotation
from renn_tf.audit.attack_models.downsampling import crop_center
from renn_tf.audit.attack_models.linear import compute_principal_axes
from renn_tf.audit.attack_models.phase_scorer import input_first
from renn_tf.audit.batching import ArrayFunction, identity, map_chunks
from renn_tf.audit.simulation.phase_geometry import compute_angles, orthogonalize

_VALIDATION_REQUEST_COUNT = 48


@attack(
    "ica",
    "Independent components",
    "FastICA unmixes the d components, and the scorer orders them.",
    both_paths=True,
)
def run_ica_attack(context: AttackContext) -> Guess:
    require_rotation(context)
    if context.target.feature_size < 8 * context.target.d:
        raise NotApplicable("The code has too few numbers to serve as samples.")
    features = _crop_components(context, context.validation.features[:_VALIDATION_REQUEST_COUNT])
    true_phases = context.validation.phases[:_VALIDATION_REQUEST_COUNT]

    def compute_validation_error(preprocess: ArrayFunction) -> float:
        phases = _estimate_unmixing_matrices(preprocess(features))
        return compute_angles(np.concatenate([phases, -phases], axis=1), true_phases).min(axis=1).mean()

    preprocess = min(_fit_preprocessors(context), key=compute_validation_error)
    phases = _estimate_unmixing_matrices(
        map_chunks(lambda chunk: preprocess(_crop_components(context, chunk)), context.intercepted)
    )
    return from_phases(context, input_first(context, context.intercepted, phases))


def _crop_components(context: AttackContext, features: np.ndarray) -> np.ndarray:
    return crop_center(features, context.target.feature_shape).reshape(*features.shape[:-1], -1)


def _fit_preprocessors(context: AttackContext) -> list[ArrayFunction]:
    """Return linear maps of each component, which preserve the mixing and remove common structure."""
    train_features = _crop_components(context, context.train.input_features)
    common_axes = compute_principal_axes(train_features, min(32, train_features.shape[1] // 4))

    def remove_common_axes(features: np.ndarray) -> np.ndarray:
        flat = features.reshape(-1, features.shape[-1])
        return (flat - flat @ common_axes.T @ common_axes).reshape(features.shape)

    channels = context.target.feature_shape[-1] if len(context.target.feature_shape) == 3 else 1
    sample = remove_common_axes(train_features[:256]).reshape(-1, channels)
    eigenvalues, axes = np.linalg.eigh(sample.T @ sample)
    whitening = axes / np.sqrt(eigenvalues.clip(0) + 1e-3 * eigenvalues.mean() + 1e-12)

    def whiten(features: np.ndarray) -> np.ndarray:
        return (features.reshape(-1, channels) @ whitening).reshape(features.shape)

    return [identity, remove_common_axes, whiten, lambda features: whiten(remove_common_axes(features))]


def _estimate_unmixing_matrices(features: np.ndarray) -> np.ndarray:
    """Return phases `(count, d, d)`, determined up to sign and order."""
    rng = np.random.default_rng(0)
    unmixing_matrices = []
    for request in features:
        # A small jitter keeps the whitening finite when the components are linearly dependent.
        samples = request.T / (request.std() + 1e-30) + 1e-4 * rng.random(request.T.shape, np.float32)
        ica = FastICA(whiten_solver="eigh", max_iter=20, tol=1e-3, random_state=0)
        unmixing_matrices.append(ica.fit(samples).components_)
    rows = np.stack(unmixing_matrices)
    return orthogonalize(rows / np.linalg.norm(rows, axis=-1, keepdims=True))
