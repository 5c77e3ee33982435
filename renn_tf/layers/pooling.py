"""Average pooling, which is linear, and max pooling, which selects by norm."""

import keras
import numpy as np
from keras import ops

from renn_tf._utils.types import Tensor
from renn_tf.layers.base import PerComponent, fold_components, serializable, unfold_components
from renn_tf.layers.normalization import compute_squared_norms, scale_elements

type Pair = tuple[int, int]


@serializable
class AveragePooling2D(PerComponent, keras.layers.AveragePooling2D):
    """`keras.layers.AveragePooling2D` on each component of `(batch, d, H, W, C)`."""


@serializable
class GlobalAveragePooling2D(PerComponent, keras.layers.GlobalAveragePooling2D):
    """`(batch, d, H, W, C)` to `(batch, d, C)`, by the mean."""


@serializable
class MaxPooling2D(PerComponent, keras.layers.MaxPooling2D):
    """Keep the d-ary element of largest norm in each window of `(batch, d, H, W, C)`, the first on a tie.

    Norms do not change under a rotation, so neither does the choice, unless rounding flips a near-tie.
    """

    def call(self, inputs: Tensor) -> Tensor:
        window_counts = self.compute_output_shape(tuple(inputs.shape))[
            2:4
        ]  # of windows, vertically and horizontally
        padding = []
        for size, window_count, window, stride in zip(
            inputs.shape[2:4], window_counts, self.pool_size, self.strides, strict=True
        ):
            padding_size = max((window_count - 1) * stride + window - size, 0)
            padding.append((padding_size // 2, padding_size - padding_size // 2))
        if np.any(padding):  # zero padding never has a larger norm than an input element
            inputs = unfold_components(
                ops.pad(fold_components(inputs), [(0, 0), *padding, (0, 0)]), inputs.shape[1]
            )
        if self.strides == self.pool_size:
            return _pool_tiles(inputs, self.pool_size, window_counts)
        return _pool_windows(inputs, self.pool_size, self.strides, window_counts)


@serializable
class GlobalMaxPooling2D(PerComponent, keras.layers.GlobalMaxPooling2D):
    """`(batch, d, H, W, C)` to `(batch, d, C)`, by keeping each channel's element of largest norm."""

    def call(self, inputs: Tensor) -> Tensor:
        pooled = _pool_tiles(inputs, tuple(inputs.shape[2:4]), (1, 1))
        return pooled if self.keepdims else ops.squeeze(pooled, (2, 3))


def _pool_tiles(features: Tensor, window: Pair, window_counts: Pair) -> Tensor:
    """Pool windows that do not overlap: mask all but the maxima, then sum each window.

    The strides are explicit, because Keras's pooling ops fail on JAX without them.
    """
    _, d, height, width, channels = features.shape
    covered_size = (window_counts[0] * window[0], window_counts[1] * window[1])
    if (height, width) != covered_size:
        height, width = covered_size
        features = unfold_components(fold_components(features)[:, :height, :width], d)
    area = window[0] * window[1]

    def mask_maxima(values: Tensor) -> Tensor:
        """Return 1 where a value is its window's largest, as `(-1, window height, width * channels)`."""
        maxima = ops.max_pool(ops.reshape(values, (-1, height, width, channels)), window, window)
        tiled_maxima = ops.tile(maxima, (1, 1, 1, window[1]))
        maxima = ops.reshape(tiled_maxima, (-1, 1, width * channels))
        window_rows = ops.reshape(values, (-1, window[0], width * channels))
        return ops.cast(window_rows == maxima, "float32")

    # A second pass breaks ties: of a window's largest elements, the first has the highest priority.
    ranks = np.arange(area, 0, -1, dtype="float32").reshape(*window, 1)
    priority = np.tile(ranks, (1, window_counts[1], channels)).reshape(window[0], -1)
    maximum_mask = mask_maxima(compute_squared_norms(ops.stop_gradient(features)))
    selection_mask = mask_maxima(maximum_mask * priority)
    selected_features = fold_components(scale_elements(features, selection_mask))
    return unfold_components(ops.average_pool(selected_features, window, window) * area, d)


def _pool_windows(features: Tensor, window: Pair, strides: Pair, window_counts: Pair) -> Tensor:
    """Pool arbitrary windows, by comparing each shifted view of the feature in sequence."""
    d = features.shape[1]
    components = fold_components(features)
    squares = compute_squared_norms(ops.stop_gradient(features))
    selected = None
    max_squares = None
    for top, left in np.ndindex(*window):
        rows = slice(top, top + (window_counts[0] - 1) * strides[0] + 1, strides[0])
        columns = slice(left, left + (window_counts[1] - 1) * strides[1] + 1, strides[1])
        view = unfold_components(components[:, rows, columns], d)
        view_squares = squares[:, rows, columns]
        if selected is None:
            selected = view
            max_squares = view_squares
        else:
            selected = ops.where(ops.expand_dims(view_squares > max_squares, 1), view, selected)
            max_squares = ops.maximum(view_squares, max_squares)
    return selected
