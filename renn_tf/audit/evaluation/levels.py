"""Map a metric estimate to a leakage level, and estimate the sample size that a decision requires."""

import math

from renn_tf.audit.evaluation.metrics import ATTRIBUTE_METRIC, METRICS
from renn_tf.audit.evaluation.statistics import compute_advantage, get_worst_case, is_binomial, is_leak
from renn_tf.audit.records import Figure, Level, Measurements
from renn_tf.audit.simulation.budget import MIN_TEST_IMAGES

AT_CHANCE: Level = "at chance"
UNDECIDED: Level = "undecided"
PARTLY_HIDDEN: Level = "partly hidden"
EXPOSED: Level = "exposed"
LEVELS = (AT_CHANCE, UNDECIDED, PARTLY_HIDDEN, EXPOSED)

# Thresholds on the normalized advantage at the worst-case end of the confidence interval.
MIN_EXPOSED_ADVANTAGE = 0.5
MIN_UNDECIDED_ADVANTAGE = 0.25

_TOPIC_METRICS = {
    "picture": ("reconstruction_rmse", "best_candidate_rmse"),
    "person": (
        "membership_auc",
        "gallery_100_hit_rate",
        "gallery_hit_rate",
        "private_label_accuracy",
        ATTRIBUTE_METRIC,
    ),
    "label": ("label_accuracy",),
}
# All images of a pack are the user's, so a label at any candidate counts. Otherwise only the first does.
_PACKED_METRICS = {
    "person": "best_candidate_private_label_accuracy",
    "label": "best_candidate_label_accuracy",
}


def compute_normalized_advantage(metric: str, estimate: Figure, value: float) -> float:
    """Rescale `value` so that the baseline of `estimate` is 0 and a perfect attack is 1.

    For reconstruction metrics, this is the fraction of pixel variance explained.
    """
    if metric == "psnr":
        return 1 - 10 ** ((estimate.baseline - value) / 10)
    if metric.endswith("rmse"):
        return 1 - (max(value, 0) / max(estimate.baseline, 1e-9)) ** 2
    perfect_score = 1 if METRICS[metric].leak > 0 else 0
    return compute_advantage(metric, estimate, value) / max(abs(perfect_score - estimate.baseline), 1e-9)


def get_level(metric: str, estimate: Figure) -> Level:
    """Return the leakage level. A significant leak counts at any sample size, but its absence does not."""
    advantage = compute_normalized_advantage(metric, estimate, get_worst_case(metric, estimate))
    if is_leak(metric, estimate):
        return EXPOSED if advantage >= MIN_EXPOSED_ADVANTAGE else PARTLY_HIDDEN
    if advantage >= MIN_UNDECIDED_ADVANTAGE or estimate.count < MIN_TEST_IMAGES:
        return UNDECIDED
    return AT_CHANCE


def is_undecided(metric: str, estimate: Figure) -> bool:
    """Return whether `estimate` shows no leak, but its sample is too small to rule one out."""
    return get_level(metric, estimate) == UNDECIDED


def get_worst_level(levels: list[Level]) -> Level:
    """Return the most severe of `levels`."""
    return max(levels, key=LEVELS.index, default=AT_CHANCE)


def estimate_sample_size(metric: str, estimate: Figure) -> int:
    """Estimate the number of test images that would decide `estimate`, rounded up to a multiple of 10.

    At that size, the interval's full width fits between the baseline and `MIN_UNDECIDED_ADVANTAGE`. An attack
    with no information then stays below that threshold despite sampling noise.
    """
    if metric.endswith("rmse"):
        max_width = estimate.baseline * (1 - math.sqrt(1 - MIN_UNDECIDED_ADVANTAGE))
    else:
        max_width = (1 - estimate.baseline) * MIN_UNDECIDED_ADVANTAGE
    if is_binomial(metric, estimate):
        # A small sample without hits has zero variance, so use the variance at the baseline.
        std = math.sqrt(estimate.baseline * (1 - estimate.baseline))
        unit_width = 2 * 1.96 * std
    else:
        unit_width = (estimate.high - estimate.low) * math.sqrt(estimate.count)
    sample_size = (unit_width / max(max_width, 0.01)) ** 2
    if estimate.count >= MIN_TEST_IMAGES:  # this sample was too small, whatever the estimate is
        sample_size = max(sample_size, 1.5 * estimate.count)
    return 10 * math.ceil(max(sample_size, MIN_TEST_IMAGES) / 10)


def get_topic_figures(audit: Measurements, topic: str) -> list[tuple[str, Figure]]:
    """Return the `(metric, estimate)` pairs that determine the level of `topic`."""
    estimates = [(name, audit.strongest[name]) for name in _TOPIC_METRICS[topic] if name in audit.strongest]
    if topic == "person":
        estimates += [(ATTRIBUTE_METRIC, estimate) for estimate in audit.attributes.values()]
    packed_estimate = get_packed_figure(audit, topic)
    if packed_estimate:
        estimates.append((_PACKED_METRICS[topic], packed_estimate))
    return estimates


def get_packed_figure(audit: Measurements, topic: str) -> Figure | None:
    """Return the per-image label accuracy of `topic` in packed requests, if the model can pack."""
    if "packed" not in audit.views or topic not in _PACKED_METRICS:
        return None
    return audit.views["packed"].strongest.get(_PACKED_METRICS[topic])


def estimate_topic_sample_size(audit: Measurements, topic: str) -> int | None:
    """Return the test sample size that would decide all metrics of `topic`, or None if all are decided."""
    sample_sizes = [
        estimate_sample_size(metric, estimate)
        for metric, estimate in get_topic_figures(audit, topic)
        if is_undecided(metric, estimate)
    ]
    return max(sample_sizes, default=None)


def compute_exposure(audit: Measurements, topic: str) -> float:
    """Return the largest normalized advantage among the significant leaks of `topic`, or 0."""
    advantages = [
        compute_normalized_advantage(metric, estimate, estimate.value)
        for metric, estimate in get_topic_figures(audit, topic)
        if is_leak(metric, estimate)
    ]
    return max(advantages, default=0.0)
