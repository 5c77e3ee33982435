"""`build`: create an untrained split model from an architecture, a method and a task."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import keras
import numpy as np

from renn_tf import methods
from renn_tf._convert import split_graph
from renn_tf.conversion.graph import Graph
from renn_tf.conversion.outputs import OutputSpec
from renn_tf.conversion.source import check_channels_last
from renn_tf.errors import RennError, make_unknown_name_error
from renn_tf.models import SplitModel
from renn_tf.planning.plan import ConversionPlan
from renn_tf.zoo.architectures.alexnet import ALEXNET
from renn_tf.zoo.architectures.lenet import LENET
from renn_tf.zoo.architectures.resnet import RESNETS
from renn_tf.zoo.architectures.vgg import VGG16
from renn_tf.zoo.limits import enforce_build_limits

ARCHITECTURES = {"lenet": LENET, **RESNETS, "alexnet": ALEXNET, "vgg16": VGG16}
METHODS = tuple(methods.REGISTRY)
MAX_WIDTH = 16


def build(
    name: str,
    input_shape: Sequence[int],
    num_classes: int,
    method: str = "renn",
    d: int | None = None,
    *,
    width: float = 1.0,
    cut: str = "paper",
    multi_label: bool = False,
    class_names: Sequence[str] | None = None,
    **options: Any,
) -> SplitModel:
    """Return an untrained split model that maps pixels in 0..255 to probabilities.

    Args:
        name: One of `ARCHITECTURES`; for `autogan`, "cnn", "vgg16" or "vgg19".
        input_shape: `(height, width, channels)`.
        num_classes: The number of classes, or of attributes with `multi_label`.
        method: One of `METHODS`.
        d: The number of components that are rotated together; see `convert`.
        width: The channel multiplier, at most 16.
        cut: "paper", or "thin" to run only the stem and the head on the device. `on_device` has no cut.
        multi_label: End in a sigmoid for each attribute, instead of a softmax.
        class_names: One name for each class.
        **options: The method's options; see `renn_tf.options`. The defaults for `renn` follow its paper, and
            `recipes.model_options` returns more accurate ones.

    Example:
        >>> model = zoo.build("lenet", (28, 28, 1), 10, method="bounded", bits=6, width=0.25)
        >>> model.compile("adam", "sparse_categorical_crossentropy")
        >>> round(model.guarantee()["bits"])
        6
    """
    method_definition = methods.get(method)
    shape = _validate_input_shape(input_shape)
    check_channels_last()
    min_classes = 1 if multi_label else 2
    if not isinstance(num_classes, Integral) or num_classes < min_classes:
        raise RennError(
            "`num_classes` must be 2 or more, or 1 or more with `multi_label=True`. Received: "
            f"num_classes={num_classes!r}"
        )
    check_width(width)
    method_options = method_definition.options({"d": d, **options})
    has_cuts = method_definition.servers > 0 and not method_definition.networks
    if cut != "paper" and not has_cuts:
        raise RennError(f"The {method} method has no choice of `cut`. Received: cut={cut!r}")
    if method_definition.networks and name not in method_definition.networks:
        raise make_unknown_name_error(f"{method} architecture", name, method_definition.networks)

    class_count = int(num_classes)
    with enforce_build_limits():
        if method_definition.networks:
            model = method_definition.build(
                name,
                shape,
                class_count,
                width,
                method_options,
                multi_label=multi_label,
                class_names=class_names,
            )
            model.update_provenance(options=method_options.as_dict())
        else:
            graph = Graph(build_network(name, shape, class_count, width, multi_label))
            plan = ConversionPlan(
                method_definition, method_options, _get_cut_layers(name, cut) if has_cuts else None
            )
            model = split_graph(graph, plan, OutputSpec(multi_label=multi_label), class_names, name)
    model.needs_training = True  # even if the method copies the network exactly
    if has_cuts:
        model.update_provenance(cut=cut)
    model.update_provenance(architecture=name, width=width.item() if isinstance(width, np.generic) else width)
    return model


def build_network(
    name: str, input_shape: Sequence[int], num_classes: int, width: float = 1.0, multi_label: bool = False
) -> keras.Model:
    """Return an architecture as the unsplit Keras model that `build` converts."""
    if name not in ARCHITECTURES:
        raise make_unknown_name_error("architecture", name, ARCHITECTURES)
    image = keras.Input(input_shape, name="image")
    x = keras.layers.Rescaling(scale=1 / 127.5, offset=-1.0, name="rescale")(image)
    x = ARCHITECTURES[name].body(x, width)
    x = keras.layers.Dense(num_classes, name="logits")(x)
    activation = keras.layers.Activation(
        "sigmoid" if multi_label else "softmax", dtype="float32", name="scores"
    )
    return keras.Model(image, activation(x), name=name)


def check_width(width: float) -> None:
    """Raise `RennError` unless `width` is a valid channel multiplier."""
    if not (isinstance(width, Real) and 0 < float(width) <= MAX_WIDTH):
        raise RennError(f"`width` must be a positive number, up to {MAX_WIDTH}. Received: width={width!r}")


def _get_cut_layers(name: str, cut: str) -> tuple[str, str]:
    cuts = ARCHITECTURES[name].cuts
    if cut not in cuts:
        raise make_unknown_name_error("cut", cut, cuts)
    return cuts[cut]


def _validate_input_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) != 3 or not all(isinstance(size, Integral) and size > 0 for size in shape):
        raise RennError(
            "`input_shape` must be (height, width, channels), such as (28, 28, 1). Received: "
            f"input_shape={shape!r}"
        )
    return tuple(map(int, shape))
