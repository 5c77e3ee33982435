"""Measure the audited model itself: its accuracy, the server's contribution, and its declared bound."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy import stats

from renn_tf.audit.attack_models.pretrained_heads import fit_device_head
from renn_tf.audit.batching import map_chunks
from renn_tf.audit.evaluation.evaluator import Scores, score_labels
from renn_tf.audit.evaluation.statistics import SIGNIFICANCE, compute_paired_p_value, estimate_mean, is_leak
from renn_tf.audit.evaluation.summary import HEADLINE_METRICS, Attacks, select_strongest
from renn_tf.audit.records import Figure, ModelResult
from renn_tf.audit.simulation.budget import AttackBudget
from renn_tf.audit.simulation.context import Requests
from renn_tf.audit.simulation.samples import HELD_OUT_MULTIPLIER
from renn_tf.audit.simulation.simulator import Simulation, check_image_shape, check_scores
from renn_tf.audit.simulation.target import Target
from renn_tf.data.dataset import Data
from renn_tf.errors import RennError

_CAPACITY_TOLERANCE = 1.001  # factor by which rounding may put the capacity above the bound


class _Capacity(NamedTuple):
    """A channel's measured capacity in bits, and its lower confidence bound."""

    measured: float
    lower_bound: float


def describe_declared_model(target: Target) -> ModelResult:
    """Return the properties that `target` declares, without measurements."""
    return ModelResult(
        name=target.name,
        version=target.version,
        sha256=target.sha256,
        source=target.source,
        method=target.method,
        d=target.d,
        rounds=target.rounds,
        servers=target.servers,
        encoding=target.encoding,
        counterparts=target.counterparts,
        guarantee=target.guarantee,
        protection=target.protection,
        multi_label=target.multi_label,
        costs=target.costs,
        image_shape=list(target.image_shape),
        feature_shape=list(target.feature_shape),
        pixel_range=list(target.pixel_range) if target.pixel_range else None,
    )


def describe_model(target: Target, simulation: Simulation, attacks: Attacks) -> ModelResult:
    """Return the "model" entry of `audit.json`, for a model that sends requests."""
    context = simulation.views[0].context
    labels = simulation.held_out.labels["label"]
    prior = context.prior("label")
    device_scores = score_labels(
        fit_device_head(context)(simulation.held_out.features)["label"], labels, prior
    )
    model = replace(
        describe_declared_model(target),
        device_only_accuracy=_estimate_accuracy(device_scores),
        masks=simulation.masks,
    )
    if simulation.scores is not None:
        full_scores = score_labels(simulation.scores, labels, prior)
        gain = estimate_mean(full_scores.values - device_scores.values, baseline=0.0)
        model = replace(model, accuracy=_estimate_accuracy(full_scores), server_gain=gain)

    if target.guarantee is None:
        return model
    if target.guarantee["proof"] == "secret_sharing":
        is_flawed = any(check.is_flawed for check in simulation.masks.values())
        strongest_estimates = select_strongest(attacks)
        beats_chance = any(
            is_leak(metric, strongest_estimates[metric])
            for metric in HEADLINE_METRICS
            if metric in strongest_estimates
        )
        return replace(model, limit_broken=is_flawed or beats_chance)
    capacity = _measure_capacity(context.train)
    if capacity is None:
        return replace(model, limit_broken=True)
    is_exceeded = capacity.lower_bound > _CAPACITY_TOLERANCE * target.guarantee["bits"]
    return replace(model, measured_bits=capacity.measured, limit_broken=is_exceeded)


def evaluate_on_device_model(target: Target, data: Data, budget: AttackBudget, seed: int) -> Figure:
    """Return the accuracy of a model that sends nothing, on the same sample size as other audits."""
    check_image_shape(target, data)
    if target.output_kind == "values":
        raise RennError(f"{target.name} is a regression, so it has no accuracy. Omit `data`.")
    if len(data.test) < 2:
        raise RennError(f"`data` must have at least 2 test images. Received: data={data!r}")
    test = data.test.sample(HELD_OUT_MULTIPLIER * budget.test_count, seed)
    rng = np.random.default_rng(seed)
    scores = map_chunks(
        lambda indices: target.classify(test.images(indices), rng), np.arange(len(test)), chunk_size=32
    )
    if data.multi_label:
        prior = data.train.labels.mean(axis=0)
    else:
        prior = np.bincount(data.train.labels, minlength=data.num_classes)
    return _estimate_accuracy(score_labels(check_scores(target, scores), test.labels, prior[None]))


def _estimate_accuracy(scores: Scores) -> Figure:
    estimate = estimate_mean(scores.values, float(np.mean(scores.baseline)), rate=True)
    return replace(estimate, p_value=compute_paired_p_value(np.asarray(scores.gains)))


def _measure_capacity(requests: Requests) -> _Capacity | None:
    """Return the channel capacity at the measured signal and noise power, or None if there is no noise."""
    signal = np.mean(requests.clean_features**2, axis=1, dtype=np.float64)
    noise = np.mean((requests.input_features - requests.clean_features) ** 2, axis=1, dtype=np.float64)
    if not noise.any():
        return None
    snr = signal.mean() / noise.mean()
    standard_error = stats.sem(signal - snr * noise) / noise.mean()
    min_snr = max(0, snr - stats.norm.isf(SIGNIFICANCE) * standard_error)

    def compute_bits(snr: float) -> float:
        return float(requests.clean_features.shape[1] / 2 * np.log2(1 + snr))

    return _Capacity(measured=compute_bits(snr), lower_bound=compute_bits(min_snr))
