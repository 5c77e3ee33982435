"""Test vectors of a bundle.

The manifest's `known_answer` is checked by every client at startup (`renn_tf.client.known_answer`). With
`test_vector/`, an app developer checks a custom integration of the device files.
"""

import math
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np

from renn_tf._utils.files import write_json
from renn_tf.client.device import Device, ProcessFn
from renn_tf.client.encodings import Tensors
from renn_tf.client.known_answer import OPTIONAL_OUTPUTS, RunFileFn, compute_signed_sums, iter_test_outputs
from renn_tf.client.manifest import KnownAnswer, KnownOutput, Manifest
from renn_tf.errors import RennError
from renn_tf.export.litert.tolerance import TOLERANCE_FACTOR, make_perturbed_runners, make_runner
from renn_tf.export.reference import (
    Trace,
    compute_relative_errors,
    get_stage_inputs,
    make_synthetic_images,
    run_files,
)

_MIN_RELATIVE_TOLERANCE = 1e-3  # relative to an output's L2 norm
_MIN_ABSOLUTE_TOLERANCE = 1e-6  # for an all-zero output

_DIRECTORY = "test_vector"
_WARNING = (
    "FOR TESTING ONLY. This entropy is public, so a request made with it has no protection. "
    "An app draws fresh entropy from the operating system's secure generator for each request."
)
_INT8_TOLERANCE = 0.05


def record_known_answer(manifest: Manifest) -> KnownAnswer:
    """Return the manifest's `known_answer`: for each file and output, its `sums` and their `tolerance`."""
    trials = [_compute_sums_by_output(manifest, run) for run in make_perturbed_runners(manifest)]
    known_answer: KnownAnswer = {}
    for path, name, values in iter_test_outputs(manifest, make_runner(manifest.read)):
        sums = compute_signed_sums(values)
        perturbed = np.array([trial[path, name] for trial in trials])
        if np.isfinite(sums).all() and np.isfinite(perturbed).all():
            max_error = np.linalg.norm(perturbed - sums, axis=1).max()
            known_answer.setdefault(path, {})[name] = _make_known_output(name, values, max_error)
        elif name in OPTIONAL_OUTPUTS:
            known_answer.setdefault(path, {})[name] = None
        else:
            raise RennError(f"{path} returns NaN or infinity for a noise image, so no client could check it.")
    return known_answer


def _compute_sums_by_output(manifest: Manifest, run: RunFileFn) -> dict[tuple[str, str], np.ndarray]:
    return {
        (path, name): compute_signed_sums(values) for path, name, values in iter_test_outputs(manifest, run)
    }


def _make_known_output(name: str, values: np.ndarray, max_error: float) -> KnownOutput:
    sums = compute_signed_sums(values)
    if name == "mask":  # it must be exact on every runtime
        return KnownOutput(sums=[int(total) for total in sums], tolerance=0)
    norm = float(np.linalg.norm(values))
    tolerance = max(_MIN_RELATIVE_TOLERANCE * norm, TOLERANCE_FACTOR * max_error, _MIN_ABSOLUTE_TOLERANCE)
    if name == "difference":
        tolerance += math.sqrt(values.size)  # each value may round up or down to an integer
    return KnownOutput(sums=[float(f"{total:.7g}") for total in sums], tolerance=float(f"{tolerance:.3g}"))


class _TensorEntry(TypedDict):
    """The entry of one tensor in `index.json`. Only a device file's outputs have a tolerance."""

    file: str
    shape: list[int]
    relative_tolerance: NotRequired[float]


def write_test_vector(bundle_directory: Path, device: Device, process: ProcessFn) -> None:
    """Write a synthetic image, public entropy and the bundle's outputs for them, as raw float32."""
    manifest = device.manifest
    image = make_synthetic_images(1, manifest.image_shape)
    trace = run_files(device, process, image)
    tensors = _collect_tensors(image, trace)

    directory = bundle_directory / _DIRECTORY
    directory.mkdir()
    entries: dict[str, _TensorEntry] = {}
    for name, tensor in tensors.items():
        file_name = f"{name}_for_testing_only.bin" if name.startswith("entropy") else f"{name}.bin"
        (directory / file_name).write_bytes(tensor.astype("<f4").tobytes())
        entries[name] = _TensorEntry(file=file_name, shape=list(tensor.shape))
    for name, tolerance in _measure_tolerances(manifest, tensors, trace).items():
        entries[name]["relative_tolerance"] = tolerance

    index = {
        "warning": _WARNING,
        "version": manifest.version,
        "format": "float32, little-endian, row-major",
        # For apps that read only a global tolerance. Each output also has a measured one.
        "relative_tolerance": _INT8_TOLERANCE if manifest.quantize == "int8" else _MIN_RELATIVE_TOLERANCE,
        "tensors": entries,
    }
    write_json(directory / "index.json", index)


def _collect_tensors(image: np.ndarray, trace: Trace) -> Tensors:
    tensors = {"image": image}
    for index, exchange in enumerate(trace.rounds):
        for name, tensor in exchange._asdict().items():
            tensors[_format_tensor_name(name, index)] = tensor
    tensors["scores"] = trace.scores
    if trace.familiarity is not None:
        tensors["familiarity"] = trace.familiarity
    return tensors


def _format_tensor_name(name: str, stage_index: int) -> str:
    """Return a tensor's name, with `stage_index` as a suffix if the name occurs in every round."""
    if stage_index == 0 or name in ("scores", "familiarity"):
        return name
    return f"{name}_{stage_index}"


def _measure_tolerances(manifest: Manifest, tensors: Tensors, trace: Trace) -> dict[str, float]:
    """Return the relative tolerance of each tensor that a device file outputs."""
    runs = make_perturbed_runners(manifest, exact_shares=True)
    tolerances = {}
    for index, stage in enumerate(manifest.stages):
        inputs = get_stage_inputs(tensors["image"], trace.rounds[:index])
        if "entropy" in stage.inputs:
            inputs["entropy"] = trace.rounds[index].entropy
        trials = [run(stage.path, inputs) for run in runs]
        for output in stage.outputs:
            name = _format_tensor_name(output, index)
            expected = _to_comparable(manifest, output, tensors[name])
            perturbed = [_to_comparable(manifest, output, trial[output]) for trial in trials]
            errors = [compute_relative_errors(actual, expected) for actual in perturbed]
            tolerance = max(_MIN_RELATIVE_TOLERANCE, TOLERANCE_FACTOR * float(np.max(errors)))
            tolerances[name] = float(f"{tolerance:.2g}")
    return tolerances


def _to_comparable(manifest: Manifest, output: str, tensor: np.ndarray) -> np.ndarray:
    """Return `tensor`, or the values that it encodes if it holds secret shares, which wrap around."""
    return manifest.feature_encoding.to_comparable(tensor) if output == "features" else tensor
