import numpy as np
import pytest
from msgspec.structs import replace
from sklearn.metrics import balanced_accuracy_score

from renn_tf.audit.evaluation.statistics import estimate_balanced_accuracy, estimate_mean, is_leak
from renn_tf.audit.measures import compute_balanced_accuracies


def test_estimate_mean_has_positive_upper_bound_without_hits():
    estimate = estimate_mean(np.zeros(100), 0.01, rate=True)
    assert (estimate.value, estimate.count) == (0, 100)
    assert estimate.high == pytest.approx(0.037, abs=1e-3)


def test_estimate_mean_interval_has_95_percent_coverage():
    samples = np.random.default_rng(0).normal(0.3, 0.1, (600, 20))
    estimates = [estimate_mean(sample, 0) for sample in samples]
    assert np.mean([estimate.low < 0.3 < estimate.high for estimate in estimates]) == pytest.approx(
        0.95, abs=0.025
    )


@pytest.mark.parametrize(
    ("hits", "chance", "expected"), [(62, 0.1, False), (80, 0.1, True), (1, 2e-4, False), (5, 2e-4, True)]
)
def test_is_leak_requires_significance_at_any_base_rate(hits, chance, expected):
    assert is_leak("gallery_hit_rate", estimate_mean(np.arange(500) < hits, chance, rate=True)) == expected


def test_is_leak_prefers_paired_p_value_to_baseline():
    estimate = estimate_mean(np.random.default_rng(0).normal(0.28, 0.01, 500), baseline=0.29)
    assert is_leak("reconstruction_rmse", estimate)
    assert not is_leak("reconstruction_rmse", replace(estimate, p_value=0.5))


def test_balanced_accuracy_matches_scikit_learn_with_95_percent_coverage():
    rng = np.random.default_rng(0)
    present = rng.random((200, 300)) < 0.1
    predicted = rng.random(present.shape) < np.where(present, 0.7, 0.1)
    estimates = [estimate_balanced_accuracy(*pair) for pair in zip(predicted, present, strict=True)]
    assert estimates[0].value == pytest.approx(balanced_accuracy_score(present[0], predicted[0]))
    assert compute_balanced_accuracies(predicted.T, present.T)[0] == pytest.approx(estimates[0].value)
    assert np.mean([estimate.low < 0.8 < estimate.high for estimate in estimates]) == pytest.approx(
        0.95, abs=0.04
    )


def test_balanced_accuracy_interval_is_uninformative_without_positives():
    estimate = estimate_balanced_accuracy(np.zeros(50, bool), np.zeros(50, bool))
    assert (estimate.low, estimate.high) == (0, 1)


def test_estimate_mean_widens_interval_for_near_zero_rates():
    near_zero = estimate_mean(np.full(90, 1e-4), 0.01, rate=True)
    assert near_zero.high == estimate_mean(np.zeros(90), 0.01, rate=True).high > 0.04
