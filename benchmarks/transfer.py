"""Fine-tune ResNet-18 on an image directory with `renn train`, export it, and evaluate the bundle."""

import io
import json
import math
import resource
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image

from benchmarks import commands, pages, pretrained_page
from renn_tf import costs, data, scoring, zoo
from renn_tf._utils.files import write_json
from renn_tf.client import Client, wire
from renn_tf.data.class_mapping import match_model
from renn_tf.experiments import machine
from renn_tf.export import serving

SOURCE = "hf://timm/resnet18.a1_in1k"
IMAGE_SIZE = 128
RESULT = pages.RESULTS / "transfer.json"

app = pages.create_app(__doc__)


@app.command()
def main(
    methods: Annotated[list[str], typer.Argument(metavar="METHOD...", help="Each uses its defaults.")],
    data_source: Annotated[str, typer.Option("--data", help="The flowers dataset, with train/ and test/.")],
    out: Annotated[Path, typer.Option(file_okay=False, help="For each method's run and bundle.")],
    result: Annotated[Path, typer.Option(dir_okay=False, help="Other methods' rows are preserved.")] = RESULT,
) -> None:
    for method in methods:
        row = measure_method(method, data_source, out / method)
        rows = json.loads(result.read_text("utf-8")) if result.exists() else {}
        write_json(result, rows | {method: row})
        print(method, json.dumps(row))
    if result == RESULT:
        pretrained_page.write_page()


def measure_method(method: str, data_source: str, directory: Path) -> dict[str, object]:
    """Return one method's accuracy, sizes, times and memory. `directory` must be new, or it would resume."""
    directory.mkdir(parents=True)
    run = directory / "run"
    bundle = directory / "bundle"
    usage = {
        "train": commands.run_renn(
            "train",
            SOURCE,
            "--data",
            data_source,
            "--image-size",
            IMAGE_SIZE,
            "--method",
            method,
            "--out",
            run,
        ),
        "export": commands.run_renn("export", run, "--out", bundle, "--trust-server"),
    }

    start_time = time.perf_counter()
    model = zoo.load(run / "model.keras")
    test = match_model(data.load(data_source, model.image_shape), model).test
    # Secret shares have their own wire format.
    sends_floats = model.rounds > 0 and model.encoding == "numbers"
    payload = "int8" if sends_floats else "float32"
    with ExitStack() as stack:
        urls = [stack.enter_context(serving.running(bundle)).url for _ in range(model.servers)]
        metrics = scoring.evaluate(Client(bundle, server=urls or None, payload=payload).predict, test)
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    usage["evaluate"] = commands.ResourceUsage(time.perf_counter() - start_time, peak_bytes)

    model_costs = costs.measure(model)
    request_bytes = model_costs.request_bytes
    if sends_floats:
        request_bytes = wire.get_row_size(model.d * math.prod(model.feature_shape), payload)
    jpeg_sizes = np.array([_measure_jpeg_bytes(image) for image in test.images(slice(None))])
    history = json.loads((run / "history.json").read_text("utf-8"))
    return {
        **metrics,
        "validation_accuracy": history[-1]["val_accuracy"],
        "cuts": model.provenance.cuts or ["-", "-"],
        "options": model.provenance.options,
        "rounds": model.rounds,
        "request_bytes": request_bytes,
        "median_jpeg_bytes": float(np.median(jpeg_sizes)),
        "share_of_jpegs_at_least_as_large": float(np.mean(jpeg_sizes >= request_bytes)),
        "device_weights": model_costs.device_parameters / model_costs.parameters,
        "seconds": {stage: round(stage_usage.seconds, 1) for stage, stage_usage in usage.items()},
        "peak_bytes": {stage: stage_usage.peak_bytes for stage, stage_usage in usage.items()},
        "machine": machine.describe_machine(),
    }


def _measure_jpeg_bytes(image: np.ndarray) -> int:
    """Return the size of a model input as a JPEG, at Pillow's default quality of 75."""
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG")
    return buffer.tell()


if __name__ == "__main__":
    pages.run_app(app)
