"""Measure the size savings and accuracy cost of quantization, pruning and the wire payloads.

Every accuracy is measured on exported files, with the same test images, keys and counterparts. Completed
variants are stored in the result file, so an interrupted run resumes. The tables go to compression.md.
"""

import base64
import hashlib
import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated
from unittest import mock

import keras
import numpy as np
import typer

from benchmarks import pages
from renn_tf import data, export, zoo
from renn_tf._utils.files import write_json, write_text
from renn_tf.audit.attacks.lattice import find_lattice_axes
from renn_tf.client import wire
from renn_tf.client.codec import Codec
from renn_tf.client.device import Device
from renn_tf.client.local_processor import LocalProcessor
from renn_tf.experiments import machine
from renn_tf.export import compression
from renn_tf.export.litert import device_files
from renn_tf.export.reference import BATCH_SIZE, make_seeded_entropy
from renn_tf.models import SplitModel
from renn_tf.scoring import accuracy

RESULT = pages.RESULTS / "compression.json"
LATTICE_REQUESTS = 200

# Maps a start index and a count to features and keys.
type Encode = Callable[[int, int], tuple[np.ndarray, np.ndarray]]

app = pages.create_app(__doc__)


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The fine-tuning and export settings of a model, and the payloads that it is evaluated with."""

    quantize: str | None = None
    calibrate: bool = True
    dither: float = device_files.DITHER_STEPS
    sparsity: float | None = None
    quantize_aware: bool = False
    payloads: tuple[str, ...] = ("float32",)


VARIANTS = {
    "float32": Variant(payloads=tuple(wire.PAYLOADS)),
    "float16": Variant(quantize="float16"),
    "int8": Variant(quantize="int8"),
    "int8, not dithered": Variant(quantize="int8", dither=0.0),
    "int8, weights only": Variant(quantize="int8", calibrate=False),
    "quantisation-aware, int8": Variant(quantize="int8", quantize_aware=True),
    "50% sparse, float32": Variant(sparsity=0.5),
}


def measure_variant(model: SplitModel, dataset: data.Data, variant: Variant) -> dict[str, object]:
    """Export `variant`, and return its sizes, accuracy per payload and leakage to the lattice attack."""
    keras.utils.set_random_seed(0)
    if variant.sparsity or variant.quantize_aware:
        batches = dataset.train.dataset(64, shuffle=True)
        model = compression.compress(
            model, batches, sparsity=variant.sparsity, quantize_aware=variant.quantize_aware
        )
    images, labels, _ = dataset.test.arrays()
    calibration = None
    if variant.calibrate:
        # Export's accuracy check would duplicate the one below, so it gets a small test split.
        calibration = replace(dataset, test=dataset.test.sample(BATCH_SIZE))
    dither_patch = mock.patch.object(device_files, "DITHER_STEPS", variant.dither)
    with tempfile.TemporaryDirectory() as directory, dither_patch:
        report = export.save_bundle(
            model, directory, quantize=variant.quantize, data=calibration, trust_server=True
        )
        device = Device(directory)
        processor = LocalProcessor(directory)

    def encode(start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Encode test images. All variants share the entropy, and dithered ones append to it."""
        chunk = images[start : start + count]
        shared_entropy = make_seeded_entropy(len(chunk), model.entropy_size, start)
        dither_size = device.manifest.entropy_size - model.entropy_size
        dither_entropy = make_seeded_entropy(len(chunk), dither_size, len(images) + start)
        return device.encode(chunk, np.hstack([shared_entropy, dither_entropy]))

    result: dict[str, object] = {
        "weight_bytes": report.weight_bytes,
        "file_bytes": sum(size for path, size in report.sizes.items() if path.startswith("device/")),
        "zipped_bytes": report.zipped_bytes,
        "sparsity": compression.measure_sparsity(model),
        "gpu_warnings": report.gpu_warnings,
        "accuracy": _measure_accuracies(encode, device, processor, labels, variant.payloads),
    }
    if len(variant.payloads) > 1:
        features, _ = encode(0, BATCH_SIZE)
        result["request_bytes"] = _measure_request_bytes(features, device.manifest.version)
    if model.d > 1:
        result["lattice"] = _measure_lattice_leakage(*encode(0, LATTICE_REQUESTS))
    return result


def _measure_accuracies(
    encode: Encode,
    device: Device,
    processor: LocalProcessor,
    labels: np.ndarray,
    payloads: tuple[str, ...],
) -> dict[str, float]:
    scores: dict[str, list[np.ndarray]] = {payload: [] for payload in payloads}
    for start in range(0, len(labels), BATCH_SIZE):
        features, keys = encode(start, BATCH_SIZE)
        for payload, chunks in scores.items():
            codec = Codec(device.manifest, 0, payload)
            rows = codec.pack(features)
            chunks.append(device.decode(codec.read(rows, processor.exchange(rows)), keys))
    return {payload: accuracy(np.concatenate(chunks), labels) for payload, chunks in scores.items()}


def _measure_request_bytes(features: np.ndarray, version: int) -> dict[str, float]:
    """Return the mean size of a single-image request in each serialization."""

    def measure_sizes(row: np.ndarray) -> dict[str, int]:
        shortest = [[float(str(value)) for value in component] for component in row]
        sizes = {
            "JSON, json.dumps of tolist()": len(json.dumps({"instances": [row.tolist()]})),
            "JSON, fewest digits": len(json.dumps({"instances": [shortest]}, separators=(",", ":"))),
        }
        for payload in wire.PAYLOADS:
            packed = wire.pack_rows(row[None], version, payload)[0]
            body = {
                "signature_name": wire.SIGNATURE,
                "instances": [{"b64": base64.b64encode(packed).decode()}],
            }
            sizes |= {f"{payload}, REST": len(json.dumps(body)), f"{payload}, raw": len(packed)}
        return sizes

    rows = [measure_sizes(row) for row in features]
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}


def _measure_lattice_leakage(features: np.ndarray, keys: np.ndarray) -> dict[str, float]:
    """Return the phase error of the best of the lattice attack's d axes, and of d random axes."""

    def compute_phase_errors(axes: np.ndarray) -> np.ndarray:
        return np.arccos(np.abs(axes @ keys[:, :, :1]).max(axis=(1, 2)).clip(0, 1))

    attack_errors = compute_phase_errors(find_lattice_axes(features)[0])
    chance_errors = compute_phase_errors(np.roll(keys, 1, axis=0))
    return {
        "requests": len(keys),
        "median_phase_error": float(np.median(attack_errors)),
        "within_0.01_rad": float(np.mean(attack_errors < 0.01)),
        "median_by_chance": float(np.median(chance_errors)),
    }


@app.command()
def main(
    name: Annotated[str, typer.Option("--model", help="A preset or a .keras file.")] = "lenet_fashion_mnist",
    source: Annotated[str, typer.Option("--data")] = "/usr/share/datasets/fashion-mnist",
    tuning_images: Annotated[int, typer.Option(help="For one epoch of fine-tuning.")] = 30000,
    test_images: int = 10000,
    out: Annotated[
        Path, typer.Option(dir_okay=False, help="Only the default path updates the page.")
    ] = RESULT,
) -> None:
    model = zoo.load(name)
    full_dataset = data.load(source, model.image_shape)
    dataset = replace(
        full_dataset,
        train=full_dataset.train.sample(tuning_images),
        test=full_dataset.test.sample(test_images),
    )
    setting = {
        "model": Path(name).name,
        "weights_sha256": _hash_weights(model),
        "data": dataset.name,
        "tuning_images": len(dataset.train),
        "test_images": len(dataset.test),
    }
    existing = json.loads(out.read_text("utf-8")) if out.exists() else {}
    variants = existing["variants"] if existing.get("setting") == setting else {}
    hardware = machine.describe_machine()["hardware"]
    for label, variant in VARIANTS.items():
        if label not in variants:
            variants[label] = measure_variant(model, dataset, variant)
            write_json(out, {"setting": setting, "hardware": hardware, "variants": variants})
            print(f"Measured {label}.", file=sys.stderr)
    text = render_page(json.loads(out.read_text("utf-8")))
    print(text)
    if out == RESULT:
        write_text(pages.DIRECTORY / "compression.md", text)


def render_page(result: dict[str, object]) -> str:
    """Return compression.md."""
    return pages.render_template("compression.md.j2", **result)


def _hash_weights(model: SplitModel) -> str:
    digest = hashlib.sha256()
    for submodel in (model.encoder, model.processor, model.decoder):
        for weight in submodel.get_weights():
            digest.update(weight.tobytes())
    return digest.hexdigest()


if __name__ == "__main__":
    pages.run_app(app)
