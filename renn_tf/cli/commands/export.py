"""`renn export`: write a bundle."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from renn_tf.cli.options import data as data_options
from renn_tf.cli.options import source as source_options
from renn_tf.cli.startup import load_keras, suppress_native_stderr
from renn_tf.errors import RennError

_APPS_PANEL = "App clients"


class Quantize(StrEnum):
    int8 = "int8"
    float16 = "float16"
    float32 = "float32"


def command(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A run directory, a .keras file or a preset's name.")
    ],
    out: Annotated[
        Path,
        typer.Option(metavar="BUNDLE", help="A new or empty directory, or a bundle to add a version to."),
    ],
    quantize: Annotated[
        Quantize | None,
        typer.Option(
            help="Quantize the device's convolutions and dense layers. Default: as in BUNDLE, or float32."
        ),
    ] = None,
    data: data_options.OptionalSource = None,
    keep: Annotated[
        float | None,
        typer.Option(
            metavar="FRACTION",
            help="The fraction of in-distribution images that must be accepted, such as 0.95.",
        ),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The model's name on the server.")] = None,
    trust_server: Annotated[
        bool,
        typer.Option(
            "--trust-server", help="Export a model whose server may be able to reconstruct the images."
        ),
    ] = False,
    android: Annotated[
        bool,
        typer.Option(
            "--android",
            help="Add a Kotlin client, as a Gradle module with the model.",
            rich_help_panel=_APPS_PANEL,
        ),
    ] = False,
    web: Annotated[
        bool,
        typer.Option(
            "--web",
            help="Add a web client for phone browsers. It fetches LiteRT.js with npm.",
            rich_help_panel=_APPS_PANEL,
        ),
    ] = False,
    web_runtime: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Add the web client, with LiteRT.js from this node_modules directory.",
            rich_help_panel=_APPS_PANEL,
        ),
    ] = None,
    server: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL", help="A server that the web client calls. Repeatable.", rich_help_panel=_APPS_PANEL
        ),
    ] = None,
    page_origin: Annotated[
        str | None,
        typer.Option(
            metavar="ORIGIN", help="The site whose pages may call the servers.", rich_help_panel=_APPS_PANEL
        ),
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
    """Write a model's files for the device and the server, and check them against Keras.

    DATA calibrates int8, fits an out-of-distribution score if the model has none, and measures accuracy.
    """
    if data is None:
        _reject_data_options(
            file_column=file_column,
            label_column=label_column,
            exclude_class=exclude_class,
            include_class=include_class,
            groups=groups,
            split_seed=split_seed,
            data_dir=data_dir,
            manual_dir=manual_dir,
        )
    source = _resolve_model_path(model)
    load_keras(onednn=False)
    from renn_tf import export, zoo
    from renn_tf.export import preconditions

    split_model = zoo.load(source)
    preconditions.check_exportable(
        split_model, trust_server
    )  # before the data is read, which can take minutes
    dataset = None
    if data is not None:
        dataset = data_options.load_data_for_model(
            split_model,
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
    with suppress_native_stderr():
        report = export.save_bundle(
            split_model,
            out,
            name=name,
            quantize=None if quantize is None else quantize.value,
            data=dataset,
            web=web_runtime or web,
            servers=server or (),
            page_origin=page_origin,
            android=android,
            trust_server=trust_server,
            keep=keep,
        )
    print(report)


def _reject_data_options(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            flag = f"--{name.replace('_', '-')}"
            raise RennError(f"{flag} is a data loading option. Add --data, or omit it.")


def _resolve_model_path(source: str) -> str:
    """Return the model file of a run directory, or any other `source` unchanged."""
    directory = Path(source)
    if (directory / "model.keras").is_file():
        return str(directory / "model.keras")
    if (directory / "manifest.json").is_file():
        raise RennError(f"{source!r} is already a bundle. Export the model that it was built from.")
    source_options.check_run_finished(source)
    return source
