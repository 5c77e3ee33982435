"""Detect the type of a model source without importing TensorFlow."""

import importlib.util
import json
import zipfile
from pathlib import Path

PRETRAINED_SOURCE_TYPES = "a .keras or .h5 file, a keras.applications name, or hf://timm/resnet18.a1_in1k"

_MAX_CONFIG_BYTES = 2**26


def is_split_source(source: str) -> bool:
    """Return True if `source` names a preset, or a file that contains a split model."""
    if _is_preset(source):
        return True
    try:
        with zipfile.ZipFile(source) as archive, archive.open("config.json") as member:
            config = json.loads(member.read(_MAX_CONFIG_BYTES))["config"]
        return "format_version" in config and "method" in config
    except OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile:
        return False


def _is_preset(source: str) -> bool:
    zoo_spec = importlib.util.find_spec("renn_tf.zoo")  # importing the package would import TensorFlow
    assert zoo_spec is not None and zoo_spec.origin is not None
    card_paths = Path(zoo_spec.origin).with_name("trained").glob("*.json")
    return any(path.stem == source for path in card_paths)
