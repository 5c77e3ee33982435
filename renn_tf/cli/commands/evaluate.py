"""`renn evaluate`: measure the accuracy and the out-of-distribution detection of a model or a bundle."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from renn_tf.cli.options import data as data_options
from renn_tf.cli.options import server as server_options
from renn_tf.cli.options import source as source_options
from renn_tf.cli.startup import load_keras, suppress_native_stderr
from renn_tf.errors import RennError
from renn_tf.ood_detector import check_true_positive_rate

if TYPE_CHECKING:
    from renn_tf.client import Client
    from renn_tf.data import Data, Split
    from renn_tf.export.evaluation import Predictor

_OOD_PANEL = "Out-of-distribution detection"


class SplitName(StrEnum):
    test = "test"
    validation = "validation"
    train = "train"
    all = "all"


def command(
    model: Annotated[str, Argument(help="A .keras file, a run directory, a preset's name or a bundle.")],
    data: data_options.Source,
    split: Annotated[SplitName, Option(help="Which images to score; all, for new data.")] = SplitName.test,
    limit: Annotated[int | None, Option(min=1, help="Score a random sample of this many images.")] = None,
    server: server_options.Servers = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    unknown: Annotated[
        Path | None,
        Option(
            metavar="FOLDER",
            exists=True,
            file_okay=False,
            help="Out-of-distribution images. Measure how many of them the model rejects.",
            rich_help_panel=_OOD_PANEL,
        ),
    ] = None,
    keep: Annotated[
        float | None,
        Option(
            metavar="FRACTION",
            help="Use the threshold that accepts this fraction of the validation images, not the model's.",
            rich_help_panel=_OOD_PANEL,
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
    authorization: server_options.Authorization = None,
    ca_file: server_options.CaFile = None,
) -> None:
    """Measure accuracy through the deployed path, with fresh keys."""
    from renn_tf import scoring
    from renn_tf.export import evaluation

    if keep is not None:
        check_true_positive_rate(keep)
        if unknown is None:
            raise RennError("--keep requires --unknown.")
    ood_files = [] if unknown is None else evaluation.sample_image_files(unknown, limit)

    with _open_predictor(model, server, authorization, ca_file) as predictor:
        spec = predictor.spec
        if spec.output_kind == "values":
            raise RennError("This model outputs regression values, not class scores, so it has no accuracy.")
        if ood_files and predictor.threshold is None:
            raise RennError(
                f"{model!r} has no familiarity score, so it cannot reject an image. `renn train` fits one, "
                "and so does `renn export` with --data."
            )
        dataset = data_options.load_data_for_model(
            spec,
            data,
            groups=groups,
            split_seed=split_seed,
            data_dir=data_dir,
            manual_dir=manual_dir,
            file_column=file_column,
            label_column=label_column,
            exclude_classes=exclude_class,
            include_classes=include_class,
            uses_test_split=split is not SplitName.all,
        )
        images = predictor.select_usable_images(_select_images(dataset, split, limit))

        ood_metrics = None
        if ood_files and predictor.threshold is not None:
            # Fix the threshold before any out-of-distribution image is scored.
            threshold = predictor.threshold
            if keep is not None:
                threshold = evaluation.calibrate_threshold(predictor, dataset.validation, keep)
            result, in_distribution_scores = evaluation.evaluate_with_familiarity(predictor, images)
            ood_scores = evaluation.compute_file_familiarity(predictor, ood_files)
            ood_metrics = evaluation.OodMetrics.from_scores(in_distribution_scores, ood_scores, threshold)
        else:
            result = scoring.evaluate(predictor.predict, images, spec.d, spec.output_kind)

    if as_json:
        document = {**result, "split": split.value, "data": dataset.name, "method": spec.method}
        if ood_metrics is not None:
            document.update(dataclasses.asdict(ood_metrics))
        print(json.dumps(document))
        return
    print(
        f"Accuracy {result['accuracy']:.2%} on {result['images']:,} images (split: {split.value}). "
        f"The best constant prediction scores {result['majority_accuracy']:.2%}."
    )
    if ood_metrics is not None:
        print(ood_metrics)


def _select_images(data: Data, split_name: SplitName, limit: int | None) -> Split:
    from renn_tf.data.dataset import concatenate_splits

    images = (
        concatenate_splits(data.train, data.validation, data.test)
        if split_name is SplitName.all
        else getattr(data, split_name.value)
    )
    if not len(images):
        raise RennError(f"{data.name} is too small to have a {split_name.value} split.")
    return images.sample(limit)


@contextmanager
def _open_predictor(
    source: str, servers: list[str] | None, authorization: str | None, ca_file: list[str] | None
) -> Iterator[Predictor]:
    """Open a `.keras` file, a run directory, a preset or a bundle."""
    from renn_tf.export.evaluation import BundlePredictor, KerasPredictor

    source_options.check_run_finished(source)
    path = Path(source)
    credentials = server_options.parse_authorization(authorization, servers)
    is_run = (path / "model.keras").is_file() and not (path / "manifest.json").exists()
    if path.is_dir() and not is_run:
        with _create_client(path, servers, credentials, ca_file) as client:
            yield BundlePredictor(client, is_remote=bool(servers))
        return

    if servers:
        raise RennError(f"--server needs a bundle, and {source!r} is not one. Create one with `renn export`.")
    if credentials or ca_file:
        raise RennError("--authorization and --ca-file require --server.")
    load_keras(onednn=False)
    from renn_tf import zoo

    yield KerasPredictor(zoo.load(path / "model.keras" if is_run else source))


def _create_client(
    bundle: Path, servers: list[str] | None, authorization: str | list[str] | None, ca_file: list[str] | None
) -> Client:
    from renn_tf.client import Client
    from renn_tf.client.manifest import Manifest

    uses_local_processor = not servers and Manifest.load(bundle, check=None).servers > 0
    if uses_local_processor:
        load_keras(onednn=False)
    with suppress_native_stderr():
        return Client(bundle, servers or None, authorization=authorization, ca_file=ca_file)
