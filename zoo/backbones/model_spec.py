"""A library-independent description of a hub model, and the Keras model that is built from it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np

from renn_tf._utils.types import Tensor
from renn_tf.errors import RennError
from renn_tf.facts import ImageFit


@dataclass(frozen=True, kw_only=True)
class HubModelSpec:
    """The input, body and head of a hub model, independent of the library that saved it.

    Attributes:
        name: The architecture's name.
        shape: The (height, width, channels) that it was trained at.
        fit: How an image is resized to that shape.
        mean, std: The per-channel normalization, on the scale 0..255.
        body: Applies the network to normalized pixels, and returns a feature vector.
        head: The output layer's kernel and bias, or None for a backbone.
        class_names: The config's names for the outputs, if any.
        multi_label: True if the config declares each output an independent binary label.
        regression: True if the config declares the outputs regression values.
    """

    name: str
    shape: tuple[int, int, int]
    fit: ImageFit
    mean: np.ndarray
    std: np.ndarray
    body: Callable[[Tensor], Tensor]
    head: tuple[np.ndarray, np.ndarray] | None
    class_names: list[str] | None = None
    multi_label: bool = False
    regression: bool = False


def build_from_spec(
    spec: HubModelSpec, size: tuple[int, int] | None, multi_label: bool | None, output_kind: str | None
) -> keras.Model:
    """Return a model from pixels in 0..255 to scores. The arguments override the values in `spec`.

    `convert` reads the model's attributes `image_fit`, `class_names`, `output_kind` and `multi_label`.
    """
    if multi_label is None and spec.multi_label:
        multi_label = True
    height, width = size or spec.shape[:2]
    image = keras.Input((height, width, spec.shape[2]), name="image")
    x = spec.body(_make_normalization_layer(spec)(image))
    if spec.head is None:
        output_kind = output_kind or "values"
    else:
        kernel, bias = spec.head
        output_kind = output_kind or ("values" if spec.regression else "probabilities")
        activation = _choose_activation(output_kind, bool(multi_label), len(bias))
        head = keras.layers.Dense(len(bias), activation=activation, dtype="float32", name="predictions")
        x = head(x)
        head.set_weights([kernel, bias])

    model = keras.Model(image, x, name=spec.name)
    model.image_fit = spec.fit
    model.output_kind = output_kind
    model.multi_label = None if output_kind == "values" else multi_label
    model.class_names = _resolve_class_names(spec)
    return model


def _make_normalization_layer(spec: HubModelSpec) -> keras.layers.Rescaling:
    mean = spec.mean
    std = spec.std
    channels = spec.shape[2]
    has_valid_sizes = mean.size in (1, channels) and std.size in (1, channels)
    if not has_valid_sizes or not (std > 0).all():
        raise RennError(
            f"The config of {spec.name} needs a mean and a positive standard deviation for each of its "
            f"{channels} channels."
        )
    scale = 1 / std
    offset = -mean / std
    return keras.layers.Rescaling(scale.tolist(), offset.tolist(), name="preprocess")


def _choose_activation(output_kind: str, multi_label: bool, output_count: int) -> str | None:
    """Return the output activation. PyTorch models output logits, and leave the activation to the caller."""
    if output_kind != "probabilities":
        return None
    if multi_label or output_count == 1:
        return "sigmoid"
    return "softmax"


def _resolve_class_names(spec: HubModelSpec) -> list[str] | None:
    """Return the config's class names. A repeated name gets its index: ImageNet has "crane" twice."""
    names = spec.class_names
    if names is None or spec.head is None:
        return None
    output_count = len(spec.head[1])
    if len(names) != output_count:
        raise RennError(f"The config of {spec.name} names {len(names)} classes for {output_count} outputs.")
    if all(name == f"LABEL_{index}" for index, name in enumerate(names)):  # transformers' defaults
        return None
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]
