"""The options of every command that takes DATA, and the functions that load it."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from renn_tf.facts import STRETCH, ImageFit

if TYPE_CHECKING:
    from renn_tf.data import Data
    from renn_tf.data.class_mapping import Classifier
    from renn_tf.data.class_selection import ClassDefaults
    from renn_tf.data.provenance import DataProvenance

_PANEL = "Data loading"
_DATA_OPTION = typer.Option(
    "--data",
    metavar="DATA",
    help="An image directory, a table of files and labels, a directory of IDX files, an .npz file, "
    "a TFDS name, or 'sample'.",
)

Source = Annotated[str, _DATA_OPTION]
OptionalSource = Annotated[str | None, _DATA_OPTION]
FileColumn = Annotated[
    str | None,
    typer.Option(
        "--file-column",
        metavar="NAME",
        help="The name of a table's image column, if it is ambiguous.",
        rich_help_panel=_PANEL,
    ),
]
LabelColumn = Annotated[
    list[str] | None,
    typer.Option(
        "--label-column",
        metavar="NAME",
        help="The name of a table's label column. Repeat it for several binary columns.",
        rich_help_panel=_PANEL,
    ),
]
ExcludeClass = Annotated[
    list[str] | None,
    typer.Option(
        "--exclude-class",
        metavar="NAME",
        help="Exclude the images with this label, such as 'rejected'. Repeat it for several labels.",
        rich_help_panel=_PANEL,
    ),
]
IncludeClass = Annotated[
    list[str] | None,
    typer.Option(
        "--include-class",
        metavar="NAME",
        help="Keep a class whose name resembles an exclusion label. Repeat it for several classes.",
        rich_help_panel=_PANEL,
    ),
]
DataDir = Annotated[
    Path | None,
    typer.Option("--data-dir", help="The directory of prepared TFDS datasets.", rich_help_panel=_PANEL),
]
ManualDir = Annotated[
    Path | None,
    typer.Option(
        "--manual-dir", help="The directory of manually downloaded TFDS files.", rich_help_panel=_PANEL
    ),
]
Groups = Annotated[
    str | None,
    typer.Option(
        "--groups",
        metavar="N|CSV",
        help="Classify access groups, and keep the person (the class) private: a number of random "
        "groups, or a CSV file of person and group.",
        rich_help_panel=_PANEL,
    ),
]
SplitSeed = Annotated[
    int | None,
    typer.Option(
        "--split-seed",
        min=0,
        help="Seeds random groups, and the splits that the data lacks. Default: as in training, or 0.",
        rich_help_panel=_PANEL,
    ),
]

_MAX_LOGGED_CLASSES = 50

log = logging.getLogger(__name__)


def load_data(
    source: str,
    image_shape: Sequence[int] | None,
    groups: str | int | None = None,
    split_seed: int | None = None,
    data_dir: Path | None = None,
    manual_dir: Path | None = None,
    *,
    file_column: str | None = None,
    label_column: Sequence[str] | None = None,
    fit: ImageFit = STRETCH,
    provenance: DataProvenance | None = None,
    exclude_classes: Sequence[str] | None = None,
    include_classes: Sequence[str] | None = None,
    class_defaults: ClassDefaults | None = None,
    uses_test_split: bool = True,
) -> Data:
    """Load DATA from the option values, and log a summary.

    `provenance` is the `metadata["data"]` of a previously trained model. It provides the defaults for
    `split_seed` and `groups`, and a different split is rejected.
    """
    from renn_tf import data
    from renn_tf.data.split_restoration import restore_training_splits

    provenance = provenance or {}
    if split_seed is None:
        split_seed = provenance.get("split_seed", 0)
    if groups is None:
        groups = provenance.get("groups")
    if isinstance(groups, str) and groups.isdecimal():
        groups = int(groups)
    dataset = data.load(
        source,
        image_shape,
        groups=groups,
        split_seed=split_seed,
        data_dir=data_dir,
        manual_dir=manual_dir,
        file_column=file_column,
        label_column=label_column,
        fit=fit,
        exclude_classes=exclude_classes,
        include_classes=include_classes,
        class_defaults=class_defaults,
    )
    dataset = restore_training_splits(dataset, provenance, uses_test_split=uses_test_split)
    _log_dataset_summary(dataset)
    return dataset


def load_data_for_model(
    model: Classifier,
    source: str,
    groups: str | None = None,
    split_seed: int | None = None,
    data_dir: Path | None = None,
    manual_dir: Path | None = None,
    *,
    file_column: str | None = None,
    label_column: Sequence[str] | None = None,
    exclude_classes: Sequence[str] | None = None,
    include_classes: Sequence[str] | None = None,
    uses_test_split: bool = True,
) -> Data:
    """Load DATA for a split model or a manifest, with its input shape, training splits and class order."""
    from renn_tf.data.class_mapping import get_data_provenance, get_model_image_fit, match_model
    from renn_tf.data.class_selection import ClassDefaults

    provenance = get_data_provenance(model)
    # A trained model has no output for a label outside its classes, so excluding it loses no real class.
    class_defaults = ClassDefaults.from_provenance(
        provenance, model.class_names, excludes_undecided=bool(provenance)
    )
    dataset = load_data(
        source,
        model.image_shape,
        groups=groups,
        split_seed=split_seed,
        data_dir=data_dir,
        manual_dir=manual_dir,
        file_column=file_column,
        label_column=label_column,
        fit=get_model_image_fit(model),
        provenance=provenance,
        exclude_classes=exclude_classes,
        include_classes=include_classes,
        class_defaults=class_defaults,
        uses_test_split=uses_test_split,
    )
    return match_model(dataset, model, uses_test_split=uses_test_split)


def _log_dataset_summary(dataset: Data) -> None:
    class_list = ", ".join(repr(name) for name in dataset.class_names[:_MAX_LOGGED_CLASSES])
    if dataset.num_classes > _MAX_LOGGED_CLASSES:
        class_list += f" and {dataset.num_classes - _MAX_LOGGED_CLASSES:,} more"
    log.info("%r", dataset)
    log.info("%s: %s", "Labels" if dataset.multi_label else "Classes", class_list)
