"""The split model of the `masked` method."""

import math
from typing import Any

import keras
from keras import ops

from renn_tf import costs, facts
from renn_tf._utils.types import Tensor
from renn_tf.conversion.graph import Graph
from renn_tf.errors import RennError
from renn_tf.methods.masked.protocol import MaskedProtocol, compute_round_shapes
from renn_tf.methods.masked.schedule import Schedule
from renn_tf.models.protocol import Protocol
from renn_tf.models.unwrapped_model import UnwrappedModel


@keras.saving.register_keras_serializable(package="renn_tf")
class MaskedModel(UnwrappedModel):
    """An unmodified network, whose convolutions and dense layers between the cuts deploy to two servers.

    `fit`, `predict` and `evaluate` run the network directly. The masks cancel exactly, so a bundle differs
    from it only by rounding. There is no `encoder` or `decoder`, and `extractor`'s output must never be sent:
    `protocol()` defines the device's steps.
    """

    processor: keras.Model
    servers = 2
    encoding = "shares"
    d = 2  # one component per server

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        graph = Graph(self.processor)
        self.schedule = Schedule(graph.nodes, graph.input, graph.output)
        if not self.schedule.server_ops:
            raise RennError(
                "No convolution or dense layer lies between these cuts, so the servers would have nothing to "
                "compute. Move the cuts further apart."
            )
        self.rounds = len(self.schedule.server_ops)

    @property
    def entropy_size(self) -> int:
        """The number of uniform values that the first round takes."""
        return compute_round_shapes(self.schedule, 0)["entropy"][1]

    @property
    def entropy_layout(self) -> dict[str, tuple[int, int]]:
        """All of the entropy is used for "masks"."""
        return {"masks": (0, self.entropy_size)}

    def device_parts(self) -> list[keras.Layer]:
        operations = [node.layer for step_nodes in self.schedule.device_nodes for node in step_nodes]
        layers = [layer for layer in operations if isinstance(layer, keras.Layer)]  # an op has no weights
        return [self.extractor, *layers, self.head]

    def count_server_weights(self) -> int:
        """Count the weights of the offloaded kernels. The server graph repeats a shared kernel per call."""
        return sum(math.prod(op.kernel_shape) for op in self.schedule.all_server_ops)

    def guarantee(self) -> facts.Guarantee:
        """Return the bound for one server, which is 0 bits for any number of requests."""
        return facts.make_secret_sharing_guarantee()

    def protocol(self) -> Protocol:
        return MaskedProtocol(self.extractor, self.schedule, self.head).to_protocol()

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        x = self.extractor(self._validate_images(images), training=training)
        x = self.processor(ops.reshape(x, (-1, *self.processor.input_shape[1:])), training=training)
        return self.head(ops.reshape(x, (-1, *self.head.input_shape[1:])), training=training)


@costs.measure_network.register
def _measure_masked_network(model: MaskedModel) -> costs.Costs:
    schedule = model.schedule
    submodels = (model.extractor, model.processor, model.head)
    macs = sum(costs.count_macs(submodel) for submodel in submodels)
    parameters = sum(submodel.count_params() for submodel in submodels)
    request_bytes, reply_bytes = schedule.traffic
    whole_bytes = costs.estimate_int8_bytes(submodels)
    server_layers = [op.layer for round_ops in schedule.server_ops for op in round_ops]
    overhead_bytes = schedule.check_bytes + costs.estimate_secret_sharing_bytes(model.rounds, server_layers)
    return costs.Costs(
        parameters=parameters,
        device_macs=macs - schedule.server_macs,
        server_macs=schedule.server_macs,
        request_bytes=request_bytes,
        device_share=1 - schedule.server_macs / macs,
        device_parameters=parameters - schedule.server_weight_count,
        reply_bytes=reply_bytes,
        rounds=model.rounds,
        device_bytes=whole_bytes - schedule.server_weight_count + overhead_bytes,
        whole_bytes=whole_bytes,
        whole_macs=macs,
    )
