"""Write a model's bundle. The code follows `model.protocol()`, and is independent of the method."""

import dataclasses
import logging
import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np

from renn_tf import familiarity
from renn_tf.client.device import Device
from renn_tf.client.local_processor import LocalProcessor
from renn_tf.client.manifest import PACKER, Manifest
from renn_tf.data import Data, Split
from renn_tf.data.class_mapping import get_data_provenance, match_model
from renn_tf.data.split_restoration import restore_training_splits
from renn_tf.errors import RennError, make_unknown_name_error
from renn_tf.export import deploy, evaluation, preconditions, savedmodel, test_vectors, validation
from renn_tf.export.clients import Clients, resolve_clients
from renn_tf.export.entropy_checks import check_entropy_guards
from renn_tf.export.guarantee_checks import check_guarantee
from renn_tf.export.inherited_settings import UNQUANTIZED, resolve_detector, resolve_quantize
from renn_tf.export.litert import compatibility
from renn_tf.export.litert.device_files import DeviceFiles, make_device_files
from renn_tf.export.manifest_builder import build_familiarity_spec, build_manifest, write_manifest_with_hashes
from renn_tf.export.output_directory import Destination, ExistingBundle, stage_export
from renn_tf.export.reference import make_synthetic_images, run_keras
from renn_tf.export.report import Accuracy, ExportReport
from renn_tf.facts import protects
from renn_tf.models import SplitModel, as_float32
from renn_tf.models.protocol import Protocol

log = logging.getLogger(__name__)

QUANTIZE_MODES = ("int8", "float16", UNQUANTIZED)
# Both samples are extended until they contain an image of every class.
CALIBRATION_IMAGES = 256
ACCURACY_IMAGES = 2000

_MAX_NAME_LENGTH = 63


def save_bundle(
    model: SplitModel,
    path: str | os.PathLike[str],
    name: str | None = None,
    quantize: str | None = None,
    data: Data | None = None,
    web: bool | str | os.PathLike[str] = False,
    *,
    servers: str | Sequence[str] = (),
    page_origin: str | None = None,
    android: bool = False,
    trust_server: bool = False,
    keep: float | None = None,
) -> ExportReport:
    """Export `model` into the directory `path`, after validating the written files against Keras.

    A model is rejected if it still needs training, or if it has no proven bound on what its server learns.
    With `data`, a converted network that does not beat the majority baseline is rejected too.

    If `path` holds a bundle of the same method, this adds a version. The device files, the web client and
    the Android module are replaced, and previous processors are kept for the apps that still use them. On any
    failure, the directory is left unchanged.

    Args:
        name: The model name on the server. Defaults to the existing bundle's name, or else `model.name`.
        quantize: "int8", "float16" or "float32", for the device's convolutions and dense layers. By default
            the existing bundle's mode, or else float32.
        data: From `renn_tf.data`. Its training images calibrate int8, and fit a familiarity score if the
            model has none. Its test images measure the accuracy. No image goes into the bundle.
        web: Add a web client for phone browsers. True fetches LiteRT.js with npm, and a path names a
            `node_modules` directory that already contains it.
        servers: The URLs that the web client calls. Defaults to those of the existing web client, or else to
            its own origin.
        page_origin: The web origin that may call the servers, such as "https://app.example". Defaults to
            that of the existing bundle.
        android: Add a Kotlin client, as a Gradle module with the device's files.
        trust_server: Export the model although its server may be able to reconstruct the images.
        keep: The fraction of in-distribution images that the familiarity score must accept, such as 0.95.
            Defaults to that of the existing bundle, or else to that of the model's score.

    Example:
        >>> report = export.save_bundle(zoo.load("lenet_fashion_mnist_bounded"), "bounded-bundle")
        >>> report.manifest.guarantee["proof"]
        'noisy_channel'
    """
    _check_arguments(model, quantize)
    savedmodel.check_processor_size(model)
    preconditions.check_exportable(model, trust_server)
    if trust_server and protects(model.guarantee()):
        log.info("This model does not need `trust_server=True`: its proven bound holds either way.")
    if data is not None:
        data = _match_data(data, model)

    with stage_export(path) as destination:
        existing = destination.existing
        existing.check_same_protection(model)
        name = existing.choose_name(name, default=_get_default_name(model))
        quantize = resolve_quantize(existing.manifest, quantize, data)
        clients = resolve_clients(
            model, existing, runtime=web, servers=servers, page_origin=page_origin, add_android=android
        )
        report = _write_staged_bundle(as_float32(model), destination, name, quantize, data, keep, clients)
    return report


def _write_staged_bundle(
    model: SplitModel,
    destination: Destination,
    name: str,
    quantize: str | None,
    data: Data | None,
    keep: float | None,
    clients: Clients,
) -> ExportReport:
    """Write and validate the complete bundle in `destination.staging_directory`."""
    staging_directory = destination.staging_directory
    protocol = model.protocol()
    calibration = None
    if quantize == "int8" and data is not None:
        calibration = data.train.sample(CALIBRATION_IMAGES, per_class=1)
    elif quantize == "int8":
        log.info("Without `data` there are no calibration images, so the feature maps stay in float32.")
    images = _get_validation_images(model, calibration)
    run_keras(protocol, images)  # raises if the model returns NaN
    detector = resolve_detector(destination.existing.manifest, model, data, keep)

    log.info("Converting the device's steps to LiteRT.")
    files = make_device_files(model, protocol, quantize, calibration, detector)
    (staging_directory / "device").mkdir()
    for path, model_bytes in files.contents.items():
        (staging_directory / path).write_bytes(model_bytes)
    version = destination.existing.choose_version()
    fingerprints = _write_processor(model, protocol, staging_directory, name, version)
    manifest = write_manifest_with_hashes(
        build_manifest(
            model,
            files,
            root=staging_directory,
            name=name,
            version=version,
            quantize=quantize,
            fingerprints=fingerprints,
            detector=detector,
        )
    )
    manifest = write_manifest_with_hashes(
        dataclasses.replace(manifest, known_answer=test_vectors.record_known_answer(manifest))
    )

    log.info("Validating the written files against Keras.")
    device = Device(staging_directory)
    processor = LocalProcessor(staging_directory)
    score_difference = validation.compare_with_keras(model, protocol, device, processor, images)
    check_entropy_guards(manifest)
    check_guarantee(device, processor, images)
    test_vectors.write_test_vector(staging_directory, device, processor)
    if detector is not None:
        validation.compare_familiarity(model, detector, manifest, files.float_familiarity, images)
        detector = _recalibrate_detector(detector, device, processor, data, keep)
        manifest = write_manifest_with_hashes(
            dataclasses.replace(manifest, familiarity=build_familiarity_spec(detector, files))
        )
    accuracy = None
    if data is not None and model.output_kind != "values":
        test_split = data.test.sample(ACCURACY_IMAGES, per_class=1)
        threshold = None if detector is None else detector.limit
        accuracy = evaluation.measure_accuracy(model, protocol, device, processor, test_split, threshold)
        preconditions.check_accuracy(model, accuracy, quantize)

    clients.write(manifest)
    if manifest.servers:
        deploy.write_deployment(staging_directory, manifest, clients.page_origin)
    manifest = write_manifest_with_hashes(manifest)
    destination.existing.check_web_client_isolation(manifest)
    return _build_report(
        manifest, destination.existing, files, score_difference, accuracy, had_data=data is not None
    )


def _check_arguments(model: SplitModel, quantize: str | None) -> None:
    if not isinstance(model, SplitModel):
        raise RennError(
            "`model` must be a split model, from zoo.build, zoo.load or convert. To run the full network on "
            f'the phone, use convert(model, method="on_device"). Received: type(model)={type(model).__name__}'
        )
    if keras.backend.backend() != "tensorflow":
        raise RennError("Export needs Keras's TensorFlow backend. Run it with KERAS_BACKEND=tensorflow.")
    if quantize is not None and quantize not in QUANTIZE_MODES:
        raise make_unknown_name_error("quantization", quantize, QUANTIZE_MODES)


def _match_data(data: Data, model: SplitModel) -> Data:
    """Return `data` with the splits, image fit and class indices that `model` was trained with."""
    if not isinstance(data, Data):
        raise RennError(
            "`data` must come from renn_tf.data.load or data.from_arrays. Received: "
            f"type(data)={type(data).__name__}"
        )
    if tuple(data.image_shape) != model.image_shape:
        raise RennError(
            f"`data` must have the model's image shape {model.image_shape}. Use the data that the model was "
            f"trained on. Received: image_shape={data.image_shape}"
        )
    if not len(data.test):
        raise RennError(f"{data.name} is too small to have a test split. Add images, or export without data.")
    if model.output_kind == "values":  # a regression has no classes to match
        return restore_training_splits(data, get_data_provenance(model)).with_fit(model.image_fit)
    return match_model(data, model)


def _get_default_name(model: SplitModel) -> str:
    """Return `model.name`, reduced to the characters that are valid in a served model's name."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", model.name).strip("_")
    return name[:_MAX_NAME_LENGTH] or "model"


def _get_validation_images(model: SplitModel, calibration: Split | None) -> np.ndarray:
    """Return synthetic images, or calibration images if there are any: int8 ranges suit only real data."""
    if calibration is None:
        return make_synthetic_images(validation.IMAGE_COUNT, model.image_shape)
    images, _, _ = calibration.arrays(validation.IMAGE_COUNT)
    return images.astype(np.float32)


def _write_processor(
    model: SplitModel, protocol: Protocol, staging_directory: Path, name: str, version: int
) -> list[str]:
    """Write the SavedModel, if the model has a server, and return the fingerprint of each round's weights."""
    if not model.servers:
        return []
    return savedmodel.write_saved_model(
        model, staging_directory / "server", name, version, protocol
    ).fingerprints


def _recalibrate_detector(
    detector: familiarity.Familiarity,
    device: Device,
    processor: LocalProcessor,
    data: Data | None,
    keep: float | None,
) -> familiarity.Familiarity:
    """Recalibrate the OOD threshold on the exported files, since rounding lowers most images' scores."""
    manifest = device.manifest
    is_rounded = manifest.quantize is not None or manifest.feature_encoding.is_integer
    if not is_rounded or data is None or not familiarity.can_fit(data):
        return detector
    scores = evaluation.compute_bundle_familiarity(
        device, processor, familiarity.sample_validation_images(data)
    )
    detector = detector.calibrate(scores)
    return detector if keep is None else detector.keeping(keep)


def _build_report(
    manifest: Manifest,
    existing: ExistingBundle,
    files: DeviceFiles,
    score_difference: float,
    accuracy: Accuracy | None,
    had_data: bool,
) -> ExportReport:
    """Return the report of a staged bundle that is about to be installed over `existing`."""
    file_contents = files.contents
    sizes = {path: len(model_bytes) for path, model_bytes in file_contents.items()}
    if manifest.servers:
        saved_model_files = [file for file in manifest.saved_model.rglob("*") if file.is_file()]
        saved_model_path = manifest.saved_model.relative_to(manifest.root).as_posix()
        sizes[saved_model_path] = sum(file.stat().st_size for file in saved_model_files)
    stage_files = [model_bytes for path, model_bytes in file_contents.items() if path != PACKER]
    warnings = {
        warning
        for model_bytes in file_contents.values()
        for warning in compatibility.list_gpu_warnings(model_bytes)
    }
    return ExportReport(
        manifest=dataclasses.replace(manifest, root=existing.root),
        sizes=sizes,
        zipped_bytes=sum(len(zlib.compress(model_bytes)) for model_bytes in file_contents.values()),
        weight_bytes=sum(compatibility.count_weight_bytes(model_bytes) for model_bytes in stage_files),
        float_weight_bytes=files.float_weight_bytes,
        familiarity_bytes=sum(
            compatibility.count_familiarity_bytes(model_bytes) for model_bytes in stage_files
        ),
        score_difference=score_difference,
        gpu_warnings=sorted(warnings),
        accuracy=accuracy,
        had_data=had_data,
        looser_version=existing.find_looser_version(manifest),
    )
