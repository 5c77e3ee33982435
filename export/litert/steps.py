"""The functions that run on the device: one before each round, and one after the last."""

import math

import tensorflow as tf

from renn_tf import layers, rotations
from renn_tf.client.manifest import DECODER, ENCODER, MODEL, PACKER, Shapes, get_step_path
from renn_tf.export.litert.converter import DeviceStep
from renn_tf.layers.entropy_validation import MIN_ENTROPY_SIZE
from renn_tf.models import SplitModel
from renn_tf.models.protocol import Protocol, Round


def make_device_steps(model: SplitModel, protocol: Protocol, dither: float = 0.0) -> list[DeviceStep]:
    """Return the device steps in execution order.

    Args:
        dither: The standard deviation of Gaussian noise on the first request. It is generated from extra
            entropy, which follows the model's own.
    """
    image_shape = [1, *model.image_shape]
    if not protocol.rounds:
        return [_make_unsplit_step(protocol, image_shape)]
    intermediate_steps = [
        _make_intermediate_step(protocol, index) for index in range(1, len(protocol.rounds))
    ]
    return [
        _make_encoder_step(protocol.rounds[0], image_shape, dither),
        *intermediate_steps,
        _make_decoder_step(protocol),
    ]


def get_round_shapes(protocol: Protocol, dither: float = 0.0) -> list[Shapes]:
    """Return each round's tensor shapes in the files. The first round's entropy includes the dither's."""
    shapes = [dict(round_spec.shapes) for round_spec in protocol.rounds]
    if dither:
        shapes[0]["entropy"] = _get_entropy_shape(protocol.rounds[0], dither)
    return shapes


def make_packer_step(first_round: Round) -> DeviceStep:
    """Return the step that combines the encoder's outputs for d images into one packed request.

    It unrotates each image's feature, drops the generated counterparts, and rotates the d features with the
    first key. So it needs no weights, and inherits the encoder's quantization.
    """
    _, d, size = first_round.shapes["features"]

    def pack(features: tf.Tensor, keys: tf.Tensor) -> dict[str, tf.Tensor]:
        first_columns = tf.reshape(keys[:, :, :1], (d, 1, d))
        input_features = tf.reshape(tf.matmul(first_columns, features), (1, d, size))
        return {"features": tf.matmul(keys[:1], input_features), "key": keys[:1]}

    return DeviceStep(PACKER, "pack", {"features": [d, d, size], "keys": [d, d, d]}, pack)


def _make_unsplit_step(protocol: Protocol, image_shape: list[int]) -> DeviceStep:
    def classify(image: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"scores": protocol.decode(image)}

    return DeviceStep(MODEL, "classify", {"image": image_shape}, classify)


def _make_encoder_step(first_round: Round, image_shape: list[int], dither: float) -> DeviceStep:
    entropy_shape = _get_entropy_shape(first_round, dither)
    model_entropy_size = first_round.shapes["entropy"][1]
    total_entropy_size = entropy_shape[1]

    def encode(image: tf.Tensor, entropy: tf.Tensor) -> dict[str, tf.Tensor]:
        features, key = first_round.send(image, rotations.slice_columns(entropy, 0, model_entropy_size))
        if dither:
            # The noise is isotropic, so it is the same noise before the rotation as after.
            dither_entropy = rotations.slice_columns(entropy, model_entropy_size, total_entropy_size)
            noise = dither * rotations.to_standard_normal(dither_entropy, features.shape[1:])
            guard = layers.VoidIfConstant([(0, total_entropy_size - model_entropy_size)])
            features = guard([features + noise, dither_entropy])
        return {"features": features, "key": key}

    return DeviceStep(ENCODER, "encode", {"image": image_shape, "entropy": entropy_shape}, encode)


def _make_intermediate_step(protocol: Protocol, index: int) -> DeviceStep:
    previous_round = protocol.rounds[index - 1]
    current_round = protocol.rounds[index]

    def run_step(features: tf.Tensor, key: tf.Tensor, entropy: tf.Tensor) -> dict[str, tf.Tensor]:
        request, next_key = current_round.send(features, key, entropy)
        return {"features": request, "key": next_key}

    inputs = {**_get_reply_shapes(previous_round), "entropy": current_round.shapes["entropy"]}
    return DeviceStep(get_step_path(index), "step", inputs, run_step)


def _make_decoder_step(protocol: Protocol) -> DeviceStep:
    def decode(features: tf.Tensor, key: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"scores": protocol.decode(features, key)}

    return DeviceStep(DECODER, "decode", _get_reply_shapes(protocol.rounds[-1]), decode)


def _get_reply_shapes(round_spec: Round) -> Shapes:
    return {"features": round_spec.shapes["processed"], "key": round_spec.shapes["key"]}


def _get_entropy_shape(first_round: Round, dither: float) -> list[int]:
    size = first_round.shapes["entropy"][1]
    if dither:
        size += max(
            rotations.get_normals_entropy_size(math.prod(first_round.shapes["features"])), MIN_ENTROPY_SIZE
        )
    return [1, size]
