"""`renn audit`: attack a model and report what it leaks."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from renn_tf.cli.options import data as data_options
from renn_tf.cli.startup import load_keras, suppress_native_stderr
from renn_tf.errors import RennError

THRESHOLD_EXIT_CODE = 3


def command(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL|BUNDLE|ENCODER",
            help="A .keras file, a run directory, a preset or a bundle. Or a third-party encoder, as a "
            ".keras or .tflite file.",
        ),
    ],
    out: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The directory for report.html and audit.json.")
    ],
    data: data_options.OptionalSource = None,
    effort: Annotated[
        str,
        typer.Option(
            metavar="quick|full|tiny",
            help="quick takes minutes. full trains the paper's networks, and needs a GPU. tiny is for tests.",
        ),
    ] = "quick",
    fail_if: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CONDITION",
            help="Exit with status 3 if the summary may meet this, such as 'best_candidate_rmse<0.15' or "
            "'gallery_hit_rate>1%', or if the audit proves nothing. Repeat it for several conditions.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the samples and the attackers.")] = 0,
    pixel_range: Annotated[
        tuple[float, float] | None,
        typer.Option(
            metavar="BLACK WHITE",
            help="An ENCODER's input range, such as 0 255 or -1 1. Required unless its input is quantized.",
        ),
    ] = None,
    image_size: Annotated[
        int | None, typer.Option(min=1, help="The height and width, for an ENCODER without a fixed size.")
    ] = None,
    file_column: data_options.FileColumn = None,
    label_column: data_options.LabelColumn = None,
    exclude_class: data_options.ExcludeClass = None,
    include_class: data_options.IncludeClass = None,
    groups: data_options.Groups = None,
    split_seed: data_options.SplitSeed = None,
    data_dir: data_options.DataDir = None,
    manual_dir: data_options.ManualDir = None,
) -> None:
    """Attack a model as a server without the key would, and report what it leaks.

    A model that runs entirely on the device needs no --data. With it, the report also has its accuracy.
    """
    from renn_tf.audit.evaluation.gate import Threshold, find_gate_failures
    from renn_tf.audit.simulation.budget import get_budget

    budget = get_budget(effort)
    thresholds = [Threshold.parse(condition) for condition in fail_if or []]
    load_keras()
    from renn_tf.audit.report.saving import UnsavedReportError
    from renn_tf.audit.runner import run
    from renn_tf.audit.simulation.budget import scale_budget
    from renn_tf.audit.simulation.target_loading import load_target

    with suppress_native_stderr():
        target = load_target(model, (image_size, image_size) if image_size else None, pixel_range)
    if image_size and target.image_shape[:2] != (image_size, image_size):
        raise RennError(f"{target.name} accepts only {target.image_shape} images. Omit --image-size.")
    if target.rounds:
        scale_budget(budget, target)  # reject an oversized model before any image is read

    if data is None:
        if target.rounds:
            raise RennError(f"{target.name} sends requests to a server, so the attacks need --data.")
        data_option_values = (
            file_column,
            label_column,
            exclude_class,
            include_class,
            groups,
            split_seed,
            data_dir,
            manual_dir,
        )
        if any(value not in (None, []) for value in data_option_values):
            raise RennError("The data loading options need --data.")
        dataset = None
    else:
        if target.source == "encoder":  # it has no classes or training run that the data must match
            load_dataset = partial(data_options.load_data, data, target.image_shape)
        else:
            load_dataset = partial(data_options.load_data_for_model, target, data)
        dataset = load_dataset(
            groups=groups,
            split_seed=split_seed,
            data_dir=data_dir,
            manual_dir=manual_dir,
            file_column=file_column,
            label_column=label_column,
            exclude_classes=exclude_class,
            include_classes=include_class,
        )

    try:
        report = run(target, dataset, out, budget, seed)
    except UnsavedReportError as error:
        print(error.report)
        raise
    print(f"{report}\nReport: {out / 'report.html'}")
    failure_reasons = find_gate_failures(report.result, thresholds)
    for reason in failure_reasons:
        typer.echo(f"Failed: {reason}", err=True)
    if failure_reasons:
        raise typer.Exit(THRESHOLD_EXIT_CODE)
    if thresholds:
        typer.echo("Passed: no --fail-if condition is met.", err=True)
