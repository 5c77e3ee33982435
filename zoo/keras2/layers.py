"""Create the equivalent of a Keras 2 layer: a Keras 3 layer, or a function that applies several."""

import base64
import re
from collections.abc import Callable

import keras

from renn_tf._utils.types import Tensor
from renn_tf.errors import RennError
from renn_tf.zoo.keras2.configs import Json, migrate_layer_config, sanitize_name
from renn_tf.zoo.keras2.operations import make_graph_node, make_operation
from renn_tf.zoo.preprocess_input import make_rgb_rescaling, outputs_bgr

type LayerFunction = Callable[..., Tensor]

_IDENTITY_AT_INFERENCE = (
    "RandomBrightness",
    "RandomContrast",
    "RandomFlip",
    "RandomHeight",
    "RandomRotation",
    "RandomTranslation",
    "RandomWidth",
    "RandomZoom",
)
# FixedDropout comes from the `efficientnet` package.
_LAYER_ALIASES = {"SyncBatchNormalization": "BatchNormalization", "FixedDropout": "Dropout"}
_APPLICATION_MODULE = re.compile(r"(?:tensorflow\.python\.|tf_)?keras(?:\.src)?[._]applications\.(\w+)")


def make_layer(serialized: Json) -> LayerFunction:
    """Return a callable that computes the inference output of the Keras 2 layer."""
    class_name, config = serialized["class_name"], serialized["config"]
    name = sanitize_name(config["name"])
    if class_name in ("TFOpLambda", "SlicingOpLambda"):
        return make_operation(name, config["function"])
    if class_name == "TensorFlowOpLayer":
        return make_graph_node(name, config["node_def"]["op"], config["constants"])
    if class_name in _IDENTITY_AT_INFERENCE:
        return keras.layers.Identity(name=name)
    if class_name == "RandomCrop":  # Keras 3's RandomCrop is the identity at inference
        return keras.layers.Resizing(config["height"], config["width"], crop_to_aspect_ratio=True, name=name)
    if class_name == "ThresholdedReLU":
        return keras.layers.ReLU(threshold=config["theta"], name=name)
    if class_name in _LAYER_ALIASES:
        return _deserialize_layer({"class_name": _LAYER_ALIASES[class_name], "config": config})
    if class_name == "CustomScaleLayer":
        return _make_scaled_sum(name, config["scale"])
    if class_name == "Lambda" and (replacement := _replace_known_lambda(name, config)):
        return replacement
    if config.get("activation") == "hard_sigmoid":
        linear = _deserialize_layer({"class_name": class_name, "config": config | {"activation": "linear"}})
        return lambda x, **arguments: _apply_hard_sigmoid(linear(x, **arguments), name)
    return _deserialize_layer(serialized)


def _deserialize_layer(serialized: Json) -> keras.Layer:
    class_name = serialized["class_name"]
    config = migrate_layer_config(serialized)
    if not hasattr(keras.layers, class_name) and keras.saving.get_registered_object(class_name) is None:
        raise RennError(
            f"Its layer {serialized['config']['name']!r} is a {class_name}, which is not a Keras 3 layer. "
            "Register that class with keras.saving.register_keras_serializable, and convert the model in "
            "Python."
        )
    return keras.layers.deserialize(config)


def _apply_hard_sigmoid(x: Tensor, name: str) -> Tensor:
    """Apply Keras 2's hard sigmoid, which has the slope 1/5. Keras 3's has the slope 1/6."""
    x = keras.layers.Rescaling(0.2, offset=0.5, name=f"{name}_slope")(x)
    return keras.layers.ReLU(max_value=1.0, name=f"{name}_clip")(x)


def _make_scaled_sum(name: str, scale: float) -> LayerFunction:
    """Return InceptionResNetV2's residual connection, `shortcut + scale * branch`."""

    def apply(inputs: list[Tensor], **_: object) -> Tensor:
        shortcut, branch = inputs
        branch = keras.layers.Rescaling(scale, name=f"{name}_scale")(branch)
        return keras.layers.Add(name=name)([shortcut, branch])

    return apply


def _replace_known_lambda(name: str, config: Json) -> LayerFunction | None:
    """Return a replacement for a `Lambda` that wraps a `keras.applications` function, or else None.

    The function is identified by its module and name. Its bytecode is searched as text, and never loaded.
    """
    application = _APPLICATION_MODULE.fullmatch(config.get("module") or "")
    if application is None:
        return None
    arguments = config.get("arguments") or {}
    if application[1] == "inception_resnet_v2" and set(arguments) == {"scale"}:
        return _make_scaled_sum(name, arguments["scale"])

    function = config["function"]
    code = function.encode() if isinstance(function, str) else base64.b64decode(function[0])
    module = getattr(keras.applications, application[1], None)
    preprocess = getattr(module, "preprocess_input", None)
    if arguments or preprocess is None or b"preprocess_input" not in code:
        return None

    def apply(x: Tensor, **_: object) -> Tensor:
        rescaling = make_rgb_rescaling(preprocess)
        rescaling.name = name
        x = rescaling(x)
        return keras.ops.flip(x, axis=-1) if outputs_bgr(preprocess) else x

    return apply
