"""Simulate an audit's requests: attackers train on the training split, and attack the test split."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from renn_tf.audit.batching import map_chunks
from renn_tf.audit.records import MaskCheck
from renn_tf.audit.simulation import one_server, two_servers
from renn_tf.audit.simulation.budget import AttackBudget, compute_bytes_per_request, scale_budget
from renn_tf.audit.simulation.context import LabeledFeatures, View
from renn_tf.audit.simulation.pooling import extract_pooled_features
from renn_tf.audit.simulation.samples import AuditSamples, LabeledImages, sample_splits
from renn_tf.audit.simulation.target import Target
from renn_tf.data.dataset import Data
from renn_tf.errors import RennError

log = logging.getLogger(__name__)

_MIN_SPLIT_SIZE = 4
_MAX_EPOCHS = 100
_PAPER_BATCH_SIZE = 32
_MIN_STEPS = 300
_MAX_CHUNK_BYTES = 64 << 20


@dataclass
class Simulation:
    """Everything that an audit simulates before it runs any attack.

    Attributes:
        views: Each party's observations. Keyed attacks run on the first view.
        held_out: The pooled device features of test images, with their labels.
        scores: The full model's probabilities for those images, or None for a standalone encoder.
        masks: For a two-server target, each server's mask check.
    """

    views: list[View]
    held_out: LabeledFeatures
    scores: np.ndarray | None
    masks: dict[str, MaskCheck] = field(default_factory=dict)


def simulate(target: Target, data: Data, budget: AttackBudget, seed: int) -> Simulation:
    """Sample images from `data`, and run them through `target`."""
    budget = scale_budget(budget, target)
    check_image_shape(target, data)
    _check_data(target, data)
    if budget.uses_paper_networks:  # the paper's networks are slow, and would only memorize a small dataset
        steps = max(_MAX_EPOCHS * len(data.train) // _PAPER_BATCH_SIZE, _MIN_STEPS)
        budget = replace(
            budget,
            inverter_steps=min(budget.inverter_steps, steps),
            classifier_steps=min(budget.classifier_steps, steps),
        )
    rng = np.random.default_rng(seed)
    samples = sample_splits(data, budget, seed, rng)
    log.info("Encoding the requests of a %s audit, and measuring the model's accuracy.", budget.name)
    if target.sends_shares:
        return _simulate_two_servers(target, samples, rng)
    return _simulate_one_server(target, samples, rng)


def check_image_shape(target: Target, data: Data) -> None:
    """Raise `RennError` unless `data` has the image shape of `target`."""
    if tuple(data.image_shape) != target.image_shape:
        raise RennError(
            f"`data` must have the model's image shape. Load it with `image_shape={target.image_shape}`. "
            f"Received: data.image_shape={tuple(data.image_shape)}"
        )


def check_scores(target: Target, scores: np.ndarray) -> np.ndarray:
    """Return `scores`, or raise `RennError` if they contain NaN or infinity."""
    if not np.isfinite(scores).all():
        raise RennError(f"{target.name} returns NaN or infinite scores. Train the model again.")
    return scores


def _check_data(target: Target, data: Data) -> None:
    if target.output_kind == "values":
        raise RennError(
            f"{target.name} is a regression model, and the audit scores class labels. Save its `extractor`, "
            "and audit that as a standalone encoder on images with any labels."
        )
    min_size = max(_MIN_SPLIT_SIZE, target.d + 1) if target.can_pack else _MIN_SPLIT_SIZE
    for name, split in (("train", data.train), ("validation", data.validation), ("test", data.test)):
        if len(split) < min_size:
            raise RennError(
                f"The audit needs at least {min_size} images in the {name} split. Add images: attackers "
                f"without data would make any model look safe. Received: len(data.{name})={len(split)}"
            )


def _simulate_one_server(target: Target, samples: AuditSamples, rng: np.random.Generator) -> Simulation:
    view_rng, accuracy_rng = rng.spawn(2)
    held_out = samples.held_out

    def evaluate_model() -> tuple[np.ndarray, np.ndarray | None]:
        features = extract_pooled_features(target, held_out.images, accuracy_rng)
        if target.source == "encoder":
            return features, None
        return features, _predict_probabilities(target, held_out, accuracy_rng)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(evaluate_model)
        views = one_server.simulate_views(target, samples, view_rng)
        features, scores = future.result()
    return Simulation(views, LabeledFeatures(features, held_out.labels), scores)


def _simulate_two_servers(target: Target, samples: AuditSamples, rng: np.random.Generator) -> Simulation:
    """Simulate two servers. Their rounds are slow, so the accuracy reuses the scores from the views."""
    simulation = two_servers.simulate_views(target, samples, rng)
    held_out = samples.held_out
    count = len(held_out.images)
    features = simulation.test_features[:count]
    scores = check_scores(target, simulation.test_scores[:count])
    if len(scores) < count:
        remaining = held_out.take(slice(len(scores), None))
        features = np.concatenate([features, extract_pooled_features(target, remaining.images, rng)])
        scores = np.concatenate([scores, _predict_probabilities(target, remaining, rng)])
    return Simulation(simulation.views, LabeledFeatures(features, held_out.labels), scores, simulation.masks)


def _predict_probabilities(target: Target, sample: LabeledImages, rng: np.random.Generator) -> np.ndarray:
    """Return the model's probabilities on its default path, single-image or packed."""

    def classify(rows: np.ndarray) -> np.ndarray:
        if target.counterparts != "images":
            return target.classify(sample.images[rows], rng)
        padded_rows = np.arange(rows[0], rows[0] + max(len(rows), target.d)) % len(sample.images)
        packs = one_server.simulate_requests(target, sample.take(padded_rows), rng)
        return target.decode(target.process(packs.features), packs.keys)[: len(rows)]

    chunk_size = max(8, _MAX_CHUNK_BYTES // compute_bytes_per_request(target))
    return check_scores(target, map_chunks(classify, np.arange(len(sample.images)), chunk_size=chunk_size))
