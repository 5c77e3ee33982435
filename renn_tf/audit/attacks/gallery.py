"""Membership inference: find which gallery image a request contains."""

import numpy as np

from renn_tf.audit.attack import AttackContext, Guess, attack
from renn_tf.audit.attack_models.linear import compute_squared_distances


@attack(
    "gallery",
    "Gallery",
    "Known images are encoded, and matched against the request's span.",
    both_paths=True,
    without_rotation="Known images are encoded, and matched against the request.",
)
def run_gallery_attack(context: AttackContext) -> Guess:
    return Guess(gallery=compute_gallery_scores(context.intercepted, context.gallery))


def compute_gallery_scores(features: np.ndarray, gallery_features: np.ndarray) -> np.ndarray:
    """Return the negative squared distance from each request to each gallery feature.

    A request is projected onto the least-squares phase, normalized to unit length like every true phase.
    """
    count, d, n = features.shape
    if d == 1:
        return -compute_squared_distances(features[:, 0], gallery_features)
    gram = (features @ features.transpose(0, 2, 1)).astype(np.float64)
    inner_products = (features.reshape(-1, n) @ gallery_features.T).reshape(count, d, -1)
    phases = np.linalg.pinv(gram, hermitian=True) @ inner_products
    phases /= np.linalg.norm(phases, axis=1, keepdims=True) + 1e-30
    # For the projected feature f and a gallery feature g, -|f - g|^2 = (2 f.g - |f|^2) - |g|^2.
    partial_scores = np.sum(phases * (2 * inner_products - gram @ phases), axis=1)
    squared_norms = np.einsum("ij,ij->i", gallery_features, gallery_features)
    return partial_scores - squared_norms
