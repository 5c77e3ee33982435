"""Load a pretrained network from a `keras.applications` name, a hub model or a file."""

import os
from collections.abc import Sequence
from pathlib import Path

import keras

from renn_tf.conversion.keras_hub import get_image_fit
from renn_tf.conversion.source import check_channels_last, parse_image_size
from renn_tf.errors import RennError, make_unknown_name_error
from renn_tf.zoo.backbones import applications, hub
from renn_tf.zoo.backbones.hub_files import is_hub_model
from renn_tf.zoo.loading import load_model_file

_APPLICATIONS = {name.lower(): name for name in applications.CONSTRUCTORS}


def load(
    source: str | os.PathLike[str],
    image_size: int | Sequence[int] | None = None,
    *,
    top: bool = True,
    weights: str | None = "imagenet",
    multi_label: bool | None = None,
    output_kind: str | None = None,
) -> keras.Model:
    """Return a pretrained network. A network that is loaded by name takes RGB pixels in 0..255.

    A hub model, or a model from a file, has the attribute `image_fit`, which specifies how its images are
    resized.

    Args:
        source: `hf://OWNER/NAME` or a directory with such a model's files, a `keras.applications` name, or a
            `.keras` or `.h5` file.
        image_size: An integer, or (height, width). A file keeps its own size, and so does a network of
            `keras.applications` with its `top`: pass the size to `convert` for those.
        top: For `keras.applications`, whether to keep the ImageNet classifier.
        weights: For `keras.applications`, "imagenet", a file of weights, or None for random ones.
        multi_label, output_kind: As for `convert`. A timm or transformers model is saved without its output
            activation, and these select it. Any other model keeps its own activation.

    Example:
        >>> backbones.load("MobileNet", 64, top=False, weights=None).input_shape
        (None, 64, 64, 3)
    """
    check_channels_last()
    name = os.fspath(source)
    size = parse_image_size(image_size)
    if name.lower() in _APPLICATIONS:
        return applications.load(_APPLICATIONS[name.lower()], None if top else size, top, weights)
    if not is_source(name):
        raise make_unknown_name_error("network", name, applications.CONSTRUCTORS)
    if weights != "imagenet":
        raise RennError(
            f"`weights` applies only to a keras.applications name, and {name!r} has its own weights. Load "
            "other weights into it in Python, and save that model."
        )
    if is_hub_model(name):
        return hub.load(name, size, multi_label, output_kind)
    model = load_model_file(Path(name))
    model.image_fit = get_image_fit(model)
    return model


def has_builtin_preprocessing(source: str) -> bool:
    """Return True for a hub model or a `keras.applications` name, which `load` returns with preprocessing."""
    return is_hub_model(source) or source.lower() in _APPLICATIONS


def is_source(name: str) -> bool:
    """Return True if `name` is a hub model or a `keras.applications` name, or looks like a path."""
    path = Path(name)
    return has_builtin_preprocessing(name) or bool(path.suffix) or len(path.parts) > 1 or path.exists()
