"""The command that executes a plan of runs, shared by `renn reproduce` and the benchmarks."""

from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from renn_tf.cli.options import data as data_options
from renn_tf.cli.startup import load_keras
from renn_tf.errors import RennError, make_unknown_name_error

if TYPE_CHECKING:
    from renn_tf.experiments.plan import Plan


class Stage(StrEnum):
    train = "train"
    audit = "audit"
    time = "time"


OutputDirectory = Annotated[
    Path, Option(file_okay=False, help="The directory for each run's checkpoint, model and audit report.")
]
LocalDatasets = Annotated[
    list[str] | None,
    Option("--data", metavar="NAME=DATA", help="A local copy, as in cifar10=cifar10.npz. Repeatable."),
]


def parse_local_datasets(pairs: list[str] | None) -> dict[str, str]:
    """Parse the `--data` pairs into the local path of each dataset."""
    from renn_tf.experiments.datasets import DATASETS

    known_names = sorted({dataset.source for dataset in DATASETS.values()})
    local_datasets = {}
    for pair in pairs or []:
        name, _, source = pair.partition("=")
        if not source:
            raise RennError(f"--data must be NAME=DATA, such as cifar10=cifar10.npz. Received: {pair!r}")
        if name not in known_names:
            raise make_unknown_name_error("dataset", name, known_names)
        local_datasets[name] = source
    return local_datasets


def make_run_command(
    help_text: str,
    get_plan: Callable[[], Plan],
    default_output_directory: Path,
    default_results_directory: Path | None = None,
    on_finish: Callable[[Path, Path], None] | None = None,
) -> Callable[..., None]:
    """Return a Typer command that executes the selected runs, then calls `on_finish(results, out)`."""

    def command(
        run_patterns: Annotated[
            list[str] | None,
            typer.Argument(metavar="[RUN]...", help="Names, sets, or patterns such as 'lenet-*-d3'."),
        ] = None,
        list_runs: Annotated[bool, Option("--list", help="Only print the run names, one per line.")] = False,
        stage: Annotated[
            list[Stage] | None,
            Option(help="Repeatable. Default: train and audit. Only time an idle machine."),
        ] = None,
        out: OutputDirectory = default_output_directory,
        results: Annotated[
            Path | None, Option(file_okay=False, help="The directory of result files. Default: in --out.")
        ] = default_results_directory,
        data: LocalDatasets = None,
        data_dir: data_options.DataDir = None,
        manual_dir: data_options.ManualDir = None,
        epochs: Annotated[int | None, Option(help="This and the next three override the recipes.")] = None,
        batch_size: Annotated[int | None, Option(help="Images per step.")] = None,
        learning_rate: Annotated[float | None, Option(help="The peak learning rate.")] = None,
        steps_per_execution: Annotated[int | None, Option(help="Steps per call; raise it on a GPU.")] = None,
        width: Annotated[float | None, Option(help="Scales the channels, for a trial.")] = None,
        limit: Annotated[int | None, Option(min=1, help="Images sampled per split, for a trial.")] = None,
        effort: Annotated[str, Option(metavar="quick|full|tiny", help="As for `renn audit`.")] = "quick",
        seed: Annotated[int, Option(min=0, help="Seeds the training and the attackers.")] = 0,
        overwrite: Annotated[
            bool, Option("--overwrite", help="Replace a stage that was run with other settings.")
        ] = False,
    ) -> None:
        from renn_tf.audit.simulation.budget import get_budget

        plan = get_plan()
        local_datasets = parse_local_datasets(data)
        results = results or out / "results"
        get_budget(effort)
        if list_runs:
            print("\n".join(run.name for run in plan.select(run_patterns or ["*"])))
            return
        runs = plan.select(run_patterns or [])
        failed_runs = []
        if runs:
            load_keras()
            from renn_tf.experiments.runner import Runner

            runner = Runner(
                out=out,
                results=results,
                local_datasets=local_datasets,
                recipe={
                    "epochs": epochs,
                    "batch_size": batch_size,
                    "learning_rate": learning_rate,
                    "steps_per_execution": steps_per_execution,
                },
                width=width,
                limit=limit,
                effort=effort,
                seed=seed,
                data_dir=data_dir,
                manual_dir=manual_dir,
                overwrite=overwrite,
            )
            requested_stages = stage or [Stage.train, Stage.audit]
            ordered_stages = [name for name in Stage if name in requested_stages]
            failed_runs = runner.run(runs, ordered_stages)
        elif on_finish is None or not results.is_dir():
            raise RennError("Name the runs to execute: '*' is all of them, and --list prints their names.")
        if on_finish is not None and results.is_dir():
            on_finish(results, out)
        if failed_runs:
            raise RennError(f"{len(failed_runs)} of {len(runs)} runs failed: {', '.join(failed_runs)}.")

    command.__doc__ = help_text
    return command
