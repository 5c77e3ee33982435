"""Find the layers and the kernels that pruning and quantization apply to."""

import keras

from renn_tf._utils.internals import list_sublayers
from renn_tf.models import SplitModel

# Name suffixes of weights that can have several axes but are not matmul or convolution kernels.
_NON_KERNEL_SUFFIXES = (
    "bias",
    "beta",
    "gamma",
    "alpha",
    "mean",
    "variance",
    "embedding",
    "embeddings",
    "token",
    "tokens",
)


def list_device_layers(model: SplitModel) -> list[keras.Layer]:
    """Return the distinct device layers, at any depth, that directly own a kernel."""
    layers = (layer for submodel in model.device_parts() for layer in list_sublayers(submodel))
    return [layer for layer in dict.fromkeys(layers) if list_kernels(layer)]


def list_kernels(layer: keras.Layer) -> list[keras.Variable]:
    """Return the weight matrices and filters that `layer` owns directly, for any layer type."""
    sublayer_weight_ids: set[int] = set()
    for sublayer in list_sublayers(layer):
        if sublayer is not layer:
            sublayer_weight_ids.update(id(weight) for weight in sublayer.weights)
    return [
        weight for weight in layer.weights if id(weight) not in sublayer_weight_ids and _is_kernel(weight)
    ]


def _is_kernel(weight: keras.Variable) -> bool:
    if "float" not in weight.dtype or weight.name.endswith(_NON_KERNEL_SUFFIXES):
        return False
    non_unit_sizes = [size for size in weight.shape if size > 1]
    return "kernel" in weight.name or len(non_unit_sizes) > 1
