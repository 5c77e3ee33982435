"""Load a split model, a bundle or a standalone encoder as a `Target`."""

import hashlib
import math
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import keras
import msgspec
import numpy as np

from renn_tf import costs, models, zoo
from renn_tf._utils.types import Tensor
from renn_tf.audit.batching import map_chunks, predict_all_outputs, predict_in_batches
from renn_tf.audit.records import Costs, SourceKind
from renn_tf.audit.simulation import external_encoder
from renn_tf.audit.simulation.fast_path import LinearFastPath, load_float_steps
from renn_tf.audit.simulation.protocol_runner import ProtocolRunner, RoundFunctions
from renn_tf.audit.simulation.target import Target
from renn_tf.errors import RennError
from renn_tf.facts import Guarantee
from renn_tf.zoo.loading import PRESET_DIRECTORY, load_model_file

if TYPE_CHECKING:
    from renn_tf.client.manifest import Manifest

type Source = Target | keras.Model | str | os.PathLike[str]


def load_target(
    source: Source, image_size: tuple[int, ...] | None = None, pixel_range: tuple[float, float] | None = None
) -> Target:
    """Load a Keras model, a `.keras` or `.tflite` file, a preset name or a bundle directory.

    Args:
        image_size: The height and width for a standalone encoder with dynamic input dimensions.
        pixel_range: A standalone encoder's input values for black and white.
    """
    input_spec = external_encoder.EncoderInputSpec(image_size, pixel_range)
    if isinstance(source, Target):
        target = source
    elif isinstance(source, keras.Model):
        weights = b"".join(np.ascontiguousarray(weight).tobytes() for weight in source.get_weights())
        target = _wrap_keras_model(source, source.name, _compute_sha256(weights), input_spec)
    elif isinstance(source, str | os.PathLike):
        target = _load_path(source, input_spec)
    else:
        raise RennError(
            "The model to audit must be a Keras model, a .keras or .tflite file, a preset name or a bundle "
            f"directory. Received: type(model)={type(source).__name__}"
        )
    if pixel_range is not None and target.source != "encoder":
        raise RennError(
            f"`pixel_range` applies only to a standalone encoder; {target.name} takes pixels in [0, 255]. "
            f"Received: pixel_range={pixel_range}"
        )
    return target


def _load_path(source: str | os.PathLike[str], input_spec: external_encoder.EncoderInputSpec) -> Target:
    path = Path(source)
    if (path / "model.keras").is_file() and not (path / "manifest.json").exists():  # run directory
        path = path / "model.keras"
    name = "/".join(path.parts[-2:]).lstrip("/")
    if path.is_dir():
        return _load_bundle(path)
    if path.suffix.lower() == ".tflite":
        model_bytes = path.read_bytes()
        return external_encoder.load_litert_encoder(
            model_bytes, name, _compute_sha256(model_bytes), input_spec
        )
    if path.exists() and str(source) not in zoo.presets():
        model = load_model_file(path)
    else:
        model = zoo.load(source)
        path = PRESET_DIRECTORY / f"{source}.keras"
    return _wrap_keras_model(model, name, _compute_sha256(path.read_bytes()), input_spec)


def _wrap_keras_model(
    model: keras.Model, name: str, sha256: str, input_spec: external_encoder.EncoderInputSpec
) -> Target:
    # A ReLU can map NaN to zero, and an all-zero request would look perfectly private.
    if not all(np.isfinite(weight).all() for weight in model.get_weights()):
        raise RennError(f"{name} has NaN or infinite weights. Train the model again.")
    if not isinstance(model, models.SplitModel):
        return external_encoder.wrap_keras_encoder(model, name, sha256, input_spec)
    model = models.as_float32(model)
    is_compiled = model.rounds == 1 and model.encoding == "numbers"
    target = _create_target(
        model,
        name=name,
        source="keras",
        sha256=sha256,
        guarantee=model.guarantee(),
        protection=model.protection(),
        target_costs=msgspec.convert(asdict(costs.measure(model)), Costs),
        protocol_runner=_build_compiled_protocol(model) if is_compiled else _build_eager_protocol(model),
    )
    return replace(target, extract=partial(predict_in_batches, model.extractor)) if is_compiled else target


def _build_compiled_protocol(model: models.SplitModel) -> ProtocolRunner:
    """Run the encoder, processor and decoder as compiled Keras models, which is faster than `protocol()`."""

    def send(images: np.ndarray, entropy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        features, keys = predict_all_outputs(model.encoder, images, entropy)
        return features, keys

    single_round = RoundFunctions(
        send=send,
        process=partial(predict_in_batches, model.processor),
        entropy_size=model.entropy_size,
        size=math.prod(model.feature_shape),
    )
    return ProtocolRunner([single_round], partial(predict_in_batches, model.decoder))


def _build_eager_protocol(model: models.SplitModel) -> ProtocolRunner:
    def call_on_arrays(function: Callable[..., Tensor], *arrays: np.ndarray) -> Tensor:
        outputs = function(*(keras.ops.convert_to_tensor(array, "float32") for array in arrays))
        return keras.tree.map_structure(keras.ops.convert_to_numpy, outputs)

    protocol = model.protocol()
    rounds = [
        RoundFunctions(
            send=partial(call_on_arrays, round_spec.send),
            process=partial(call_on_arrays, round_spec.process),
            entropy_size=round_spec.shapes["entropy"][1],
            size=round_spec.shapes["features"][2],
        )
        for round_spec in protocol.rounds
    ]
    if model.encoding == "shares":
        rounds = [
            round_spec._replace(fast_process=LinearFastPath(round_spec.process)) for round_spec in rounds
        ]
    return ProtocolRunner(rounds, partial(call_on_arrays, protocol.decode))


def _load_bundle(path: Path) -> Target:
    # Imported here, so that a Keras model can be audited without LiteRT or TensorFlow installed.
    from renn_tf.client.device import Device
    from renn_tf.client.local_processor import LocalProcessor
    from renn_tf.client.manifest import MANIFEST

    device = Device(path)
    manifest = device.manifest
    get_servers = cache(partial(LocalProcessor, path))
    get_servers()  # fail early on corrupt files

    def process(index: int, features: np.ndarray) -> np.ndarray:
        return map_chunks(partial(get_servers(), round=index), features, chunk_size=64)

    def classify(images: np.ndarray) -> np.ndarray:
        return device.run(images, get_servers()).scores

    rounds = [
        RoundFunctions(
            send=partial(device.step, index) if index else device.encode,
            process=partial(process, index),
            entropy_size=shapes["entropy"][1],
            size=shapes["features"][2],
        )
        for index, shapes in enumerate(manifest.round_shapes)
    ]
    if manifest.encoding == "shares":
        steps = zip(rounds, load_float_steps(manifest.saved_model), strict=True)
        rounds = [
            round_spec._replace(fast_process=LinearFastPath(round_spec.process, float_step))
            for round_spec, float_step in steps
        ]
    device_files = [path / name for name in manifest.files if name.startswith("device/")]
    target_costs = {**manifest.costs, "device_file_bytes": sum(file.stat().st_size for file in device_files)}
    target = _create_target(
        manifest,
        name=manifest.name,
        source="bundle",
        sha256=_compute_sha256((path / MANIFEST).read_bytes()),
        guarantee=manifest.guarantee,
        protection=manifest.protection,
        target_costs=msgspec.convert(target_costs, Costs, strict=False),
        protocol_runner=ProtocolRunner(
            rounds, device.decode if rounds else classify, unload_servers=get_servers.cache_clear
        ),
    )
    return replace(target, version=manifest.version, quantize=manifest.quantize)


def _create_target(
    model: models.SplitModel | Manifest,
    *,
    name: str,
    source: SourceKind,
    sha256: str,
    guarantee: Guarantee | None,
    protection: str,
    target_costs: Costs,
    protocol_runner: ProtocolRunner,
) -> Target:
    """Return a `Target` with the attributes that a model and a manifest have in common."""
    if model.encoding == "numbers" and model.rounds > 1:
        raise RennError(
            "The audit can attack only one round of unmasked features, and a report on one round would "
            f"understate the leak of {name}. Received: rounds={model.rounds}"
        )
    feature_shape = tuple(model.feature_shape)
    first_tensor_shape = feature_shape
    if model.encoding == "shares":  # a server's feature is the concatenation of all rounds
        sizes = [round_spec.size for round_spec in protocol_runner.rounds]
        feature_shape = (sum(sizes),)
        if math.prod(first_tensor_shape) != sizes[0]:
            first_tensor_shape = (sizes[0],)
    return Target(
        name=name,
        source=source,
        sha256=sha256,
        method=model.method,
        protection=protection,
        servers=model.servers,
        encoding=model.encoding,
        guarantee=guarantee,
        costs=target_costs,
        data_origin=model.data_origin,
        protocol_runner=protocol_runner,
        image_shape=tuple(model.image_shape),
        image_fit=model.image_fit,
        feature_shape=feature_shape,
        first_tensor_shape=first_tensor_shape,
        d=model.d,
        counterparts=model.counterparts,
        can_pack=model.can_pack,
        entropy_layout=model.entropy_layout,
        class_names=list(model.class_names),
        num_classes=model.num_classes,
        multi_label=model.multi_label,
        output_kind=model.output_kind,
    )


def _compute_sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
