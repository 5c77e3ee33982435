"""Wrap a third-party Keras or LiteRT encoder as a `Target`. All of its outputs are treated as sent."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import keras
import numpy as np

from renn_tf.audit.batching import map_chunks, predict_all_outputs
from renn_tf.audit.simulation.protocol_runner import ProtocolRunner, RoundFunctions
from renn_tf.audit.simulation.target import Target
from renn_tf.errors import RennError

_CHANNEL_COUNTS = (1, 3, 4)

# Maps a batch in the encoder's input layout and pixel range to all of its outputs.
type EncoderFunction = Callable[[np.ndarray], list[np.ndarray]]


class EncoderInputSpec(NamedTuple):
    """The user's description of an encoder's input: height and width, and the values of black and white."""

    image_size: tuple[int, ...] | None
    pixel_range: tuple[float, float] | None


def wrap_keras_encoder(model: keras.Model, name: str, sha256: str, input_spec: EncoderInputSpec) -> Target:
    """Return a `Target` for a Keras model that is not a `SplitModel`."""
    tensors = getattr(model, "inputs", None)
    if not tensors:
        raise RennError(f"{name} has no input shape. Build it on a `keras.Input` with the shape of an image.")
    shape = _resolve_input_shape(name, [tuple(tensor.shape) for tensor in tensors], input_spec.image_size)
    return _create_target(
        name, sha256, shape, lambda images: predict_all_outputs(model, images), input_spec.pixel_range
    )


def load_litert_encoder(model_bytes: bytes, name: str, sha256: str, input_spec: EncoderInputSpec) -> Target:
    """Return a `Target` for a float or quantized LiteRT file. Pixels default to a quantized input's range."""
    try:
        encoder = _LiteRtEncoder(model_bytes, name, input_spec.image_size)
    except RennError:
        raise
    except (ValueError, RuntimeError) as error:
        raise RennError(f"{name} is not a file that LiteRT's builtin ops can run: {error}") from error
    return _create_target(
        name, sha256, encoder.shape, encoder.run, input_spec.pixel_range or encoder.get_pixel_range()
    )


class _LiteRtEncoder:
    """Runs a LiteRT file on float batches of any size, regardless of its tensor types and batch size."""

    def __init__(self, model_bytes: bytes, name: str, image_size: tuple[int, ...] | None) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self._name = name
        self._lock = threading.Lock()
        self._interpreter = Interpreter(model_content=model_bytes)
        details = self._interpreter.get_input_details()
        shapes = []
        for detail in details:  # LiteRT reports a dynamic dimension as -1
            shapes.append(tuple(None if size < 0 else int(size) for size in detail["shape_signature"]))
        self.shape = _resolve_input_shape(name, shapes, image_size)
        self._input = details[0]
        self._batch_size = shapes[0][0] or 1
        self._interpreter.resize_tensor_input(self._input["index"], (self._batch_size, *self.shape))
        self._interpreter.allocate_tensors()
        is_integer = np.issubdtype(self._input["dtype"], np.integer)
        self._integer_range = np.iinfo(self._input["dtype"]) if is_integer else None

    def get_pixel_range(self) -> tuple[float, float] | None:
        """Return the representable range of a quantized or 8-bit input, and otherwise None."""
        scale, zero_point = self._input["quantization"]
        if self._integer_range is None or not (scale or self._integer_range.bits == 8):
            return None
        scale = scale or 1
        return scale * (self._integer_range.min - zero_point), scale * (self._integer_range.max - zero_point)

    def run(self, images: np.ndarray) -> list[np.ndarray]:
        starts = range(0, len(images), self._batch_size)
        batches = [self._invoke(images[start : start + self._batch_size]) for start in starts]
        return [np.concatenate(outputs) for outputs in zip(*batches, strict=True)]

    def _invoke(self, batch: np.ndarray) -> list[np.ndarray]:
        values = np.resize(batch, (self._batch_size, *self.shape))
        if self._integer_range is not None:
            scale, zero_point = self._input["quantization"]
            values = np.round(values / (scale or 1) + zero_point).clip(
                self._integer_range.min, self._integer_range.max
            )
        with self._lock:
            self._interpreter.set_tensor(self._input["index"], values.astype(self._input["dtype"]))
            try:
                self._interpreter.invoke()
            except RuntimeError as error:
                raise RennError(f"LiteRT cannot run {self._name}: {error}") from error
            outputs = []
            for detail in self._interpreter.get_output_details():
                output = self._interpreter.get_tensor(detail["index"])
                if output.shape[:1] != (self._batch_size,):
                    raise RennError(f"Every output of {self._name} must have one row for each image.")
                scale, zero_point = detail["quantization"]
                unpadded = output[: len(batch)].astype(np.float32)
                outputs.append((unpadded - zero_point) * np.float32(scale or 1))
        return outputs


def _resolve_input_shape(
    name: str, shapes: Sequence[tuple[int | None, ...]], image_size: tuple[int, ...] | None
) -> tuple[int, ...]:
    """Return the encoder's input shape without the batch axis. `image_size` fills dynamic dimensions."""
    is_single_image_input = len(shapes) == 1 and len(shapes[0]) == 4
    if not is_single_image_input or (
        shapes[0][3] not in _CHANNEL_COUNTS and shapes[0][1] not in _CHANNEL_COUNTS
    ):
        raise RennError(
            f"An encoder must take one batch of images. If {name} is part of a bundle, pass the bundle's "
            f"directory. Received: input_shapes={list(shapes)}"
        )
    dimensions = shapes[0][1:]
    if None in dimensions and image_size is None:
        raise RennError(f"{name} accepts images of any size. Set `image_size` to the size that you deploy.")
    height, width = image_size or (0, 0)
    defaults = (height, width, 0) if dimensions[2] in _CHANNEL_COUNTS else (0, height, width)
    return tuple(dimension or default for dimension, default in zip(dimensions, defaults, strict=True))


def _create_target(
    name: str,
    sha256: str,
    shape: tuple[int, ...],
    run: EncoderFunction,
    pixel_range: tuple[float, float] | None,
) -> Target:
    # A wrong range can saturate the encoder, whose features would then look private.
    if pixel_range is None:
        raise RennError(
            f"{name} does not record its input range, so an audit requires `pixel_range`: the values of "
            "black and white in your app, such as (0, 255), (0, 1) or (-1, 1). Received: pixel_range=None"
        )
    min_value, max_value = map(float, pixel_range)
    if not -math.inf < min_value < max_value < math.inf:
        raise RennError(
            "`pixel_range` must be two finite, increasing values: black, then white. "
            f"Received: pixel_range={pixel_range}"
        )
    channels_first = shape[2] not in _CHANNEL_COUNTS
    image_shape = (*shape[1:], shape[0]) if channels_first else shape

    def compute_outputs(images: np.ndarray) -> list[np.ndarray]:
        """Return all outputs channels-last, with feature maps before vectors and large before small."""
        values = np.float32(min_value) + images.astype(np.float32) * np.float32((max_value - min_value) / 255)
        if channels_first:
            outputs = run(values.transpose(0, 3, 1, 2))
            outputs = [output.transpose(0, 2, 3, 1) if output.ndim == 4 else output for output in outputs]
        else:
            outputs = run(values)
        return sorted(outputs, key=lambda output: (output.ndim != 4, -output.size))

    def concatenate_outputs(images: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [output.reshape(len(images), 1, -1) for output in compute_outputs(images)], axis=2
        )

    def send(images: np.ndarray, entropy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return map_chunks(concatenate_outputs, images), np.ones((len(images), 1, 1), np.float32)

    def raise_encoder_only(*arrays: np.ndarray) -> NoReturn:
        raise RennError(f"{name} is a standalone encoder, with no processor or decoder.")

    probe_images = np.random.default_rng(0).integers(256, size=(2, *image_shape))
    first_outputs = compute_outputs(probe_images)
    second_outputs = compute_outputs(probe_images)
    size = sum(output[0].size for output in first_outputs)
    first_tensor_shape = first_outputs[0].shape[1:] if first_outputs[0].ndim == 4 else (size,)
    return Target(
        name=name,
        source="encoder",
        sha256=sha256,
        method="unknown",
        protection="Nothing is proven about this encoder.",
        protocol_runner=ProtocolRunner(
            [RoundFunctions(send, process=raise_encoder_only, entropy_size=1, size=size)],
            decode=raise_encoder_only,
        ),
        image_shape=image_shape,
        pixel_range=(min_value, max_value),
        feature_shape=first_tensor_shape if len(first_outputs) == 1 else (size,),
        first_tensor_shape=first_tensor_shape,
        has_internal_noise=not all(map(np.allclose, first_outputs, second_outputs, strict=True)),
    )
