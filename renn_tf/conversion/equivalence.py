"""Run a graph on probe images, to verify that it matches its model and that each clone matches its layer."""

from collections.abc import Iterator
from contextlib import contextmanager

import keras
import numpy as np

from renn_tf._utils.types import Tensor
from renn_tf.conversion.graph import Graph, Node, Value, wrap_layer_errors
from renn_tf.errors import RennError

HALF_PRECISION_DTYPES = ("float16", "bfloat16")
# The rounding error that is tolerated, relative to the largest magnitude in a row.
FLOAT32_TOLERANCE = 0.002
HALF_PRECISION_TOLERANCE = 0.05


def make_probe_images(shape: tuple[int, ...]) -> np.ndarray:
    """Return two noise images: one in [0, 255], and one in [0, 1] for a model that expects that range."""
    noise = np.random.default_rng(0).integers(0, 256, (2, *shape)).astype("float32")
    noise[1] = noise[1] > 127
    return noise


def compute_relative_error(first: Tensor, second: Tensor) -> float:
    """Return the largest difference relative to its row's largest magnitude, or 0 if within tolerance."""
    is_half_precision = any(
        keras.backend.standardize_dtype(x.dtype) in HALF_PRECISION_DTYPES for x in (first, second)
    )
    left = _to_float64(first)
    right = _to_float64(second)
    if left.shape != right.shape or (np.isfinite(left) != np.isfinite(right)).any():
        return 1.0
    left = _to_finite_rows(left)
    right = _to_finite_rows(right)
    max_magnitudes = np.maximum(np.abs(left), np.abs(right)).max(axis=1)
    max_differences = np.abs(left - right).max(axis=1)
    error = float((max_differences / (max_magnitudes + 1e-30)).max())
    tolerance = HALF_PRECISION_TOLERANCE if is_half_precision else FLOAT32_TOLERANCE
    return error if error > tolerance else 0.0


def _to_float64(x: Tensor) -> np.ndarray:
    return np.atleast_2d(keras.ops.convert_to_numpy(x)).astype("float64")


def _to_finite_rows(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), x, 0).reshape(len(x), -1)


def run_graph(graph: Graph, inputs: Tensor, check_clones: bool = False) -> Tensor:
    """Run the graph's original layers in inference mode, and return the scores.

    With `check_clones`, also run each layer's clone on the same inputs, and raise if the outputs differ.
    """
    tensors = {graph.input: keras.ops.convert_to_tensor(inputs)}
    last_consumer = {value: node for node in graph.nodes for value in node.inputs}
    for node in graph.nodes:
        with wrap_layer_errors(node, f"fails on images of {graph.input.shape[1:]}"):
            outputs = _run_inference(node, node.layer, tensors)
        _check_output_shapes(node, outputs)
        if check_clones and node.clone is not None:
            _check_clone(node, tensors, outputs)
        for value in set(node.inputs):
            if last_consumer[value] is node:
                del tensors[value]  # a large network's activations would not all fit in memory
        tensors.update(outputs)
    return tensors[graph.output]


def _check_output_shapes(node: Node, outputs: dict[Value, Tensor]) -> None:
    """Raise if an output's shape differs from the declared shape, from which the submodels are built."""
    for value, tensor in outputs.items():
        declared_shape = value.shape[1:]
        actual_shape = tuple(tensor.shape[1:])
        if None not in declared_shape and declared_shape != actual_shape:
            raise RennError(
                f"Layer {node} declares an output of {declared_shape}, but returns {actual_shape} at "
                "inference. Fix its `compute_output_shape`. If it contains a `RandomCrop`, add that to the "
                "model as a separate layer."
            )


def _check_clone(node: Node, tensors: dict[Value, Tensor], expected: dict[Value, Tensor]) -> None:
    hint = "All of its state must be in its weights or in the result of its `get_config`."
    with wrap_layer_errors(node, "fails once it is copied", hint):
        actual = _run_inference(node, node.clone, tensors)
    error = max(compute_relative_error(expected[value], actual[value]) for value in expected)
    if error and not _is_stochastic(node, tensors):
        raise RennError(f"The copy of layer {node} has a relative error of {error:.1%}. {hint}")


def _is_stochastic(node: Node, tensors: dict[Value, Tensor]) -> bool:
    with preserve_state(node.layer):
        first = node.run(node.layer, tensors, **_get_inference_kwargs(node.layer))
        second = node.run(node.layer, tensors, **_get_inference_kwargs(node.layer))
    return any(compute_relative_error(first[value], second[value]) for value in first)


def _run_inference(node: Node, layer: keras.Operation, tensors: dict[Value, Tensor]) -> dict[Value, Tensor]:
    with preserve_state(layer):
        return node.run(layer, tensors, **_get_inference_kwargs(layer))


def _get_inference_kwargs(layer: keras.Operation) -> dict[str, bool]:
    """Return `training=False` for a layer. An op has no such argument."""
    return {"training": False} if isinstance(layer, keras.Layer) else {}


@contextmanager
def preserve_state(layer: keras.Operation) -> Iterator[None]:
    """Restore the layer's moving statistics and seeds on exit. A call with `training=True` updates them."""
    state = [(variable, variable.numpy()) for variable in getattr(layer, "non_trainable_variables", ())]
    try:
        yield
    finally:
        for variable, value in state:
            variable.assign(value)
