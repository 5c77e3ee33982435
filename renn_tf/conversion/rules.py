"""Conversion rules that map each layer type to its rotation-equivariant form."""

from collections.abc import Callable

import keras
import numpy as np
from keras import layers as keras_layers

from renn_tf import layers
from renn_tf._utils.internals import is_applications_layer, is_op, list_sublayers
from renn_tf._utils.types import Config
from renn_tf.conversion.cloning import get_node_config
from renn_tf.conversion.graph import Node, Value
from renn_tf.models.non_equivariant_layers import FusedBatchNormalization

type Rule = Callable[[keras.Layer], keras.Layer]
type NoiseShape = tuple[int | None, ...]

RECTIFIERS = ("relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "swish", "hard_silu", "mish")
OUTPUT_ACTIVATIONS = ("softmax", "sigmoid")
LINEAR_LAYERS = (
    keras_layers.Conv2D,
    keras_layers.Conv2DTranspose,
    keras_layers.DepthwiseConv2D,
    keras_layers.SeparableConv2D,
    keras_layers.Dense,
)
BATCH_NORM_LAYERS = (keras_layers.BatchNormalization, FusedBatchNormalization)
# Their noise does not commute with a rotation, and they are the identity at inference.
TRAINING_NOISE_LAYERS = (keras_layers.GaussianNoise, keras_layers.GaussianDropout, keras_layers.AlphaDropout)
_RECTIFIER_OPS = ("Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Gelu", "Silu", "HardSilu")
# Each has an equivariant layer with the same name and arguments.
_DROP_IN_LAYERS = (
    keras_layers.Add,
    keras_layers.Average,
    keras_layers.AveragePooling2D,
    keras_layers.Cropping2D,
    keras_layers.Flatten,
    keras_layers.GlobalAveragePooling2D,
    keras_layers.GlobalMaxPooling2D,
    keras_layers.MaxPooling2D,
    keras_layers.Reshape,
    keras_layers.Subtract,
    keras_layers.UpSampling2D,
    keras_layers.ZeroPadding2D,
)

USER_RULES: dict[type, Rule] = {}


def register_rule(layer_class: type, rule: Rule | None = None) -> Rule | Callable[[Rule], Rule]:
    """Register the equivariant replacement that `convert` uses for a custom layer. Also a decorator.

    `rule(layer)` returns a new layer that takes `(batch, d, ...)` where `layer` took `(batch, ...)`.
    `convert` copies the weights whose names and shapes match, and checks that the result is equivariant.

    Example:
        >>> class Mix(Dense):
        ...     pass
        >>> @register_rule(Mix)
        ... def _(layer):
        ...     return layers.Dense(layer.units)
    """

    def register(rule: Rule) -> Rule:
        USER_RULES[layer_class] = rule
        return rule

    return register if rule is None else register(rule)


def get_activation_name(layer: keras.Operation) -> str:
    """Return the name of the activation that a built-in layer applies, or "linear" if there is none."""
    if type(layer) in (
        keras_layers.ReLU,
        keras_layers.LeakyReLU,
        keras_layers.PReLU,
        keras_layers.ELU,
    ) or is_op(layer, *_RECTIFIER_OPS):
        return "relu"
    if type(layer) in (keras_layers.Activation, *LINEAR_LAYERS) and layer.activation is not None:
        return getattr(layer.activation, "__name__", type(layer.activation).__name__)
    return "linear"


def is_rectifier(layer: keras.Operation) -> bool:
    """Whether `layer` is a standalone ReLU or ReLU variant."""
    return type(layer) not in LINEAR_LAYERS and get_activation_name(layer) in RECTIFIERS


def describe_node(node: Node) -> str:
    """Describe the node's operation, for an error message."""
    name = type(node.layer).__name__
    activation = get_activation_name(node.layer)
    if is_op(node.layer, "Add", "Subtract") and len(node.inputs) == 1:
        return f"{name} of a constant"
    return name if activation == "linear" else f"{name} with {activation}"


def apply_builtin_rule(node: Node, is_last: bool = False) -> keras.Layer | None:
    """Return the equivariant form of the node's layer, without any fused activation, or None if it has none.

    Only exact classes match, since a subclass can override `call`. If `is_last`, the node may end in a
    softmax or a sigmoid, which `partition_graph` moves to the decoder.
    """
    if not _is_builtin_leaf(node):
        return None
    factor = _get_constant_factor(node)
    if factor is not None:
        return layers.Rescaling(factor, **_get_base_arguments(node))
    has_constant_inputs = len(node.inputs) != len(keras.tree.flatten(node.args))
    allowed_activations = ["linear", *RECTIFIERS]
    if is_last:
        allowed_activations.extend(OUTPUT_ACTIVATIONS)
    if has_constant_inputs or get_activation_name(node.layer) not in allowed_activations:
        return None
    if is_applications_layer(node.layer):
        return _convert_applications_layer(node)
    return _convert_layer(node)


def _is_builtin_leaf(node: Node) -> bool:
    """Whether `node` is a Keras or renn-tf layer or op with no user code, no sublayers and one output."""
    layer_class = type(node.layer)
    if layer_class is keras_layers.Lambda or not layer_class.__module__.startswith(("keras.", "renn_tf.")):
        return False
    return len(list_sublayers(node.layer)) <= 1 and isinstance(node.output, Value)


def _get_base_arguments(node: Node) -> Config:
    config = get_node_config(node)
    names = ("name", "dtype", "trainable", "activity_regularizer")
    return {name: config[name] for name in names if name in config}


def _convert_layer(node: Node) -> keras.Layer | None:
    layer = node.layer
    layer_class = type(layer)
    config = get_node_config(node)
    base_arguments = _get_base_arguments(node)
    rank = len(node.output.shape)
    if layer_class in LINEAR_LAYERS:
        return getattr(layers, layer_class.__name__).from_config(
            {**config, "use_bias": False, "activation": None}
        )
    if layer_class in BATCH_NORM_LAYERS and layer.axis in (-1, rank - 1):
        names = ("momentum", "epsilon", "scale", "gamma_regularizer", "gamma_constraint", "synchronized")
        return layers.BatchNormalization(**base_arguments, **{name: config[name] for name in names})
    if layer_class is keras_layers.LayerNormalization and layer.axis == [rank - 1] and not layer.rms_scaling:
        return layers.LayerNormalization.from_config({**config, "axis": -1, "center": False})
    if layer_class is keras_layers.Rescaling:
        return layers.Rescaling(layer.scale, layer.offset, **base_arguments)
    if layer_class is keras_layers.Dropout:
        return layers.Dropout(
            layer.rate, _insert_component_axis(layer.noise_shape, rank), layer.seed, **base_arguments
        )
    if layer_class is keras_layers.SpatialDropout2D:
        return layers.SpatialDropout2D(layer.rate, layer.data_format, layer.seed, **base_arguments)
    if layer_class is keras_layers.Concatenate or is_op(layer, "Concatenate"):
        negative_axis = layer.axis % rank - rank
        return layers.Concatenate(negative_axis, **base_arguments)
    if is_op(layer, "Add", "Subtract"):
        return getattr(layers, layer_class.__name__)(**base_arguments)
    if layer_class in (keras_layers.Identity, keras_layers.Activation, *TRAINING_NOISE_LAYERS):
        return keras_layers.Identity(**base_arguments)
    if layer_class in _DROP_IN_LAYERS:
        return getattr(layers, layer_class.__name__).from_config(config)
    return None


def _insert_component_axis(noise_shape: NoiseShape | None, rank: int) -> NoiseShape | None:
    """Add a component axis of size 1 to a dropout's `noise_shape`, so that all components use one mask."""
    if not noise_shape:
        return None
    missing_axes = (1,) * (rank - len(noise_shape))
    batch, *feature_axes = missing_axes + noise_shape
    return (batch, 1, *feature_axes)


def _convert_applications_layer(node: Node) -> keras.Layer | None:
    """Return the equivariant form of a layer that is private to ConvNeXt or Inception-ResNet."""
    layer = node.layer
    match type(layer).__name__:
        case "LayerScale":
            return layers.LayerScale(layer.init_values, **_get_base_arguments(node))
        case "StochasticDepth":
            per_sample_noise_shape = (None,) + (1,) * len(node.output.shape)  # includes the component axis
            return layers.Dropout(layer.drop_path_rate, per_sample_noise_shape, **_get_base_arguments(node))
        case "CustomScaleLayer":  # a + scale * b
            return type(layer).from_config(get_node_config(node))
    return None


def _get_constant_factor(node: Node) -> float | list[float] | None:
    """Return c for `x * c`, `c * x` or `x / (1 / c)`, where c is a scalar or a per-channel constant."""
    if len(node.inputs) != 1 or len(node.args) != 2 or node.inputs[0].shape != node.output.shape:
        return None
    left, right = node.args
    tensor_is_left = left is node.inputs[0]
    is_division = is_op(node.layer, "Divide", "TrueDivide") and tensor_is_left
    if not is_division and not is_op(node.layer, "Multiply"):
        return None
    constant = keras.ops.convert_to_numpy(right if tensor_is_left else left).astype("float64")
    if constant.ndim and constant.size != constant.shape[-1]:  # it varies along an axis other than channels
        return None
    return np.squeeze(1 / constant if is_division else constant).tolist()
