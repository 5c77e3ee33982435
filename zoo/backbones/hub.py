"""Load a Hugging Face hub model that timm, transformers or keras-hub saved."""

import keras
from safetensors import SafetensorError

from renn_tf.errors import RennError
from renn_tf.zoo.backbones.hub_files import read_config
from renn_tf.zoo.backbones.keras_hub import load_preset
from renn_tf.zoo.backbones.model_spec import build_from_spec
from renn_tf.zoo.backbones.timm import read_timm
from renn_tf.zoo.backbones.transformers import read_transformers
from renn_tf.zoo.loading import HUB_INSTALL_HINT


def load(
    name: str, size: tuple[int, int] | None, multi_label: bool | None, output_kind: str | None
) -> keras.Model:
    """Return `hf://OWNER/NAME`, or a directory with its files, as a model of pixels in 0..255."""
    config = read_config(name, "config.json", dict[str, object])
    try:
        if "architecture" in config:
            return build_from_spec(read_timm(name), size, multi_label, output_kind)
        if "model_type" in config:
            return build_from_spec(read_transformers(name), size, multi_label, output_kind)
        if str(config.get("module")).startswith("keras_hub."):
            return load_preset(name, size)
    except RennError:
        raise
    except ImportError as error:  # keras-hub imports some dependencies only while it loads a model
        raise RennError(f"{name} needs the package {error.name}. {HUB_INSTALL_HINT}") from error
    except (KeyError, ValueError, TypeError, OSError, SafetensorError) as error:
        cause = " ".join(repr(error).split())[:300]
        raise RennError(f"{name} is corrupt, or does not match its config: {cause}.") from error
    raise RennError(f"The config.json of {name} is not that of a timm, transformers or keras-hub model.")
