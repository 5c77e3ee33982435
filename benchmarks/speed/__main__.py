"""The command line: `python -m benchmarks.speed [ROW ...]`."""

import gc
import os
from typing import Annotated

import typer

from renn_tf.cli.startup import load_keras

# Every variant uses all cores, regardless of the environment. To use fewer, use `taskset`.
for _variable in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
    os.environ.pop(_variable, None)
os.environ["CUDA_VISIBLE_DEVICES"] = ""
load_keras(onednn=False)  # as in a user's own program
gc.freeze()  # a full collection would otherwise traverse all of TensorFlow's objects

from benchmarks import pages  # noqa: E402
from benchmarks.speed import rows  # noqa: E402
from benchmarks.speed.fixtures import BenchmarkConfig  # noqa: E402
from benchmarks.speed.timing import Schedule  # noqa: E402

app = pages.create_app(None)


@app.command()
def main(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ROW]...", help=f"Of {', '.join(rows.ROWS)}; by default all."),
    ] = None,
    rounds: Annotated[
        int, typer.Option(min=1, help="Timing rounds of training, growth and the cold start.")
    ] = BenchmarkConfig.slow.rounds,
    page_only: Annotated[bool, typer.Option("--page-only", help="Only write the page.")] = False,
    results: pages.ResultsDirectory = pages.RESULTS,
    to: pages.PageDirectory = pages.DIRECTORY,
) -> None:
    """Measure rows, merge them into speed.json, and write speed.md. Keep the machine idle."""
    config = BenchmarkConfig(slow=Schedule(rounds, BenchmarkConfig.slow.sample_seconds))
    if page_only:
        names = []
    elif not names:
        names = list(rows.ROWS)
    rows.run_rows(names, config, results, to)


pages.run_app(app)
