"""Custom layers that are not equivariant, and therefore never run on rotated features."""

import keras
from keras import ops

from renn_tf._utils.types import Shape, Tensor
from renn_tf.layers.base import serializable

_MIN_FUSED_EPSILON = 1e-4  # TensorFlow silently raises an epsilon that is much smaller


@serializable
class FusedBatchNormalization(keras.layers.BatchNormalization):
    """`keras.layers.BatchNormalization` on TensorFlow's fused kernel, which Keras 3 no longer uses.

    It has the same weights and results, and trains faster on a CPU. The zoo uses it on the device and in the
    `plain` baselines. Anything but training on a float32 feature map under TensorFlow runs the built-in code.
    """

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        if not training or mask is not None or not self._can_fuse(inputs):
            return super().call(inputs, training=training, mask=mask)
        import tensorflow as tf

        channels = inputs.shape[-1]
        gamma = self.gamma.value if self.scale else ops.ones((channels,))
        beta = self.beta.value if self.center else ops.zeros((channels,))
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(inputs, gamma, beta, epsilon=self.epsilon)
        count = ops.cast(ops.size(inputs) // channels, "float32")
        variance = variance * (count - 1) / count  # the kernel's estimate is unbiased, and Keras's is not
        for moving_statistic, batch_statistic in ((self.moving_mean, mean), (self.moving_variance, variance)):
            batch_statistic = ops.where(
                count > 0, batch_statistic, moving_statistic
            )  # a replica's batch may be empty
            moving_statistic.assign(self.momentum * moving_statistic + (1 - self.momentum) * batch_statistic)
        return outputs

    def _can_fuse(self, inputs: Tensor) -> bool:
        if keras.backend.backend() != "tensorflow" or not self.trainable:
            return False
        if self.synchronized or self.renorm or self.epsilon < _MIN_FUSED_EPSILON:
            return False
        return len(inputs.shape) == 4 and self.axis == -1 and self.compute_dtype == "float32"


@serializable
class TokenOffsets(keras.layers.Layer):
    """Adds a learned vector to each token of `(batch, tokens, channels)`, as a vision transformer does.

    For a patch, the vector is its position embedding. An all-zero token becomes a learned constant, such as
    the class token. No built-in layer can express this.
    """

    def build(self, input_shape: Shape) -> None:
        self.offsets = self.add_weight(shape=input_shape[1:], initializer="zeros", name="offsets")

    def call(self, inputs: Tensor) -> Tensor:
        return inputs + self.offsets

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
