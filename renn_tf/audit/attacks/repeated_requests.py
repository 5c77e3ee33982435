"""Attacks that combine several requests that are known to contain the same image."""

from functools import partial

import numpy as np

from renn_tf.audit.attack import AttackContext, Guess, NotApplicable, attack, from_phases, require_short_code
from renn_tf.audit.attack_models.likelihood import infer_posterior
from renn_tf.audit.attack_models.phase_scorer import orient
from renn_tf.audit.attacks.gallery import compute_gallery_scores
from renn_tf.audit.simulation.phase_geometry import normalize, project_onto_phase


def run_intersection_attack(context: AttackContext, request_count: int) -> Guess:
    repeats = _get_repeated_requests(context, request_count)
    first_request = repeats[:, 0]
    phases = find_common_phases(repeats)
    if context.target.d > 1:  # the sign of the first request's phase determines all the signs
        oriented = orient(context, first_request, phases[:, :1])
        phases *= np.sign(oriented @ phases[:, 0, :, None])
    mean_feature = np.einsum("brd,brdn->bn", phases, repeats) / request_count
    # The first request, with its noisy input feature replaced by the mean.
    first_phase = phases[:, 0]
    correction = mean_feature - project_onto_phase(first_request, first_phase)
    denoised = first_request + first_phase[:, :, None] * correction[:, None]
    guess = from_phases(context, phases[:, :1], denoised)
    guess.gallery = compute_gallery_scores(mean_feature[:, None], context.gallery)
    return guess


def run_joint_likelihood_attack(context: AttackContext, request_count: int) -> Guess:
    require_short_code(context)
    return infer_posterior(context, _get_repeated_requests(context, request_count))


def find_common_phases(repeats: np.ndarray) -> np.ndarray:
    """Return the phases `(count, r, d)` at which r requests agree best, up to a common sign.

    They minimize the variance of the projected features, which is zero where the requests' spans intersect.
    """
    count, request_count, d, n = repeats.shape
    if d == 1:
        return np.ones((count, request_count, 1), np.float32)
    rows = repeats.reshape(count, request_count * d, n)
    gram = (rows @ rows.transpose(0, 2, 1)).astype(np.float64)
    block_diagonal = np.kron(np.eye(request_count), np.ones((d, d)))
    scatter = gram * block_diagonal - gram / request_count
    min_eigenvectors = np.linalg.eigh(scatter).eigenvectors[:, :, 0]
    return normalize(min_eigenvectors.reshape(count, request_count, d))


def _get_repeated_requests(context: AttackContext, request_count: int) -> np.ndarray:
    if context.target.d == 1 and not context.target.is_noisy:
        raise NotApplicable("Every request for an image is the same, so more of them add nothing.")
    return context.resent[:, :request_count]


for _request_count in (2, 5, 10):
    _register = attack(
        f"intersection_{_request_count}",
        f"{_request_count} requests, intersected",
        "The feature that the requests share is averaged.",
        group="repeated",
        requests=_request_count,
        without_rotation="The requests are averaged.",
    )
    _register(partial(run_intersection_attack, request_count=_request_count))
    _register = attack(
        f"likelihood_{_request_count}",
        f"{_request_count} requests, likelihood",
        "The requests' likelihoods are multiplied.",
        group="repeated",
        requests=_request_count,
    )
    _register(partial(run_joint_likelihood_attack, request_count=_request_count))
