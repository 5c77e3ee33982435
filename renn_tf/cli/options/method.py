"""The flags that select a method and set its options. `renn_tf.options` defines their help and bounds."""

import json
import shlex
from collections.abc import Collection
from typing import Annotated, Any

from typer import Option
from typer.models import OptionInfo

from renn_tf import options
from renn_tf.errors import RennError

PANEL = "The method's options"

_DEDICATED_FLAGS = ("d", "bits", "code_size", "channels", "counterparts", "critic_weight", "gamma")
# Arguments of `zoo.build` and `convert` that are not method options.
_RESERVED_NAMES = (
    "name",
    "model",
    "data",
    "method",
    "input_shape",
    "num_classes",
    "multi_label",
    "class_names",
    "encoder_until",
    "processor_until",
    "device_size",
    "preprocess",
    "image_size",
    "image_fit",
    "output_kind",
    "freeze",
)


def _make_option_flag(name: str, metavar: str) -> OptionInfo:
    """Return the flag of an option, whose help has a sentence for each method that accepts it."""
    methods_by_sentence: dict[str, list[str]] = {}
    for method, options_class in options.BY_METHOD.items():
        description = options_class.describe().get(name)
        if description is None:
            continue
        sentence = description.help
        if description.default is not None:
            sentence += f" Default: {description.default}."
        methods_by_sentence.setdefault(sentence, []).append(method)
    sentences = [f"{', '.join(methods)}: {sentence}" for sentence, methods in methods_by_sentence.items()]
    return Option(
        f"--{name.replace('_', '-')}", metavar=metavar, help=" ".join(sentences), rich_help_panel=PANEL
    )


def _describe_extra_options() -> str:
    sentences = []
    for method, options_class in options.BY_METHOD.items():
        names = [name for name in options_class.describe() if name not in _DEDICATED_FLAGS]
        if names:
            sentences.append(f"{method} takes {', '.join(names)}.")
    return " ".join(sentences)


Method = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help=f"The privacy method: {', '.join(options.MAIN_METHODS)}, or a baseline. Omit it to print a "
        "summary of each. `renn plan SOURCE` recommends one.",
    ),
]
D = Annotated[int | None, _make_option_flag("d", "N")]
Bits = Annotated[float | None, _make_option_flag("bits", "BITS")]
CodeSize = Annotated[int | None, _make_option_flag("code_size", "N")]
Channels = Annotated[str | None, _make_option_flag("channels", "N|auto")]
Counterparts = Annotated[str | None, _make_option_flag("counterparts", "generated|images")]
CriticWeight = Annotated[float | None, _make_option_flag("critic_weight", "WEIGHT")]
Gamma = Annotated[float | None, _make_option_flag("gamma", "NUMBER")]
ExtraOptions = Annotated[
    list[str] | None,
    Option(
        "--option",
        metavar="NAME=VALUE",
        help=f"Any other option of the method. Repeatable. {_describe_extra_options()}",
        rich_help_panel=PANEL,
    ),
]


def collect_options(pairs: list[str] | None, channels: str | None = None, **flags: object) -> dict[str, Any]:
    """Merge the provided flags with the NAME=VALUE pairs, whose values are JSON or plain strings."""
    values = {name: value for name, value in flags.items() if value is not None}
    if channels is not None:
        values["channels"] = _parse_value(channels)
    for pair in pairs or []:
        name, _, text = pair.partition("=")
        name = name.strip().replace("-", "_")
        if not name or not text.strip():
            raise RennError(f"--option must be NAME=VALUE, such as block_width=32. Received: {pair!r}")
        if name in values or name in _RESERVED_NAMES:
            raise RennError(f"--option {name} is already set, by the data or by another argument.")
        values[name] = _parse_value(text.strip())
    return values


def validate_options(method: str, values: dict[str, Any], ignored_names: Collection[str] = ()) -> None:
    """Validate the options of a built-in method, before TensorFlow is loaded.

    `ignored_names` are the keys of `values` that are not method options.
    """
    if method in options.BY_METHOD:
        method_values = {name: value for name, value in values.items() if name not in ignored_names}
        options.BY_METHOD[method].parse(method, method_values)


def make_missing_method_error(source: str, excluded_methods: Collection[str] = ()) -> RennError:
    """Return the error for a missing --method, with a summary of each main method."""
    choices = [name for name in options.MAIN_METHODS if name not in excluded_methods]
    width = max(len(name) for name in choices)
    lines = [f"  {name:{width}}  {options.BY_METHOD[name].summary}" for name in choices]
    hint = f"`renn plan {shlex.quote(source)}` compares their costs, and recommends one."
    return RennError("\n".join(["Choose a privacy method with --method:", *lines, hint]))


def _parse_value(text: str) -> object:
    try:
        return json.loads(text.lower())
    except json.JSONDecodeError:
        return text
