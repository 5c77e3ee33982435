"""Each method's options, with their defaults, constraints and help text.

The Python API, the command line and the docs all read them from here. This package imports neither Keras nor
TensorFlow, so a command can reject an invalid option immediately.
"""

from renn_tf.options.base import (
    BOOLEAN,
    NON_NEGATIVE_NUMBER,
    POSITIVE_INTEGER,
    POSITIVE_NUMBER,
    Constraint,
    Option,
    Options,
    option,
)
from renn_tf.options.methods import (
    MAX_D,
    AutoGanOptions,
    BoundedOptions,
    ExtraLayersOptions,
    GameOptions,
    MaskedOptions,
    NoisyOptions,
    OnDeviceOptions,
    PcaLaplaceOptions,
    PcaOptions,
    PlainOptions,
    RennOptions,
)

__all__ = [
    "BOOLEAN",
    "BY_METHOD",
    "MAIN_METHODS",
    "MAX_D",
    "NON_NEGATIVE_NUMBER",
    "POSITIVE_INTEGER",
    "POSITIVE_NUMBER",
    "AutoGanOptions",
    "BoundedOptions",
    "Constraint",
    "ExtraLayersOptions",
    "GameOptions",
    "MaskedOptions",
    "NoisyOptions",
    "OnDeviceOptions",
    "Option",
    "Options",
    "PcaLaplaceOptions",
    "PcaOptions",
    "PlainOptions",
    "RennOptions",
    "option",
]

# The built-in methods, the most private first. `methods.register` does not add to this.
BY_METHOD: dict[str, type[Options]] = {
    "on_device": OnDeviceOptions,
    "masked": MaskedOptions,
    "bounded": BoundedOptions,
    "autogan": AutoGanOptions,
    "renn": RennOptions,
    "plain": PlainOptions,
    "noisy": NoisyOptions,
    "extra_layers": ExtraLayersOptions,
    "pca": PcaOptions,
    "pca_laplace": PcaLaplaceOptions,
}

# The choices to list if the user specified no method. The others are the papers' baselines.
MAIN_METHODS = ("on_device", "masked", "bounded", "autogan", "renn")
