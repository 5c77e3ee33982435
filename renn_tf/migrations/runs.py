"""Migrate the settings of a run directory to the current format. Its checkpoint's weights need no change.

Format 1 is that of release 0.1, and has no "format". Format 2 adds how images are resized, and whether
a previous release started the run. Format 3 adds `cutout` and two options of `extra_layers`.

The checksum of the model's config is comparable only within one format, so a migration removes it.
"""

import copy
from collections.abc import Mapping
from typing import Any

from renn_tf.errors import RennError
from renn_tf.migrations.models import migrate_options

FORMAT_VERSION = 3

# The values that format 1 implies by omission. Any other missing setting is unknown, and not compared.
_FORMAT_1_DEFAULTS: dict[str, dict[str, object]] = {
    "data": {},
    "model": {
        "architecture": None,
        "source": None,
        "image_fit": {"crop": None, "interpolation": "bilinear"},
    },
    "recipe": {"distillation": 0.5, "temperature": 2.0, "cache_features": False, "bfloat16": False},
    "run": {"teacher": False, "frozen_weights": None},
}
# Options whose default has changed, each with its legacy default and its current default.
_CHANGED_DEFAULTS = {"critic_weight": (0.1, 0.01)}


def migrate_run_settings(stored_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the JSON of a run's settings in the current format."""
    version = stored_settings.get("format", 1)
    if version > FORMAT_VERSION:
        raise RennError(f"This run has format version {version}. Upgrade renn-tf to resume it.")
    if version == FORMAT_VERSION:
        return dict(stored_settings)

    settings = copy.deepcopy(dict(stored_settings))
    if version == 1:
        settings = {name: defaults | settings[name] for name, defaults in _FORMAT_1_DEFAULTS.items()}
        settings["earlier_release"] = True
    settings["recipe"].setdefault("cutout", 0.0)
    model = settings["model"]
    del model["checksum"]
    if "options" in model:
        model["options"] = migrate_options(model["method"], model["options"])
    return {**settings, "format": FORMAT_VERSION}


def get_legacy_defaults(
    stored_options: Mapping[str, object], requested_options: Mapping[str, object]
) -> dict[str, object]:
    """Return the options that are stored at their legacy default and requested at their current default."""
    return {
        name: legacy_default
        for name, (legacy_default, current_default) in _CHANGED_DEFAULTS.items()
        if stored_options.get(name) == legacy_default and requested_options.get(name) == current_default
    }
