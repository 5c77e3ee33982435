"""Load a keras-hub preset, with its preprocessing inside the model."""

from types import ModuleType

import keras
import msgspec

from renn_tf.conversion import equivalence
from renn_tf.conversion.keras_hub import get_preprocessor_image_fit, rebuild_with_builtin_layers
from renn_tf.conversion.source import to_rescaling_layer
from renn_tf.errors import RennError
from renn_tf.zoo.backbones.hub_files import find_file, get_file, read_config
from renn_tf.zoo.loading import HUB_INSTALL_HINT


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str | list[str]]


def import_keras_hub(name: str) -> ModuleType:
    """Import `keras_hub`, or raise a `RennError` that names the model `name`."""
    try:
        import keras_hub
    except ImportError as error:
        raise RennError(
            f"{name} needs keras-hub, which cannot be imported ({error}). {HUB_INSTALL_HINT}"
        ) from None
    return keras_hub


def load_preset(name: str, size: tuple[int, int] | None) -> keras.Model:
    """Return the preset's classifier, or else its backbone, as a model of pixels in 0..255."""
    keras_hub = import_keras_hub(name)
    if find_file(name, "image_converter.json") is None:
        raise RennError(
            f"The preset {name} has no image converter, so its pixel scaling is unknown. Load it with "
            "keras-hub, and pass it to renn_tf.convert with `preprocess`."
        )
    # keras-hub reads a failed request as an absent file, and then leaves the output layer random. So every
    # file is downloaded here, and keras-hub gets only the local directory.
    is_classifier = find_file(name, "task.json") is not None
    if is_classifier:
        get_file(name, "task.weights.h5")
    _download_backbone_weights(name)
    directory = str(get_file(name, "config.json").parent.absolute())
    model_class = keras_hub.models.ImageClassifier if is_classifier else keras_hub.models.Backbone
    network = model_class.from_preset(directory)
    converter = keras_hub.layers.ImageConverter.from_preset(directory)

    native_shape = network.inputs[0].shape[1:]
    fit = get_preprocessor_image_fit(converter)
    height, width = size or converter.image_size or native_shape[:2]
    converter.image_size = None
    images = equivalence.make_probe_images((8, 8, native_shape[2]))
    rescaling = to_rescaling_layer(converter, images.shape[1:])
    if equivalence.compute_relative_error(rescaling(images), converter(images)):
        raise RennError(f"The image converter of {name} does more than resize, scale and shift the pixels.")

    image = keras.Input((height, width, native_shape[2]), name="image")
    network = rebuild_with_builtin_layers(network, image.shape[1:])
    inputs = keras.tree.pack_sequence_as(network.input, [rescaling(image)])
    model = keras.Model(image, network(inputs), name=network.name)
    model.image_fit = fit
    return model


def _download_backbone_weights(name: str) -> None:
    if find_file(name, "model.weights.h5") is not None:
        return
    if find_file(name, "model.weights.json") is None:
        raise RennError(f"The preset {name!r} has neither model.weights.h5 nor model.weights.json.")
    shard_index = read_config(name, "model.weights.json", _ShardIndex)
    for shard_name in sorted(set(keras.tree.flatten(shard_index.weight_map))):
        get_file(name, shard_name)
