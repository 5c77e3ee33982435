"""The Gaussian channel of `bounded`, and of `autogan` with `bits`: a bound on the code's norm, then noise."""

import math

from renn_tf import facts, layers
from renn_tf._utils.formatting import round_up_bits
from renn_tf.errors import RennError


def check_enough_bits(bits: float, class_count: int, multi_label: bool) -> None:
    """Raise if a capacity of `bits` cannot distinguish the classes, regardless of training.

    Multi-label targets are often correlated, so they only require one bit.
    """
    min_bits = 1.0 if multi_label else math.log2(class_count)
    if bits < min_bits:
        purpose = "predict even one label" if multi_label else f"distinguish {class_count:,} classes"
        raise RennError(
            f"`bits` must be at least {round_up_bits(min_bits):g} to {purpose}, or many predictions would be "
            "wrong. Increase it, or use on_device or masked, which reveal nothing to a server. "
            f"Received: bits={bits:g}"
        )


def build_channel(bits: float, code_size: int) -> tuple[layers.NormLimit, layers.AddNoise]:
    """Return the extractor's last layer and the noise layer of a channel with a capacity of `bits`."""
    power = float(2 ** (2 * bits / code_size) - 1)  # solves bits = code_size / 2 * log2(1 + power)
    noise = layers.AddNoise(1.0, scale=(1 + power) ** -0.5, name="noise")
    return layers.NormLimit(power, name="norm_limit"), noise


def describe_bound(guarantee: facts.Guarantee) -> str:
    """Return the privacy statement for the channel's `guarantee`."""
    bits = round_up_bits(guarantee["bits"])
    if not facts.protects(guarantee):
        return (
            f"No protection: a request can carry {bits:g} bits, and any bound above "
            f"{facts.MAX_PROTECTIVE_BITS} bits is enough to identify every image. Assume that the server can "
            "reconstruct the image."
        )
    return (
        f"A request carries at most {bits:g} bits about the image, on average over images; that can be its "
        "label, and sending the image again can leak as many more."
    )
