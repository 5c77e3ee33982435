"""Reference runs of a model in Keras and through its exported files, and the errors between them.

All generated inputs are synthetic and seeded, so they are safe to publish.
"""

from typing import NamedTuple

import numpy as np
from keras import ops

from renn_tf.client.device import Device, ProcessFn
from renn_tf.errors import RennError
from renn_tf.models import SplitModel
from renn_tf.models.protocol import Protocol

BATCH_SIZE = 32  # images per Keras call

_MIN_NORM = 1e-6
_MIN_PROBABILITY = 1e-30


class Exchange(NamedTuple):
    """The tensors of one round, each with the batch first."""

    entropy: np.ndarray
    features: np.ndarray
    key: np.ndarray
    processed: np.ndarray


class Trace(NamedTuple):
    """All tensors after the image in a deployed run. Only exported files set `familiarity` `(batch, 1)`."""

    rounds: list[Exchange]
    scores: np.ndarray
    familiarity: np.ndarray | None = None


def run_keras(
    protocol: Protocol, images: np.ndarray, seed: int = 0, entropy_source: Trace | None = None
) -> Trace:
    """Run every step in Keras, with seeded entropy or with the entropy of the trace `entropy_source`.

    An int8 encoder file can take extra entropy for its dither. Keras adds no dither, so that is dropped.
    """
    rounds = []
    inputs = [ops.convert_to_tensor(np.asarray(images, np.float32))]
    for index, round_spec in enumerate(protocol.rounds):
        size = round_spec.shapes["entropy"][1]
        if entropy_source is None:
            entropy = make_seeded_entropy(len(images), size, seed, index)
        else:
            entropy = entropy_source.rounds[index].entropy[:, :size]
        features, key = round_spec.send(*inputs, ops.convert_to_tensor(entropy))
        processed = round_spec.process(features)
        rounds.append(
            Exchange(
                entropy=entropy,
                features=ops.convert_to_numpy(features),
                key=ops.convert_to_numpy(key),
                processed=ops.convert_to_numpy(processed),
            )
        )
        inputs = [processed, key]
    scores = ops.convert_to_numpy(protocol.decode(*inputs))

    first_round = rounds[0] if rounds else ()
    if not all(np.isfinite(tensor).all() for tensor in (*first_round, scores)):
        raise RennError(
            "The model returns NaN or infinity in Keras, so its training has probably diverged. "
            "Train it again, with a lower learning rate."
        )
    return Trace(rounds, scores)


def run_files(device: Device, process: ProcessFn, images: np.ndarray, seed: int = 0) -> Trace:
    """Run a bundle's files in sequence, with seeded entropy."""
    rounds: list[Exchange] = []
    familiarity = None
    for index, shapes in enumerate(device.manifest.round_shapes):
        entropy = make_seeded_entropy(len(images), shapes["entropy"][1], seed, index)
        outputs = device.run_stage(index, get_stage_inputs(images, rounds), entropy)
        familiarity = outputs.get("familiarity", familiarity)
        processed = process(outputs["features"], index)
        rounds.append(Exchange(entropy, outputs["features"], outputs["key"], processed))
    outputs = device.run_stage(len(rounds), get_stage_inputs(images, rounds))
    return Trace(rounds, outputs["scores"], outputs.get("familiarity", familiarity))


def get_stage_inputs(images: np.ndarray, previous_rounds: list[Exchange]) -> dict[str, np.ndarray]:
    """Return the inputs, except `entropy`, of the device file that runs after `previous_rounds`."""
    if not previous_rounds:
        return {"image": images}
    return {"features": previous_rounds[-1].processed, "key": previous_rounds[-1].key}


def make_synthetic_images(count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return deterministic `(count, H, W, C)` float32 images of sinusoids plus noise, with integer pixels.

    All channels, rows and columns differ, so an app that swaps axes or channels gets different outputs.
    """
    generator = np.random.default_rng(0)
    height, width, channels = shape
    rows = np.linspace(0, 1, height).reshape(height, 1, 1)
    columns = np.linspace(0, 1, width).reshape(width, 1)
    row_frequency, column_frequency, phase = generator.uniform(-10, 10, (3, count, 1, 1, channels))
    waves = np.sin(row_frequency * rows + column_frequency * columns + phase)
    noise = generator.uniform(-17, 17, waves.shape)
    return np.rint(127.5 + 110 * waves + noise).astype(np.float32)


def make_seeded_entropy(row_count: int, size: int, seed: int = 0, round_index: int = 0) -> np.ndarray:
    """Return `(row_count, size)` reproducible entropy. It is for validation only, and protects nothing."""
    return np.random.default_rng([seed, round_index]).random((row_count, size), np.float32)


def compute_relative_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return each row's L2 error, divided by the L2 norm of the expected row."""
    row_count = len(expected)
    errors = np.linalg.norm((actual - expected).reshape(row_count, -1), axis=1)
    norms = np.linalg.norm(expected.reshape(row_count, -1), axis=1)
    return errors / np.maximum(norms, _MIN_NORM)


def compute_score_errors(actual: np.ndarray, expected: np.ndarray, model: SplitModel) -> np.ndarray:
    """Return the relative error of each row of scores, or that of their logits if it is smaller.

    Between two nearly tied classes, a small relative change in large logits changes the probabilities a lot.
    """
    errors = compute_relative_errors(actual, expected)
    if model.output_kind != "probabilities" or model.multi_label:
        return errors
    return np.minimum(
        errors, compute_relative_errors(_to_centered_logits(actual), _to_centered_logits(expected))
    )


def _to_centered_logits(probabilities: np.ndarray) -> np.ndarray:
    logarithms = np.log(np.maximum(probabilities, _MIN_PROBABILITY))
    return logarithms - logarithms.mean(axis=1, keepdims=True)
