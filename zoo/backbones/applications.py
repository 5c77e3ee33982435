"""The networks of `keras.applications`, each with its own `preprocess_input` inside the graph."""

import inspect
import sys
import zipfile
from collections.abc import Callable

import keras

from renn_tf.errors import RennError
from renn_tf.models import training_state
from renn_tf.zoo.loading import verify_model_archive
from renn_tf.zoo.preprocess_input import make_rgb_rescaling, outputs_bgr

CONSTRUCTORS: dict[str, Callable[..., keras.Model]] = dict(
    inspect.getmembers(keras.applications, inspect.isfunction)
)


def load(name: str, image_size: tuple[int, int] | None, top: bool, weights: str | None) -> keras.Model:
    """Return the network as a model of RGB pixels in 0..255. Without `top`, it outputs a feature map."""
    constructor = CONSTRUCTORS[name]
    shape = None if image_size is None else (*image_size, 3)
    try:
        if weights is not None and zipfile.is_zipfile(weights):
            with zipfile.ZipFile(weights) as archive:
                verify_model_archive(archive)
        network = constructor(include_top=top, weights=weights, input_shape=shape)
    except Exception as error:  # Keras reports a failed download as a bare Exception
        raise RennError(f"Cannot load keras.applications.{name}: {str(error).splitlines()[0]}") from error

    preprocess = sys.modules[constructor.__module__].preprocess_input
    if outputs_bgr(preprocess):  # reverse the first kernel's channels, so that the network takes RGB
        first_conv = next(layer for layer in network.layers if isinstance(layer, keras.layers.Conv2D))
        first_conv.kernel.assign(first_conv.kernel.numpy()[:, :, ::-1])
    image = keras.Input(network.input_shape[1:], name="image")
    rescaling = make_rgb_rescaling(preprocess)
    model = keras.Model(image, network(rescaling(image)), name=network.name)
    if weights is None:
        training_state.mark_randomly_initialized(model)
    return model
