"""Training recipes and tuned method options. The values are in `recipes.json`."""

import json
import string
from dataclasses import fields
from pathlib import Path
from typing import Any

from renn_tf import methods
from renn_tf.errors import make_unknown_name_error
from renn_tf.methods.encoder_blocks import scale_channels
from renn_tf.training import Recipe
from renn_tf.zoo.builder import check_width


def for_model(architecture: str, method: str = "renn", **overrides: Any) -> Recipe:
    """Return the training recipe for `architecture`, which is "transfer" for a pretrained network.

    In increasing precedence: the defaults, the architecture's settings, the method's settings, and the
    `overrides` that are not None.

    Example:
        >>> recipes.for_model("resnet20", "renn", epochs=5).batch_size
        128
    """
    recipe_table = _load_recipes()
    field_names = [field.name for field in fields(Recipe)]
    for name in overrides:
        if name not in field_names:
            raise make_unknown_name_error("recipe setting", name, field_names)
    settings = dict(recipe_table["default"])
    settings.update(recipe_table["architectures"].get(architecture, {}))
    settings.update(methods.get(method).recipe(architecture))
    settings.update({name: value for name, value in overrides.items() if value is not None})
    return Recipe(**settings)


def model_options(architecture: str, method: str = "renn", **overrides: Any) -> dict[str, Any]:
    """Return the `zoo.build` options that bring `renn` closest to the accuracy of its plain baseline.

    They apply to the paper's cut, and other methods have none. `overrides` take precedence, and are included
    in the result. `renn train` builds an architecture with these options.

    Example:
        >>> options = recipes.model_options("resnet20", width=0.25, d=2)
        >>> zoo.build("resnet20", (32, 32, 3), 10, **options).metadata["options"]["block_width"]
        12
    """
    family = architecture.rstrip(string.digits)  # every depth of ResNet has the same options
    tuned_options = _load_recipes().get(method, {}).get(family)
    if tuned_options is None or overrides.get("cut", "paper") != "paper":
        return overrides
    width = overrides.get("width", 1.0)
    check_width(width)
    return {**tuned_options, "block_width": scale_channels(tuned_options["block_width"], width), **overrides}


def _load_recipes() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("recipes.json").read_text(encoding="utf-8"))
