"""Migrate a legacy manifest to the current format as it is read. This module must not import Keras.

Formats 1 and 2 have fewer fields. The missing values follow from what those releases could export.
"""

import msgspec

from renn_tf import facts

LEGACY_FORMATS = (1, 2)
_ROUND_TENSORS = ("entropy", "features", "key", "processed")


class _LegacyGuarantee(msgspec.Struct):
    bits: float
    code_size: int = 0
    power: float = 0.0


class _LegacyManifest(msgspec.Struct):
    """The fields that the migration reads. Format 1 implies one round and one server."""

    shapes: dict[str, list[int]]
    rounds: int = 1
    servers: int = 1
    round_shapes: list[dict[str, list[int]]] | None = None
    guarantee: _LegacyGuarantee | None = None


def migrate_manifest(document: dict[str, object]) -> dict[str, object]:
    """Return a manifest's JSON in format 3, or raise `msgspec.ValidationError` if it is damaged."""
    if document["format_version"] not in LEGACY_FORMATS:
        return document
    legacy = msgspec.convert(document, _LegacyManifest)
    # In these formats, only secret sharing had a second server.
    encoding: facts.Encoding = "shares" if legacy.servers > 1 else "numbers"
    single_round = {name: legacy.shapes.get(name, []) for name in _ROUND_TENSORS}
    return {
        **document,
        "format_version": 3,
        "rounds": legacy.rounds,
        "servers": legacy.servers,
        "encoding": encoding,
        "guarantee": _migrate_guarantee(legacy.guarantee, encoding),
        "round_shapes": legacy.round_shapes or [single_round],
        "fingerprints": None,  # their servers send no receipt
    }


def _migrate_guarantee(legacy: _LegacyGuarantee | None, encoding: facts.Encoding) -> facts.Guarantee | None:
    if legacy is None:
        return None
    if encoding == "shares":
        return facts.make_secret_sharing_guarantee()
    return facts.make_noisy_channel_guarantee(legacy.bits, legacy.code_size, legacy.power)
