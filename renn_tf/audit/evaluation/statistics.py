"""Estimates with 95% confidence intervals, and the significance test that defines a leak."""

import math

import numpy as np
from scipy import stats

from renn_tf.audit.evaluation.metrics import METRICS
from renn_tf.audit.records import Figure

# Bonferroni correction: with up to 500 tests per audit, the family-wise false positive rate is at most 5%.
SIGNIFICANCE = 1e-4
_ONE_SIDED_ALPHA = 0.025


def is_leak(metric: str, estimate: Figure) -> bool:
    """Return whether `estimate` beats its baseline with a one-sided p-value below `SIGNIFICANCE`."""
    return (
        compute_advantage(metric, estimate, estimate.value) > 1e-9
        and compute_p_value(metric, estimate) < SIGNIFICANCE
    )


def is_marginal(metric: str, estimate: Figure) -> bool:
    """Return whether `estimate` beats its baseline at p < 0.025, but not at p < `SIGNIFICANCE`."""
    beats_baseline = (
        compute_advantage(metric, estimate, estimate.value) > 1e-9
        and compute_p_value(metric, estimate) < _ONE_SIDED_ALPHA
    )
    return beats_baseline and not is_leak(metric, estimate)


def compute_advantage(metric: str, estimate: Figure, value: float) -> float:
    """Return the difference between `value` and the baseline, signed so that positive means leakage."""
    return METRICS[metric].leak * (value - estimate.baseline)


def compute_p_value(metric: str, estimate: Figure) -> float:
    """Return the one-sided p-value of `estimate`, under the null hypothesis of no information.

    An estimate without a stored `p_value` is tested against its baseline, which is treated as exact.
    """
    if estimate.p_value is not None:
        return estimate.p_value
    if not is_binomial(metric, estimate):
        return _compute_t_test_p_value(
            compute_advantage(metric, estimate, estimate.value), estimate.std, estimate.count
        )
    hit_count = round(estimate.value * estimate.count)
    if METRICS[metric].leak > 0:
        return float(stats.binom.sf(hit_count - 1, estimate.count, estimate.baseline))
    return float(stats.binom.cdf(hit_count, estimate.count, estimate.baseline))


def is_binomial(metric: str, estimate: Figure) -> bool:
    """Return whether every score was 0 or 1, which is the only case where a rate has maximal variance."""
    variance = estimate.std**2 * (1 - 1 / estimate.count)
    binomial_variance = estimate.value * (1 - estimate.value)
    return METRICS[metric].rate and math.isclose(variance, binomial_variance, rel_tol=1e-3, abs_tol=1e-8)


def compute_paired_p_value(gains: np.ndarray) -> float:
    """Return the p-value of a one-sided t-test that the paired differences `gains` have a positive mean."""
    return _compute_t_test_p_value(float(gains.mean()), float(gains.std(ddof=1)), len(gains))


def _compute_t_test_p_value(mean: float, std: float, count: int) -> float:
    return float(stats.t.sf(mean * math.sqrt(count) / max(std, 1e-7), count - 1))


def estimate_mean(values: np.ndarray, baseline: float, rate: bool = False) -> Figure:
    """Estimate the mean of per-image `values`, with a Wilson interval for a binary rate, or else a t
    interval.
    """
    values = np.asarray(values, dtype=np.float64)
    count = len(values)
    mean = float(values.mean())
    std = float(values.std(ddof=1))
    if rate and np.isin(values, (0, 1)).all():
        low, high = _compute_wilson_interval(int(values.sum()), count)
    else:
        margin = float(stats.t.ppf(0.975, count - 1)) * std / math.sqrt(count)
        low = mean - margin
        high = mean + margin
        if rate:
            # A sample without hits has almost no variance, which would make the t interval too narrow.
            _, zero_hit_upper_bound = _compute_wilson_interval(0, count)
            low = max(low, 0.0)
            high = min(max(high, zero_hit_upper_bound), 1.0)
    return Figure(value=mean, low=low, high=high, std=std, baseline=float(baseline), count=count)


def _compute_wilson_interval(hit_count: int, count: int) -> tuple[float, float]:
    interval = stats.binomtest(hit_count, count).proportion_ci(method="wilson")
    return float(interval.low), float(interval.high)


def estimate_balanced_accuracy(predicted: np.ndarray, present: np.ndarray) -> Figure:
    """Return one attribute's balanced accuracy, with Newcombe's interval and Fisher's exact test.

    With fewer than two positive or two negative samples, the interval is [0, 1].
    """
    count = len(present)
    true_positives = predicted[present]
    true_negatives = ~predicted[~present]
    if min(len(true_positives), len(true_negatives)) < 2:
        return Figure(value=0.5, low=0.0, high=1.0, std=0.5, baseline=0.5, count=count, p_value=1.0)
    sensitivity = estimate_mean(true_positives, 0.5, rate=True)
    specificity = estimate_mean(true_negatives, 0.5, rate=True)
    value = (sensitivity.value + specificity.value) / 2
    return Figure(
        value=value,
        low=value - math.hypot(sensitivity.value - sensitivity.low, specificity.value - specificity.low) / 2,
        high=value
        + math.hypot(sensitivity.high - sensitivity.value, specificity.high - specificity.value) / 2,
        std=float((predicted == present).std(ddof=1)),
        baseline=0.5,
        count=count,
        p_value=float(stats.hypergeom.sf(true_positives.sum() - 1, count, present.sum(), predicted.sum())),
    )


def get_worst_case(metric: str, estimate: Figure) -> float:
    """Return the confidence bound with the most leakage."""
    return estimate.high if METRICS[metric].leak > 0 else estimate.low


def get_best_case(metric: str, estimate: Figure) -> float:
    """Return the confidence bound with the least leakage."""
    return estimate.low if METRICS[metric].leak > 0 else estimate.high


def is_interval_beyond(metric: str, estimate: Figure, value: float) -> bool:
    """Return whether the entire confidence interval shows more leakage than `value`."""
    return METRICS[metric].leak * (get_best_case(metric, estimate) - value) > 0
