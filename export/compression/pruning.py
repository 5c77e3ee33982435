"""Gradual magnitude pruning (Zhu and Gupta, 2017), on tensorflow-model-optimization's schedule."""

from collections.abc import Sequence

import keras
import numpy as np

from renn_tf.export.compression.layers import list_device_layers, list_kernels
from renn_tf.export.compression.tfmot import import_tfmot
from renn_tf.models import SplitModel

_RAMP_FRACTION = 0.5  # of the steps; the rest train at the final sparsity
_MASK_UPDATE_COUNT = 20


class Pruning(keras.callbacks.Callback):
    """Masks the smallest weights of each kernel, in a fraction that grows to `sparsity`."""

    def __init__(self, layers: Sequence[keras.Layer], sparsity: float, step_count: int) -> None:
        super().__init__()
        last_update = max(1, round(_RAMP_FRACTION * step_count))
        self._schedule = import_tfmot().sparsity.keras.PolynomialDecay(
            initial_sparsity=0.0, final_sparsity=sparsity, begin_step=0, end_step=last_update, frequency=1
        )
        self._update_steps = {round(step) for step in np.linspace(1, last_update, _MASK_UPDATE_COUNT)}
        self._kernels = [kernel for layer in layers for kernel in list_kernels(layer)]
        self._masks = [np.ones(kernel.shape, np.float32) for kernel in self._kernels]
        self._final_sparsity = sparsity
        self._step = 0

    def on_train_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
        self._step += 1
        if self._step in self._update_steps:
            _, sparsity = self._schedule(self._step)
            self._update_masks(float(sparsity))
        self._apply_masks()

    def on_train_end(self, logs: dict[str, float] | None = None) -> None:
        # Another callback may have stopped training early, or restored previous weights.
        self._update_masks(self._final_sparsity)
        self._apply_masks()

    def _update_masks(self, sparsity: float) -> None:
        for kernel, mask in zip(self._kernels, self._masks, strict=True):
            ascending_indices = np.argsort(np.abs(kernel.numpy()) * mask, axis=None)
            zero_count = min(round(sparsity * mask.size), mask.size - 1)  # keep at least one weight
            mask.flat[ascending_indices[:zero_count]] = 0

    def _apply_masks(self) -> None:
        for kernel, mask in zip(self._kernels, self._masks, strict=True):
            # Multiplying by the mask would leave negative zeros, which compress worse.
            kernel.assign(keras.ops.where(mask > 0, kernel, 0.0))


def measure_sparsity(model: SplitModel) -> float:
    """Return the fraction of zeros over all kernels on the device."""
    kernels = [kernel.numpy() for layer in list_device_layers(model) for kernel in list_kernels(layer)]
    if not kernels:
        return 0.0
    zero_count = sum(int((kernel == 0).sum()) for kernel in kernels)
    return zero_count / sum(kernel.size for kernel in kernels)
