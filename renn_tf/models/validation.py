"""Validate the submodels of a hand-built split model, and name the layer that causes a failure."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from renn_tf import rotations
from renn_tf._utils.equivariance import compute_equivariance_error, rotate_array
from renn_tf._utils.types import Tensor
from renn_tf.errors import RennError
from renn_tf.layers import NormLimit
from renn_tf.models import builders
from renn_tf.probabilities import is_probability_matrix

_TEST_BATCH_SIZE = 3
_MIN_SIGN_TEST_SIZE = 32  # a shorter feature can be non-negative by chance
# The maximum relative error. A bias or a built-in activation causes far more, and rounding far less.
_TOLERANCE = 0.005
_HALF_PRECISION_TOLERANCE = 0.1


def check_parts(
    extractor: keras.Model, processor: keras.Model, head: keras.Model, output_kind: str, multi_label: bool
) -> None:
    """Raise `RennError` unless the submodels have compatible shapes, and the processor is equivariant."""
    for name, submodel in {"extractor": extractor, "processor": processor, "head": head}.items():
        check_graph(name, submodel)
    _check_shapes(extractor, processor, head)
    d = processor.input_shape[1]
    if d > 1:
        rotations.check_d(d)
        _check_equivariant(processor)
        _check_signed(extractor)
        if output_kind == "probabilities":
            _check_probabilities(head, multi_label)


def check_graph(name: str, submodel: keras.Model) -> None:
    """Raise unless `submodel` has one input of a fixed shape and one output, both known before a call."""
    is_graph = isinstance(submodel, keras.Sequential | keras.Function) and submodel.built
    if not is_graph or len(submodel.inputs) != 1 or len(submodel.outputs) != 1:
        raise RennError(
            f"`{name}` must be a functional model, or a Sequential one that starts with an Input, with one "
            "input and one output."
        )
    if None in submodel.inputs[0].shape[1:]:
        raise RennError(
            f"`{name}` must have a fixed input shape. Received: input_shape={submodel.inputs[0].shape[1:]}"
        )


def _check_shapes(extractor: keras.Model, processor: keras.Model, head: keras.Model) -> None:
    if len(extractor.input_shape) != 4:
        raise RennError(
            "`extractor` must take (height, width, channels). Received: "
            f"input_shape={extractor.input_shape[1:]}"
        )
    feature_shape = extractor.output_shape[1:]
    size = math.prod(feature_shape)
    if processor.input_shape[2:] != (size,):
        raise RennError(
            f"`processor` must take d flat features. Start it with keras.Input((d, {size})) and "
            f"renn_tf.layers.Reshape({feature_shape}). Received: input_shape={processor.input_shape[1:]}"
        )
    expected_shape = (processor.input_shape[1], math.prod(head.input_shape[1:]))
    if processor.output_shape[1:] != expected_shape:
        raise RennError(
            f"`processor` must return {expected_shape}, which is the input of `head` for each component. "
            "End it with renn_tf.layers.Flatten(), and give `head` the shape of one component. Received: "
            f"output_shape={processor.output_shape[1:]}"
        )
    if len(head.output_shape) != 2:
        raise RennError(
            f"`head` must return a vector of scores. Received: output_shape={head.output_shape[1:]}"
        )


def _check_probabilities(head: keras.Model, multi_label: bool) -> None:
    inputs = np.random.default_rng(0).normal(0, 10, (8, *head.input_shape[1:])).astype("float32")
    scores = _to_array(head(inputs, training=False))
    if not is_probability_matrix(scores, multi_label):
        raise RennError(
            "`head` must return class probabilities. End it with a softmax, or pass `multi_label=True` "
            'for a sigmoid, or set `output_kind` to "logits" or "values".'
        )


def _check_signed(extractor: keras.Model) -> None:
    """Raise if the feature is never negative. A `NormLimit` is exempt: its bound holds even given the key."""
    is_short = math.prod(extractor.output_shape[1:]) < _MIN_SIGN_TEST_SIZE
    if is_short or type(builders.find_output_operation(extractor)) is NormLimit:
        return
    # Signed inputs, since an untrained kernel can map non-negative pixels to one sign by chance.
    images = np.random.default_rng(0).uniform(-255, 255, (_TEST_BATCH_SIZE, *extractor.input_shape[1:]))
    with keras.StatelessScope():  # an untrained batch norm centers its input only with `training=True`
        features = _to_array(extractor(images.astype("float32"), training=True))
    if features.min() >= 0 and features.max() > 0:
        raise RennError(
            "`extractor` must return values of both signs, since a non-negative feature reveals the key. "
            "End it in BatchNormalization(center=False), with no activation after it. "
            f"Received: features in [{features.min():.3g}, {features.max():.3g}]"
        )


def _check_equivariant(processor: keras.Model) -> None:
    test = _EquivarianceTest(processor)
    if test.is_equivariant(*test.run(processor)):
        return
    raise RennError(
        "The processor is not equivariant, so the device could not undo its rotation: layer "
        f"{_describe_non_equivariant_layer(processor)} does not commute with it. Use the layer of that "
        "name from renn_tf.layers, or move it into the extractor or the head."
    )


def _describe_non_equivariant_layer(model: keras.Model) -> str:
    """Return the name and class of the first layer whose output is neither equivariant nor invariant."""
    layers = []
    outputs = []

    def record_call(layer: keras.Operation, *args: Any, **kwargs: Any) -> Tensor:
        output = layer(*args, **kwargs)
        for tensor in keras.tree.flatten(output):
            layers.append(layer)
            outputs.append(tensor)
        return output

    # `clone_model` does not support `call_function` for a Sequential model.
    functional_model = keras.Model(model.inputs[0], model.outputs[0])
    traced_model = keras.models.clone_model(
        functional_model, clone_function=lambda layer: layer, call_function=record_call
    )
    test = _EquivarianceTest(model)
    original_outputs, rotated_outputs = test.run(keras.Model(traced_model.inputs[0], outputs))
    faulty_layer = layers[-1]  # if every layer passes, the output has lost its component axis
    for layer, original, rotated in zip(layers, original_outputs, rotated_outputs, strict=True):
        if not test.is_equivariant(original, rotated) and not test.is_invariant(original, rotated):
            faulty_layer = layer
            break
    if isinstance(faulty_layer, keras.Sequential | keras.Function) and len(faulty_layer.inputs) == 1:
        return f"{_describe_non_equivariant_layer(faulty_layer)} in {faulty_layer.name!r}"
    return f"{faulty_layer.name!r} ({type(faulty_layer).__name__})"


class _EquivarianceTest:
    """Runs a model on random features and on their rotation, with weights perturbed as by training."""

    def __init__(self, model: keras.Model) -> None:
        rng = np.random.default_rng(0)
        d = model.input_shape[1]
        self._features = rng.standard_normal((_TEST_BATCH_SIZE, *model.input_shape[1:]), np.float32)
        key = np.linalg.qr(rng.standard_normal((d, d)))[0].astype(np.float32)
        self._keys = np.tile(key, (_TEST_BATCH_SIZE, 1, 1))
        is_half_precision = any(layer.compute_dtype in ("float16", "bfloat16") for layer in model.layers)
        self._tolerance = _HALF_PRECISION_TOLERANCE if is_half_precision else _TOLERANCE

        # A bias is initialized to zero, where it is equivariant. So perturb each constant weight.
        self._perturbed_weights = []
        for weight in model.weights:
            values = weight.numpy()
            if "float" in weight.dtype and (values == values.flat[0]).all():
                perturbed = values + rng.uniform(0.2, 0.6, values.shape)
                self._perturbed_weights.append((weight, perturbed.astype(values.dtype)))

    def run(self, model: keras.Model) -> tuple[Tensor, Tensor]:
        """Return the model's outputs for the features, and for the rotated features."""
        results = []
        for features in (self._features, rotate_array(self._features, self._keys)):
            with keras.StatelessScope(self._perturbed_weights):
                results.append(model(features, training=False))
        return results[0], results[1]

    def is_equivariant(self, outputs: Tensor, rotated_outputs: Tensor) -> bool:
        """Return True if rotating the input rotated this output."""
        has_components = tuple(outputs.shape[:2]) == self._features.shape[:2]
        return has_components and self._is_within_tolerance(outputs, rotated_outputs, self._keys)

    def is_invariant(self, outputs: Tensor, rotated_outputs: Tensor) -> bool:
        """Return True if rotating the input left this output unchanged."""
        return self._is_within_tolerance(outputs, rotated_outputs, None)

    def _is_within_tolerance(self, outputs: Tensor, rotated_outputs: Tensor, keys: np.ndarray | None) -> bool:
        """Test the median row, since rounding can flip a near-tie of a max-pool in any single row."""
        error = compute_equivariance_error(_to_array(outputs), _to_array(rotated_outputs), keys, per_row=True)
        return error <= self._tolerance


def _to_array(tensor: Tensor) -> np.ndarray:
    return ops.convert_to_numpy(tensor).astype(np.float32)
