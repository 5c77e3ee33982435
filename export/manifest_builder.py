"""Build and write the manifest of a new bundle."""

import dataclasses
from pathlib import Path

from renn_tf import costs, familiarity
from renn_tf.client import wire
from renn_tf.client.manifest import MANIFEST, FamiliaritySpec, Manifest, Shapes
from renn_tf.data.class_mapping import get_data_provenance
from renn_tf.data.provenance import get_public_provenance
from renn_tf.export.litert.device_files import DeviceFiles
from renn_tf.export.output_directory import hash_files
from renn_tf.models import SplitModel


def build_manifest(
    model: SplitModel,
    files: DeviceFiles,
    *,
    root: Path,
    name: str,
    version: int,
    quantize: str | None,
    fingerprints: list[str],
    detector: familiarity.Familiarity | None,
) -> Manifest:
    """Return the manifest, without `known_answer` and `files`, which are added later."""
    # The manifest ships to every phone, so it includes only the provenance that reproduces the data splits.
    data_provenance = get_public_provenance(get_data_provenance(model))
    return Manifest(
        root=root,
        name=name,
        version=version,
        method=model.method,
        rounds=model.rounds,
        servers=model.servers,
        encoding=model.encoding,
        guarantee=model.guarantee(),
        protection=model.protection(),
        d=model.d,
        counterparts=model.counterparts,
        shapes=_build_shapes(model, files.round_shapes),
        round_shapes=files.round_shapes,
        fingerprints=fingerprints,
        image_fit=model.image_fit,
        familiarity=build_familiarity_spec(detector, files),
        class_names=model.class_names,
        multi_label=model.multi_label,
        output_kind=model.output_kind,
        feature_shape=list(model.feature_shape) if model.rounds else [],
        entropy_layout=files.entropy_layout,
        quantize=quantize,
        costs=dataclasses.asdict(costs.measure(model)),
        signatures=_build_signatures(model.rounds),
        metadata={"data": data_provenance},
    )


def build_familiarity_spec(
    detector: familiarity.Familiarity | None, files: DeviceFiles
) -> FamiliaritySpec | None:
    """Return the manifest's `familiarity` entry, or None if the bundle has no OOD detector."""
    if detector is None or files.familiarity_file is None:
        return None
    return FamiliaritySpec(file=files.familiarity_file, limit=detector.limit, kept=detector.kept)


def write_manifest_with_hashes(manifest: Manifest) -> Manifest:
    """Save and return `manifest`, with the hashes of the files that are currently under its root."""
    hashes = hash_files(manifest.root)
    hashes.pop(MANIFEST, None)
    manifest = dataclasses.replace(manifest, files=hashes)
    manifest.save()
    return manifest


def _build_shapes(model: SplitModel, round_shapes: list[Shapes]) -> Shapes:
    """Return the shapes of the image and the scores, with those of the first request and the last reply."""
    shapes = {"image": [1, *model.image_shape]}
    if round_shapes:
        shapes.update(round_shapes[0])
        shapes["processed"] = round_shapes[-1]["processed"]
    shapes["scores"] = [1, model.num_classes]
    return shapes


def _build_signatures(rounds: int) -> dict[str, dict[str, str]]:
    signatures = {}
    for index in range(rounds):
        signatures[wire.get_signature_name(index, numeric=True)] = {"input": "features", "output": "features"}
        signatures[wire.get_signature_name(index)] = {"input": wire.INPUT, "output": wire.OUTPUT}
    return signatures
