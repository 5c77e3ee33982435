"""Attacks on rotation invariants: the norm of each element, and inner products between elements."""

import numpy as np

from renn_tf.audit.attack import AttackContext, Guess, NotApplicable, attack, require_rotation
from renn_tf.audit.attack_models.classifier import fit_classifier
from renn_tf.audit.attack_models.decoding import compute_attacker_replies, compute_intercepted_replies
from renn_tf.audit.attack_models.inverter import FeatureImagePairs, fit_network_inverter
from renn_tf.audit.attack_models.linear import compute_principal_axes
from renn_tf.audit.batching import ArrayFunction, identity, map_chunks
from renn_tf.audit.simulation.budget import is_small_target
from renn_tf.audit.simulation.phase_geometry import normalize, project_onto_phase


@attack(
    "invariants",
    "Rotation invariants",
    "Networks read norms and Gram matrices, which need no phase.",
    slow=True,
)
def run_invariants_attack(context: AttackContext) -> Guess:
    require_rotation(context)
    transform = _fit_invariant_transform(context.train.input_features, context.target.feature_shape)
    training = context.train.features
    validation = context.validation.features
    intercepted = context.intercepted
    if is_small_target(context.target):  # all invariants fit in memory, so precompute them
        training = map_chunks(transform, training)
        validation = map_chunks(transform, validation)
        intercepted = map_chunks(transform, intercepted)
        transform = identity
    invert = fit_network_inverter(
        FeatureImagePairs(training, context.train.images),
        FeatureImagePairs(validation, context.validation.images),
        context.effort,
        context.rng("invariants"),
        transform,
    )
    classify = fit_classifier(context, training, validation, "invariant labels", transform)
    return Guess(images=invert(intercepted)[:, None], labels=classify(intercepted))


@attack(
    "processor_output",
    "The processor's output",
    "A classifier reads the invariants of the server's reply.",
    without_rotation="A classifier reads the server's own reply.",
)
def run_processor_output_attack(context: AttackContext) -> Guess:
    if not context.target.has_readable_reply:
        raise NotApplicable("It needs a processor with one round and no secret sharing.")
    training, validation = compute_attacker_replies(context)
    unrotated = project_onto_phase(training, context.train.phases[: len(training)])
    transform = _fit_invariant_transform(unrotated, training.shape[2:])
    classify = fit_classifier(context, training, validation, "processor output", transform)
    return Guess(labels=classify(compute_intercepted_replies(context)))


def _fit_invariant_transform(input_features: np.ndarray, shape: tuple[int, ...]) -> ArrayFunction:
    """Return a function from requests `(count, d, n)` to invariants, fitted on unrotated `input_features`.

    The invariants are each element's norm, the projection onto the phase that best matches the mean feature,
    and the Gram matrix of the leading principal components (per position for a feature map).
    """
    is_feature_map = len(shape) == 3
    if not is_feature_map:
        shape = (input_features.shape[1],)
    mean = input_features.mean(axis=0)
    axes = compute_principal_axes(input_features.reshape(-1, shape[-1]), pca_size=4 if is_feature_map else 24)
    rows, columns = np.triu_indices(len(axes))

    def compute_invariants(features: np.ndarray) -> np.ndarray:
        count, d, _ = features.shape
        aligned = features[:, 0] if d == 1 else project_onto_phase(features, normalize(features @ mean))
        norms = np.sqrt(np.einsum("bdn,bdn->bn", features, features))
        leading = (features.reshape(-1, shape[-1]) @ axes.T).reshape(count, d, *shape[:-1], -1)
        gram = np.sum(leading[..., rows] * leading[..., columns], axis=1)
        return np.concatenate([norms.reshape(-1, *shape), aligned.reshape(-1, *shape), gram], axis=-1)

    return compute_invariants
