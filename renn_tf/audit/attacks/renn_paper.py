"""The two inversion attacks and four inference attacks of the RENN paper."""

from functools import partial
from typing import NamedTuple

import numpy as np
import sklearn
from sklearn.neighbors import NearestNeighbors

from renn_tf.audit.attack import AttackContext, Guess, NotApplicable, attack, ordered, shared
from renn_tf.audit.attack_models.classifier import fit_classifier
from renn_tf.audit.attack_models.decoding import fit_paper_inverter
from renn_tf.audit.attack_models.inverter import FeatureImagePairs, fit_network_inverter
from renn_tf.audit.attack_models.phase_scorer import PhaseScorer, ScoreFunction
from renn_tf.audit.attack_models.pretrained_heads import fit_evaluation_classifier
from renn_tf.audit.batching import map_chunks
from renn_tf.audit.simulation.phase_geometry import (
    project_onto_phase,
    sample_orthogonal_matrices,
    sample_phases,
)

_ROTATION_COUNT = 1000
_ROTATION_BATCH_SIZE = _ROTATION_COUNT // 8
_NEIGHBOR_COUNTS = (1, 3, 5)


class _SplitArrays(NamedTuple):
    """One array each for the training, validation and intercepted requests."""

    training: np.ndarray
    validation: np.ndarray
    intercepted: np.ndarray


@attack(
    "inversion_1",
    "Inversion 1",
    "A critic picks the best of 1,000 rotations; a U-Net inverts.",
    group="paper",
    without_rotation="A network reconstructs the image from the request.",
)
def run_inversion_1(context: AttackContext) -> Guess:
    if context.target.sends_shares and not context.effort.uses_paper_networks:
        raise NotApplicable("On shares, and with compact networks, it is the same as the direct reading.")
    phases = _find_critic_phases(context).intercepted
    return Guess(phases=phases[:, None], images=_reconstruct_images(context)[:, None])


@attack(
    "inversion_2",
    "Inversion 2",
    "A U-Net inverts the rotated feature, seeing all d components.",
    group="paper",
    slow=True,
    without_rotation="For this model it is the same as inversion 1.",
)
def run_inversion_2(context: AttackContext) -> Guess:
    if context.target.sends_shares:
        raise NotApplicable("On shares it is the same as inversion 1.")
    d = context.target.d
    if d == 1:
        return Guess(images=_reconstruct_images(context)[:, None])
    rng = context.rng("inversion 2")

    def rotate_to_channels(features: np.ndarray) -> np.ndarray:
        """Apply a new random rotation, so that the network cannot memorize the training keys."""
        rotated = context.shaped(sample_orthogonal_matrices(rng, len(features), d) @ features)
        return np.concatenate(rotated.swapaxes(0, 1), axis=-1)

    training = FeatureImagePairs(context.train.features, context.train.images)
    validation = FeatureImagePairs(context.validation.features, context.validation.images)
    invert = fit_network_inverter(
        training,
        validation,
        context.effort,
        rng,
        rotate_to_channels,
        use_paper_network=context.effort.uses_paper_networks,
    )
    return Guess(images=invert(context.intercepted)[:, None])


@attack(
    "inference_1",
    "Inference 1: net(I)",
    "A classifier of real images reads inversion 1.",
    group="paper",
    slow=True,
    without_rotation="A classifier of real images reads the reconstructions.",
)
def run_inference_1(context: AttackContext) -> Guess:
    return Guess(labels=fit_evaluation_classifier(context.main)(_reconstruct_images(context)))


@attack(
    "inference_2",
    "Inference 2: net(a′)",
    "A classifier learns at the critic's phase.",
    group="paper",
    without_rotation="A classifier learns from the requests.",
)
def run_inference_2(context: AttackContext) -> Guess:
    training, validation, intercepted = map(context.shaped, _decrypt_features(context))
    classify = fit_classifier(
        context, training, validation, "inference 2", use_paper_network=context.effort.uses_paper_networks
    )
    return Guess(labels=classify(intercepted))


@attack(
    "inference_3",
    "Inference 3: net(Î)",
    "A classifier learns from inversion 1's images.",
    group="paper",
    without_rotation="A classifier learns from the reconstructions.",
)
def run_inference_3(context: AttackContext) -> Guess:
    invert = fit_paper_inverter(context)
    features = _decrypt_features(context)
    training = invert(context.shaped(features.training))
    validation = invert(context.shaped(features.validation))
    classify = fit_classifier(
        context, training, validation, "inference 3", use_paper_network=context.effort.uses_paper_networks
    )
    return Guess(labels=classify(_reconstruct_images(context)))


def run_inference_4(context: AttackContext, k: int) -> Guess:
    neighbors = _find_neighbors(context)[:, :k]
    # Slightly decreasing weights let the nearest neighbor break ties.
    votes = np.linspace(1.01, 1, k)[: neighbors.shape[1]]
    scores = np.einsum("k,bkc->bc", votes / votes.sum(), context.targets()[neighbors])
    return Guess(labels=context.split_labels(scores))


for _k in _NEIGHBOR_COUNTS:
    _register = attack(
        f"inference_4_k{_k}",
        f"Inference 4: {_k}-NN",
        "The nearest training features at the critic's phase vote.",
        group="paper",
        without_rotation="The nearest training requests vote.",
    )
    _register(partial(run_inference_4, k=_k))


@shared
def _find_critic_phases(context: AttackContext) -> _SplitArrays:
    """Return the phase `(count, d)` with the highest critic score for each request."""
    d = context.target.d
    requests = _get_requests(context)
    if d == 1:
        return _SplitArrays(*(np.ones((len(features), 1), np.float32) for features in requests))
    rng = context.rng("critic")

    def sample_training_phases(count: int) -> np.ndarray:
        """Return the true phase of an unrotated request, followed by seven random phases."""
        phases = sample_phases(rng, count, 8, d)
        phases[:, 0] = np.eye(d)[0]
        return phases

    critic = PhaseScorer(context, output_count=1, grid_size=7 if context.effort.uses_paper_networks else 3)
    critic.fit_ranking(sample_training_phases, context.effort.classifier_steps, rng)

    def search_all_rotations(features: np.ndarray) -> np.ndarray:
        phases = sample_phases(rng, len(features), _ROTATION_COUNT, d)
        score_phases = critic.bind(features, _ROTATION_BATCH_SIZE)
        return _select_best_phase(score_phases, phases)

    def search_coarse_to_fine(features: np.ndarray) -> np.ndarray:
        """For the attacker's requests: score an eighth of the rotations, then those nearest the best."""
        phases = sample_phases(rng, len(features), _ROTATION_COUNT, d)
        score_phases = critic.bind(features, _ROTATION_BATCH_SIZE)
        coarse_phases = phases[:, :_ROTATION_BATCH_SIZE]
        coarse_best = _select_best_phase(score_phases, coarse_phases)
        cosines = (phases @ coarse_best[..., None])[..., 0]
        nearest = ordered(phases, -cosines)[:, :_ROTATION_BATCH_SIZE]
        return _select_best_phase(score_phases, nearest)

    return _SplitArrays(
        training=map_chunks(search_coarse_to_fine, requests.training, chunk_size=256),
        validation=map_chunks(search_coarse_to_fine, requests.validation, chunk_size=256),
        intercepted=map_chunks(search_all_rotations, requests.intercepted, chunk_size=256),
    )


def _select_best_phase(score_phases: ScoreFunction, phases: np.ndarray) -> np.ndarray:
    """Return the highest-scoring phase `(count, d)` among each request's `phases` `(count, k, d)`."""
    scores = score_phases(phases)[..., 0]
    return ordered(phases, -scores)[:, 0]


def _get_requests(context: AttackContext) -> _SplitArrays:
    return _SplitArrays(context.train.features, context.validation.features, context.intercepted)


def _decrypt_features(context: AttackContext) -> _SplitArrays:
    """Return the paper's a′: each request projected onto the critic's phase, `(count, n)`."""
    if context.target.d == 1:
        return _SplitArrays(*(features[:, 0] for features in _get_requests(context)))
    return _SplitArrays(
        *map(project_onto_phase, _get_requests(context), _find_critic_phases(context), strict=True)
    )


@shared
def _reconstruct_images(context: AttackContext) -> np.ndarray:
    features = project_onto_phase(context.intercepted, _find_critic_phases(context).intercepted)
    return fit_paper_inverter(context)(context.shaped(features))


@shared
def _find_neighbors(context: AttackContext) -> np.ndarray:
    """Return the indices of the training features nearest to each intercepted feature, nearest first."""
    features = _decrypt_features(context)
    search = NearestNeighbors(
        n_neighbors=min(max(_NEIGHBOR_COUNTS), len(features.training)), algorithm="brute"
    )
    # scikit-learn copies each chunk of rows to float64, and a row can have 100,000 elements.
    with sklearn.config_context(pairwise_dist_chunk_size=32):
        return search.fit(features.training).kneighbors(features.intercepted, return_distance=False)
