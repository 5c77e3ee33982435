"""`renn epsilon`: check AutoGAN-DRP's reconstruction error criterion."""

import json
from typing import Annotated

import typer

from renn_tf.cli.commands.audit import THRESHOLD_EXIT_CODE
from renn_tf.cli.options import data as data_options
from renn_tf.cli.startup import load_keras


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL|BUNDLE", help="A .keras file, a run or a bundle.")],
    data: data_options.Source,
    epsilon: Annotated[
        float | None,
        typer.Option(
            help="The minimum mean squared error, on pixels in [0, 1]. Exit with status 3 unless it is met. "
            "Default: the one that a .keras model was trained for."
        ),
    ] = None,
    effort: Annotated[str, typer.Option(metavar="quick|full|tiny", help="As for `renn audit`.")] = "quick",
    seed: Annotated[int, typer.Option(min=0, help="Seeds the samples and the attacker.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    file_column: data_options.FileColumn = None,
    label_column: data_options.LabelColumn = None,
    exclude_class: data_options.ExcludeClass = None,
    include_class: data_options.IncludeClass = None,
    groups: data_options.Groups = None,
    split_seed: data_options.SplitSeed = None,
    data_dir: data_options.DataDir = None,
    manual_dir: data_options.ManualDir = None,
) -> None:
    """Check the reconstruction error of a newly trained attacker (AutoGAN-DRP's epsilon)."""
    from renn_tf.audit.simulation.budget import get_budget

    budget = get_budget(effort)
    load_keras()
    from renn_tf.audit.epsilon import check_epsilon, load_source

    source = load_source(model)
    dataset = data_options.load_data_for_model(
        source,
        data,
        groups=groups,
        split_seed=split_seed,
        data_dir=data_dir,
        manual_dir=manual_dir,
        file_column=file_column,
        label_column=label_column,
        exclude_classes=exclude_class,
        include_classes=include_class,
    )
    report = check_epsilon(source, dataset, epsilon, budget, seed)
    print(json.dumps(report.as_json(), indent=2) if as_json else report)
    if report.met is False:
        raise typer.Exit(THRESHOLD_EXIT_CODE)
