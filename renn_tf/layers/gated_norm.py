"""A fused training pass of batch norm and the norm ReLU on TensorFlow, with a custom gradient.

Autodiff reads the entire feature seven times in the backward pass, and this gradient reads it five times. It
provides first derivatives only.
"""

import math
from collections.abc import Callable

from renn_tf._utils.types import Shape, Tensor


def normalize_and_gate(
    features: Tensor, gamma: Tensor, shape: Shape, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Return the result for float32 `(batch, d, ...)`, and the batch's mean squared norms in `shape`.

    With s = |f|^2 and k = gamma / sqrt(mean s + epsilon), an element f becomes f k min(|k| sqrt(s), 1).
    `gamma` has `shape` too. No gradient passes through the second result.
    """
    import tensorflow as tf

    d = features.shape[1]
    size = math.prod(features.shape[2:])

    def sum_components(products: Tensor) -> Tensor:
        """Sum over the d components."""
        return tf.reshape(tf.reduce_sum(products, 1), (-1, *shape))

    def broadcast_factors(factors: Tensor) -> Tensor:
        """Reshape one factor per element so that it broadcasts over the d components."""
        return tf.reshape(factors, (-1, 1, size))

    def forward(flat: Tensor, gamma: Tensor) -> tuple[tuple[Tensor, Tensor], Callable[..., Tensor]]:
        squares = sum_components(tf.square(flat))
        batch_size = tf.cast(tf.maximum(tf.shape(squares)[0], 1), tf.float32)  # the batch may be empty
        mean = tf.reduce_sum(squares, 0) / batch_size
        inverse_stddev = tf.math.rsqrt(mean + epsilon)
        k = gamma * inverse_stddev
        gate = tf.sqrt(tf.minimum(squares * tf.square(k), 1.0))
        factors = broadcast_factors(k * gate)

        def backward(upstream: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
            # The gradient reaches f directly, through s in the gate, and through the batch's mean in k.
            inner_products = sum_components(flat * upstream) * gate
            gated_products = tf.where(
                gate < 1, inner_products, 0.0
            )  # where the gate itself depends on k and s
            k_gradient = tf.reduce_sum(inner_products + gated_products, 0)
            mean_term = k_gradient * k * tf.square(inverse_stddev) / batch_size
            radial_factors = k * tf.math.divide_no_nan(gated_products, squares) - mean_term
            return upstream * factors + flat * broadcast_factors(radial_factors), k_gradient * inverse_stddev

        return (flat * factors, mean), backward

    outputs, mean = tf.custom_gradient(forward)(tf.reshape(features, (-1, d, size)), gamma)
    return tf.reshape(outputs, (-1, *features.shape[1:])), tf.stop_gradient(mean)
