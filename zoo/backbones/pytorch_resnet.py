"""PyTorch ResNets, rebuilt in Keras from a state dict with timm's tensor names.

The layers are named as in `keras.applications.ResNet50`, so the same cuts apply to both.
"""

import numpy as np
from keras import layers

from renn_tf._utils.types import Tensor
from renn_tf.models.non_equivariant_layers import FusedBatchNormalization

POOLS = {"avg": layers.GlobalAveragePooling2D, "max": layers.GlobalMaxPooling2D}


class ResNet:
    """Builds the network up to its pooled features. The tensor shapes define its depth, widths and groups.

    A missing or unused tensor raises `KeyError`.
    """

    def __init__(self, tensors: dict[str, np.ndarray], pool: str = "avg") -> None:
        self._unused_tensors = {
            key: value for key, value in tensors.items() if "num_batches_tracked" not in key
        }
        self._pool = pool

    def __call__(self, x: Tensor) -> Tensor:
        x = self._apply_conv_norm(x, "conv1", "bn1", "conv1", strides=2)
        x = layers.ReLU(name="conv1_relu")(x)
        x = layers.ZeroPadding2D(1, name="pool1_pad")(x)
        x = layers.MaxPooling2D(3, strides=2, name="pool1_pool")(x)
        for stage in range(1, 5):
            block = 0
            while f"layer{stage}.{block}.conv1.weight" in self._unused_tensors:
                strides = 2 if stage > 1 and block == 0 else 1
                x = self._apply_block(
                    x, f"layer{stage}.{block}", f"conv{stage + 1}_block{block + 1}", strides
                )
                block += 1
        if self._unused_tensors:
            raise KeyError(min(self._unused_tensors))
        return POOLS[self._pool](name=f"{self._pool}_pool")(x)

    def _apply_block(self, x: Tensor, key: str, name: str, strides: int) -> Tensor:
        is_bottleneck = f"{key}.conv3.weight" in self._unused_tensors
        # The block's first 3 x 3 convolution takes the stride.
        all_strides = [1, strides, 1] if is_bottleneck else [strides, 1]
        branch = x
        for index, conv_strides in enumerate(all_strides, 1):
            branch = self._apply_conv_norm(
                branch, f"{key}.conv{index}", f"{key}.bn{index}", f"{name}_{index}", conv_strides
            )
            if index < len(all_strides):
                branch = layers.ReLU(name=f"{name}_{index}_relu")(branch)
        if f"{key}.downsample.0.weight" in self._unused_tensors:
            x = self._apply_conv_norm(x, f"{key}.downsample.0", f"{key}.downsample.1", f"{name}_0", strides)
        x = layers.Add(name=f"{name}_add")([x, branch])
        return layers.ReLU(name=f"{name}_out")(x)

    def _apply_conv_norm(self, x: Tensor, conv_key: str, norm_key: str, name: str, strides: int) -> Tensor:
        kernel = self._unused_tensors.pop(f"{conv_key}.weight").transpose(2, 3, 1, 0)
        kernel_size, _, input_channels, filters = kernel.shape
        if strides > 1 and kernel_size > 1:  # PyTorch pads symmetrically, and Keras's "same" does not
            x = layers.ZeroPadding2D(kernel_size // 2, name=f"{name}_pad")(x)
        conv = layers.Conv2D(
            filters,
            kernel_size,
            strides,
            padding="same" if strides == 1 else "valid",
            groups=x.shape[-1] // input_channels,
            use_bias=False,
            name=f"{name}_conv",
        )
        norm = FusedBatchNormalization(momentum=0.9, epsilon=1e-5, name=f"{name}_bn")
        x = norm(conv(x))
        conv.set_weights([kernel])
        suffixes = ("weight", "bias", "running_mean", "running_var")
        norm.set_weights([self._unused_tensors.pop(f"{norm_key}.{suffix}") for suffix in suffixes])
        return x
