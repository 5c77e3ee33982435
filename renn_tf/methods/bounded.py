"""`bounded`: a short code sent through a Gaussian channel, whose capacity bounds the leakage per request."""

import math
from collections.abc import Callable
from typing import Any

import keras

from renn_tf import facts, layers
from renn_tf._utils.types import Tensor
from renn_tf.conversion import Parts, equivariant
from renn_tf.conversion.graph import Graph, Node
from renn_tf.conversion.partition import Cut
from renn_tf.methods import gaussian_channel
from renn_tf.methods.base import FLOAT32_BYTES, Method
from renn_tf.methods.encoder_blocks import apply_code_block
from renn_tf.models import SplitModel
from renn_tf.models.rotated.model import RotatedModel
from renn_tf.options import BoundedOptions


class Bounded(Method[BoundedOptions]):
    """Sends a norm-limited code plus noise, rotated with Gaussian counterparts. `d=1` disables rotation."""

    name = "bounded"
    options_class = BoundedOptions

    def blockers(self, graph: Graph, options: BoundedOptions) -> dict[Node, str]:
        return equivariant.find_unsupported_nodes(graph.nodes) if options.d > 1 else {}

    def traffic(self, cut: Cut, options: BoundedOptions) -> tuple[int, int, int]:
        rounds, _, reply_bytes = super().traffic(cut, options)
        return rounds, FLOAT32_BYTES * options.d * options.code_size, reply_bytes

    def split(self, parts: Parts, options: BoundedOptions, **settings: Any) -> SplitModel:
        if parts.outputs.kind != "values":
            class_count = 2 if parts.outputs.binary else parts.graph.output.shape[-1]
            gaussian_channel.check_enough_bits(options.bits, class_count, parts.outputs.multi_label)
        norm_limit, noise = gaussian_channel.build_channel(options.bits, options.code_size)
        layer_module = layers if options.d > 1 else keras.layers

        def encode_feature(feature: Tensor) -> Tensor:
            return norm_limit(apply_code_block(feature, options.code_size, options.block_width))

        def process_codes(codes: Tensor, body: Callable[[Tensor], Tensor]) -> Tensor:
            feature_size = math.prod(parts.cut.sent.shape[1:])
            x = body(layer_module.Dense(feature_size, name="expand_code")(codes))
            # A linear skip connection. Unlike the norm ReLU, it has no interference from the counterparts.
            skip = layer_module.Dense(x.shape[-1], name="skip_code")(codes)
            return layer_module.Add(name="add_code")([x, skip])

        extractor = parts.extractor(encode_feature, "a new block that computes the code")
        processor = parts.processor(options.d, options.code_size, process_codes)
        if options.d == 1:
            return SplitModel(extractor, processor, parts.head(), noise=noise, **settings)
        return RotatedModel(
            extractor,
            processor,
            parts.head(),
            noise=noise,
            counterparts="gaussian",
            critic_weight=options.critic_weight,
            **settings,
        )

    def protection(self, model: SplitModel) -> str:
        guarantee = model.guarantee()
        if guarantee is None:
            return self.statement
        statement = gaussian_channel.describe_bound(guarantee)
        if model.d > 1 and facts.protects(guarantee):
            statement += " Anything more that the rotation hides is obfuscation, and not proven."
        return statement
