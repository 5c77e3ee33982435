"""The WGAN term of the paper's Eq. 2 and 3. Gradient reversal lets one optimizer train both sides."""

from typing import Any

import keras
from keras import ops

from renn_tf._utils.types import Config, Tensor

_WIDTH = 32
_NEGATIVE_SLOPE = 0.2


@keras.saving.register_keras_serializable(package="renn_tf")
class Critic(keras.Layer):
    """Scores features of `feature_shape`: higher for a pure feature than for a mixture under a wrong key.

    It has two strided convolutions and a linear output layer. Each kernel is divided by a bound on its
    spectral norm, which is the Lipschitz constraint.
    """

    def __init__(self, feature_shape: tuple[int, ...], **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.feature_shape = tuple(feature_shape)
        kernel_size = 3 if len(feature_shape) == 3 else 1
        first_kernel_shape = (kernel_size, kernel_size, feature_shape[-1], _WIDTH)
        second_kernel_shape = (kernel_size, kernel_size, _WIDTH, _WIDTH)
        output_kernel_shape = (_WIDTH, 1)
        shapes = [first_kernel_shape, second_kernel_shape, output_kernel_shape]
        self.kernels = [self.add_weight(shape=shape, name=f"kernel_{i}") for i, shape in enumerate(shapes)]
        self.biases = [
            self.add_weight(shape=(_WIDTH,), initializer="zeros", name=f"bias_{i}") for i in range(2)
        ]
        self.built = True

    def call(self, features: Tensor) -> Tensor:
        is_vector = len(self.feature_shape) == 1
        map_shape = (1, 1, *self.feature_shape) if is_vector else self.feature_shape
        x = ops.reshape(features, (-1, *map_shape))
        *convolution_kernels, output_kernel = self.kernels
        for kernel, bias in zip(convolution_kernels, self.biases, strict=True):
            x = ops.conv(x, _normalize_spectral_norm(kernel), strides=2, padding="same") + bias
            # A leaky ReLU. With oneDNN on, TensorFlow fails to fuse the built-in op, and then fuses nothing.
            x = ops.relu(x) - _NEGATIVE_SLOPE * ops.relu(-x)
        return ops.matmul(ops.mean(x, axis=(1, 2)), _normalize_spectral_norm(output_kernel))[:, 0]

    def compute_adversarial_loss(self, pure: Tensor, mixed: Tensor, weight: float) -> Tensor:
        """Return `mean D(mixed) - mean D(pure)`, with the gradient into the features reversed and weighted.

        Under gradient descent the critic maximizes Eq. 2, and the producer of the features minimizes it.
        """
        features = ops.concatenate([pure, mixed])
        detached = ops.stop_gradient(features)
        reversed_gradient = detached + (detached - features) * weight  # its value is that of `features`
        scores = self(reversed_gradient)
        pure_count = ops.shape(pure)[0]
        return ops.mean(scores[pure_count:]) - ops.mean(scores[:pure_count])

    def get_config(self) -> Config:
        return {**super().get_config(), "feature_shape": self.feature_shape}


def _normalize_spectral_norm(kernel: Tensor) -> Tensor:
    """Divide by the matrix's Schatten 16-norm, which is at least its spectral norm and close to it."""
    matrix = ops.reshape(kernel, (-1, kernel.shape[-1]))
    gram = ops.matmul(ops.transpose(matrix), matrix)
    sum_of_squares = ops.stop_gradient(ops.sum(ops.square(matrix))) + 1e-12  # keeps the powers within float32
    gram = gram / sum_of_squares
    for _ in range(2):
        gram = ops.matmul(gram, gram)
    # The sum of the singular values to the 16th power, divided by `sum_of_squares` to the 8th.
    sum_of_powers = ops.sum(ops.square(gram)) + 1e-30
    squared_norm = sum_of_squares * ops.power(sum_of_powers, 1 / 8)
    return kernel * ops.rsqrt(squared_norm)
