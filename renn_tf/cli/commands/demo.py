"""`renn demo`: the full workflow on the embedded data, with a method that leaks and one that does not."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from renn_tf.cli.startup import load_keras, suppress_native_stderr
from renn_tf.errors import RennError
from renn_tf.facts import protects

if TYPE_CHECKING:
    from renn_tf.audit.records import Audit
    from renn_tf.data import Data
    from renn_tf.models import SplitModel

log = logging.getLogger(__name__)

_WIDTH = 0.5
_SERVED_IMAGE_COUNT = 500


def command(
    out: Annotated[
        Path,
        typer.Option(
            file_okay=False,
            metavar="DIR",
            help="The directory for model.keras, bundle, audit, the same in masked/, and compare.html.",
        ),
    ] = Path("renn-demo"),
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the training images.")] = 3,
    effort: Annotated[str, typer.Option(help="The audit's effort; see `renn audit`.")] = "quick",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace another run that is in DIR.")
    ] = False,
) -> None:
    """Train LeNet on Fashion-MNIST with renn and with masked. Export, serve, use and audit each."""
    from renn_tf.audit.simulation.budget import get_budget

    get_budget(effort)
    load_keras()
    from renn_tf import audit, data
    from renn_tf.audit.evaluation.verdict import ON_DEVICE_COMMAND

    sample = data.load("sample")
    reports = []
    for method, directory in (("renn", out), ("masked", out / "masked")):
        model = _train_model(method, sample, directory, epochs, overwrite)
        _export_bundle(model, directory / "bundle")
        _serve_and_classify(model, directory / "bundle", sample)
        log.info("%s 4/4: Auditing the bundle as an honest-but-curious server.", method)
        report = audit.run(directory / "bundle", sample, directory / "audit", effort)
        print(f"{report}\nReport: {directory / 'audit' / 'report.html'}\n", flush=True)
        reports.append(report)

    print(f"Comparison: {audit.compare(reports, out)}")
    print(f"The most private model sends nothing:\n  {ON_DEVICE_COMMAND}\n")
    renn_column, masked_column = (_format_summary_column(report.result) for report in reports)
    for title in renn_column:
        print(f"{title:<28}{renn_column[title]:<26}{masked_column[title]}")


def _train_model(method: str, sample: Data, out: Path, epochs: int, overwrite: bool) -> SplitModel:
    from renn_tf import training, zoo
    from renn_tf.zoo import recipes

    log.info("%s 1/4: Training LeNet on %s images of Fashion-MNIST.", method, f"{len(sample.train):,}")
    model = training.train(
        lambda: zoo.build("lenet", sample.image_shape, sample.num_classes, method, width=_WIDTH),
        sample,
        recipes.for_model("lenet", method, epochs=epochs),
        out,
        overwrite=overwrite,
    )
    print(f"Model: {out / 'model.keras'}", flush=True)
    return model


def _export_bundle(model: SplitModel, bundle: Path) -> None:
    """Export as a user would. If the privacy check fails, print its error before overriding it."""
    from renn_tf import export

    log.info("%s 2/4: Exporting the bundle.", model.method)
    has_privacy_bound = protects(model.guarantee())
    with suppress_native_stderr():
        try:
            export.save_bundle(model, bundle)
        except RennError as error:
            if has_privacy_bound:
                raise
            print(f"Export rejects this model. {error}")
            print("The demo does that, since its images are public and its server is this machine.")
            export.save_bundle(model, bundle, trust_server=True)
    print(f"Bundle: {bundle}\n{model.protection()}", flush=True)


def _serve_and_classify(model: SplitModel, bundle: Path, sample: Data) -> None:
    from renn_tf import scoring
    from renn_tf.client import Client
    from renn_tf.export.serving import running

    images, labels, _ = sample.test.arrays(_SERVED_IMAGE_COUNT)
    with suppress_native_stderr(), ExitStack() as stack:
        urls = [stack.enter_context(running(bundle, port=0)).url for _ in range(model.servers)]
        log.info("%s 3/4: Classifying test images through %s.", model.method, " and ".join(urls))
        client = stack.enter_context(Client(bundle, urls))
        accuracy = scoring.accuracy(client.predict(images), labels)
    print(f"Accuracy: {accuracy:.1%} on {len(images):,} test images, through real requests\n", flush=True)


def _format_summary_column(audit: Audit) -> dict[str, str]:
    """Return one model's column of the summary table."""
    from renn_tf.audit.evaluation.verdict import format_level
    from renn_tf.audit.report.html import format_traffic

    model = audit.model
    rmse = audit.strongest["reconstruction_rmse"]
    servers = str(model.servers)
    if model.sends_shares:
        servers += ", which must not collude"
    return {
        "": model.method,
        "Accuracy": f"{audit.summary['accuracy']:.1%}",
        "Bytes per image": format_traffic(model.costs),
        "Round trips": str(model.rounds),
        "Servers": servers,
        "The image, to one server": format_level(model, audit.verdict.picture.level),
        "Reconstruction RMSE": f"{rmse.value:.3f} (baseline: {rmse.baseline:.3f})",
    }
