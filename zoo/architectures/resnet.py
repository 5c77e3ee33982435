"""The CIFAR ResNets (He et al., 2016): three stages of basic blocks, with 16, 32 and 64 channels."""

import re
from functools import partial

from keras import layers

from renn_tf._utils.types import Tensor
from renn_tf.methods.encoder_blocks import scale_channels
from renn_tf.zoo.architectures.base import Architecture, apply_conv_norm


def build_body(block_count: int, x: Tensor, width: float) -> Tensor:
    x = apply_conv_norm(x, scale_channels(16, width), 3, "stem")
    for stage, channels in enumerate((16, 32, 64), start=1):
        for block in range(1, block_count + 1):
            strides = 2 if stage > 1 and block == 1 else 1
            x = _apply_basic_block(x, scale_channels(channels, width), strides, f"stage{stage}_block{block}")
    return layers.GlobalAveragePooling2D(name="pool")(x)


def _apply_basic_block(x: Tensor, filters: int, strides: int, name: str) -> Tensor:
    branch = apply_conv_norm(x, filters, 3, f"{name}_a", strides)
    branch = apply_conv_norm(branch, filters, 3, f"{name}_b", relu=False)
    if strides > 1:
        # The same as a strided 1 x 1 convolution, whose gradient crashes oneDNN when there are few channels.
        x = layers.AveragePooling2D(1, strides, name=f"{name}_subsample")(x)
        x = apply_conv_norm(x, filters, 1, f"{name}_skip", relu=False)
    x = layers.Add(name=f"{name}_add")([x, branch])
    return layers.ReLU(name=name)(x)


def is_last_branch_norm(layer_name: str) -> bool:
    """Return True for the last norm of a residual branch. With a zero scale, the branch adds nothing."""
    return re.fullmatch(r"stage\d_block\d+_b_norm", layer_name) is not None


_CUTS = {"paper": ("stage2_block1", "stage3_block1"), "thin": ("stem", "pool")}
_BLOCKS_PER_STAGE = {"resnet20": 3, "resnet32": 5, "resnet44": 7, "resnet56": 9, "resnet110": 18}
RESNETS = {
    name: Architecture(partial(build_body, block_count), _CUTS)
    for name, block_count in _BLOCKS_PER_STAGE.items()
}
