"""The privacy methods. Each is a module or a subpackage, and is registered below."""

from renn_tf.methods import autogan, baselines, bounded, masked, on_device, pca, renn
from renn_tf.methods.base import REGISTRY, Method, get, register

__all__ = ["REGISTRY", "Method", "get", "register"]

register(on_device.OnDevice())
register(masked.Masked())
register(bounded.Bounded())
register(autogan.AutoGan())
register(renn.Renn())
register(baselines.Plain())
register(baselines.Noisy())
register(baselines.ExtraLayers())
register(pca.Pca())
register(pca.PcaLaplace())
