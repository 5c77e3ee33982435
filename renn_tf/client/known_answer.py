"""The known-answer test: run every device file on fixed inputs, and compare with the export's results.

A runtime that computes in 16 bits, or has a faulty kernel, can send a feature without its protection.

The inputs are generated from a counter, so the manifest does not store them. For each output it stores a few
sums with pseudo-random signs. They cover every element, and differ by about as much as the outputs do. The
JavaScript and Kotlin clients port `check_runtime`. No tensor from this test may ever be sent.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from renn_tf.client.encodings import Tensors
from renn_tf.client.manifest import KNOWN_SUM_COUNT, MANIFEST, PACKER, Manifest
from renn_tf.errors import RennError

type RunFileFn = Callable[[str, Tensors], Tensors]

# A network's own layers may be undefined on the test's synthetic replies. The outputs that protect the
# image may not.
OPTIONAL_OUTPUTS = ("difference", "state", "scores", "familiarity")

_SIGN_STREAM = 0
_IMAGE_STREAM = 1
_MAX_FLOAT = np.finfo(np.float32).max


def check_runtime(manifest: Manifest, run: RunFileFn) -> None:
    """Raise `RennError` unless every output of `run(path, inputs)` matches its known answer.

    Only a manifest of format 1 or 2 can have no `known_answer`: `Manifest.load` rejects any other.
    """
    if manifest.known_answer is None:
        return
    for path, name, values in iter_test_outputs(manifest, run):
        entries = manifest.known_answer.get(path, {})
        expected = entries.get(name)
        if expected is None:
            # Export writes null for a non-finite output. It used to omit the entry.
            is_undefined = name in entries or not is_finite(values).all()
            if name in OPTIONAL_OUTPUTS and is_undefined:
                continue
            raise RennError(
                f"{manifest.root / MANIFEST} is damaged: `known_answer` has no entry for the output "
                f"`{name}` of {path}. Copy the entire bundle again, or export it again."
            )
        distance = np.linalg.norm(compute_signed_sums(values) - expected["sums"])
        if not distance <= expected["tolerance"]:  # NaN fails too
            raise RennError(
                f"This runtime computes {path} incorrectly: its {name} output is not the known answer, so "
                "nothing may be sent. Run the files on the CPU in float32, with no 16-bit option."
            )


def is_finite(values: np.ndarray) -> np.ndarray:
    """Like `np.isfinite`, but False for the maximum float32, which some runtimes return instead of NaN."""
    return np.abs(values) < _MAX_FLOAT


def iter_test_outputs(manifest: Manifest, run: RunFileFn) -> Iterator[tuple[str, str, np.ndarray]]:
    """Run the stages in order on synthetic inputs. Yield each output's file path, name and values."""
    inputs = {"image": np.floor(256 * _generate_uniform(_IMAGE_STREAM, manifest.shapes["image"]))}
    *request_stages, last_stage = manifest.stages
    for index, (stage, shapes) in enumerate(zip(request_stages, manifest.round_shapes, strict=True)):
        reply_stream = 2 * index + 3
        results = run(stage.path, {**inputs, "entropy": get_test_entropy(index, shapes["entropy"])})
        for name, values in _get_comparable_outputs(manifest, results).items():
            yield stage.path, name, values
        noise = 2 * _generate_uniform(reply_stream, shapes["processed"]) - 1
        replies = manifest.feature_encoding.make_synthetic_reply(noise)
        inputs = {"features": replies, "key": results["key"]}

    for name, values in sorted(run(last_stage.path, inputs).items()):
        yield last_stage.path, name, values
    if manifest.can_pack:
        d = manifest.d
        inputs = {
            "features": _generate_uniform(1, [d, d, manifest.feature_size]),
            "keys": _generate_uniform(2, [d, d, d]),
        }
        for name, values in sorted(run(PACKER, inputs).items()):
            yield PACKER, name, values


def get_test_entropy(index: int, shape: list[int]) -> np.ndarray:
    """Return the test's public entropy. A device step that receives it may get a synthetic reply."""
    return _generate_uniform(2 * index + 2, shape)


def compute_signed_sums(values: np.ndarray) -> np.ndarray:
    """Add or subtract element i in sum i % `KNOWN_SUM_COUNT`. In float64 this is exact for a mask."""
    flat = values.ravel()
    signed = np.where(_generate_uniform(_SIGN_STREAM, [flat.size]) < 0.5, flat, -flat)
    return np.bincount(np.arange(flat.size) % KNOWN_SUM_COUNT, weights=signed, minlength=KNOWN_SUM_COUNT)


def _get_comparable_outputs(manifest: Manifest, results: Tensors) -> Tensors:
    """Return the tensors to compare for a stage that makes a request."""
    compared = manifest.feature_encoding.get_known_answer_outputs(results)
    if "familiarity" in results:
        compared["familiarity"] = results["familiarity"]
    return compared


def _generate_uniform(stream: int, shape: list[int]) -> np.ndarray:
    """Return multiples of 2^-24 in [0, 1): MurmurHash3's finalizer of `stream` * 2^24 + index."""
    words: np.ndarray = np.arange(math.prod(shape), dtype=np.uint32) + np.uint32((stream % 256) << 24)
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * np.uint32(0xC2B2AE35)
    words = words ^ (words >> 16)
    return ((words >> 8).astype(np.float32) * np.float32(2**-24)).reshape(shape)
