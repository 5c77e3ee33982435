"""Migrate the config of a stored model to the current format.

Format 1 is that of release 0.1. Format 2 adds `image_fit`, the OOD detector and the training state, and lists
exactly the options of its method. Format 3 moves the library's records from `metadata` to `provenance`.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from renn_tf._utils.types import Config
from renn_tf.errors import RennError
from renn_tf.facts import OutputKind
from renn_tf.probabilities import is_probability_matrix

if TYPE_CHECKING:
    import keras

FORMAT_VERSION = 3

# The entries that formats 1 and 2 recorded in `metadata`. A value of another type is the user's own.
_PROVENANCE_TYPES: dict[str, type | tuple[type, ...]] = {
    "options": dict,
    "changes": list,
    "whole": dict,
    "cuts": list,
    "cut": str,
    "architecture": str,
    "width": (int, float),
    "source": dict,
    "data": dict,
    "compression": dict,
}

# The values of the options that a stored model of each method may omit.
_OMITTED_OPTION_DEFAULTS: dict[str, dict[str, object]] = {
    "renn": {"block_stride": 1, "block_skip": False, "channels": None},
    "extra_layers": {"block_stride": 1, "block_skip": False},
}
# Format 1 listed d = 1 for these, though they have no such option.
_METHODS_WITHOUT_D = ("masked", "plain", "noisy", "extra_layers")
# A layer of the block that a conversion added to the encoder, for a feature map, a vector and a code.
_ADDED_LAYER_NAMES = ("signed_in_norm", "signed_in_dense", "code_hidden")
_ZERO_INITIALIZED_WEIGHT_NAMES = ("bias", "beta")


def migrate_model_config(stored_config: Config) -> Config:
    """Return a split model's config in the current format, without its "format_version"."""
    config = dict(stored_config)
    version = config.pop("format_version")
    if version > FORMAT_VERSION:
        raise RennError(f"This model has format version {version}. Upgrade renn-tf to open it.")
    if version == 1:
        config.setdefault("output_kind", "probabilities")
        config["image_fit"] = {"crop": None, "interpolation": "bilinear"}
        config["first_weights"] = None
        config.setdefault("familiarity", None)
    metadata = config["metadata"]
    if version < 3 and isinstance(metadata.get("options"), dict):
        options = migrate_options(config["method"], metadata["options"])
        config["metadata"] = {**metadata, "options": options}
    config["provenance"] = get_provenance(config)
    for submodel_name in ("extractor", "processor", "head"):
        _clear_rms_scaling(config[submodel_name])
    return config


def get_provenance(config: Config) -> dict[str, Any]:
    """Return the fields of the `Provenance` in a model's config of any format."""
    if "provenance" in config:
        return config["provenance"]
    return {
        name: value
        for name, value in config["metadata"].items()
        if isinstance(value, _PROVENANCE_TYPES.get(name, ()))
    }


def _clear_rms_scaling(config: object) -> None:
    """Give each equivariant layer norm in a serialized model the arguments that match its actual computation.

    Earlier releases accepted `rms_scaling=True`, whose only effect was to create `gamma`.
    """
    if isinstance(config, dict):
        if config.get("registered_name") == "renn_tf>LayerNormalization" and config["config"].get(
            "rms_scaling"
        ):
            config["config"].update(rms_scaling=False, scale=True)
        config = list(config.values())
    if isinstance(config, list):
        for value in config:
            _clear_rms_scaling(value)


def migrate_options(method: str, stored_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `stored_options` with the keys that `method` has now. No value changes."""
    options = dict(stored_options)
    for name, value in _OMITTED_OPTION_DEFAULTS.get(method, {}).items():
        options.setdefault(name, value)
    if method in _METHODS_WITHOUT_D:
        options.pop("d", None)
    return options


def find_training_indicator_weights(
    stored_config: Config, submodels: Sequence[keras.Model]
) -> list[keras.Variable]:
    """Return the weights that show whether a format 1 model has been trained. Later formats record that.

    They are the offsets of its new layers, which are initialized to zero and which any training changes. A
    conversion that added no such layer has none, and counts as trained.

    Args:
        stored_config: The config before migration.
        submodels: The learnable submodels that were built from that config.
    """
    if stored_config["format_version"] != 1:
        return []
    metadata = stored_config["metadata"]
    is_converted = "options" in metadata and "architecture" not in metadata
    layers = [layer for submodel in submodels for layer in submodel.layers]
    if is_converted:
        layers = [layer for layer in layers if layer.name in _ADDED_LAYER_NAMES]
    return [
        weight
        for layer in layers
        for weight in layer.weights
        if weight.name in _ZERO_INITIALIZED_WEIGHT_NAMES
    ]


def infer_output_kind(model: keras.Model) -> OutputKind:
    """Return the kind of a split model's scores, by running it on random inputs if it declares probabilities.

    Format 1 did not record the kind, so its models declare "probabilities", also after they are saved again.
    """
    import keras

    if model.output_kind != "probabilities":
        return model.output_kind

    def returns_probabilities(submodel: keras.Model, input_shape: tuple[int, ...]) -> bool:
        inputs = np.random.default_rng(0).normal(0, 10, (8, *input_shape)).astype("float32")
        scores = keras.ops.convert_to_numpy(submodel(inputs, training=False)).astype("float32")
        return is_probability_matrix(scores, model.multi_label)

    # The head alone is fast to run, and contains the softmax unless that is on the server.
    if model.rounds > 0 and returns_probabilities(model.head, model.head.input_shape[1:]):
        return "probabilities"
    if returns_probabilities(model, model.image_shape):
        return "probabilities"
    return "logits" if model.multi_label or model.num_classes > 1 else "values"
