"""Detect reused or non-uniform masks in one server's shares: integers modulo 2^24, `(requests, n)`.

A feature is small relative to the modulus, so two shares with the same mask are close together and their
difference equals the difference of the features. Independently masked shares are practically never that close
in several requests at once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import spatial, stats

from renn_tf.audit.records import MaskCheck
from renn_tf.modular import BITS, MODULUS, center

# Among a million correctly masked shares, two are within `_MAX_DISTANCE` at all `_PROBE_COUNT` probes with
# probability below 1e-4.
_MAX_DISTANCE = 1 << 16
_PROBE_COUNT = 8
_UNIFORMITY_SIGNIFICANCE = 1e-7  # a smaller p-value rejects uniformity
_MAX_UNIFORMITY_ELEMENTS = 1 << 22


class ReusedMasks(NamedTuple):
    """The elements of a request whose masks can be canceled.

    Attributes:
        indices: The elements whose mask is constant, or equals another element's mask up to sign.
        partner_indices: The other element, for each of `indices`.
        signs: +1 or -1 for the sign of the partner's mask, and 0 for a constant mask.
        reference_request: The request that is subtracted from all others.
    """

    indices: np.ndarray
    partner_indices: np.ndarray
    signs: np.ndarray
    reference_request: np.ndarray

    def cancel_masks(self, shares: np.ndarray) -> np.ndarray:
        """Cancel the reused masks and zero all other elements. Return `shares` as is if no mask is reused."""
        if not len(self.indices):
            return shares
        differences = center(shares - self.reference_request)
        result = np.zeros_like(shares)
        result[..., self.indices] = center(
            differences[..., self.indices] - self.signs * differences[..., self.partner_indices]
        )
        return result


def find_reused_masks(shares: np.ndarray) -> ReusedMasks:
    """Find masks that are used twice for one image, within or across rounds, or that never change."""
    element_count = shares.shape[1]
    # Two elements with the same mask have similar differences between requests, and an element with a
    # constant mask has small differences.
    differences = center(shares[1 : _PROBE_COUNT + 1] - shares[0]).T
    distances, nearest = _find_two_nearest(differences, np.concatenate([differences, -differences]))
    # One of the two neighbors is the element itself. Indices from `element_count` up are negated elements.
    partner_indices = np.where(nearest[:, 0] == np.arange(element_count), nearest[:, 1], nearest[:, 0])
    is_constant = np.abs(differences).max(axis=1) < _MAX_DISTANCE
    indices = np.flatnonzero(is_constant | np.isfinite(distances[:, 1]))
    signs = np.where(partner_indices < element_count, 1, -1).astype(np.float32)
    signs[is_constant] = 0
    return ReusedMasks(indices, partner_indices[indices] % element_count, signs[indices], shares[0].copy())


def check_masks(
    samples: Sequence[np.ndarray], round_sizes: Sequence[int], reused_masks: ReusedMasks
) -> MaskCheck:
    """Return the mask defects in `samples`, a sequence of share arrays with the given `reused_masks`."""
    request_count = sum(map(len, samples))
    is_reused = np.zeros(request_count, dtype=bool)
    is_uniform = True
    start = 0
    for size in round_sizes:
        round_shares = [shares[:, start : start + size] for shares in samples]
        start += size
        if size >= _PROBE_COUNT:
            is_reused |= _find_requests_with_reused_mask(round_shares)
        is_uniform = is_uniform and _is_uniform(round_shares)
    return MaskCheck(
        numbers=sum(round_sizes),
        requests=request_count,
        numbers_with_reused_mask=len(reused_masks.indices),
        requests_with_reused_mask=int(is_reused.sum()),
        uniform=is_uniform,
    )


def _find_requests_with_reused_mask(samples: list[np.ndarray]) -> np.ndarray:
    """Return, for each request, whether another request is close to it at all probed elements."""
    indices = np.linspace(0, samples[0].shape[1] - 1, _PROBE_COUNT).astype(int)
    probes = np.concatenate([shares[:, indices] for shares in samples])
    distances, _ = _find_two_nearest(probes, probes)
    return np.isfinite(distances[:, 1])


def _is_uniform(samples: list[np.ndarray]) -> bool:
    """Return whether each of the six hexadecimal digits passes a chi-squared test for uniformity."""
    max_rows = max(1, _MAX_UNIFORMITY_ELEMENTS // samples[0].shape[1])
    tested_shares = np.concatenate([shares[:max_rows] for shares in samples])[:max_rows]
    values = tested_shares.astype(np.int32).ravel()
    counts = []
    for shift in range(0, BITS, 8):
        byte_values = (values >> shift) & 0xFF
        digit_counts = np.bincount(byte_values, minlength=256).reshape(16, 16)  # high digit by low digit
        counts += [digit_counts.sum(axis=0), digit_counts.sum(axis=1)]
    return bool(stats.chisquare(counts, axis=1).pvalue.min() > _UNIFORMITY_SIGNIFICANCE)


def _find_two_nearest(queries: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's two nearest points as distances and indices. Beyond `_MAX_DISTANCE` is infinite."""
    tree = spatial.KDTree(points.astype(np.float64) % MODULUS, boxsize=MODULUS)
    return tree.query(queries.astype(np.float64) % MODULUS, k=2, p=np.inf, distance_upper_bound=_MAX_DISTANCE)
