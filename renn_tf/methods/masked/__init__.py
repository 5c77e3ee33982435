"""`masked`: the device runs the nonlinear layers, and two servers run the linear layers on secret shares."""

from typing import Any

from renn_tf import costs
from renn_tf.conversion import Parts
from renn_tf.conversion.graph import Node
from renn_tf.conversion.partition import Cut
from renn_tf.methods.base import Method
from renn_tf.methods.masked.model import MaskedModel
from renn_tf.methods.masked.schedule import Schedule
from renn_tf.models import SplitModel
from renn_tf.models.base import NO_BOUND_STATEMENT
from renn_tf.options import MaskedOptions


class Masked(Method[MaskedOptions]):
    """Additive secret sharing. The network is cloned unchanged, so it needs no training."""

    name = "masked"
    options_class = MaskedOptions
    statement = (
        "Each of two servers sees only random numbers, and learns nothing about the image. That needs two "
        "operators who follow the protocol and do not collude: together they can reconstruct it."
    )
    exact = True
    servers = MaskedModel.servers
    device_share = 0.1

    def split(self, parts: Parts, options: MaskedOptions, **settings: Any) -> MaskedModel:
        return MaskedModel(parts.extractor(), parts.processor(), parts.head(), **settings)

    def offloaded(self, cut: Cut) -> list[Node]:
        server_layer_ids = {id(op.layer) for round_ops in _build_schedule(cut).server_ops for op in round_ops}
        return [node for node in cut.processor if id(node.layer) in server_layer_ids]

    def traffic(self, cut: Cut, options: MaskedOptions) -> tuple[int, int, int]:
        schedule = _build_schedule(cut)
        request_bytes, reply_bytes = schedule.traffic
        return len(schedule.server_ops), request_bytes, reply_bytes

    def protection(self, model: SplitModel) -> str:
        if not isinstance(model, MaskedModel):  # any model can set `method` to this name
            return NO_BOUND_STATEMENT
        return f"{self.statement} {costs.measure(model).against_whole()}"


def _build_schedule(cut: Cut) -> Schedule:
    return Schedule(cut.processor, cut.sent, cut.returned)
