"""The RENN paper's baselines, which use no rotation."""

from typing import Any

from renn_tf import layers
from renn_tf.conversion import Parts
from renn_tf.methods.base import Method
from renn_tf.methods.encoder_blocks import build_signed_extractor
from renn_tf.models import SplitModel
from renn_tf.options import ExtraLayersOptions, NoisyOptions, PlainOptions

NO_BOUND_CLAUSE = "no bound on the leakage is proven, and the server learns the prediction by design."
_NO_PROTECTION = "No protection: the server receives the unmodified feature, and can reconstruct the image."


class Plain(Method[PlainOptions]):
    """The unmodified network, in three partitions."""

    name = "plain"
    options_class = PlainOptions
    statement = _NO_PROTECTION
    exact = True


class Noisy(Method[NoisyOptions]):
    """Sends the feature plus Gaussian noise of standard deviation `gamma`."""

    name = "noisy"
    options_class = NoisyOptions
    statement = f"Noise is added to the feature, but {NO_BOUND_CLAUSE}"

    def split(self, parts: Parts, options: NoisyOptions, **settings: Any) -> SplitModel:
        noise = layers.AddNoise(options.gamma, name="noise")
        return super().split(parts, options, noise=noise, **settings)


class ExtraLayers(Method[ExtraLayersOptions]):
    """The layers of `renn`, with no rotation and no critic."""

    name = "extra_layers"
    options_class = ExtraLayersOptions
    statement = _NO_PROTECTION

    def split(self, parts: Parts, options: ExtraLayersOptions, **settings: Any) -> SplitModel:
        extractor = build_signed_extractor(
            parts, options.block_width, stride=options.block_stride, skip=options.block_skip
        )
        return SplitModel(extractor, parts.processor(), parts.head(), **settings)
