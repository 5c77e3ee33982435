"""`on_device`: the full network runs on the device, with no rounds and no server."""

from collections.abc import Sequence
from typing import Any

import keras

from renn_tf import facts
from renn_tf._utils.types import Config, Tensor
from renn_tf.conversion import Parts
from renn_tf.conversion.graph import Graph, Node, Value
from renn_tf.conversion.partition import Cut, find_encoder_ends
from renn_tf.errors import RennError
from renn_tf.methods.base import Method
from renn_tf.models.base import NO_BOUND_STATEMENT
from renn_tf.models.protocol import Protocol
from renn_tf.models.split_model import SplitModel
from renn_tf.models.unwrapped_model import UnwrappedModel
from renn_tf.options import OnDeviceOptions


@keras.saving.register_keras_serializable(package="renn_tf")
class OnDeviceModel(UnwrappedModel):
    """An unsplit network. `extractor` computes the input features of the output layer, which is in `head`.

    It has no `processor`, `encoder` or `decoder`, and takes no entropy.

    Args:
        unsavable: The reason why the network's layers cannot be deserialized, if they cannot.
        **kwargs: As for `SplitModel`.
    """

    rounds = 0
    servers = 0
    d = 1

    def __init__(self, *args: Any, unsavable: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._unsavable = unsavable

    @property
    def entropy_size(self) -> int:
        """Zero, since inference is deterministic."""
        return 0

    @property
    def entropy_layout(self) -> dict[str, tuple[int, int]]:
        """Empty, since inference is deterministic."""
        return {}

    def guarantee(self) -> facts.Guarantee:
        return facts.make_on_device_guarantee()

    def device_parts(self) -> list[keras.Layer]:
        return [self.extractor, self.head]

    def protocol(self) -> Protocol:
        return Protocol(rounds=[], decode=lambda image: self.call(image, training=False))

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        features = self.extractor(self._validate_images(images), training=training)
        return self.head(features, training=training)

    def save(self, *args: Any, **kwargs: Any) -> None:
        self._check_savable()  # before Keras truncates the file, which may contain another model
        super().save(*args, **kwargs)

    def get_config(self) -> Config:
        self._check_savable()
        return super().get_config()

    def _check_savable(self) -> None:
        if self._unsavable:
            raise RennError(
                "This model cannot be saved or copied, so export it from the process that converted it. "
                f"{self._unsavable}"
            )


class OnDevice(Method[OnDeviceOptions]):
    """A clone of the network, which needs no training."""

    name = "on_device"
    options_class = OnDeviceOptions
    statement = "Nothing is sent: the full network runs on the device."
    exact = True
    servers = 0
    device_share = 1.0

    def traffic(self, cut: Cut, options: OnDeviceOptions) -> tuple[int, int, int]:
        return 0, 0, 0

    def split(self, parts: Parts, options: OnDeviceOptions, **settings: Any) -> OnDeviceModel:
        return OnDeviceModel(parts.extractor(), None, parts.head(), **settings)

    def protection(self, model: SplitModel) -> str:
        return NO_BOUND_STATEMENT if model.rounds else self.statement  # any model can set `method` to this


class SharedLayersOnDevice(OnDevice):
    """The fallback for a network that cannot be cloned: the model calls the source's layer objects.

    Args:
        reason: Why cloning failed.
    """

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def split(self, parts: Parts, options: OnDeviceOptions, **settings: Any) -> OnDeviceModel:
        graph = parts.graph
        shape = graph.input.shape[1:]
        image = keras.Input(graph.image_shape, name="device_pixels")
        x = image
        if len(shape) == 2:  # the source takes grayscale images with no channel axis
            x = keras.layers.Reshape(shape, name="drop_channel")(x)
        if parts.preprocess is not None:
            x = parts.preprocess(x)
        features = _call_source_layers(parts.cut.encoder, graph.input, parts.cut.sent, x)
        extractor = keras.Model(image, features, name="extractor")

        head_input = keras.Input(features.shape[1:], name="device_features")
        scores = _call_source_layers(parts.cut.decoder, parts.cut.returned, graph.output, head_input)
        if parts.outputs.binary:
            scores = parts.outputs.expand_binary_score(scores)
        scores = keras.layers.Identity(name="as_float32", dtype="float32")(scores)
        head = keras.Model(head_input, scores, name="head")

        parts.changes.append(
            "all layers: shared with the source, which training would change too, and the model cannot be "
            f"saved. {self._reason}"
        )
        return OnDeviceModel(extractor, None, head, unsavable=self._reason, **settings)


def make_on_device_cut(graph: Graph) -> Cut:
    """Return a partition with an empty processor, whose encoder ends at the last features.

    Those are the last vector or feature map before the output layer that no connection bypasses. If there is
    none, the encoder contains the full network.
    """
    indices_with_weights = [
        index for index, node in enumerate(graph.nodes) if getattr(node.layer, "weights", ())
    ]
    output_layer_index = max(indices_with_weights, default=0)
    candidates = [node for node in find_encoder_ends(graph) if graph.nodes.index(node) < output_layer_index]
    if not candidates:
        return Cut(
            encoder=list(graph.nodes), sent=graph.output, processor=[], returned=graph.output, decoder=[]
        )
    features = candidates[-1].output
    stop = graph.nodes.index(candidates[-1]) + 1
    return Cut(
        encoder=graph.nodes[:stop], sent=features, processor=[], returned=features, decoder=graph.nodes[stop:]
    )


def _call_source_layers(nodes: Sequence[Node], start: Value, end: Value, x: Tensor) -> Tensor:
    tensors = {start: x}
    for node in nodes:
        node.clone = None  # a failed conversion may have left an incorrect clone
        tensors.update(node.run(node.layer, tensors))
    return tensors[end]
