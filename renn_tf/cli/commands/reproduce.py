"""`renn reproduce`: run part of the RENN paper's grid, and write its tables."""

from pathlib import Path
from typing import TYPE_CHECKING

from renn_tf.cli.options.run import make_run_command

if TYPE_CHECKING:
    from renn_tf.experiments.plan import Plan

_HELP_TEXT = """Run part of the RENN paper's grid, and write its tables with our results beside the paper's.

A run is named ARCHITECTURE-DATA-VARIANT. The set 'paper' is all that the paper reports, 'short' is LeNet
on CIFAR-10, and 'short-resnet20' adds ResNet-20. Repeat the command to resume. With no run, it only writes
tables.md from the results so far.
"""


def _get_grid() -> Plan:
    from renn_tf.experiments.grid import GRID

    return GRID


def _write_tables(results: Path, out: Path) -> None:
    from renn_tf._utils.files import write_text
    from renn_tf.experiments.tables import render_tables_page

    write_text(out / "tables.md", render_tables_page(_get_grid().read_results(results)))
    print(out / "tables.md")


command = make_run_command(_HELP_TEXT, _get_grid, Path("runs/paper"), on_finish=_write_tables)
