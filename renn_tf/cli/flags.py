"""Translate the Python parameters in library messages into the flags of the running command."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from typer.core import TyperCommand

from renn_tf.errors import RennError

_PARAMETER_PATTERN = re.compile(r"`(?P<name>[a-z][a-z0-9_]*)(?:=(?P<value>[^`]+))?`")
# The library parameters whose flag is not their own name with hyphens.
_FLAG_BY_PARAMETER = {
    "exclude_classes": "--exclude-class",
    "include_classes": "--include-class",
    "image_shape": "--image-size",
    "list_runs": "--list",
    "servers": "--server",
    "sparsity": "--prune",
}


def translate_parameters(text: str, command: TyperCommand) -> str:
    """Replace each `name` or `name=value` in backticks with its flag, if `command` has that option.

    For example, `quantize="int8"` becomes --quantize int8, and `pack=False` becomes --no-pack.
    """
    options = {flag: option for option in command.params for flag in option.opts}

    def translate_match(match: re.Match[str]) -> str:
        name, value = match["name"], match["value"]
        flag = _FLAG_BY_PARAMETER.get(name, f"--{name.replace('_', '-')}")
        option = options.get(flag)
        if option is None:
            return match[0]
        if value is None:
            return flag
        if not getattr(option, "is_flag", False):
            return f"{flag} {_format_value(value)}"
        if value == "True":
            return flag
        if value == "False" and option.secondary_opts:
            return option.secondary_opts[0]
        return match[0]

    return _PARAMETER_PATTERN.sub(translate_match, text)


@contextmanager
def translate_messages(command: TyperCommand) -> Iterator[None]:
    """Apply `translate_parameters` to the package's log records, and to a `RennError` that propagates."""
    # A logger's filters do not apply to its descendants, and a handler's filters apply to that handler only.
    previous_factory = logging.getLogRecordFactory()

    def make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = previous_factory(*args, **kwargs)
        if str(record.name).partition(".")[0] == "renn_tf":
            record.msg, record.args = translate_parameters(record.getMessage(), command), ()
        return record

    logging.setLogRecordFactory(make_record)
    try:
        yield
    except RennError as error:
        error.args = tuple(
            translate_parameters(argument, command) if isinstance(argument, str) else argument
            for argument in error.args
        )
        raise
    finally:
        logging.setLogRecordFactory(previous_factory)


def _format_value(literal: str) -> str:
    """Return a Python literal as a flag's value: without quotes, unless the shell needs them."""
    match = re.fullmatch(r"""(["'])([\w./:+-]+)\1""", literal)
    return literal if match is None else match[2]
