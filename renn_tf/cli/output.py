"""Format terminal output: tables, paragraphs, sizes and grouped help."""

import textwrap
from collections.abc import Sequence
from typing import Any

from typer.core import TyperCommand

from renn_tf.cli.flags import translate_messages
from renn_tf.errors import escape_control_characters

LINE_WIDTH = 80
_DEFAULT_GROUP = "Options"


class GroupedCommand(TyperCommand):
    """A command with plain-text help in groups, whose errors and log lines name its flags.

    An option's `rich_help_panel` is its group. Options without a group are listed first, so keep them few.
    """

    # Typer does not export the classes of `ctx` and `formatter`.
    def invoke(self, ctx: Any) -> Any:
        with translate_messages(self):
            return super().invoke(ctx)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], _DEFAULT_GROUP: []}
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            if row is None:
                continue
            if parameter.param_type_name == "argument":
                title = "Arguments"
            else:
                title = getattr(parameter, "rich_help_panel", None) or _DEFAULT_GROUP
            groups.setdefault(title, []).append(row)

        for title, rows in groups.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def format_table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """Format rows of cells as a table. `alignments` has "<" or ">" for each column."""
    escaped_rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*escaped_rows, strict=True)]
    lines = []
    for row in escaped_rows:
        cells = [
            f"{cell:{alignment}{width}}"
            for cell, alignment, width in zip(row, alignments, widths, strict=True)
        ]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def format_paragraph(text: str, hanging_indent: str = "") -> str:
    """Escape control characters and wrap `text` at `LINE_WIDTH`, without breaking a flag at its hyphens."""
    return textwrap.fill(
        escape_control_characters(text),
        LINE_WIDTH,
        subsequent_indent=hanging_indent,
        break_on_hyphens=False,
        break_long_words=False,
    )


def format_compact_bytes(byte_count: int) -> str:
    """Format a size for a table cell, with three significant digits: "48 B", "763 kB" or "11.8 MB"."""
    value = float(f"{byte_count:.3g}")
    for unit in ("B", "kB", "MB"):
        if value < 1000:
            return f"{value:g} {unit}"
        value /= 1000
    return f"{value:g} GB"
