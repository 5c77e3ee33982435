"""Translate the TensorFlow ops that Keras 2 saved as layers, mainly those of `preprocess_input`.

Where possible, an op becomes a built-in layer with its saved name, so that it can be used as a cut.
"""

from collections.abc import Callable

import keras
import numpy as np
from keras import layers, ops

from renn_tf._utils.types import Tensor
from renn_tf.errors import RennError
from renn_tf.zoo.keras2.configs import Json

_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "truediv": "/",
    "divide": "/",
    # TensorFlow 2.3 and earlier saved the name of the graph's node.
    "Add": "+",
    "AddV2": "+",
    "BiasAdd": "+",
    "Sub": "-",
    "Mul": "*",
    "RealDiv": "/",
}
_MERGING_LAYERS = {"+": layers.Add, "-": layers.Subtract, "*": layers.Multiply}
_ACTIVATIONS = ("relu", "relu6", "sigmoid", "silu")
# The begin, end and strides of the node for `x[..., ::-1]`.
_REVERSED_CHANNELS = [[0, 0], [0, 0], [1, -1]]


def make_operation(layer_name: str, function: str) -> Callable[..., Tensor]:
    """Return the equivalent of a `TFOpLambda` that wraps `function`, such as "math.truediv"."""
    op_name = function.rpartition(".")[2]

    def apply(x: Tensor, **arguments: Json) -> Tensor:
        if op_name in _OPERATORS:
            return _apply_arithmetic(_OPERATORS[op_name], x, arguments["y"], layer_name)
        if op_name == "bias_add" and arguments.get("data_format") in (None, "NHWC"):
            return _apply_arithmetic("+", x, arguments["bias"], layer_name)
        if op_name in _ACTIVATIONS and arguments.get("beta", 1) == 1:
            return layers.Activation(op_name, name=layer_name)(x)
        if op_name == "softmax" and arguments.get("axis") in (None, -1):
            return layers.Softmax(name=layer_name)(x)
        if op_name == "concat":
            return layers.Concatenate(arguments["axis"], name=layer_name)(x)
        if op_name in ("cast", "convert_to_tensor", "identity") and arguments.get("dtype") in (
            None,
            "float32",
        ):
            return ops.cast(x, "float32") if x.dtype != "float32" else x
        if op_name in ("reduce_mean", "reduce_max"):
            reduce = ops.mean if op_name == "reduce_mean" else ops.max
            return reduce(x, axis=arguments.get("axis"), keepdims=bool(arguments.get("keepdims")))
        if op_name == "getitem":
            return x[_parse_slices(arguments["slice_spec"])]
        raise _make_unsupported_op_error(layer_name, f"tf.{function}")

    return apply


def make_graph_node(layer_name: str, op_name: str, constants: dict[str, Json]) -> Callable[..., Tensor]:
    """Return the equivalent of a `TensorFlowOpLayer`. `constants` has its constant inputs, by position."""

    def apply(inputs: Tensor) -> Tensor:
        operands = list(keras.tree.flatten(inputs))
        for position in sorted(constants, key=int):
            operands.insert(int(position), constants[position])
        if op_name in _OPERATORS:
            return _apply_arithmetic(_OPERATORS[op_name], operands[0], operands[1], layer_name)
        if op_name == "StridedSlice" and operands[1:] == _REVERSED_CHANNELS:
            return ops.flip(operands[0], axis=-1)
        raise _make_unsupported_op_error(layer_name, op_name)

    return apply


def _apply_arithmetic(operator: str, x: Tensor, y: Tensor, name: str) -> Tensor:
    """Apply `operator` to `x` and `y`, one of which may be a scalar or a list of scalars."""
    x_is_tensor = isinstance(x, keras.KerasTensor)
    y_is_tensor = isinstance(y, keras.KerasTensor)
    if operator == "/" and y_is_tensor:
        return ops.divide(x if x_is_tensor else np.array(x, "float32"), y)
    if x_is_tensor and y_is_tensor:
        return _MERGING_LAYERS[operator](name=name)([x, y])

    tensor = x if x_is_tensor else y
    constant = np.array(y if x_is_tensor else x, float)
    if operator == "+":
        layer = layers.Rescaling(1.0, offset=constant.tolist(), name=name)
    elif operator == "*":
        layer = layers.Rescaling(constant.tolist(), name=name)
    elif operator == "/":
        layer = layers.Rescaling((1 / constant).tolist(), name=name)
    elif x_is_tensor:
        layer = layers.Rescaling(1.0, offset=(-constant).tolist(), name=name)
    else:
        layer = layers.Rescaling(-1.0, offset=constant.tolist(), name=name)
    return layer(tensor)


def _parse_slices(slice_spec: Json) -> tuple[Json, ...]:
    """Return the index tuple of a `getitem` op. Keras 2 saved each slice as a dict."""
    indices = slice_spec if isinstance(slice_spec, list | tuple) else [slice_spec]
    return tuple(
        slice(index["start"], index["stop"], index["step"]) if isinstance(index, dict) else index
        for index in indices
    )


def _make_unsupported_op_error(name: str, operation: str) -> RennError:
    return RennError(
        f"Its layer {name!r} is the TensorFlow op {operation}, which is not translated to Keras 3. Build the "
        "model from built-in layers, load these weights into it, and save that."
    )
