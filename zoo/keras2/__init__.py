"""Load Keras 2 `.h5` files, which Keras 3 misreads or rejects if they contain a nested model.

This package parses the graph, and creates its layers individually. No code from the file is executed.
"""

import json
from pathlib import Path

import h5py
import keras

from renn_tf.zoo.keras2.configs import decode_tagged
from renn_tf.zoo.keras2.graphs import build_model
from renn_tf.zoo.keras2.weights import load_weights

__all__ = ["read_h5"]


def read_h5(path: Path) -> keras.Model:
    """Return the model in the file, as a Keras 3 model with the same outputs."""
    with h5py.File(path, "r") as file:
        model_config = json.loads(file.attrs["model_config"], object_hook=decode_tagged)
        model = build_model(model_config)
        load_weights(file, model)
    return model
