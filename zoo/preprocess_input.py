"""Express a `preprocess_input` of `keras.applications` as a layer."""

from collections.abc import Callable

import keras
import numpy as np

from renn_tf.conversion.source import to_rescaling_layer

type Preprocess = Callable[[np.ndarray], np.ndarray]


def outputs_bgr(preprocess: Preprocess) -> bool:
    """Return True if a `preprocess_input` moves red to the last channel."""
    red = preprocess(np.array([[[[255, 0, 0]]]], "float32"))
    black = preprocess(np.zeros((1, 1, 1, 3), "float32"))
    return bool(np.argmax(red - black) == 2)


def make_rgb_rescaling(preprocess: Preprocess) -> keras.layers.Rescaling:
    """Return a layer that scales and shifts like `preprocess`, but keeps the RGB channel order."""
    if outputs_bgr(preprocess):
        return to_rescaling_layer(lambda images: preprocess(images)[..., ::-1], (1, 1, 3))
    return to_rescaling_layer(preprocess, (1, 1, 3))
