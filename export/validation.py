"""Run the files of a staged bundle, and reject it unless their outputs match those of the Keras model."""

import logging

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from renn_tf import familiarity
from renn_tf.client.device import Device, ProcessFn
from renn_tf.client.encodings import get_encoding
from renn_tf.client.manifest import PACKER, Manifest
from renn_tf.errors import RennError
from renn_tf.export.litert.tolerance import make_runner
from renn_tf.export.reference import (
    Exchange,
    Trace,
    compute_relative_errors,
    compute_score_errors,
    get_stage_inputs,
    make_seeded_entropy,
    run_files,
    run_keras,
)
from renn_tf.models import SplitModel
from renn_tf.models.protocol import Protocol, Round
from renn_tf.modular import combine_shares

log = logging.getLogger(__name__)

IMAGE_COUNT = 5  # images that the files are validated on
_FLOAT32_TOLERANCE = 1e-4
# These detect a broken conversion. The cost of quantizing a correct one is measured as accuracy.
_TOLERANCES = {None: _FLOAT32_TOLERANCE, "float16": 0.02, "int8": 0.25}
# The minimum tolerance for shares, which hold integers.
_MIN_SHARE_TOLERANCE = 0.01  # a value near a tie may round to the other integer
_ROUNDING_WARNING_THRESHOLD = 0.05


def compare_with_keras(
    model: SplitModel, protocol: Protocol, device: Device, process: ProcessFn, images: np.ndarray
) -> float:
    """Validate each file on Keras's inputs, then end to end. Return the maximum absolute score error."""
    manifest = device.manifest
    encoding = get_encoding(model.encoding)
    tolerance = _TOLERANCES[manifest.quantize]
    file_trace = run_files(device, process, images)
    expected = run_keras(protocol, images, entropy_source=file_trace)

    for index, round_spec in enumerate(protocol.rounds):
        inputs = get_stage_inputs(images, expected.rounds[:index])
        outputs = device.run_stage(index, inputs, file_trace.rounds[index].entropy)
        if encoding.is_integer:
            _check_share_round(index, outputs, expected.rounds[index], tolerance)
            _check_integer_sums(index, round_spec, outputs["features"], process)
        else:
            _check_float_round(index, outputs, expected.rounds[index], process, tolerance)
    if protocol.rounds:
        decoded = device.run_stage(model.rounds, get_stage_inputs(images, expected.rounds))["scores"]
        _check_tolerance("decoder's scores", compute_relative_errors(decoded, expected.scores), tolerance)

    scores = compute_keras_scores(model, protocol, images, file_trace)
    if protocol.rounds:
        errors = compute_relative_errors(file_trace.scores, scores)
    else:  # rounding accumulates over the full network, with no intermediate output to check
        errors = compute_score_errors(file_trace.scores, scores, model)
    _check_tolerance("files' scores", errors, max(tolerance, encoding.min_score_tolerance))
    if encoding.is_integer and manifest.quantize is None and errors.max() > _ROUNDING_WARNING_THRESHOLD:
        log.warning(
            "Rounding changes the scores of a test image by %.0f%%. Pass `data` to measure the accuracy.",
            100 * errors.max(),
        )
    if manifest.can_pack:
        _check_packing(model, device, images, tolerance)
    return float(np.abs(file_trace.scores - scores).max())


def compare_familiarity(
    model: SplitModel,
    detector: familiarity.Familiarity,
    manifest: Manifest,
    model_bytes: bytes,
    images: np.ndarray,
) -> None:
    """Validate the `familiarity` output against Keras, using `model_bytes`, its file before quantization.

    No tolerance suits quantized features, because the score amplifies small differences.
    """
    index = next(position for position, stage in enumerate(manifest.stages) if "familiarity" in stage.outputs)
    stage = manifest.stages[index]
    run = Interpreter(model_content=model_bytes).get_signature_runner()
    protocol = model.protocol()
    trace = run_keras(protocol, images)
    inputs = get_stage_inputs(images, trace.rounds[:index])
    if "entropy" in stage.inputs:
        inputs["entropy"] = make_seeded_entropy(len(images), stage.inputs["entropy"][1])
    actual = []
    for row in range(len(images)):
        outputs = run(**{name: values[row : row + 1] for name, values in inputs.items()})
        actual.append(outputs["familiarity"].item())

    encoding = get_encoding(model.encoding)
    if index == 0 or not encoding.scores_depend_on_entropy:
        expected = familiarity.scores_of(model, images, detector)
    else:  # the reply depends on the counterparts and the noise, so Keras needs the same entropy
        expected = familiarity.compute_scores_during(
            lambda: run_keras(protocol, images, entropy_source=trace), model, detector
        )
    # A score can be near zero, so the error is also scaled by the range of the validation scores.
    scales = np.maximum(np.abs(expected), np.ptp(detector.validation_scores))
    errors = np.abs(actual - expected) / np.maximum(scales, _FLOAT32_TOLERANCE)
    _check_tolerance("files' familiarity", errors, encoding.familiarity_tolerance)


def compute_keras_scores(
    model: SplitModel, protocol: Protocol, images: np.ndarray, file_trace: Trace
) -> np.ndarray:
    """Return the expected scores for the entropy in `file_trace`."""
    if not get_encoding(model.encoding).scores_depend_on_entropy:  # use the unrounded network
        return np.asarray(model(images, training=False))
    return run_keras(protocol, images, entropy_source=file_trace).scores


def _check_float_round(
    index: int, outputs: dict[str, np.ndarray], expected: Exchange, process: ProcessFn, tolerance: float
) -> None:
    stage_name = _format_stage_name(index)
    _check_tolerance(
        f"{stage_name}'s key", compute_relative_errors(outputs["key"], expected.key), _FLOAT32_TOLERANCE
    )
    _check_tolerance(
        f"{stage_name}'s features", compute_relative_errors(outputs["features"], expected.features), tolerance
    )
    processed = process(expected.features, index)
    _check_tolerance(
        "processor's features", compute_relative_errors(processed, expected.processed), _FLOAT32_TOLERANCE
    )


def _check_share_round(
    index: int, outputs: dict[str, np.ndarray], expected: Exchange, tolerance: float
) -> None:
    stage_name = _format_stage_name(index)
    shares = outputs["features"]
    _check_tolerance(f"{stage_name}'s key", compute_relative_errors(outputs["key"], expected.key), tolerance)
    errors = compute_relative_errors(combine_shares(shares), combine_shares(expected.features))
    _check_tolerance(f"{stage_name}'s features", errors, max(tolerance, _MIN_SHARE_TOLERANCE))
    _check_equal(f"{stage_name}'s masks", shares[:, 0], expected.features[:, 0])


def _check_integer_sums(index: int, round_spec: Round, shares: np.ndarray, process: ProcessFn) -> None:
    if round_spec.exact is None:
        raise RennError("A round that sends shares must define `exact`, so that its sums can be validated.")
    _check_equal(f"processor's sums in round {index}", process(shares, index), round_spec.exact(shares))


def _check_packing(model: SplitModel, device: Device, images: np.ndarray, tolerance: float) -> None:
    # The images in a pack must differ. `images` may be few or repeated, so each gets a little noise.
    shape = (model.d, *model.image_shape)
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, shape).astype(np.float32)
    pack = np.resize(images, shape) + noise
    entropy = make_seeded_entropy(model.d, device.manifest.entropy_size)
    row_count = 1 if model.noise is None else model.d
    expected, _ = model.encode_pack(pack, entropy[:row_count, : model.entropy_size])
    features, keys = device.encode(pack, entropy)
    actual = make_runner(device.manifest.read)(PACKER, {"features": features, "keys": keys})["features"]
    _check_tolerance("packer's features", compute_relative_errors(actual, np.asarray(expected)), tolerance)


def _format_stage_name(index: int) -> str:
    return f"step {index}" if index else "encoder"


def _check_equal(description: str, actual: np.ndarray, expected: np.ndarray) -> None:
    if not np.array_equal(actual, expected):
        raise RennError(
            f"The exported {description} must be exact integers, but they differ. Nothing was written."
        )


def _check_tolerance(description: str, errors: np.ndarray, tolerance: float) -> None:
    """Raise `RennError` if the median of the per-row `errors` exceeds `tolerance` or is NaN.

    Rounding can flip a near-tie in max pooling or a saturated softmax in one row, but a bug affects all rows.
    """
    error = float(np.median(errors))
    if not error <= tolerance:
        raise RennError(
            f"The exported {description} and Keras's differ by {error:.2g}, and at most {tolerance:g} is "
            'allowed. Nothing was written. If you quantized, try `quantize="float16"` or quantization-aware '
            "fine-tuning."
        )
