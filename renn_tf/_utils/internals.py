"""Uses of private APIs of Keras, TensorFlow, TFDS and NumPy, which may change in any release."""

import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import keras
from numpy._core._multiarray_umath import __cpu_features__

if TYPE_CHECKING:
    import tensorflow as tf

# Takes the name of a new variable's layer, and the variable's shape.
type VariableCallback = Callable[[str, tuple[int, ...]], None]

# Whether this CPU supports each instruction set, by its NumPy name.
CPU_FEATURES: dict[str, bool] = __cpu_features__

# Each has a oneDNN kernel with the same inputs and outputs.
_CONVOLUTIONS = ("Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter")
_ONEDNN_OPS = {
    op_type: f"_MklNative{op_type}"
    for op_type in (*_CONVOLUTIONS, "FusedBatchNormV3", "FusedBatchNormGradV3", "AvgPool", "AvgPoolGrad")
}


def enable_array_inputs(model: keras.Model) -> None:
    """Let a functional model accept a mix of NumPy arrays and tensors, as a layer does."""
    model._convert_input_args = True


def list_sublayers(layer: object) -> list[keras.Layer]:
    """Return a layer and all its nested layers, without duplicates. An op has none."""
    return layer._flatten_layers() if isinstance(layer, keras.Layer) else []


def is_op(layer: object, *names: str) -> bool:
    """Return True if `layer` is a graph node of `keras.ops`, or of an operator, with a class in `names`."""
    return type(layer).__module__.startswith("keras.src.ops.") and type(layer).__name__ in names


def is_preprocessing_layer(layer: object) -> bool:
    """Return True if the class of `layer` is one of Keras's preprocessing layers, and not a subclass."""
    return type(layer).__module__.startswith("keras.src.layers.preprocessing.")


def is_applications_layer(layer: object) -> bool:
    """Return True if the class of `layer` is defined by one of the `keras.applications`."""
    return type(layer).__module__.startswith("keras.src.applications.")


def get_output_operation(model: keras.Model) -> keras.Operation:
    """Return the layer or op that produces the first output of a functional or Sequential model."""
    return model.outputs[0]._keras_history.operation


def is_converter_error(error: Exception) -> bool:
    """Return True if the LiteRT converter rejected a graph. It does not export that exception class."""
    return type(error).__name__ == "ConverterError"


def clear_xla_attributes(definition: Any) -> None:
    """Remove the attributes that require XLA compilation from a `NodeDef` or a `FunctionDef`."""
    for attribute in ("_XlaMustCompile", "_noinline"):
        definition.attr.pop(attribute, None)


def run_tfds_split_generators(builder: Any, download_manager: object) -> None:
    """Run the step of a TFDS `builder` that requests its files from `download_manager`."""
    builder._split_generators(download_manager)


@contextmanager
def watch_jax_variables(callback: VariableCallback) -> Iterator[None]:
    """Call `callback` before each variable that this thread creates on JAX is initialized.

    Keras queries the thread's distribution for a variable's layout before it allocates the values.
    """
    user_distribution = keras.distribution.distribution()
    keras.distribution.set_distribution(_CallbackDistribution(callback, user_distribution))
    try:
        yield
    finally:
        keras.distribution.set_distribution(user_distribution)


class _CallbackDistribution:
    """Reports each new variable to a callback, and delegates layouts to the user's distribution, if any."""

    def __init__(self, callback: VariableCallback, user_distribution: Any) -> None:
        self._callback = callback
        self._delegate = user_distribution
        self._last_variable: keras.Variable | None = None

    def get_variable_layout(self, variable: keras.Variable) -> Any:
        if variable is not self._last_variable:  # Keras calls this again once it has the values
            self._last_variable = variable
            layer_path = variable.path.rpartition("/")[0]
            self._callback(layer_path.rpartition("/")[2], tuple(variable.shape))
        return None if self._delegate is None else self._delegate.get_variable_layout(variable)

    def get_tensor_layout(self, path: str) -> Any:
        return None if self._delegate is None else self._delegate.get_tensor_layout(path)


@contextmanager
def enable_onednn_kernels(model: keras.Model) -> Iterator[None]:
    """Run the convolutions, fused batch norms and average pools that the block traces on oneDNN.

    They train faster there. Compute and apply their gradients inside the block too. TensorFlow's own switch
    is process-wide, and without AVX-512 it makes every model's single-image convolutions much slower. If
    `TF_ENABLE_ONEDNN_OPTS` is set, this function does nothing.

    Only the graph that is being traced changes: on exit, the consumers of each such op are reconnected to an
    equivalent oneDNN op, and TensorFlow prunes the original.
    """
    if model.jit_compile or not _can_use_onednn():
        yield
        return
    import tensorflow as tf

    graph = tf.compat.v1.get_default_graph()
    initial_op_count = len(graph.get_operations())
    yield
    for op in graph.get_operations()[initial_op_count:]:
        has_consumers = any(output.consumers() for output in op.outputs)
        if op.type in _ONEDNN_OPS and has_consumers and _is_onednn_compatible(op):
            _replace_with_onednn_op(op)


def _replace_with_onednn_op(op: tf.Operation) -> None:
    import tensorflow as tf

    attributes = {**op.node_def.attr, "_kernel": tf.compat.v1.AttrValue(s=b"MklNameChangeOp")}
    with op.graph.device(op.device), op.graph.control_dependencies(op.control_inputs):
        onednn_op = op.graph.create_op(
            _ONEDNN_OPS[op.type],
            inputs=list(op.inputs),
            dtypes=[output.dtype for output in op.outputs],
            name="onednn",
            attrs=attributes,
        )
    for old_output, new_output in zip(op.outputs, onednn_op.outputs, strict=True):
        new_output.set_shape(old_output.shape)
        for consumer in old_output.consumers():
            for index, tensor in enumerate(consumer.inputs):
                if tensor is old_output:
                    consumer._update_input(index, new_output)


def _can_use_onednn() -> bool:
    if keras.backend.backend() != "tensorflow" or "TF_ENABLE_ONEDNN_OPTS" in os.environ:
        return False
    import tensorflow as tf
    from tensorflow.python.framework import kernels

    if platform.machine() != "x86_64" or not tf.inside_function() or tf.config.get_visible_devices("GPU"):
        return False
    if tf.distribute.get_strategy().num_replicas_in_sync > 1:
        return False  # a replica may get an empty batch, for which oneDNN returns the wrong shape
    return bool(kernels.get_registered_kernels_for_op("_MklNativeConv2D").kernel)


def _is_onednn_compatible(op: tf.Operation) -> bool:
    if not all(tensor.dtype in ("float32", "int32") for tensor in op.inputs):
        return False
    if op.get_attr("data_format") != b"NHWC":
        return False
    if op.type not in _CONVOLUTIONS:
        return True
    if max(op.get_attr("dilations")) > 1 or op.get_attr("padding") == b"EXPLICIT":
        return False
    if op.type == "Conv2DBackpropFilter":  # its kernel size is a tensor, so assume the worst case, 1 x 1
        features, _, gradient = op.inputs
        kernel_shape = (1, 1, features.shape[-1], gradient.shape[-1])
    else:
        kernel_shape = op.inputs[1].shape
    height, width, *channels = (size or 0 for size in kernel_shape)
    # The gradient of a strided 1 x 1 convolution crashes oneDNN when there are few channels.
    skips_pixels = max(op.get_attr("strides")) > min(height, width)
    return not skips_pixels or min(channels) >= 16
