"""A bundle's `manifest.json`: what the model is, and which files belong together."""

import hashlib
import json
import math
import os
import sys
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import msgspec

from renn_tf._utils.files import write_json
from renn_tf.client.encodings import FeatureEncoding, get_encoding
from renn_tf.client.wire import NAME
from renn_tf.errors import RennError
from renn_tf.facts import STRETCH, Encoding, Guarantee, ImageFit
from renn_tf.migrations import manifests

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
MODEL = "device/model.tflite"  # the only file of a model with no round
ENCODER = "device/encoder.tflite"
DECODER = "device/decoder.tflite"
PACKER = "device/packer.tflite"

MAX_PIXELS = 4096 * 4096  # in a model's input
MAX_TENSOR_SIZE = 2**27  # elements in any other tensor, for one image
KNOWN_SUM_COUNT = 8  # for each output in the known-answer test
_MAX_MANIFEST_MIB = 16
# Required since format 3: a default would change the predictions, or disable a check.
_REQUIRED_FIELDS = ("known_answer", "familiarity", "image_fit", "multi_label", "output_kind")
_REMEDY = "Copy the entire bundle again, or export it again."

Name = Annotated[str, msgspec.Meta(pattern=rf"^{NAME.pattern}\Z")]
Count = Annotated[int, msgspec.Meta(gt=0, lt=2**53)]
Fingerprint = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}\Z")]
# A relative path with no `..` in it, which therefore stays in the bundle.
RelativePath = Annotated[str, msgspec.Meta(pattern=r"^(?!.*/\.\.(/|\Z))\w[\w./@-]*\Z")]
type Shapes = dict[str, list[Count]]


class NewerFormatError(RennError):
    """A later release wrote the bundle, which may be valid."""


class KnownOutput(TypedDict):
    """The expected sums of one output of one device file. See `renn_tf.client.known_answer`."""

    sums: Annotated[list[float], msgspec.Meta(min_length=KNOWN_SUM_COUNT, max_length=KNOWN_SUM_COUNT)]
    tolerance: Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]


# An entry is None if export found the output non-finite on the test inputs.
type KnownAnswer = dict[str, dict[str, KnownOutput | None]]


@dataclass(frozen=True)
class FamiliaritySpec:
    """The configuration of the device's out-of-distribution detector.

    Attributes:
        file: The device file that has the output `familiarity`.
        limit: The threshold. An image is in-distribution if that output is at least this.
        kept: The true positive rate on validation images that the threshold was calibrated for.
    """

    file: RelativePath
    limit: float
    kept: Annotated[float, msgspec.Meta(gt=0, le=1)]


@dataclass(frozen=True)
class DeviceStage:
    """One device file, with the signature to call and the shapes of its tensors at a batch of 1."""

    path: str
    signature: str
    inputs: Shapes
    outputs: Shapes


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The contents of `manifest.json`. `docs/formats.md` describes each field.

    Attributes:
        root: The directory that the manifest was read from. It is not stored.

    Example:
        >>> manifest = Manifest.load("bounded-bundle")
        >>> manifest.rounds, manifest.servers, manifest.encoding
        (1, 1, 'numbers')
    """

    root: Path
    name: Name
    version: Count
    method: Name
    rounds: Annotated[int, msgspec.Meta(ge=0)]
    servers: Annotated[int, msgspec.Meta(ge=0, le=2)]
    encoding: Encoding
    guarantee: Guarantee | None
    protection: str = ""
    d: Count
    counterparts: str | None = None
    shapes: Shapes
    round_shapes: list[Shapes]
    fingerprints: list[Fingerprint] | None
    image_fit: ImageFit = STRETCH
    familiarity: FamiliaritySpec | None = None
    class_names: list[str]
    multi_label: bool = False
    output_kind: Literal["probabilities", "logits", "values"] = "probabilities"
    known_answer: KnownAnswer | None = None
    feature_shape: list[Count] = field(default_factory=list)
    entropy_layout: dict[str, list[int]] = field(default_factory=dict)
    quantize: str | None = None
    costs: dict[str, int | float] = field(default_factory=dict)
    signatures: dict[str, dict[str, str]] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    files: dict[RelativePath, str] = field(default_factory=dict)

    @property
    def data_origin(self) -> dict[str, Any]:
        """The public record of the training data. It is empty if the model had none."""
        return self.metadata.get("data", {})

    @classmethod
    def load(
        cls, bundle: str | os.PathLike[str], check: Literal["device", "server"] | None = "device"
    ) -> Manifest:
        """Read a bundle's manifest, and check the SHA-256 of its "device" or "server" files, or of none.

        A client needs only the device files and a server only the server files, so the rest may be absent.
        """
        root = Path(bundle)
        document = _read_document(root)
        _check_required_fields(document, root, needs_known_answer=check == "device")
        try:
            document = manifests.migrate_manifest(document)
            manifest = msgspec.convert({**document, "root": root}, cls)
        except msgspec.ValidationError as error:
            raise RennError(f"{root / MANIFEST} is damaged: {error}. {_REMEDY}") from error
        inconsistency = _find_inconsistency(manifest)
        if inconsistency:
            raise RennError(f"{root / MANIFEST} is damaged: {inconsistency}. {_REMEDY}")
        _check_limits(manifest)
        if check is not None:
            manifest.check(check)
        return manifest

    @property
    def feature_encoding(self) -> FeatureEncoding:
        """The implementation of `encoding`."""
        return get_encoding(self.encoding)

    @property
    def image_shape(self) -> tuple[int, ...]:
        """`(H, W, C)`."""
        return tuple(self.shapes["image"][1:])

    @property
    def num_classes(self) -> int:
        """The number of scores for one image."""
        return self.shapes["scores"][1]

    @property
    def entropy_size(self) -> int:
        """k, the number of entropy values for the first request."""
        return self.round_shapes[0]["entropy"][1]

    @property
    def feature_size(self) -> int:
        """n, the size of each of the d components in the first request."""
        return self.round_shapes[0]["features"][2]

    @property
    def processed_size(self) -> int:
        """m, the size of each of the d components in the last reply."""
        return self.round_shapes[-1]["processed"][2]

    @property
    def can_pack(self) -> bool:
        """Whether d of the caller's images can share one request."""
        return PACKER in self.files

    @property
    def saved_model(self) -> Path:
        """The SavedModel directory of this version's processor."""
        return self.root / "server" / self.name / str(self.version)

    @property
    def stages(self) -> list[DeviceStage]:
        """The device files in execution order: one before each round, and one at the end."""
        stages = []
        inputs = {"image": self.shapes["image"]}
        for index, shapes in enumerate(self.round_shapes):
            stages.append(
                DeviceStage(
                    path=get_step_path(index),
                    signature="step" if index else "encode",
                    inputs={**inputs, "entropy": shapes["entropy"]},
                    outputs={"features": shapes["features"], "key": shapes["key"]},
                )
            )
            inputs = {"features": shapes["processed"], "key": shapes["key"]}
        path, signature = (DECODER, "decode") if self.rounds else (MODEL, "classify")
        stages.append(DeviceStage(path, signature, inputs=inputs, outputs={"scores": self.shapes["scores"]}))
        for stage in stages:
            if self.familiarity and stage.path == self.familiarity.file:
                stage.outputs["familiarity"] = [1, 1]
        return stages

    def read(self, path: str) -> bytes:
        """Return the bytes of a listed file, such as `ENCODER`, after verifying its SHA-256."""
        if path not in self.files:
            raise RennError(f"{self.root / MANIFEST} does not list {path}. {_REMEDY}")
        file = self.root / path
        if not file.is_file():
            raise RennError(f"{file} is missing from the bundle. {_REMEDY}")
        file_bytes = file.read_bytes()
        if hashlib.sha256(file_bytes).hexdigest() != self.files[path]:
            raise RennError(
                f"{file} is damaged or comes from another export: its SHA-256 is not the one in "
                f"{MANIFEST}. {_REMEDY}"
            )
        return file_bytes

    def check(self, target: Literal["device", "server"]) -> None:
        """Raise `RennError` unless every "device" file, or every "server" file, is intact."""
        if target == "device":
            directory = "device"
            required_paths = {stage.path for stage in self.stages}
        else:
            directory = self.saved_model.relative_to(self.root).as_posix()
            required_paths = {f"{directory}/saved_model.pb"} if self.rounds else set()
        listed_paths = {path for path in self.files if path.startswith(f"{directory}/")}
        for path in sorted(required_paths | listed_paths):
            self.read(path)

    def save(self) -> None:
        """Write `manifest.json` into `root`."""
        stored = {item.name: getattr(self, item.name) for item in fields(self) if item.name != "root"}
        write_json(self.root / MANIFEST, {"format_version": FORMAT_VERSION, **msgspec.to_builtins(stored)})


def get_step_path(round_index: int) -> str:
    """Return the path of the device file that makes a round's request."""
    return f"device/step_{round_index}.tflite" if round_index else ENCODER


def _read_document(root: Path) -> dict[str, object]:
    path = root / MANIFEST
    if not root.exists():
        raise RennError(f"There is no bundle at {root}. Create one with `renn export`.")
    if not path.is_file():
        raise RennError(
            f"{root} is not a bundle: a bundle is the directory with {MANIFEST} that `renn export` writes."
        )
    if path.stat().st_size > _MAX_MANIFEST_MIB * 2**20:
        raise RennError(f"{path} is not a bundle's manifest: it is larger than {_MAX_MANIFEST_MIB} MiB.")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise RennError(f"{path} is damaged: it is not valid JSON. {_REMEDY}") from error
    if not isinstance(document, dict) or type(document.get("format_version")) is not int:
        raise RennError(f"{path} is not a bundle's manifest: it has no format_version.")
    if not 1 <= document["format_version"] <= FORMAT_VERSION:
        error_class = NewerFormatError if document["format_version"] > FORMAT_VERSION else RennError
        raise error_class(
            f"{path} has format_version {document['format_version']}, and this release reads 1 to "
            f"{FORMAT_VERSION}. Upgrade renn-tf, or export the model again into a new directory."
        )
    return document


def _check_required_fields(document: dict[str, object], root: Path, needs_known_answer: bool) -> None:
    if document["format_version"] in manifests.LEGACY_FORMATS:
        return
    for name in _REQUIRED_FIELDS:
        if name not in document:
            raise RennError(f"{root / MANIFEST} is damaged: the field `{name}` is missing. {_REMEDY}")
    if needs_known_answer and document["known_answer"] is None:
        raise RennError(f"{root / MANIFEST} is damaged: the field `known_answer` is null. {_REMEDY}")


def _find_inconsistency(manifest: Manifest) -> str | None:
    """Return a description of the first inconsistency between fields, or None."""
    if not _has_ranks(manifest.shapes, image=4, scores=2):
        return "its shapes lack the image or the scores"
    if len(manifest.class_names) != manifest.num_classes:
        return "its shapes and class names disagree"
    if len(manifest.round_shapes) != manifest.rounds or bool(manifest.rounds) != bool(manifest.servers):
        return "its rounds, servers and shapes disagree"
    if manifest.fingerprints is not None and len(manifest.fingerprints) != manifest.rounds:
        return "its rounds and fingerprints disagree"
    if not manifest.feature_encoding.supports_servers(manifest.servers, manifest.d):
        return "its encoding and servers disagree"
    if not all(_is_valid_round(manifest, shapes) for shapes in manifest.round_shapes):
        return "its d, servers and shapes disagree"
    if manifest.familiarity and not any("familiarity" in stage.outputs for stage in manifest.stages):
        return "its familiarity names a file that the device does not run"
    if not isinstance(manifest.metadata.get("data", {}), dict):
        return "its metadata.data is not an object"
    return None


def _has_ranks(shapes: Shapes, **ranks: int) -> bool:
    return all(len(shapes.get(name, [])) == rank for name, rank in ranks.items())


def _is_valid_round(manifest: Manifest, shapes: Shapes) -> bool:
    d = manifest.d
    if not _has_ranks(shapes, entropy=2, features=3, processed=3) or not shapes.get("key"):
        return False
    if shapes["features"][1] != d or shapes["processed"][1] != d or d % manifest.servers:
        return False
    if not manifest.feature_encoding.is_rotated:
        return True
    return shapes["key"][1:] == [d, d] and math.prod(manifest.feature_shape) == manifest.feature_size


def _check_limits(manifest: Manifest) -> None:
    sizes = [math.prod(manifest.feature_shape)]
    for shapes in (manifest.shapes, *manifest.round_shapes):
        sizes += [math.prod(shape) for shape in shapes.values()]
    height, width, _ = manifest.image_shape
    if height * width > MAX_PIXELS or max(sizes) > MAX_TENSOR_SIZE:
        raise RennError(
            f"{manifest.root / MANIFEST} exceeds the limits of {MAX_PIXELS:,} pixels in an image and "
            f"{MAX_TENSOR_SIZE:,} elements in a tensor. {_REMEDY}"
        )
