"""Muon (Jordan et al., 2024) for convolutions. Keras's own Muon leaves their kernels to Adam."""

import math
from collections import defaultdict
from collections.abc import Sequence

import keras
from keras import ops

from renn_tf._utils.types import Tensor

# Each Newton-Schulz step maps a singular value s to a s + b s^3 + c s^5. Five bring all but the least near 1.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_EPSILON = 1e-12
_ADAM_STEP_SIZE = 0.2  # the typical root mean square of Adam's step, so that both use one learning rate


@keras.saving.register_keras_serializable(package="renn_tf")
class Muon(keras.optimizers.Adam):
    """Adam, except that a convolution's kernel moves along its orthogonalized Nesterov momentum.

    Every singular direction of the kernel then gets a step of the same size, which takes fewer epochs.
    """

    def update_step(self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor) -> None:
        if len(variable.shape) == 4:
            self._update_kernels([gradient], [variable], learning_rate)
        else:
            super().update_step(gradient, variable, learning_rate)

    def _backend_update_step(
        self, grads: Sequence[Tensor], trainable_variables: Sequence[keras.Variable], learning_rate: Tensor
    ) -> None:
        if keras.backend.backend() != "jax":  # tf.distribute updates one variable at a time
            super()._backend_update_step(grads, trainable_variables, learning_rate)
            return
        # One batched product for all kernels of a shape replaces hundreds of small GPU launches.
        kernels_by_shape = defaultdict(list)
        for gradient, variable in zip(grads, trainable_variables, strict=True):
            if len(variable.shape) == 4:
                kernels_by_shape[variable.shape].append((gradient, variable))
            else:
                self.update_step(gradient, variable, learning_rate)
        for pairs in kernels_by_shape.values():
            gradients, kernels = zip(*pairs, strict=True)
            self._update_kernels(gradients, kernels, learning_rate)

    def _update_kernels(
        self, gradients: Sequence[Tensor], kernels: Sequence[keras.Variable], learning_rate: Tensor
    ) -> None:
        """Update `kernels`, which all have one shape."""
        nesterov_momentums = []
        for gradient, kernel in zip(gradients, kernels, strict=True):
            momentum = self._momentums[self._get_variable_index(kernel)]
            new_momentum = self.beta_1 * momentum + gradient
            self.assign(momentum, new_momentum)
            nesterov_momentums.append(gradient + self.beta_1 * new_momentum)
        shape = tuple(kernels[0].shape)
        matrices = ops.reshape(ops.stack(nesterov_momentums), (len(kernels), -1, shape[-1]))
        step_size = learning_rate * _ADAM_STEP_SIZE * math.sqrt(max(matrices.shape[1:]))
        updates = step_size * orthogonalize_matrices(matrices)
        for index, kernel in enumerate(kernels):
            self.assign_sub(kernel, ops.reshape(updates[index], shape))


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return matrices `(count, rows, columns)` with the same singular vectors, and singular values near 1."""
    _, row_count, column_count = matrices.shape
    if row_count > column_count:
        return _transpose_matrices(orthogonalize_matrices(_transpose_matrices(matrices)))
    a, b, c = _COEFFICIENTS
    x = matrices * ops.rsqrt(ops.sum(ops.square(matrices), axis=(1, 2), keepdims=True) + _EPSILON)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = ops.matmul(x, _transpose_matrices(x))
        x = a * x + ops.matmul(b * gram + c * ops.matmul(gram, gram), x)
    return x


def _transpose_matrices(matrices: Tensor) -> Tensor:
    return ops.transpose(matrices, (0, 2, 1))
