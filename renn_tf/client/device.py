"""Run a bundle's device files with LiteRT, as a phone does. This module does not import TensorFlow."""

import os
import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import ArrayLike

from renn_tf.client import known_answer
from renn_tf.client.encodings import Tensors
from renn_tf.client.errors import ServerError, format_indices
from renn_tf.client.manifest import MANIFEST, PACKER, DeviceStage, Manifest, Shapes
from renn_tf.client.process_local import ProcessLocal
from renn_tf.entropy import draw_entropy
from renn_tf.errors import RennError

# The server side of a round: maps features (batch, d, n) and the round index to replies (batch, d, m).
type ProcessFn = Callable[[np.ndarray, int], np.ndarray]

_INPUT_NAMES = {"image": "images", "features": "processed features", "key": "keys"}


class DeviceOutputs(NamedTuple):
    """The device's final outputs: `scores` `(batch, classes)`, and `familiarity` `(batch,)` or None."""

    scores: np.ndarray
    familiarity: np.ndarray | None


class DeviceFile:
    """One LiteRT file, validated against the manifest. A lock guards the interpreter's buffers."""

    def __init__(self, manifest: Manifest, stage: DeviceStage) -> None:
        self.stage = stage
        self._path = manifest.root / stage.path
        self._lock = ProcessLocal(threading.Lock)
        model_bytes = manifest.read(stage.path)
        try:
            interpreter = Interpreter(model_content=model_bytes)
            interpreter.allocate_tensors()
            self._runner = interpreter.get_signature_runner(stage.signature)
        except (ValueError, RuntimeError) as error:
            raise RennError(
                f"{self._path} is not a LiteRT file with the signature {stage.signature}: {error}"
            ) from error
        self._check_shapes(self._runner.get_input_details(), stage.inputs)
        self._check_shapes(self._runner.get_output_details(), stage.outputs)

    def run_once(self, inputs: Tensors) -> Tensors:
        """Run the file on inputs of exactly the stage's shapes."""
        with self._lock.get():
            return self._runner(**inputs)

    def run_batch(self, inputs: Tensors) -> Tensors:
        """Run the file once for each slice of the batch, because its batch size is fixed."""
        name, shape = next(iter(self.stage.inputs.items()))
        rows_per_call = shape[0]
        call_count = len(inputs[name]) // rows_per_call
        if call_count == 1:
            return self.run_once(inputs)
        results = {
            name: np.empty((call_count, *shape[1:]), np.float32) for name, shape in self.stage.outputs.items()
        }
        for call_index in range(call_count):
            rows = slice(call_index * rows_per_call, (call_index + 1) * rows_per_call)
            outputs = self.run_once({name: value[rows] for name, value in inputs.items()})
            for name, result in results.items():
                result[call_index] = outputs[name][0]
        return results

    def _check_shapes(self, details: dict[str, dict[str, np.ndarray]], expected: Shapes) -> None:
        actual = {name: detail["shape"].tolist() for name, detail in details.items()}
        if actual != expected:
            raise RennError(
                f"{self._path} does not match {MANIFEST}: it has {actual} instead of {expected}. "
                "Export the bundle again."
            )


class Device:
    """Runs a bundle's device files. It needs `manifest.json` and `device/`, and is thread-safe.

    Send only the features. Whoever has a key, or the entropy that generated it, can undo the protection.

    Example:
        >>> device = Device("bounded-bundle")
        >>> features, keys = device.encode(np.zeros((2, *device.manifest.image_shape)))
        >>> len(features), len(keys)
        (2, 2)
    """

    def __init__(self, bundle: str | os.PathLike[str]) -> None:
        self.manifest = Manifest.load(bundle)
        self._stages = self.manifest.stages
        packers = [_make_packer_stage(self.manifest)] if self.manifest.can_pack else []
        self._files = {stage.path: DeviceFile(self.manifest, stage) for stage in (*self._stages, *packers)}
        known_answer.check_runtime(self.manifest, lambda path, inputs: self._files[path].run_once(inputs))

    def run(self, images: ArrayLike, process: ProcessFn) -> DeviceOutputs:
        """Run every stage on images `(batch, H, W, C)` in 0..255, and call `process` for each round."""
        return self.finish(self.run_stage(0, {"image": images}), process)

    def finish(self, outputs: Tensors, process: ProcessFn) -> DeviceOutputs:
        """Run the remaining rounds and stages, from the outputs of the first stage."""
        familiarity = outputs.get("familiarity")
        for index in range(self.manifest.rounds):
            processed = process(outputs["features"], index)
            outputs = self.run_stage(index + 1, {"features": processed, "key": outputs["key"]})
            familiarity = outputs.get("familiarity", familiarity)
        return DeviceOutputs(outputs["scores"], None if familiarity is None else familiarity.ravel())

    def run_stage(
        self, index: int, inputs: Mapping[str, ArrayLike], entropy: ArrayLike | None = None
    ) -> Tensors:
        """Run one of `manifest.stages` on a batch, and return all of its outputs by name.

        Omit `entropy`, so that each row gets fresh entropy. Pass `(batch, k)` only in tests.
        """
        stage = self._stages[index]
        encoding = self.manifest.feature_encoding
        tensors: Tensors = {}
        row_count = None
        for name, value in inputs.items():
            tensors[name] = _to_batch(_INPUT_NAMES[name], value, stage.inputs[name], row_count)
            row_count = len(tensors[name])
            if encoding.rejects_non_finite_inputs and (indices := _find_non_finite_rows(tensors[name])):
                raise RennError(
                    f"Received {_INPUT_NAMES[name]} with NaN or infinite values at indices "
                    f"{format_indices(indices)}."
                )
        if "entropy" in stage.inputs:
            tensors["entropy"] = _get_entropy(entropy, stage.inputs["entropy"], row_count or 0)

        outputs = self._files[stage.path].run_batch(tensors)
        if "features" in outputs and (indices := _find_non_finite_rows(outputs["features"])):
            location = f" at indices {format_indices(indices)}" if len(outputs["features"]) > 1 else ""
            raise ServerError(
                f"The encoder returned NaN or infinity{location}, and nothing may be sent. This happens if "
                "the entropy is not uniform in [0, 1), under 16-bit arithmetic, or if pixel values are far "
                "outside 0..255.",
                "no_answer",
                indices=indices,
            )
        return outputs

    def encode(self, images: ArrayLike, entropy: ArrayLike | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Encode images `(batch, H, W, C)` in 0..255 as the first round's features and keys."""
        self._check_round_index(0)
        outputs = self.run_stage(0, {"image": images}, entropy)
        return outputs["features"], outputs["key"]

    def step(
        self, round: int, features: ArrayLike, keys: ArrayLike, entropy: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Compute this round's features and keys from the previous round's replies and keys."""
        if round < 1:
            raise RennError(f"This bundle has no step for round {round}. `encode` makes the first request.")
        self._check_round_index(round)
        outputs = self.run_stage(round, {"features": features, "key": keys}, entropy)
        return outputs["features"], outputs["key"]

    def decode(self, features: ArrayLike, keys: ArrayLike) -> np.ndarray:
        """Decode the last round's replies `(batch, d, m)` and keys into scores `(batch, classes)`."""
        self._check_round_index(0)
        return self.run_stage(self.manifest.rounds, {"features": features, "key": keys})["scores"]

    def encode_pack(
        self, images: ArrayLike, entropy: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Encode distinct images `(packs * d, H, W, C)` as features `(packs, d, n)` and one key per pack.

        The images of a pack are each other's counterparts. The server can recover all d of them, and only
        cannot tell which one mattered. `entropy` `(packs, k)` fixes each pack's key, for tests.
        """
        outputs = self.start_packs(images, entropy)
        return outputs["features"], outputs["key"]

    def decode_pack(self, features: ArrayLike, keys: ArrayLike) -> np.ndarray:
        """Return the scores `(packs * d, classes)` of every image passed to `encode_pack`, in order."""
        return self._decode_packs(features, keys)["scores"]

    def start_packs(self, images: ArrayLike, entropy: ArrayLike | None = None) -> Tensors:
        """Like `encode_pack`, but return all outputs by name, with one row for each pack."""
        self.require_packer()
        d = self.manifest.d
        images = _to_batch("images", images, self.manifest.shapes["image"])
        if len(images) % d:
            raise RennError(
                f"A pack has exactly d = {d} images, and {len(images)} is not a multiple of that. Send the "
                "rest individually: padding would show the server which image is real."
            )
        packs = images.reshape(-1, d, *images.shape[1:])
        if any(_has_duplicates(pack) for pack in packs):
            raise RennError("A pack has the same image twice, which hides nothing. Use distinct images.")

        # A pack takes the key of its first image.
        image_entropy = draw_entropy(len(images), self.manifest.entropy_size)
        image_entropy[::d] = _get_entropy(entropy, self._stages[0].inputs["entropy"], len(packs))
        image_outputs = self.run_stage(0, {"image": images}, image_entropy)
        outputs = self._files[PACKER].run_batch(
            {"features": image_outputs["features"], "keys": image_outputs["key"]}
        )
        if "familiarity" in image_outputs:
            outputs["familiarity"] = image_outputs["familiarity"].reshape(-1, d)
        return outputs

    def finish_packs(self, outputs: Tensors, process: ProcessFn) -> DeviceOutputs:
        """Run the round and the decoder on the outputs of `start_packs`. Return a row for each image."""
        decoder_outputs = self._decode_packs(process(outputs["features"], 0), outputs["key"])
        familiarity = decoder_outputs.get("familiarity", outputs.get("familiarity"))
        return DeviceOutputs(decoder_outputs["scores"], None if familiarity is None else familiarity.ravel())

    def require_packer(self) -> None:
        """Raise `RennError` unless this bundle can pack images."""
        if not self.manifest.can_pack:
            raise RennError(f"A {self.manifest.method!r} bundle cannot pack images. Send them individually.")

    def _decode_packs(self, features: ArrayLike, keys: ArrayLike) -> Tensors:
        self.require_packer()
        d = self.manifest.d
        decoder = self._stages[-1]
        keys = _to_batch("keys", keys, decoder.inputs["key"])
        features = _to_batch("processed features", features, decoder.inputs["features"], len(keys))
        # Column i of a key selects image i, and the decoder reads column 0.
        shifted = np.stack([np.roll(keys, -index, axis=2) for index in range(d)], axis=1)
        inputs = {"features": np.repeat(features, d, axis=0), "key": shifted.reshape(-1, d, d)}
        return self.run_stage(self.manifest.rounds, inputs)

    def _check_round_index(self, index: int) -> None:
        if index >= self.manifest.rounds:
            raise RennError(
                f"This bundle has no step for round {index}: its round count is {self.manifest.rounds}."
            )


def _find_non_finite_rows(values: np.ndarray) -> list[int]:
    is_finite = known_answer.is_finite(values).all(axis=tuple(range(1, values.ndim)))
    return np.flatnonzero(~is_finite).tolist()


def _has_duplicates(images: np.ndarray) -> bool:
    distinct_images = {image.tobytes() for image in images}
    return len(distinct_images) < len(images)


def _make_packer_stage(manifest: Manifest) -> DeviceStage:
    d, size = manifest.d, manifest.feature_size
    return DeviceStage(
        path=PACKER,
        signature="pack",
        inputs={"features": [d, d, size], "keys": [d, d, d]},
        outputs={"features": [1, d, size], "key": [1, d, d]},
    )


def _get_entropy(entropy: ArrayLike | None, shape: list[int], row_count: int) -> np.ndarray:
    if entropy is None:
        return draw_entropy(row_count, shape[1])
    values = _to_batch("entropy", entropy, shape, row_count)
    if not ((values >= 0) & (values <= 1)).all():
        raise RennError("`entropy` must be uniform in [0, 1). Omit it to draw fresh entropy.")
    return values


def _to_batch(
    description: str, value: ArrayLike, shape: list[int], row_count: int | None = None
) -> np.ndarray:
    """Return `value` as contiguous float32 of shape `(row_count, *shape[1:])`. None allows any batch."""
    row_shape = tuple(shape[1:])

    def format_expected_shape() -> str:
        sizes = ("batch" if row_count is None else row_count, *row_shape)
        return f"({', '.join(map(str, sizes))})"

    try:
        with np.errstate(over="ignore"):
            array = np.ascontiguousarray(value, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise RennError(
            f"This bundle takes {description} as a numeric array of shape {format_expected_shape()}."
        ) from error
    if array.shape[1:] != row_shape or row_count not in (None, len(array)):
        hint = " Add a batch axis with `[None]`." if array.shape == row_shape else ""
        raise RennError(
            f"This bundle takes {description} of shape {format_expected_shape()}. Received: "
            f"shape={array.shape}.{hint}"
        )
    return array
