"""Carry an existing bundle's quantization and OOD settings over to its next version."""

import logging

from ai_edge_litert import schema_py_generated as schema

from renn_tf import familiarity
from renn_tf._utils.hashing import compute_file_sha256
from renn_tf.client.manifest import Manifest
from renn_tf.data import Data
from renn_tf.errors import RennError
from renn_tf.export.litert import flatbuffer
from renn_tf.models import SplitModel

log = logging.getLogger(__name__)

UNQUANTIZED = "float32"


def resolve_quantize(existing: Manifest | None, quantize: str | None, data: Data | None) -> str | None:
    """Return the new version's quantization mode: `quantize`, or else that of `existing`. None is float32.

    Raises:
        RennError: The inherited mode is calibrated int8, and `data` is None.
    """
    if quantize is not None:
        return None if quantize == UNQUANTIZED else quantize
    if existing is None or existing.quantize is None:
        return None
    if existing.quantize == "int8" and data is None and _may_be_calibrated(existing):
        raise RennError(
            f"{existing.root} is int8 with calibrated activations, which require `data`. To export without "
            'it, pass `quantize="int8"` or `quantize="float32"`. Received: data=None'
        )
    log.info("Keeping the bundle's quantization mode, %s.", existing.quantize)
    return existing.quantize


def resolve_detector(
    existing: Manifest | None, model: SplitModel, data: Data | None, keep: float | None
) -> familiarity.Familiarity | None:
    """Return the new version's OOD detector, at the true positive rate `keep` or else at that of `existing`.

    Raises:
        RennError: `existing` has a detector, and the new version would have none.
    """
    detector = familiarity.resolve_export_detector(model, data, keep)
    if existing is None or existing.familiarity is None:
        return detector
    if detector is None:
        raise RennError(
            f"{existing.root} rejects out-of-distribution images, and this model has no familiarity score. "
            "Pass `data` with enough validation images to fit one, or export into a new directory."
        )
    inherited_keep = existing.familiarity.kept
    if keep is not None or inherited_keep == detector.kept or familiarity.is_capped_default(inherited_keep):
        return detector
    log.info(
        "Keeping the bundle's `keep` of %g, where the model's score has %g.", inherited_keep, detector.kept
    )
    return detector.keeping(inherited_keep)


def _may_be_calibrated(manifest: Manifest) -> bool:
    """Return True if a device file has int8 activations, or is missing or corrupt."""
    for stage in manifest.stages:
        file = manifest.root / stage.path
        if not file.is_file() or compute_file_sha256(file) != manifest.files.get(stage.path):
            return True
        model = flatbuffer.unpack(file.read_bytes())
        for tensor in model.subgraphs[0].tensors:
            if tensor.type == schema.TensorType.INT8 and not flatbuffer.is_constant(model, tensor):
                return True
    return False
