"""`renn compare`: combine several audits in one report."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    audits: Annotated[
        list[Path],
        typer.Argument(metavar="AUDIT...", help="Directories that `renn audit` wrote, or their audit.json."),
    ],
    out: Annotated[Path, typer.Option("--out", help="An .html file, or a directory for compare.html.")],
) -> None:
    """Compare the leakage and costs of several audits in one HTML report."""
    from renn_tf.audit.report.comparison import compare

    print(compare(audits, out))
