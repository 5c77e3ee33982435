"""Statistical tests that reject malformed entropy inside a graph, in ops that LiteRT's GPU delegates support.

The false positive rate is for n independent uniform values with at least 23 random bits each:

| Test | Values tested | False positive rate |
|---|---|---|
| All values are in [0, 1] | All | 0 |
| No 4 consecutive values are equal | All | n * 2^-69 |
| The first 3 values do not recur | All | n * 2^-69 |
| Each of 8 histogram bins has a plausible count | The first 256 | 16 * 1e-14, by the binomial tails |
| The values are off each of 4 coarse grids | The first 256 | 4 * 1e-14, by Hoeffding's inequality |

The sum is below 1e-12 for any n up to 10^8. The thresholds are derived from the sample size, so the rate also
holds for n < 256, where the last two tests lose their power. Passing does not show that entropy is secret.
"""

import itertools
import math

import numpy as np
from keras import ops

from renn_tf._utils.types import Tensor
from renn_tf.rotations import slice_columns

# The smallest power of two at which an empty histogram bin is significant: (7 / 8)^256 = 1.4e-15.
MIN_ENTROPY_SIZE = 256
RUN_LENGTH = 4

_TAIL_PROBABILITY = 1e-14
_BIN_COUNT = 8
# These cover n / 2^k for k <= 20 (float16 too), n / 255, n / 65535, C's n / 32767, and n / 10^k for k <= 6.
_GRID_DENOMINATORS = (2**20, 65535, 32767, 10**6)
_MAX_GRID_THRESHOLD = 1 / 16  # in grid steps; above the float32 rounding error of values on a grid


def is_valid_entropy(entropy: Tensor) -> Tensor:
    """Return `(batch, 1)`: 1.0 for each row of `(batch, n)` that passes every test, and otherwise 0.0."""
    # An element-wise comparison is false for NaN on every runtime, whereas a reduction may skip NaN.
    # 1.0 is accepted, since `uint32 / 2^32` can round up to it.
    in_range = _get_row_minimum(ops.cast(ops.abs(entropy - 0.5) <= 0.5, "float32"))
    sample_size = min(entropy.shape[1], MIN_ENTROPY_SIZE)
    sample = ops.expand_dims(entropy, 1)[:, :, :sample_size]
    margins = [
        _compute_repetition_margin(entropy),
        _compute_histogram_margins(sample),
        _compute_grid_margins(sample),
    ]
    return in_range * ops.cast(_get_row_minimum(ops.concatenate(margins, axis=1)) > 0.0, "float32")


def compute_bin_count_limits(sample_size: int) -> tuple[int, int]:
    """Return the inclusive limits of a bin's count, with a binomial tail of at most 1e-14 beyond each."""
    probabilities = [
        math.comb(sample_size, count) * (_BIN_COUNT - 1) ** (sample_size - count) / _BIN_COUNT**sample_size
        for count in range(sample_size + 1)
    ]
    lower_tail_size, upper_tail_size = (
        sum(total <= _TAIL_PROBABILITY for total in itertools.accumulate(ordered))
        for ordered in (probabilities, probabilities[::-1])
    )
    return lower_tail_size, sample_size - upper_tail_size


def _compute_repetition_margin(entropy: Tensor) -> Tensor:
    """Return `(batch, 1)`: 0 if a row has 4 equal values in sequence or repeats its first 3, else above 0."""
    window_count = entropy.shape[1] - RUN_LENGTH + 1
    first, *shifted = (slice_columns(entropy, offset, offset + window_count) for offset in range(RUN_LENGTH))
    run_distances = [ops.abs(values - first) for values in shifted]
    prefix_distances = [
        ops.abs(values - slice_columns(entropy, index, index + 1)) for index, values in enumerate(shifted)
    ]
    run_distance = sum(run_distances[1:], start=run_distances[0])
    prefix_distance = sum(prefix_distances[1:], start=prefix_distances[0])
    return _get_row_minimum(ops.minimum(run_distance, prefix_distance))


def _compute_histogram_margins(sample: Tensor) -> Tensor:
    """Return `(batch, 8)`: above 0 for each bin whose count in `(batch, 1, m)` is within the limits."""
    bin_indices = ops.concatenate([ops.floor(sample * _BIN_COUNT)] * _BIN_COUNT, axis=1)
    offsets = bin_indices - np.arange(_BIN_COUNT, dtype="float32").reshape(1, -1, 1)
    counts = ops.sum(ops.relu(1.0 - ops.abs(offsets)), axis=2)
    min_count, max_count = compute_bin_count_limits(sample.shape[2])
    return (max_count - min_count + 1) / 2 - ops.abs(counts - (min_count + max_count) / 2)


def _compute_grid_margins(sample: Tensor) -> Tensor:
    """Return `(batch, 4)`: above 0 for each grid from which `(batch, 1, m)` is far enough on average."""
    denominators = np.array(_GRID_DENOMINATORS, "float32").reshape(1, -1, 1)
    scaled = ops.concatenate([sample] * len(_GRID_DENOMINATORS), axis=1) * denominators
    distances = ops.abs(scaled - ops.floor(scaled + 0.5))
    # For uniform values, a distance is in [0, 1/2] with a mean of 1/4.
    max_deviation = math.sqrt(-math.log(_TAIL_PROBABILITY) / (8 * sample.shape[2]))
    return ops.mean(distances, axis=2) - min(1 / 4 - max_deviation, _MAX_GRID_THRESHOLD)


def _get_row_minimum(rows: Tensor) -> Tensor:
    return ops.min(rows, axis=1, keepdims=True)
