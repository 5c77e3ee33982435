"""Register the subcommands, and print user errors without a traceback."""

import functools
import importlib
import logging
import os
import pkgutil
import sys
from typing import Annotated, Any

import typer

from renn_tf import __version__
from renn_tf.cli import commands
from renn_tf.cli.flags import translate_parameters
from renn_tf.cli.output import GroupedCommand
from renn_tf.errors import RennError, escape_control_characters, translate_disk_full_errors

app = typer.Typer(
    help="Train, audit, export and serve models for private split inference.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks can show local variables, which can be keys
    rich_markup_mode=None,
)


def _register_commands() -> None:
    for module_info in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{module_info.name}")
        register = app.command(module_info.name.replace("_", "-"), cls=GroupedCommand)
        register(module.command)


_register_commands()


@functools.cache
def _build_command_group() -> Any:
    return typer.main.get_command(app)


def translate_for_command(text: str, command_name: str) -> str:
    """Return a library message as the subcommand `command_name` prints it, with flags for parameters."""
    return translate_parameters(text, _build_command_group().commands[command_name])


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"renn-tf {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


class _EscapingFormatter(logging.Formatter):
    """Escapes terminal control characters, which a logged file name can contain."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record), keep="\n")


def main() -> None:
    """Run the command line. The package's log goes to standard error."""
    log = logging.getLogger("renn_tf")
    # Log to a duplicate descriptor, which `suppress_native_stderr` does not redirect.
    handler = logging.StreamHandler(os.fdopen(os.dup(2), "w", errors="backslashreplace"))
    handler.setFormatter(_EscapingFormatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with translate_disk_full_errors():
            app(prog_name="renn")
    except (RennError, OSError) as error:
        sys.exit(escape_control_characters(f"Error: {error}", keep="\n"))
