"""The options class of each built-in method."""

import math
from dataclasses import dataclass
from typing import Literal

from renn_tf.errors import RennError
from renn_tf.options.base import (
    BOOLEAN,
    NON_NEGATIVE_NUMBER,
    POSITIVE_INTEGER,
    POSITIVE_NUMBER,
    Constraint,
    Options,
    is_finite,
    is_integer,
    make_choice_constraint,
    make_range_constraint,
    option,
)

MAX_D = 16
MAX_CODE_SIZE = 1024
MAX_LOCAL_STEPS = 100
DEFAULT_CRITIC_WEIGHT = 0.01

_MAX_BITS_PER_ELEMENT = 12  # far above this, float32 rounding would eliminate the noise
_DEFAULT_BITS_PER_ELEMENT = 2.5
_MIN_DEFAULT_CODE_SIZE = 4
_AUTOGAN_PAPER_CODE_SIZE = 7
_SUBNETWORK_COUNT = 4  # AutoGAN's reconstructor, discriminator, classifier and generator

_CRITIC_HELP = "The weight of the critic's loss in training. 0 disables the critic."
_BLOCK_STRIDE_HELP = "That block downsamples the feature map by this factor, which makes width cheaper."
_BLOCK_SKIP_HELP = "Whether that block has a linear skip connection."
_BLOCK_WIDTH_HELP = (
    "The channels of the block that the method adds to the encoder. By default the feature's, up to 64."
)
_CODE_SIZE_HELP = "The number of elements in the code."
_BITS_HELP = "The bound on the information that a request carries about the image."


@dataclass(frozen=True, kw_only=True)
class OnDeviceOptions(Options):
    """`on_device` has no options."""

    summary = "The full network runs on the device, and nothing is sent. Choose it if the network fits."


@dataclass(frozen=True, kw_only=True)
class MaskedOptions(Options):
    """`masked` has no options."""

    summary = "Each of two servers sees only random numbers. It needs two non-colluding operators."


@dataclass(frozen=True, kw_only=True)
class BoundedOptions(Options):
    """The options of `bounded`."""

    summary = "One server gets a short noisy code, with a proven bound in bits. That can still be the label."

    d: int = option(
        8,
        make_range_constraint(1, MAX_D),
        "The number of components that are rotated together. 1 disables rotation.",
    )
    bits: float = option(8.0, POSITIVE_NUMBER, _BITS_HELP)
    code_size: int = option(
        None, POSITIVE_INTEGER, f"{_CODE_SIZE_HELP} By default 4, and more above 10 bits."
    )
    critic_weight: float = option(DEFAULT_CRITIC_WEIGHT, NON_NEGATIVE_NUMBER, _CRITIC_HELP)
    block_width: int | None = option(None, POSITIVE_INTEGER, _BLOCK_WIDTH_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.code_size is None:
            self._set_field(
                "code_size", max(_MIN_DEFAULT_CODE_SIZE, math.ceil(self.bits / _DEFAULT_BITS_PER_ELEMENT))
            )
        _check_capacity(self.bits, self.code_size)
        if self.d == 1 and self.critic_weight not in (0, DEFAULT_CRITIC_WEIGHT):
            raise RennError(
                "With `d=1` nothing is rotated, so there is no critic. Omit `critic_weight`. "
                f"Received: critic_weight={self.critic_weight!r}"
            )


@dataclass(frozen=True, kw_only=True)
class RennOptions(Options):
    """The options of `renn`."""

    summary = "The RENN paper's rotation. It is obfuscation: assume the server can reconstruct the image."

    d: int = option(3, make_range_constraint(2, MAX_D), "The number of components that are rotated together.")
    counterparts: str = option(
        "generated",
        make_choice_constraint("generated", "images"),
        "The source of the decoy features: a generator, or the caller's other images.",
    )
    critic_weight: float = option(DEFAULT_CRITIC_WEIGHT, NON_NEGATIVE_NUMBER, _CRITIC_HELP)
    block_width: int | None = option(None, POSITIVE_INTEGER, _BLOCK_WIDTH_HELP)
    block_stride: int = option(1, POSITIVE_INTEGER, _BLOCK_STRIDE_HELP)
    block_skip: bool = option(False, BOOLEAN, _BLOCK_SKIP_HELP)
    channels: int | Literal["auto"] | None = option(
        None,
        Constraint(
            "a positive integer, or auto", lambda value: value == "auto" or POSITIVE_INTEGER.accepts(value)
        ),
        "The number of channels in a request. auto limits a request to about the size of a JPEG. The default "
        "is auto if the cut is selected automatically, and otherwise all channels.",
    )


def _is_valid_local_steps(value: object) -> bool:
    counts = value if isinstance(value, list | tuple) else [value] * _SUBNETWORK_COUNT
    return len(counts) == _SUBNETWORK_COUNT and all(
        is_integer(n) and 0 <= n <= MAX_LOCAL_STEPS for n in counts
    )


@dataclass(frozen=True, kw_only=True)
class GameOptions(Options):
    """The loss weights and step counts of AutoGAN-DRP's adversarial training.

    The generator minimizes `alpha L_C - beta L_D - gamma L_R + penalty max(0, epsilon - L_R)`.
    """

    alpha: float = option(1.0, NON_NEGATIVE_NUMBER, "The weight of the classifier's loss L_C.")
    beta: float = option(0.1, NON_NEGATIVE_NUMBER, "The weight of the discriminator's loss L_D.")
    gamma: float = option(1.0, NON_NEGATIVE_NUMBER, "The weight of the reconstructor's loss L_R.")
    epsilon: float = option(
        0.0,
        Constraint(
            "a mean squared error on pixels in [0, 1], such as 0.02",
            lambda value: is_finite(value) and 0 <= value <= 1,
        ),
        "The target minimum of L_R. 0 disables the penalty.",
    )
    penalty: float = option(10.0, NON_NEGATIVE_NUMBER, "The weight of the penalty for L_R below epsilon.")
    target_variance: float = option(
        0.5, NON_NEGATIVE_NUMBER, "The per-pixel variance of the Gaussian target, around the mean image."
    )
    local_steps: tuple[int, ...] = option(
        (5, 5, 5, 5),
        Constraint(f"an integer up to {MAX_LOCAL_STEPS}, or four as in [5,5,5,5]", _is_valid_local_steps),
        "The updates per batch of the reconstructor, discriminator, classifier and generator.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.local_steps, list | tuple):
            self._set_field("local_steps", [self.local_steps] * _SUBNETWORK_COUNT)
        self._set_field("local_steps", tuple(int(count) for count in self.local_steps))
        if not any(self.local_steps):
            raise RennError(
                "`local_steps` must not be all 0, or nothing would be trained. The paper uses 5. "
                f"Received: local_steps={self.local_steps!r}"
            )


@dataclass(frozen=True, kw_only=True)
class AutoGanOptions(GameOptions):
    """The options of `autogan`."""

    summary = "For access control: the server learns the prediction. Only with bits is a bound proven."

    code_size: int = option(
        _AUTOGAN_PAPER_CODE_SIZE, make_range_constraint(1, MAX_CODE_SIZE), _CODE_SIZE_HELP
    )
    bits: float | None = option(None, POSITIVE_NUMBER, f"{_BITS_HELP} By default there is none.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bits is not None:
            _check_capacity(self.bits, self.code_size)


@dataclass(frozen=True, kw_only=True)
class PlainOptions(Options):
    """`plain` has no options."""

    summary = "No protection: the server can reconstruct the image. It is a baseline."


@dataclass(frozen=True, kw_only=True)
class NoisyOptions(Options):
    """The options of `noisy`."""

    summary = "The feature plus Gaussian noise, with no proven bound. It is a baseline."

    gamma: float = option(
        0.5, POSITIVE_NUMBER, "The standard deviation of the noise. The paper uses 0.2, 0.5 and 1.0."
    )


@dataclass(frozen=True, kw_only=True)
class ExtraLayersOptions(Options):
    """The options of `extra_layers`."""

    summary = "The layers of renn with no rotation, and so with no protection. It is a baseline."

    block_width: int | None = option(None, POSITIVE_INTEGER, _BLOCK_WIDTH_HELP)
    block_stride: int = option(1, POSITIVE_INTEGER, _BLOCK_STRIDE_HELP)
    block_skip: bool = option(False, BOOLEAN, _BLOCK_SKIP_HELP)


@dataclass(frozen=True, kw_only=True)
class PcaOptions(Options):
    """The options of `pca`."""

    summary = "A code of principal components, with no proven bound. It is a baseline."

    code_size: int = option(
        _AUTOGAN_PAPER_CODE_SIZE, make_range_constraint(1, MAX_CODE_SIZE), _CODE_SIZE_HELP
    )


@dataclass(frozen=True, kw_only=True)
class PcaLaplaceOptions(PcaOptions):
    """The options of `pca_laplace`."""

    summary = "Principal components plus Laplace noise, with no proven bound. It is a baseline."

    noise_scale: float = option(0.25, POSITIVE_NUMBER, "The scale of the Laplace noise.")


def _check_capacity(bits: float, code_size: int) -> None:
    if bits > _MAX_BITS_PER_ELEMENT * code_size:
        raise RennError(
            f"A code carries at most {_MAX_BITS_PER_ELEMENT} bits per element. Increase `code_size` or "
            f"reduce `bits`. Received: bits={bits!r}, code_size={code_size!r}"
        )
