"""Load Keras with TensorFlow's startup messages suppressed."""

import importlib
import logging
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_native_stderr() -> Iterator[None]:
    """Discard what C++ code writes to standard error, which no logging setting controls."""
    sys.stderr.flush()
    saved_descriptor = os.dup(2)
    try:
        with open(os.devnull, "w") as sink:
            os.dup2(sink.fileno(), 2)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)


def load_keras(onednn: bool = True) -> None:
    """Import Keras and its backend quietly. Call it first in a command that needs them.

    `onednn` enables oneDNN for this process, unless the user has set TF_ENABLE_ONEDNN_OPTS. It speeds up
    batches, and on some processors slows down a single image in Keras.
    """
    if onednn and platform.machine().lower() in ("x86_64", "amd64"):
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with suppress_native_stderr():
        keras = importlib.import_module("keras")
    keras.config.set_image_data_format("channels_last")  # overrides the user's keras.json
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)
