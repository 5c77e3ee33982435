import numpy as np
import pytest

from renn_tf.audit.simulation.mask_checks import check_masks, find_reused_masks
from renn_tf.modular import center

ROUND_SIZES = (600, 400)


def check_shares(shares):
    return check_masks([shares[:100], shares[100:]], ROUND_SIZES, find_reused_masks(shares))


def sample_features_and_masks():
    rng = np.random.default_rng(0)
    return rng.integers(-2000, 2000, (300, sum(ROUND_SIZES))), rng.integers(
        -(2**23), 2**23, (300, sum(ROUND_SIZES))
    )


def test_check_masks_accepts_fresh_masks():
    shares = center(sum(sample_features_and_masks()))
    assert not check_shares(shares).is_flawed
    assert find_reused_masks(shares).cancel_masks(shares) is shares


@pytest.mark.parametrize(
    ("corrupt_masks", "field", "expected"),
    [
        (lambda masks: masks[:1], "numbers_with_reused_mask", 1000),
        (lambda masks: np.hstack([masks[:, :600], masks[:, 37:437]]), "numbers_with_reused_mask", 800),
        (lambda masks: np.hstack([masks[:, :999], 12345678 - masks[:, :1]]), "numbers_with_reused_mask", 2),
        (
            lambda masks: np.hstack([masks[:, :600], masks[np.arange(300) % 290, 600:]]),
            "requests_with_reused_mask",
            20,
        ),
        (lambda masks: masks // 2, "uniform", False),
    ],
    ids=["constant mask", "across rounds", "once, negated", "across some requests", "half the range"],
)
def test_check_masks_detects_defect(corrupt_masks, field, expected):
    features, masks = sample_features_and_masks()
    result = check_shares(center(features + corrupt_masks(masks)))
    assert getattr(result, field) == expected and result.is_flawed


def test_check_masks_detects_missing_low_bits():
    assert not check_shares(center(sample_features_and_masks()[1] & ~255)).uniform


def test_cancel_masks_recovers_feature_differences():
    features, masks = sample_features_and_masks()
    shares = center(features + np.hstack([masks[:, :600], masks[:, :400]]))
    difference = features[:, :400] - features[:, 600:]
    np.testing.assert_array_equal(
        find_reused_masks(shares).cancel_masks(shares)[:, :400], difference - difference[0]
    )
