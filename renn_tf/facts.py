"""The deployment properties that a model and a bundle's manifest declare, besides `rounds` and `servers`.

Export, the clients and the audit branch on these properties, and never on the name of a method.
"""

from dataclasses import dataclass
from typing import Literal, NotRequired, TypedDict, TypeGuard

from renn_tf.errors import RennError, make_unknown_name_error

# How features are sent: as floats, or as additive secret shares modulo 2^24, which must arrive exactly.
Encoding = Literal["numbers", "shares"]
Proof = Literal["nothing_sent", "secret_sharing", "noisy_channel"]
OutputKind = Literal["probabilities", "logits", "values"]
Interpolation = Literal["bilinear", "bicubic"]

# A longer code can identify every image ever taken, so a higher bound gives no protection.
MAX_PROTECTIVE_BITS = 64


class Guarantee(TypedDict):
    """A proven upper bound on what a server learns about an image.

    Attributes:
        bits: The maximum information that one server gains from the requests for one image.
        proof: The argument that proves the bound.
        conditions: The assumptions of the proof, one sentence each.
        code_size: For a noisy channel, the number of elements in the code.
        power: For a noisy channel, the ratio of the code's power to the noise's power.
    """

    bits: float
    proof: Proof
    conditions: list[str]
    code_size: NotRequired[int]
    power: NotRequired[float]


# Manifests and audits store the `conditions` of the guarantees below.
def make_on_device_guarantee() -> Guarantee:
    """Return the guarantee of a model that has no server."""
    return Guarantee(
        bits=0.0,
        proof="nothing_sent",
        conditions=["The app itself sends neither the picture nor the answer anywhere."],
    )


def make_secret_sharing_guarantee() -> Guarantee:
    """Return the guarantee of a model that sends one random secret share to each of two servers."""
    return Guarantee(
        bits=0.0,
        proof="secret_sharing",
        conditions=[
            "The two servers have different operators, who do not share what they see.",
            "Nobody can read the traffic to both servers: each has its own TLS, and no proxy serves both.",
            "The device draws every mask from a secure generator, and uses it once.",
        ],
    )


def make_noisy_channel_guarantee(bits: float, code_size: int, power: float) -> Guarantee:
    """Return the guarantee of a model that sends a short code with Gaussian noise."""
    return Guarantee(
        bits=bits,
        proof="noisy_channel",
        conditions=[
            "The limit is an average over pictures, so an unusual picture can give away more.",
            "The limit is for one request. Sending a picture again gives away as much again.",
            "The device draws fresh noise from a secure generator for every request.",
        ],
        code_size=code_size,
        power=power,
    )


def protects(guarantee: Guarantee | None) -> TypeGuard[Guarantee]:
    """Return True if a bound is proven, and is at most `MAX_PROTECTIVE_BITS`."""
    # The bits are computed from stored constants, so rounding can put a bound of 64 slightly above it.
    return guarantee is not None and round(guarantee["bits"], 4) <= MAX_PROTECTIVE_BITS


def describe_leakage(guarantee: Guarantee | None) -> str:
    """Return a short table entry for what a server must be assumed to learn."""
    if not protects(guarantee):
        return "the picture"
    if guarantee["proof"] == "nothing_sent":
        return "nothing is sent"
    if guarantee["proof"] == "secret_sharing":
        return "nothing, unless the servers collude"
    return f"at most {guarantee['bits']:.3g} bits"


@dataclass(frozen=True)
class ImageFit:
    """How an image of any size is resized to a model's input.

    Attributes:
        crop: None stretches the entire image. Otherwise take the largest centered box with the input's aspect
            ratio, and keep this fraction of its height and width: 0.875 leaves a margin of 1/16.
        interpolation: The antialiased filter that resizes the image, or the box.
    """

    crop: float | None = None
    interpolation: Interpolation = "bilinear"

    def __post_init__(self) -> None:
        if self.crop is not None and not 0 < self.crop <= 1:
            raise RennError(f"`crop` must be in (0, 1], or None. Received: crop={self.crop!r}")
        if self.interpolation not in ("bilinear", "bicubic"):
            raise make_unknown_name_error("interpolation", self.interpolation, ("bilinear", "bicubic"))


STRETCH = ImageFit()
