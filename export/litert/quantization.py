"""Quantize a LiteRT file. Its inputs, its outputs and the arithmetic of `familiarity` stay in float32.

The converter's int8 mode would also quantize the rotation, which leaves the key far from orthogonal. Its
float16 mode rounds every constant, including the noise scale and the norm limit. So each function here
selects the ops itself. The quantizer matches ops by output tensor name, which `_tag_ops` prefixes.
"""

import io
import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from litert_quantizer import calibrator, qtyping, quantizer
from litert_quantizer.recipe_manager import RecipeManager
from litert_quantizer.utils import qsv_utils

from renn_tf.data import Split
from renn_tf.export.litert import flatbuffer
from renn_tf.export.litert.bias_correction import correct_biases
from renn_tf.export.litert.flatbuffer import Graph, Model, Operator
from renn_tf.export.reference import compute_score_errors
from renn_tf.models import SplitModel

log = logging.getLogger(__name__)

type CalibrationInputs = Iterable[dict[str, np.ndarray]]  # the named inputs of each call

_Op = qtyping.TFLOperationName
_PER_CHANNEL = qtyping.QuantGranularity.CHANNELWISE
_PER_TENSOR = qtyping.QuantGranularity.TENSORWISE
_FLOAT_CASTING = quantizer.AlgorithmName.FLOAT_CASTING
_CONVOLUTIONS = (_Op.CONV_2D, _Op.CONV_2D_TRANSPOSE, _Op.DEPTHWISE_CONV_2D)

_ACTIVATION_BITS = 8
_WEIGHT_BITS = 8
_FLOAT16_BITS = 16

_ALL_OPS = ".*"
_DENSE_TAG = "@dense"
_BACKBONE_TAG = "@trunk"
_CONSTANT_MATRIX_TAG = "@stored_matrix"
_FAMILIARITY_TAG = "@familiarity"

_BIAS_CORRECTION_IMAGES = 64
_TRIAL_IMAGES = 32
# Feature maps stay in int8 unless their error exceeds both this value and this multiple of the error of
# dynamic-range quantization.
_NEGLIGIBLE_ERROR = 0.05
_MAX_ERROR_RATIO = 2


def quantize_unsplit_model(model_bytes: bytes, model: SplitModel, calibration: Split | None) -> bytes:
    """Quantize the float32 file of an on-device `model` to the fastest int8 form that keeps its predictions.

    The feature maps can be int8 only with `calibration` images.
    """
    if calibration is None or not _is_convolutional(model_bytes):
        return quantize_dynamic_int8(model_bytes)

    corrected_bytes = model_bytes
    # Quantization-aware training has already fitted the biases to the quantized kernels.
    compression = model.provenance.compression
    if compression is None or not compression.get("quantize_aware"):
        corrected_bytes = correct_biases(
            model_bytes, _iter_inputs(calibration.sample(_BIAS_CORRECTION_IMAGES))
        )
    dynamic_bytes = quantize_dynamic_int8(corrected_bytes)
    trial_split = calibration.sample(_TRIAL_IMAGES, seed=1)
    try:
        backbone_bytes = quantize_backbone_int8(corrected_bytes, _iter_inputs(calibration))
        backbone_scores = _compute_scores(backbone_bytes, trial_split)
    except (ValueError, RuntimeError) as error:  # the quantizer or the runtime rejects an op in int8
        log.info("The feature maps stay in float32, since LiteRT cannot run them in int8: %.200s", error)
        return dynamic_bytes

    expected = _compute_scores(model_bytes, trial_split)
    backbone_error = compute_score_errors(backbone_scores, expected, model).mean()
    dynamic_error = compute_score_errors(_compute_scores(dynamic_bytes, trial_split), expected, model).mean()
    if backbone_error <= max(_NEGLIGIBLE_ERROR, _MAX_ERROR_RATIO * dynamic_error):
        return backbone_bytes
    log.info(
        "The feature maps stay in float32: int8 changes the scores by %.0f%%, against %.0f%% without it.",
        100 * backbone_error,
        100 * dynamic_error,
    )
    return dynamic_bytes


def quantize_weights_float16(model_bytes: bytes) -> bytes:
    """Store the kernels in float16. All arithmetic stays in float32."""
    recipe = RecipeManager()
    for op in (*_CONVOLUTIONS, _Op.FULLY_CONNECTED):
        recipe.add_weight_only_config(_ALL_OPS, op, _FLOAT16_BITS, algorithm_key=_FLOAT_CASTING)
    return _apply_recipe(model_bytes, recipe)


def quantize_weights_int8(model_bytes: bytes) -> bytes:
    """Store the kernels in int8. All arithmetic stays in float32."""
    model = flatbuffer.unpack(model_bytes)
    recipe = RecipeManager()
    for op in _CONVOLUTIONS:
        recipe.add_weight_only_config(_ALL_OPS, op, _WEIGHT_BITS, _PER_CHANNEL)
    # A dense layer gets one scale: with few inputs, as in the generator, per-output scales outweigh it.
    recipe.add_weight_only_config(_DENSE_TAG, _Op.CONV_2D, _WEIGHT_BITS, _PER_TENSOR)
    score_ops = flatbuffer.find_familiarity_ops(model)
    for graph in model.subgraphs:
        _tag_ops(graph, _replace_dense_layers(model, graph, excluded_ops=score_ops), _DENSE_TAG)
    _add_familiarity_rule(model, recipe)
    return _apply_recipe(flatbuffer.pack(model), recipe)


def quantize_layers_int8(model_bytes: bytes, calibration_inputs: CalibrationInputs) -> bytes:
    """Run the convolutions and dense layers in int8, with ranges calibrated on `calibration_inputs`.

    All other ops stay in float32, so this suits a file with a key, noise or a mask.
    """
    model = flatbuffer.unpack(model_bytes)
    recipe = RecipeManager()
    for op in _CONVOLUTIONS:
        recipe.add_static_config(_ALL_OPS, op, _ACTIVATION_BITS, _WEIGHT_BITS, _PER_CHANNEL)
    recipe.add_static_config(_ALL_OPS, _Op.FULLY_CONNECTED, _ACTIVATION_BITS, _WEIGHT_BITS, _PER_TENSOR)
    _add_familiarity_rule(model, recipe)
    return _calibrate_and_apply_recipe(model, recipe, calibration_inputs)


def quantize_dynamic_int8(model_bytes: bytes) -> bytes:
    """Apply dynamic-range quantization: each layer's inputs are quantized to int8 at run time.

    It needs no calibration images, and tolerates the activation outliers of a transformer.
    """
    model = flatbuffer.unpack(model_bytes)
    recipe = _make_dynamic_recipe(model)
    _add_familiarity_rule(model, recipe)
    return _apply_recipe(flatbuffer.pack(model), recipe)


def quantize_backbone_int8(model_bytes: bytes, calibration_inputs: CalibrationInputs) -> bytes:
    """Keep the feature maps in int8 from the image to the last pooling, calibrated on `calibration_inputs`.

    This is the fastest form of a convolutional network. The head uses dynamic-range quantization, since
    scores with 256 levels would tie, and would round most classes of a large model to zero.
    """
    model = flatbuffer.unpack(model_bytes)
    recipe = _make_dynamic_recipe(model)
    _tag_ops(model.subgraphs[0], flatbuffer.find_backbone_ops(model), _BACKBONE_TAG)
    recipe.add_static_config(_BACKBONE_TAG, _Op.ALL_SUPPORTED, _ACTIVATION_BITS, _WEIGHT_BITS, _PER_CHANNEL)
    _add_familiarity_rule(model, recipe)
    return _calibrate_and_apply_recipe(model, recipe, calibration_inputs)


def _make_dynamic_recipe(model: Model) -> RecipeManager:
    recipe = RecipeManager()
    for op in (_Op.CONV_2D, _Op.CONV_2D_TRANSPOSE, _Op.FULLY_CONNECTED):
        recipe.add_dynamic_config(_ALL_OPS, op, _WEIGHT_BITS, _PER_CHANNEL)
    # XNNPACK has no dynamic-range depthwise kernel, and LiteRT's own is slower than float32.
    recipe.add_weight_only_config(_ALL_OPS, _Op.DEPTHWISE_CONV_2D, _WEIGHT_BITS, _PER_CHANNEL)
    # Attention multiplies two activations with the same op that some layers use for their kernel.
    recipe.add_dynamic_config(_CONSTANT_MATRIX_TAG, _Op.BATCH_MATMUL, _WEIGHT_BITS, _PER_CHANNEL)
    for graph in model.subgraphs:
        for op in graph.operators:
            is_matmul = flatbuffer.get_op_name(model, op) == "BATCH_MATMUL"
            if is_matmul and flatbuffer.is_constant(model, graph.tensors[op.inputs[1]]):
                _tag_ops(graph, [op], _CONSTANT_MATRIX_TAG)
    return recipe


def _add_familiarity_rule(model: Model, recipe: RecipeManager) -> None:
    """Add a final, overriding rule: the OOD score uses float16 matrices and float32 arithmetic.

    The score is a small difference of large sums, so int8 matrices would make it inaccurate.
    """
    _tag_ops(model.subgraphs[0], flatbuffer.find_familiarity_ops(model), _FAMILIARITY_TAG)
    recipe.add_weight_only_config(
        _FAMILIARITY_TAG, _Op.FULLY_CONNECTED, _FLOAT16_BITS, algorithm_key=_FLOAT_CASTING
    )


def _replace_dense_layers(model: Model, graph: Graph, excluded_ops: set[Operator]) -> list[Operator]:
    """Rewrite the dense layers of `graph`, except `excluded_ops`, and return the new convolutions."""
    operators = []
    convolutions = []
    for op in graph.operators:
        if op not in excluded_ops and flatbuffer.is_dense_layer(model, graph, op):
            input_reshape, convolution, output_reshape = flatbuffer.to_convolution(model, graph, op)
            operators += [input_reshape, convolution, output_reshape]
            convolutions.append(convolution)
        else:
            operators.append(op)
    graph.operators = operators
    return convolutions


def _tag_ops(graph: Graph, ops: Iterable[Operator], tag: str) -> None:
    for op in ops:
        output = graph.tensors[op.outputs[0]]
        output.name = tag.encode() + b"/" + output.name


def _calibrate_and_apply_recipe(
    model: Model, recipe: RecipeManager, calibration_inputs: CalibrationInputs
) -> bytes:
    model_bytes = flatbuffer.pack(model)
    signature = model.signatureDefs[0].signatureKey.decode()
    # By default a range is a moving average of each image's range, which clips half of the images.
    with _suppress_output():
        range_calibrator = calibrator.Calibrator(
            model_bytes, num_threads=1, qsv_update_func=qsv_utils.min_max_update
        )
    for inputs in calibration_inputs:
        with _suppress_output():
            range_calibrator.calibrate({signature: [inputs]}, recipe)
    ranges = range_calibrator.get_model_qsvs()
    if not ranges:  # a decoder may have no weights
        return model_bytes
    return _apply_recipe(model_bytes, recipe, ranges)


def _apply_recipe(
    model_bytes: bytes, recipe: RecipeManager, ranges: dict[str, qtyping.QSV] | None = None
) -> bytes:
    with _suppress_output():
        model_quantizer = quantizer.Quantizer(model_bytes, recipe.get_quantization_recipe())
        return bytes(model_quantizer.quantize(ranges, enable_progress_report=False).quantized_model)


@contextmanager
def _suppress_output() -> Iterator[None]:
    """Suppress the quantizer's progress bars, which no option disables, and its tensor memory warning."""
    with redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore", category=UserWarning):
        yield


def _is_convolutional(model_bytes: bytes) -> bool:
    """Return False for a network with attention, whose activations have outliers that int8 cannot hold."""
    model = flatbuffer.unpack(model_bytes)
    ops = {flatbuffer.get_op_name(model, op) for op in model.subgraphs[0].operators}
    has_loops = len(model.subgraphs) > 1
    return "CONV_2D" in ops and "BATCH_MATMUL" not in ops and not has_loops


def _iter_inputs(split: Split) -> Iterator[dict[str, np.ndarray]]:
    for image, _ in split.batches(1):
        yield {"image": image.astype(np.float32)}


def _compute_scores(model_bytes: bytes, split: Split) -> np.ndarray:
    run = Interpreter(model_content=model_bytes).get_signature_runner()
    return np.concatenate([run(**inputs)["scores"] for inputs in _iter_inputs(split)])
