"""The settings that identify a run, so that it resumes only with the same model, data and recipe."""

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Self, cast

import keras
import msgspec

from renn_tf.data import Data
from renn_tf.data.provenance import DataProvenance
from renn_tf.migrations import runs
from renn_tf.models import SplitModel
from renn_tf.training.recipe import Recipe

type Section = dict[str, object]

_CHECKSUM_DESCRIPTIONS = {
    "checksum": "contents",
    "all_images": "contents",
    "frozen_weights": "frozen weights",
}
_DERIVED_PROVENANCE_KEYS = ("changes", "data", "whole")  # these follow from the other keys


@dataclass(frozen=True)
class Settings:
    """The JSON values that identify a run.

    Attributes:
        earlier_release: Whether release 0.1 started the run, which then resumes with the defaults of 0.1.
    """

    data: Section
    model: Section
    recipe: Section
    run: Section
    earlier_release: bool = False

    @classmethod
    def from_json(cls, stored: Mapping[str, object]) -> Self:
        """Parse the output of `to_json`, in any released format."""
        return msgspec.convert(runs.migrate_run_settings(stored), cls)

    def to_json(self) -> dict[str, object]:
        return {"format": runs.FORMAT_VERSION, **asdict(self)}

    @property
    def origin(self) -> DataProvenance:
        """The provenance of the data splits."""
        return cast(
            DataProvenance,
            {name: self.data[name] for name in DataProvenance.__annotations__ if name in self.data},
        )

    @property
    def options(self) -> Section:
        """The method's recorded options."""
        return cast(Section, self.model.get("options", {}))

    @property
    def cuts(self) -> list[str] | None:
        """The layers after which a pretrained network was cut."""
        return cast(list[str] | None, self.model.get("cuts"))

    def find_difference(self, requested: Settings, finished_epochs: int) -> str | None:
        """Describe the first setting that prevents resuming with `requested`, or return None."""
        # `epochs` may change to any value that is at least `finished_epochs`.
        recipe = dict(requested.recipe)
        if cast(int, recipe["epochs"]) >= finished_epochs:
            del recipe["epochs"]
        model = {name: value for name, value in requested.model.items() if name != "options"}
        # Only the first difference is reported, so the method is compared before its options.
        return (
            _find_section_difference("data", self.data, requested.data)
            or _find_section_difference("model", self.model, {"method": model["method"]})
            or _find_section_difference("option", self.options, requested.options)
            or _find_section_difference("model", self.model, model)
            or _find_section_difference("recipe", self.recipe, recipe)
            or _find_section_difference("run", self.run, requested.run)
        )


def _find_section_difference(section_name: str, recorded: Section, requested: Section) -> str | None:
    for name, value in requested.items():
        if recorded.get(name, value) == value:  # legacy formats omit some settings
            continue
        if name in _CHECKSUM_DESCRIPTIONS:
            return f"different {section_name} {_CHECKSUM_DESCRIPTIONS[name]}"
        return f"{section_name} {name} {recorded[name]!r}"
    return None


def make_settings(model: SplitModel, data: Data, recipe: Recipe, run: Section) -> Settings:
    """Return the settings of a run. The checksums cover everything that has no field of its own."""
    origin = data.origin()
    if origin.pop("split_hashes", None):
        origin["omits_split_hashes"] = True
    data_section = {
        **origin,
        "image_shape": data.image_shape,
        "classes": data.num_classes,
        "training_images": len(data.train),
        # Computed over the files, because decoded pixels can change with this package or with Pillow.
        "all_images": data.train.checksum(),
    }
    model_section = {
        "method": model.method,
        "d": model.d,
        **{
            name: value
            for name, value in model.provenance.to_config().items()
            if name not in _DERIVED_PROVENANCE_KEYS
        },
        "image_fit": asdict(model.image_fit),
        "checksum": _compute_config_checksum(model),
    }
    return Settings(
        data=_to_json_values(data_section),
        model=_to_json_values(model_section),
        recipe=_to_json_values(asdict(recipe)),
        run=_to_json_values(run),
    )


def _to_json_values(section: Mapping[str, object]) -> Section:
    """Convert tuples to lists, so that the values equal those that are read from a file."""
    return json.loads(json.dumps(section))


def _compute_config_checksum(model: SplitModel) -> int:
    serialized = keras.saving.serialize_keras_object(model)
    del serialized["config"]["first_weights"]  # random weights may differ between machines
    del serialized["config"]["metadata"]  # belongs to the user
    serialized["config"]["provenance"].pop("data", None)  # compared in `Settings.data`
    config = json.dumps(serialized, sort_keys=True)
    # Keras numbers layers and shared objects per process, so equal models differ in those numbers.
    # A class is identified by its name, so moving it to another module does not change the checksum.
    config = re.sub(r'_\d+|, "shared_object_id": \d+|"module": "[^"]*"', "", config)
    return zlib.crc32(config.encode())
