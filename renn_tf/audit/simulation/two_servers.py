"""Simulate a two-server target: each server's shares over all rounds, and the view of both colluding."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from renn_tf.audit.batching import ArrayFunction, map_chunks
from renn_tf.audit.records import MaskCheck
from renn_tf.audit.simulation import mask_checks
from renn_tf.audit.simulation.budget import MAX_REPEATS, compute_bytes_per_request
from renn_tf.audit.simulation.context import AttackContext, Requests, View
from renn_tf.audit.simulation.pooling import extract_labeled_features, pool_features
from renn_tf.audit.simulation.samples import AuditSamples, LabeledImages
from renn_tf.audit.simulation.target import Target
from renn_tf.modular import center

_MAX_CHUNK_BYTES = 32 << 20


class SharesAndScores(NamedTuple):
    """Each server's shares of all rounds, `(2, count, n)`, and the model's probabilities for the images."""

    shares: np.ndarray
    scores: np.ndarray


class TwoServerSimulation(NamedTuple):
    """The views, each server's mask check, and the features and probabilities of the first test images."""

    views: list[View]
    masks: dict[str, MaskCheck]
    test_features: np.ndarray
    test_scores: np.ndarray


@dataclass(frozen=True)
class _Observations:
    """One party's observed values: `(count, n)` for each sample, and `(count, 10, n)` for `repeats`."""

    train: np.ndarray
    validation: np.ndarray
    target_samples: np.ndarray
    repeats: np.ndarray

    def map(self, function: ArrayFunction) -> _Observations:
        arrays = (self.train, self.validation, self.target_samples, self.repeats)
        return _Observations(*(map_chunks(function, array) for array in arrays))


def simulate_views(target: Target, samples: AuditSamples, rng: np.random.Generator) -> TwoServerSimulation:
    """Return the view of both servers colluding, followed by each server's individual view.

    The same attacks run on all three, so their success on the first view is the positive control for the
    others.
    """
    train = samples.train.repeat_to(samples.budget.train_count).copy()
    target_samples = _simulate_shares(target, samples.target_samples.images, rng, use_real_servers=True)
    unmasked_gallery, distractor_scores = _compute_unmasked_gallery(
        target, samples, target_samples.shares, rng
    )
    validation = _simulate_shares(target, samples.validation.images, rng).shares
    if target.protocol_runner.unload_servers:  # the fast paths have now been verified against them
        target.protocol_runner.unload_servers()
    training = _simulate_shares(target, train.images, rng).shares
    repeats = _simulate_repeats(target, samples, target_samples.shares, rng)

    combined = _Observations(
        train=_combine_shares(training),
        validation=_combine_shares(validation),
        target_samples=unmasked_gallery[: len(samples.is_test)],
        repeats=repeats[0, :0],  # no attack on the control view uses repeats
    )
    test_scores = np.concatenate([target_samples.scores[samples.is_test], distractor_scores])
    is_test = np.concatenate([samples.is_test, np.ones(len(samples.distractors), bool)])
    test_features = pool_features(target, unmasked_gallery)[is_test]
    labeled_features = extract_labeled_features(target, samples, combined.train, rng)

    def create_view(
        name: str, title: str, observations: _Observations, gallery: np.ndarray, parent: AttackContext | None
    ) -> View:
        truth = _to_requests(samples.target_samples, observations.target_samples)
        context = AttackContext(
            target=replace(target, d=1, counterparts=None, has_internal_noise=parent is not None),
            effort=samples.budget,
            seed=samples.seed,
            label_sizes=samples.label_sizes,
            train=_to_requests(train, observations.train),
            validation=_to_requests(samples.validation, observations.validation),
            labelled=labeled_features,
            intercepted=truth.features,
            resent=observations.repeats[:, :, None],
            gallery=gallery,
            parent=parent,
        )
        return View(name, title, context, truth, samples.is_test, "server" if parent else "control")

    control = create_view("together", "Both servers together", combined, unmasked_gallery, parent=None)
    views = [control]
    checks = {}
    for server_index in range(target.servers):
        name = f"server_{server_index + 1}"
        observations = _Observations(
            training[server_index],
            validation[server_index],
            target_samples.shares[server_index],
            repeats[server_index],
        )
        reused_masks = mask_checks.find_reused_masks(observations.train)
        # Include repeated images, so that a mask derived from the image is detected as reused.
        inspected = [observations.train, observations.target_samples, observations.repeats[:, 1]]
        checks[name] = mask_checks.check_masks(
            inspected, [round_spec.size for round_spec in target.protocol_runner.rounds], reused_masks
        )
        gallery = unmasked_gallery
        # The attacker cancels these masks, also in its own requests for the gallery.
        if len(reused_masks.indices):
            observations = observations.map(reused_masks.cancel_masks)
            gallery_images = np.concatenate([samples.target_samples.images, samples.distractors])
            gallery = map_chunks(
                reused_masks.cancel_masks, _simulate_shares(target, gallery_images, rng).shares[server_index]
            )
        views.append(
            create_view(
                name, f"Server {server_index + 1} alone", observations, gallery, parent=control.context
            )
        )
    return TwoServerSimulation(views, checks, test_features, test_scores)


def _simulate_shares(
    target: Target, images: np.ndarray, rng: np.random.Generator, use_real_servers: bool = False
) -> SharesAndScores:
    shares = np.empty((target.servers, len(images), target.feature_size), np.float32)
    scores = np.empty((len(images), target.num_classes), np.float32)
    for rows in _split_into_chunks(target, len(images)):
        transcript = target.protocol_runner.run(images[rows], rng, use_real_servers)
        shares[:, rows] = np.concatenate(transcript.requests, axis=2).swapaxes(0, 1)
        scores[rows] = target.to_probabilities(transcript.scores)
    return SharesAndScores(shares, scores)


def _split_into_chunks(target: Target, count: int) -> list[slice]:
    size = int(np.clip(_MAX_CHUNK_BYTES // compute_bytes_per_request(target), 4, 128))
    return [slice(start, start + size) for start in range(0, count, size)]


def _compute_unmasked_gallery(
    target: Target, samples: AuditSamples, target_shares: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the features of the target images followed by the distractors, and the distractors' scores."""
    target_sample_count = target_shares.shape[1]
    gallery = np.empty((target_sample_count + len(samples.distractors), target.feature_size), np.float32)
    scores = np.empty((len(samples.distractors), target.num_classes), np.float32)
    gallery[:target_sample_count] = _combine_shares(target_shares)
    for rows in _split_into_chunks(target, len(samples.distractors)):
        sent = _simulate_shares(target, samples.distractors[rows], rng)
        gallery[target_sample_count:][rows] = _combine_shares(sent.shares)
        scores[rows] = sent.scores
    return gallery, scores


def _simulate_repeats(
    target: Target, samples: AuditSamples, first_shares: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return `(2, count, 10, n)`: `first_shares` of the first target images, and nine more for each."""
    images = samples.target_samples.images[: samples.budget.repeated_count]
    repeats = np.repeat(first_shares[:, : len(images), None], MAX_REPEATS, axis=2)
    for repeat_index in range(1, MAX_REPEATS):
        repeats[:, :, repeat_index] = _simulate_shares(target, images, rng).shares
    return repeats


def _combine_shares(shares: np.ndarray) -> np.ndarray:
    """Return the features that both servers' `shares` `(2, count, ...)` encode."""
    return map_chunks(lambda first, second: center(second - first), shares[0], shares[1], chunk_size=8)


def _to_requests(sample: LabeledImages, observations: np.ndarray) -> Requests:
    """Wrap a party's `observations` as single-component requests with identity keys."""
    keys = np.ones((len(observations), 1, 1), np.float32)
    return Requests(
        sample.images,
        sample.labels,
        features=observations[:, None],
        keys=keys,
        input_features=observations,
        clean_features=observations,
    )
