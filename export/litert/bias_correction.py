"""Correct each convolution's bias so that quantizing its kernel to int8 does not shift its mean output.

A layer's inputs after a ReLU are nonnegative, so the kernel's quantization errors do not cancel. They sum to
a per-channel shift, which later layers amplify.
"""

import warnings
from collections import Counter
from collections.abc import Iterable

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from renn_tf.export.litert import flatbuffer
from renn_tf.export.litert.flatbuffer import Model, Operator

# The kernel axes that share one scale: all except the output channels.
_SHARED_AXES = {"CONV_2D": (1, 2, 3), "DEPTHWISE_CONV_2D": (0, 1, 2)}
_INT8_MAX = 127


def correct_biases(model_bytes: bytes, calibration_inputs: Iterable[dict[str, np.ndarray]]) -> bytes:
    """Return a float32 file whose biases compensate for int8 kernels, on inputs like `calibration_inputs`."""
    model = flatbuffer.unpack(model_bytes)
    graph = model.subgraphs[0]
    convolutions = [op for op in graph.operators if _has_kernel_and_bias(model, op)]
    means = _compute_channel_means(model_bytes, {op.inputs[0] for op in convolutions}, calibration_inputs)
    buffer_users = _count_buffer_users(model)
    for op in convolutions:
        input_index, kernel, bias = op.inputs
        name = flatbuffer.get_op_name(model, op)
        error = _compute_quantization_error(_read_constant(model, kernel), _SHARED_AXES[name])
        if name == "CONV_2D":
            shift = _compute_convolution_shift(error, means[input_index])
        else:
            depth_multiplier = error.shape[-1] // len(means[input_index])
            shift = error.sum(axis=(0, 1, 2)) * means[input_index].repeat(depth_multiplier)
        corrected = (_read_constant(model, bias) - shift).astype(np.float32)
        if buffer_users[graph.tensors[bias].buffer] == 1:
            model.buffers[graph.tensors[bias].buffer].data = corrected.view(np.uint8)
        else:  # the converter deduplicates equal biases
            op.inputs = [
                input_index,
                kernel,
                flatbuffer.add_constant(model, graph, "corrected_bias", corrected),
            ]
    return flatbuffer.pack(model)


def _count_buffer_users(model: Model) -> Counter[int]:
    """Return the number of op inputs that read each buffer."""
    users: Counter[int] = Counter()
    for graph in model.subgraphs:
        for op in graph.operators:
            for index in flatbuffer.get_input_indices(op):
                users[graph.tensors[index].buffer] += 1
    return users


def _has_kernel_and_bias(model: Model, op: Operator) -> bool:
    if flatbuffer.get_op_name(model, op) not in _SHARED_AXES:
        return False
    weights = [model.subgraphs[0].tensors[index] for index in flatbuffer.get_input_indices(op)[1:]]
    return len(weights) == 2 and all(flatbuffer.is_constant(model, tensor) for tensor in weights)


def _compute_channel_means(
    model_bytes: bytes, tensor_indices: set[int], calibration_inputs: Iterable[dict[str, np.ndarray]]
) -> dict[int, np.ndarray]:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # a warning about memory use
        interpreter = Interpreter(model_content=model_bytes, experimental_preserve_all_tensors=True)
    run = interpreter.get_signature_runner()
    means_by_tensor: dict[int, list[np.ndarray]] = {index: [] for index in tensor_indices}
    for inputs in calibration_inputs:
        run(**inputs)
        for index in tensor_indices:
            means_by_tensor[index].append(interpreter.get_tensor(index).mean(axis=(0, 1, 2)))
    return {index: np.mean(rows, axis=0) for index, rows in means_by_tensor.items()}


def _compute_quantization_error(kernel: np.ndarray, shared_axes: tuple[int, ...]) -> np.ndarray:
    max_magnitude = np.abs(kernel).max(axis=shared_axes, keepdims=True)
    scale = np.maximum(max_magnitude, np.finfo(np.float32).eps) / _INT8_MAX
    return np.rint(kernel / scale) * scale - kernel


def _compute_convolution_shift(error: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return each filter's mean error. In a grouped convolution, a filter reads only its group's channels."""
    filter_count, _, _, channels = error.shape
    group_means = means.reshape(-1, channels)
    filter_means = group_means.repeat(filter_count // len(group_means), axis=0)
    return (error.sum(axis=(1, 2)) * filter_means).sum(axis=1)


def _read_constant(model: Model, index: int) -> np.ndarray:
    tensor = model.subgraphs[0].tensors[index]
    return np.frombuffer(model.buffers[tensor.buffer].data, np.float32).reshape(tensor.shape)
