"""Measure OOD detection with the exported files: on flowers, and on faces with impostors.

python -m benchmarks.familiarity flowers MODEL PHOTOS OBJECTS
python -m benchmarks.familiarity faces FOLDER
python -m benchmarks.familiarity face-costs FOLDER
python -m benchmarks.familiarity page
"""

import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import numpy as np
import typer
from ai_edge_litert.interpreter import Interpreter

from benchmarks import faces as face_benchmark
from benchmarks import faces_plan, pages
from benchmarks.familiarity_quality import GROUPS, list_object_files, read_results, split_off_impostors
from renn_tf import data, scoring
from renn_tf._utils.files import write_json, write_text
from renn_tf.cli.startup import load_keras
from renn_tf.client import Client
from renn_tf.client.manifest import Manifest
from renn_tf.data.class_mapping import match_model
from renn_tf.export.evaluation import BundlePredictor, OodMetrics, compute_file_familiarity

if TYPE_CHECKING:
    from renn_tf.familiarity import Familiarity
    from renn_tf.models import SplitModel

RESULTS = pages.RESULTS / "familiarity"
SEEDS = (0, 1, 2)  # the detector was designed on seeds 100 and above

_CALIBRATION_IMAGES = 8  # enough for files whose size and latency alone are measured
_TIMING_ROUNDS = 41
_ROUND_SECONDS = 0.02

Directory = Annotated[Path, typer.Argument(exists=True, file_okay=False)]
app = pages.create_app(__doc__)


@dataclass(frozen=True)
class Cost:
    """The device files' bytes and CPU seconds per image without the OOD detector, and its overhead."""

    title: str
    size: int
    added_size: int
    seconds: float
    added_seconds: float


@dataclass(frozen=True)
class Result:
    """One bundle's metrics. `accuracy` covers all in-distribution test images, accepted or rejected."""

    title: str
    accuracy: float
    known_images: int
    separation: OodMetrics
    hardware: str
    steps: int | None = None
    reads_the_picture: bool = False


@app.command("flowers")
def measure_flowers(
    model: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="The tutorial's model.keras.")],
    image_directory: Annotated[Path, typer.Argument(metavar="PHOTOS", exists=True, file_okay=False)],
    objects: Directory,
    results: pages.ResultsDirectory = RESULTS,
) -> None:
    """Evaluate the tutorial's model on its test split, and on every second image of other objects."""
    load_keras(onednn=False)
    from renn_tf import familiarity, zoo

    classifier = zoo.load(model)
    dataset = match_model(
        data.load(image_directory, classifier.image_shape, fit=classifier.image_fit), classifier
    )
    classifier.familiarity = familiarity.resolve_export_detector(classifier, dataset)
    files = list_object_files(objects)

    records = []
    for title, quantize, export_data in (("int8, with `--data`", "int8", dataset), ("float32", None, None)):
        with tempfile.TemporaryDirectory() as directory:
            bundle = _export_bundle(classifier, Path(directory, "bundle"), quantize, export_data)
            predictor = BundlePredictor(Client(bundle))
            records.append(
                _evaluate_bundle(title, predictor, dataset, compute_file_familiarity(predictor, files))
            )
            print(f"{title}: {records[-1].separation}", flush=True)
            write_json(results / "flowers.json", msgspec.to_builtins(records))
            if export_data is not None:
                calibration = export_data.train.sample(_CALIBRATION_IMAGES)
                baseline_files = _convert_device_files(classifier, None, quantize, calibration)
                detector_files = [
                    (bundle / stage.path).read_bytes() for stage in Manifest.load(bundle).stages
                ]
                cost = _measure_cost("The flower model in int8", baseline_files, detector_files)
                write_json(results / "flower_costs.json", msgspec.to_builtins([cost]))


@app.command("faces")
def measure_faces(
    directory: face_benchmark.DataDirectory,
    steps: Annotated[int, typer.Option(min=1, help="Global steps of AutoGAN-DRP.")] = face_benchmark.STEPS,
    results: pages.ResultsDirectory = RESULTS,
) -> None:
    """Train `autogan` with `bits` on three quarters of the identities, and use the rest as impostors."""
    load_keras()
    for name in faces_plan.DATASET_TITLES:
        population = data.load(face_benchmark.find_dataset(directory, name), face_benchmark.IMAGE_SIZE)
        records = []
        for seed in SEEDS:
            records.append(_measure_random_split(name, population, seed, steps))
            print(f"{name}, seed {seed}: {records[-1].separation}", flush=True)
        write_json(results / f"{name}.json", msgspec.to_builtins(records))


@app.command("face-costs")
def measure_face_costs(
    directory: face_benchmark.DataDirectory, results: pages.ResultsDirectory = RESULTS
) -> None:
    """Measure the detector's size and latency for AT&T's 40 identities. Neither depends on training."""
    load_keras(onednn=False)
    from renn_tf import familiarity, zoo

    enrolled = data.load(face_benchmark.find_dataset(directory, "att"), face_benchmark.IMAGE_SIZE, GROUPS)
    records = []
    for width in (1.0, faces_plan.WIDTHS["cnn"]):
        model = zoo.build("cnn", enrolled.image_shape, GROUPS, "autogan", width=width, bits=faces_plan.BITS)
        detector_files = _convert_device_files(model, familiarity.fit(model, enrolled))
        title = f"`autogan` at width {width:g} in float32, with 40 people"
        records.append(_measure_cost(title, _convert_device_files(model, None), detector_files))
        print(records[-1], flush=True)
    write_json(results / "face_costs.json", msgspec.to_builtins(records))


def _measure_random_split(name: str, population: data.Data, seed: int, steps: int) -> Result:
    """Train and evaluate. `seed` determines the impostors, split, groups and initial weights."""
    from renn_tf.ood_detector import INPUT_IMAGE

    enrolled, impostor_images = split_off_impostors(population, seed)

    setting = faces_plan.Setting(name, GROUPS, bits=faces_plan.BITS)
    model, _ = face_benchmark.train_model(setting, enrolled, seed, steps)
    with tempfile.TemporaryDirectory() as directory:  # weights trained on faces are not retained
        bundle = _export_bundle(model, Path(directory, "bundle"), None, None)
        predictor = BundlePredictor(Client(bundle))
        _, ood_scores = predictor.classify(impostor_images)
        result = _evaluate_bundle(faces_plan.DATASET_TITLES[name], predictor, enrolled, ood_scores)
    assert model.familiarity is not None
    return replace(result, steps=steps, reads_the_picture=model.familiarity.tap == INPUT_IMAGE)


def _export_bundle(
    model: SplitModel, path: Path, quantize: str | None, export_data: data.Data | None
) -> Path:
    from renn_tf import export

    export.save_bundle(model, path, quantize=quantize, data=export_data)
    return path


def _evaluate_bundle(
    title: str, predictor: BundlePredictor, dataset: data.Data, ood_scores: np.ndarray
) -> Result:
    """Evaluate at the manifest's threshold, which export set without seeing any OOD image."""
    from renn_tf.experiments import machine

    assert predictor.threshold is not None
    scores, in_distribution_scores = predictor.classify(dataset.test.images(slice(None)))
    return Result(
        title=title,
        accuracy=scoring.accuracy(scores, dataset.test.labels),
        known_images=len(dataset.test),
        separation=OodMetrics.from_scores(in_distribution_scores, ood_scores, predictor.threshold),
        hardware=machine.describe_machine()["hardware"],
    )


def _convert_device_files(
    model: SplitModel,
    detector: Familiarity | None,
    quantize: str | None = None,
    calibration: data.Split | None = None,
) -> list[bytes]:
    from renn_tf.export.litert.device_files import make_device_files

    return list(make_device_files(model, model.protocol(), quantize, calibration, detector).contents.values())


def _measure_cost(title: str, baseline_files: list[bytes], detector_files: list[bytes]) -> Cost:
    seconds, added_seconds = _time_detector(baseline_files, detector_files)
    size = sum(map(len, baseline_files))
    return Cost(title, size, sum(map(len, detector_files)) - size, seconds, added_seconds)


def _make_interpreter(model_bytes: bytes) -> Interpreter:
    interpreter = Interpreter(model_content=model_bytes, num_threads=1)
    interpreter.allocate_tensors()
    for tensor in interpreter.get_input_details():
        interpreter.set_tensor(tensor["index"], np.random.default_rng(0).random(tensor["shape"], np.float32))
    return interpreter


def _time_interpreters(interpreters: list[Interpreter], image_count: int) -> float:
    """Return LiteRT's CPU seconds per image. Including the client would dilute the relative overhead."""
    start_time = time.thread_time()
    for _ in range(image_count):
        for interpreter in interpreters:
            interpreter.invoke()
    return (time.thread_time() - start_time) / image_count


def _time_detector(baseline_files: list[bytes], detector_files: list[bytes]) -> tuple[float, float]:
    """Return the median latency without the detector, and its median overhead, from interleaved runs."""
    baseline_interpreters = [_make_interpreter(model_bytes) for model_bytes in baseline_files]
    detector_interpreters = [_make_interpreter(model_bytes) for model_bytes in detector_files]
    image_count = max(2, round(_ROUND_SECONDS / _time_interpreters(baseline_interpreters, 3)))
    samples = [
        (
            _time_interpreters(baseline_interpreters, image_count),
            _time_interpreters(detector_interpreters, image_count),
        )
        for _ in range(_TIMING_ROUNDS)
    ]
    baseline_seconds = statistics.median(baseline_time for baseline_time, _ in samples)
    return baseline_seconds, statistics.median(
        detector_time - baseline_time for baseline_time, detector_time in samples
    )


def render_page(results: Path = RESULTS) -> str:
    """Return familiarity.md."""
    records = {
        name: msgspec.json.decode((results / f"{name}.json").read_bytes(), type=list[Result])
        for name in ("flowers", *faces_plan.DATASET_TITLES)
    }
    costs = []
    for name in ("flower_costs", "face_costs"):
        costs += msgspec.json.decode((results / f"{name}.json").read_bytes(), type=list[Cost])
    return pages.render_template(
        "familiarity.md.j2",
        flowers=records["flowers"],
        faces=[records[name] for name in faces_plan.DATASET_TITLES],
        costs=costs,
        quality=read_results(results / "quality"),
        mean=statistics.fmean,
        groups=GROUPS,
        bits=faces_plan.BITS,
    )


@app.command("page")
def write_page(results: pages.ResultsDirectory = RESULTS, to: pages.PageDirectory = pages.DIRECTORY) -> None:
    """Write familiarity.md from the results."""
    write_text(to / "familiarity.md", render_page(results))


if __name__ == "__main__":
    pages.run_app(app)
