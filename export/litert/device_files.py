"""Build the contents of a bundle's `device/` directory, in float32 or quantized."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from renn_tf import familiarity
from renn_tf.client.encodings import get_encoding
from renn_tf.client.manifest import DECODER, ENCODER, MODEL, PACKER, Shapes
from renn_tf.data import Split
from renn_tf.errors import RennError
from renn_tf.export.litert import compatibility, converter, flatbuffer, quantization, steps
from renn_tf.export.reference import BATCH_SIZE, Exchange, make_seeded_entropy, run_keras
from renn_tf.models import SplitModel
from renn_tf.models.protocol import Protocol

# Gaussian noise of s steps scales a lattice's first Fourier coefficient by exp(-2 pi^2 s^2), here by 8e-4.
DITHER_STEPS = 0.6
_INT8_STEPS = 255


@dataclass(frozen=True)
class DeviceFiles:
    """LiteRT files by path in the bundle, with the metadata for the manifest and the report.

    Attributes:
        float_weight_bytes: The size of the weights before quantization.
        familiarity_file: The path of the file with the `familiarity` output, if there is an OOD detector.
        float_familiarity: That file before quantization, or empty.
    """

    contents: dict[str, bytes]
    round_shapes: list[Shapes]
    entropy_layout: dict[str, list[int]]
    float_weight_bytes: int
    familiarity_file: str | None
    float_familiarity: bytes


def make_device_files(
    model: SplitModel,
    protocol: Protocol,
    quantize: str | None,
    calibration: Split | None,
    detector: familiarity.Familiarity | None,
) -> DeviceFiles:
    """Convert a float32 model. With `calibration` images, int8 covers activations as well as weights."""
    dither = 0.0
    if calibration is not None and _needs_dither(model):
        dither = DITHER_STEPS * _measure_feature_range(protocol, calibration) / _INT8_STEPS
    round_shapes = steps.get_round_shapes(protocol, dither)

    contents = {}
    for step in steps.make_device_steps(model, protocol, dither):
        function = familiarity.add_score_output(step.function, model, detector)
        contents[step.path] = converter.convert_step(dataclasses.replace(step, function=function))
    for path, model_bytes in contents.items():
        compatibility.check_ops(model_bytes, path)
        # An unsplit network that only a CPU can run is still the most private choice. The report warns of it.
        if model.rounds:
            compatibility.check_shapes(model_bytes, path)
    float_weight_bytes = sum(
        compatibility.count_weight_bytes(model_bytes) for model_bytes in contents.values()
    )
    familiarity_file = None if detector is None else _find_familiarity_file(contents)
    float_familiarity = b"" if familiarity_file is None else contents[familiarity_file]

    if quantize == "float16":
        contents = {
            path: quantization.quantize_weights_float16(model_bytes) for path, model_bytes in contents.items()
        }
    elif quantize == "int8" and model.rounds:
        contents = _quantize_split_model(contents, protocol, round_shapes, calibration)
    elif quantize == "int8":
        contents = {MODEL: quantization.quantize_unsplit_model(contents[MODEL], model, calibration)}
    if model.can_pack:
        contents[PACKER] = converter.convert_step(steps.make_packer_step(protocol.rounds[0]))

    return DeviceFiles(
        contents=contents,
        round_shapes=round_shapes,
        entropy_layout=_build_entropy_layout(model, round_shapes),
        float_weight_bytes=float_weight_bytes,
        familiarity_file=familiarity_file,
        float_familiarity=float_familiarity,
    )


def _needs_dither(model: SplitModel) -> bool:
    """Return whether int8 features would reveal the key.

    An int8 feature is an integer multiple of its scale, and only the correct key maps the rotated features
    back onto that lattice. There is no lattice to find without a rotation, or if the model adds its own
    noise.
    """
    is_rotated = get_encoding(model.encoding).is_rotated and model.d > 1
    return is_rotated and model.noise is None


def _measure_feature_range(protocol: Protocol, split: Split) -> float:
    """Return the joint range of all d components before the rotation, which covers that of each one."""
    min_value = 0.0
    max_value = 0.0
    for exchange in _iter_last_exchanges(protocol, split):
        unrotated = exchange.key.transpose(0, 2, 1) @ exchange.features
        min_value = min(min_value, float(unrotated.min()))
        max_value = max(max_value, float(unrotated.max()))
    return max_value - min_value


def _quantize_split_model(
    contents: dict[str, bytes], protocol: Protocol, round_shapes: list[Shapes], calibration: Split | None
) -> dict[str, bytes]:
    """Quantize a split model's files. The intermediate steps have few kernels, if any."""
    quantized = {}
    for path, model_bytes in contents.items():
        if calibration is not None and path == ENCODER:
            calibration_inputs = _iter_encoder_inputs(calibration, entropy_size=round_shapes[0]["entropy"][1])
            quantized[path] = quantization.quantize_layers_int8(model_bytes, calibration_inputs)
        elif calibration is not None and path == DECODER:
            quantized[path] = quantization.quantize_layers_int8(
                model_bytes, _iter_decoder_inputs(protocol, calibration)
            )
        else:
            quantized[path] = quantization.quantize_weights_int8(model_bytes)
    return quantized


def _iter_encoder_inputs(split: Split, entropy_size: int) -> Iterator[dict[str, np.ndarray]]:
    for seed, (image, _) in enumerate(split.batches(1)):
        yield {"image": image.astype(np.float32), "entropy": make_seeded_entropy(1, entropy_size, seed)}


def _iter_decoder_inputs(protocol: Protocol, split: Split) -> Iterator[dict[str, np.ndarray]]:
    for exchange in _iter_last_exchanges(protocol, split):
        for features, key in zip(exchange.processed, exchange.key, strict=True):
            yield {"features": features[None], "key": key[None]}


def _iter_last_exchanges(protocol: Protocol, split: Split) -> Iterator[Exchange]:
    for index, (images, _) in enumerate(split.batches(BATCH_SIZE)):
        yield run_keras(protocol, images, seed=index * BATCH_SIZE).rounds[-1]


def _find_familiarity_file(contents: dict[str, bytes]) -> str:
    paths = [
        path
        for path, model_bytes in contents.items()
        if flatbuffer.find_familiarity_ops(flatbuffer.unpack(model_bytes))
    ]
    if len(paths) != 1:
        raise RennError(
            f"The familiarity score reads a layer that runs in {len(paths)} of the device's steps, and it "
            "must run in exactly one. Nothing was written."
        )
    return paths[0]


def _build_entropy_layout(model: SplitModel, round_shapes: list[Shapes]) -> dict[str, list[int]]:
    if not model.rounds:
        return {}
    layout = {consumer: list(span) for consumer, span in model.entropy_layout.items()}
    layout["dither"] = [model.entropy_size, round_shapes[0]["entropy"][1]]
    return layout
