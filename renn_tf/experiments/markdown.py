"""Format Markdown tables, and render pages from Jinja templates."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import jinja2


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table."""
    separator = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, separator, *rows))


def load_templates(directory: Path) -> jinja2.Environment:
    """Return the Jinja environment for `directory`. An undefined variable raises an error."""
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(directory),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render_page(template: jinja2.Template, **values: object) -> str:
    """Render `template`, with exactly one trailing newline."""
    return template.render(**values).rstrip() + "\n"
