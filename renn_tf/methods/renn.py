"""RENN (Zhang et al., arXiv 2006.13016): a secret rotation mixes the feature with d - 1 counterparts."""

import math
from collections.abc import Callable
from typing import Any

from renn_tf import layers
from renn_tf._utils.types import Tensor
from renn_tf.conversion import Parts, equivariant
from renn_tf.conversion.graph import Graph, Node
from renn_tf.conversion.partition import Cut
from renn_tf.errors import RennError
from renn_tf.methods.base import Method
from renn_tf.methods.encoder_blocks import build_signed_extractor
from renn_tf.models import SplitModel
from renn_tf.models.rotated.model import RotatedModel
from renn_tf.options import RennOptions

_ELEMENTS_PER_PIXEL = 1 / 8  # one bit per pixel in int8, and few JPEG files are smaller than that
_MIN_AUTO_CHANNELS = 4


class Renn(Method[RennOptions]):
    """An equivariant processor, with a signed block and a counterpart generator on the device."""

    name = "renn"
    options_class = RennOptions
    with_chosen_cuts = {"channels": "auto"}

    def blockers(self, graph: Graph, options: RennOptions) -> dict[Node, str]:
        return equivariant.find_unsupported_nodes(graph.nodes)

    def traffic(self, cut: Cut, options: RennOptions) -> tuple[int, int, int]:
        rounds, request_bytes, reply_bytes = super().traffic(cut, options)
        feature_channels = cut.sent.shape[-1]
        channels = min(_resolve_channels(cut, options), feature_channels)
        return rounds, request_bytes * channels // feature_channels, reply_bytes

    def split(self, parts: Parts, options: RennOptions, **settings: Any) -> RotatedModel:
        *spatial_shape, feature_channels = parts.cut.sent.shape[1:]
        channels = _resolve_channels(parts.cut, options)
        _check_channels(channels, spatial_shape, feature_channels)

        def expand_and_process(x: Tensor, body: Callable[[Tensor], Tensor]) -> Tensor:
            x = layers.Reshape((*spatial_shape, channels), name="narrow_features")(x)
            return body(layers.Dense(feature_channels, name="widen")(x))

        extractor = build_signed_extractor(
            parts, options.block_width, channels, stride=options.block_stride, skip=options.block_skip
        )
        size = math.prod(spatial_shape) * channels
        if channels < feature_channels:
            parts.changes.append(
                f"widen: new, since a request has only {channels} of the {feature_channels} channels"
            )
            processor = parts.processor(options.d, size, expand_and_process)
        else:
            processor = parts.processor(options.d, size)
        return RotatedModel(
            extractor,
            processor,
            parts.head(),
            counterparts=options.counterparts,
            critic_weight=options.critic_weight,
            **settings,
        )

    def protection(self, model: SplitModel) -> str:
        prefix = "The rotation is obfuscation, not encryption."
        if model.counterparts == "images":
            return (
                f"{prefix} The server can reconstruct all {model.d} images in a request. At best, it cannot "
                "tell which is yours, and an image that is sent alone does not have even that protection."
            )
        return (
            f"{prefix} Assume that the server can identify your image among the {model.d}, and "
            "reconstruct it."
        )


def _resolve_channels(cut: Cut, options: RennOptions) -> int:
    """Return the number of channels to send. "auto" targets one bit per input pixel in an int8 request."""
    *spatial_shape, feature_channels = cut.sent.shape[1:]
    if options.channels is None:
        return feature_channels
    if options.channels != "auto":
        return options.channels
    image = cut.encoder[0].inputs[0]
    pixel_count = math.prod(image.shape[1:3])
    target_channels = int(_ELEMENTS_PER_PIXEL * pixel_count / (options.d * math.prod(spatial_shape)))
    return min(max(target_channels, _MIN_AUTO_CHANNELS), feature_channels)


def _check_channels(channels: int, spatial_shape: list[int], feature_channels: int) -> None:
    """Validate `channels` against the feature at the cut. For a vector, `spatial_shape` is empty."""
    min_channels = 1 if spatial_shape else min(2, feature_channels)  # layer norm maps one element to zero
    if not min_channels <= channels <= feature_channels:
        raise RennError(
            f"`channels` must be {min_channels} to {feature_channels} at this cut. "
            f"Received: channels={channels}"
        )
