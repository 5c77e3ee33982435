"""Build the encoder and the decoder, which run on the device, from a model's submodels."""

import math
from typing import Any

import keras
from keras import ops

from renn_tf import layers, rotations
from renn_tf._utils import internals
from renn_tf._utils.types import Config, Shape, Tensor
from renn_tf.layers.entropy_validation import MIN_ENTROPY_SIZE

type EntropyLayout = dict[str, tuple[int, int]]

_UNUSED_ENTROPY_SIZE = 2  # a model that needs no randomness still has an entropy input


def compute_entropy_layout(
    extractor: keras.Model, d: int, noise: keras.Layer | None, generator: keras.Model | None
) -> EntropyLayout:
    """Assign disjoint `(start, stop)` ranges of the entropy to the key, the counterparts and the noise.

    A final range of padding, which only the guard reads, brings a short input up to `MIN_ENTROPY_SIZE`.
    """
    normal_counts = {
        "key": d * d if d > 1 else 0,
        "counterparts": (d - 1) * _get_latent_size(extractor, generator),
        "noise": 0 if noise is None else math.prod(extractor.output_shape[1:]),
    }
    layout = {}
    start = 0
    for purpose, count in normal_counts.items():
        size = rotations.get_normals_entropy_size(count) if count else 0
        layout[purpose] = (start, start + size)
        start += size
    layout["padding"] = (start, max(start, MIN_ENTROPY_SIZE) if start else 0)
    return layout


@keras.saving.register_keras_serializable(package="renn_tf")
class Regroup(keras.Layer):
    """Reshape to `(-1, *shape)` in float32, moving rows into or out of the batch."""

    def __init__(self, shape: tuple[int, ...], **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.shape = tuple(shape)

    def call(self, inputs: Tensor) -> Tensor:
        return ops.reshape(inputs, (-1, *self.shape))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (None, *self.shape)

    def get_config(self) -> Config:
        return {**super().get_config(), "shape": self.shape}


def build_encoder(
    extractor: keras.Model, d: int, noise: keras.Layer | None, generator: keras.Model | None
) -> keras.Model:
    """Return the model `[image, entropy] -> [features, key]`.

    Without a generator, the d - 1 counterparts are standard normal.
    """
    shape = extractor.output_shape[1:]
    size = math.prod(shape)
    layout = compute_entropy_layout(extractor, d, noise, generator)
    _, entropy_size = layout["padding"]
    image = keras.Input(extractor.input_shape[1:], dtype="float32", name="image")
    entropy = keras.Input((entropy_size or _UNUSED_ENTROPY_SIZE,), dtype="float32", name="entropy")

    feature = extractor(image)
    if noise is not None:
        normals = layers.Normals(*layout["noise"], shape)(entropy)
        feature = noise([feature, normals])
    features = Regroup((1, size))(feature)
    key = layers.MakeKey(d, name="key")(entropy)
    if d > 1:
        latent_size = _get_latent_size(extractor, generator)
        counterparts = layers.Normals(*layout["counterparts"], (d - 1, latent_size))(entropy)
        if generator is not None:
            latents = Regroup((latent_size,))(counterparts)
            counterparts = Regroup((d - 1, size))(generator(latents))
        stacked = keras.layers.Concatenate(axis=1, dtype="float32")([features, counterparts])
        features = layers.Rotate()([stacked, key])
    if entropy_size:
        features = layers.VoidIfConstant([(0, entropy_size)], name="guard")([features, entropy])
    return _build_device_model([image, entropy], [features, key], "encoder")


def build_decoder(head: keras.Model, d: int) -> keras.Model:
    """Return the model `[features, key] -> scores`. It reads only column 0 of the key."""
    shape = head.input_shape[1:]
    features = keras.Input((d, math.prod(shape)), dtype="float32", name="features")
    key = keras.Input((d, d), dtype="float32", name="key")
    first_column = ops.reshape(key[:, :, :1], (-1, 1, d))
    input_component = Regroup(shape)(ops.matmul(first_column, features))
    return _build_device_model([features, key], head(input_component), "decoder")


def find_output_operation(operation: keras.Operation) -> keras.Operation:
    """Return the innermost layer or op that produces the only output of a model, through nested models.

    A model that overrides `call` is returned itself, since its graph does not determine its output.
    """
    while isinstance(operation, keras.Sequential | keras.Function):
        outputs = getattr(operation, "outputs", ())  # a Sequential model may have no graph
        if not operation.call.__module__.startswith("keras.") or len(outputs) != 1:
            break
        operation = internals.get_output_operation(operation)
    return operation


def _get_latent_size(extractor: keras.Model, generator: keras.Model | None) -> int:
    """Return the number of standard normal values that one counterpart requires."""
    if generator is None:
        return math.prod(extractor.output_shape[1:])
    return generator.input_shape[1]


def _build_device_model(inputs: list[Tensor], outputs: Tensor, name: str) -> keras.Model:
    """Return a functional model that accepts a mix of NumPy arrays and tensors, as a layer does.

    Entropy and keys are often arrays while images and features are tensors, and Keras rejects that mix.
    """
    model = keras.Model(inputs, outputs, name=name)
    model.autocast = False  # mixed precision must not round the entropy; the constructor drops this argument
    internals.enable_array_inputs(model)
    return model
