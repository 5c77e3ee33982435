"""Shared paths, options and helpers. Each benchmark renders a page in this directory from its results."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from renn_tf.errors import RennError
from renn_tf.experiments import markdown
from renn_tf.experiments.provenance import format_provenance

ROOT = Path(__file__).parent.parent
DIRECTORY = ROOT / "benchmarks"
RESULTS = DIRECTORY / "results"

PageDirectory = Annotated[Path, typer.Option(file_okay=False, help="The output directory of the page.")]
ResultsDirectory = Annotated[Path, typer.Option(file_okay=False, help="The directory of result files.")]


def render_template(template: str, **values: object) -> str:
    """Render a template in `benchmarks/templates/`."""
    templates = markdown.load_templates(Path(__file__).with_name("templates"))
    return markdown.render_page(
        templates.get_template(template), format_provenance=format_provenance, **values
    )


def run_app(app: typer.Typer) -> None:
    """Run a benchmark's command line. The package's log goes to standard error."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("renn_tf").setLevel(logging.INFO)
    try:
        app()
    except (RennError, OSError) as error:
        sys.exit(f"Error: {error}")


def create_app(help_text: str | None) -> typer.Typer:
    """Return a Typer app that is configured like `renn`."""
    return typer.Typer(
        help=help_text,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
