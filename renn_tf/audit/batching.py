"""Chunked evaluation of NumPy functions and Keras models, which bounds the memory of intermediate arrays."""

import math
import threading
import weakref
from collections.abc import Callable

import keras
import numpy as np

type ArrayFunction = Callable[[np.ndarray], np.ndarray]

_MAX_CHUNK_ELEMENTS = 3 << 20
_LOCKS: weakref.WeakKeyDictionary[keras.Model, threading.Lock] = weakref.WeakKeyDictionary()
_JAX_LOCK = threading.Lock()


def identity(values: np.ndarray) -> np.ndarray:
    """Return `values` unchanged. This is the default for optional preprocessing functions."""
    return values


def compute_chunk_size(array: np.ndarray) -> int:
    """Return the number of rows of `array` to process per chunk."""
    return int(np.clip(_MAX_CHUNK_ELEMENTS // array[0].size, 4, 256))


def map_chunks(
    function: Callable[..., np.ndarray], *arrays: np.ndarray, chunk_size: int | None = None
) -> np.ndarray:
    """Apply `function` to `arrays` in chunks of `chunk_size` rows, and concatenate the results."""
    row_count = len(arrays[0])
    chunk_size = chunk_size or compute_chunk_size(arrays[0])
    first_chunk = function(*(array[:chunk_size] for array in arrays))
    result = np.empty((row_count, *first_chunk.shape[1:]), first_chunk.dtype)
    result[:chunk_size] = first_chunk
    for start in range(chunk_size, row_count, chunk_size):
        result[start : start + chunk_size] = function(
            *(array[start : start + chunk_size] for array in arrays)
        )
    return result


def predict_in_batches(
    network: keras.Model, *arrays: np.ndarray, batch_size: int | None = None
) -> np.ndarray:
    """Return the predictions of a single-output `network` for the inputs `arrays`."""
    (output,) = predict_all_outputs(network, *arrays, batch_size=batch_size)
    return output


def predict_all_outputs(
    network: keras.Model, *arrays: np.ndarray, batch_size: int | None = None
) -> list[np.ndarray]:
    """Return all outputs of `network` for `arrays`. The last batch is padded to avoid recompiling."""
    row_count = len(arrays[0])
    batch_size = batch_size or _compute_batch_size(network, arrays)
    results: list[np.ndarray] = []
    for start in range(0, row_count, batch_size):
        is_full_batch = start + batch_size <= row_count
        rows = (
            slice(start, start + batch_size)
            if is_full_batch
            else np.arange(start, start + batch_size) % row_count
        )
        batch = [array[rows].astype(np.float32, copy=False) for array in arrays]
        with _get_lock(network):
            outputs = keras.tree.flatten(network.predict_on_batch(batch if len(batch) > 1 else batch[0]))
        if not results:
            results = [np.empty((row_count, *output.shape[1:]), np.float32) for output in outputs]
        for result, output in zip(results, outputs, strict=True):
            result[start : start + batch_size] = output[: row_count - start]
    return results


def get_weights_with_lock(network: keras.Model) -> list[np.ndarray]:
    """Return the weights of `network`, even while another thread is running it."""
    with _get_lock(network):
        return network.get_weights()


def _compute_batch_size(network: keras.Model, arrays: tuple[np.ndarray, ...]) -> int:
    shapes = [array.shape for array in arrays] + [output.shape for output in network.outputs]
    max_row_size = max(math.prod(dimension or 1 for dimension in shape[1:]) for shape in shapes)
    return int(np.clip(_MAX_CHUNK_ELEMENTS // max_row_size, 2, 64))


def _get_lock(network: keras.Model) -> threading.Lock:
    # On JAX a call detaches the weights from their variables, and models can share variables (an encoder and
    # its extractor do), so all models use one lock.
    if keras.backend.backend() == "jax":
        return _JAX_LOCK
    return _LOCKS.setdefault(network, threading.Lock())
