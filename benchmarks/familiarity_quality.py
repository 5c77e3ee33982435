"""Measure how many blank, dark and blurred images the exported files reject.

python -m benchmarks.familiarity_quality classes MODEL DATA OBJECTS --name NAME
python -m benchmarks.familiarity_quality faces FOLDER OBJECTS
python -m benchmarks.familiarity page
"""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import numpy as np
import typer

from benchmarks import faces as face_benchmark
from benchmarks import faces_plan, pages
from renn_tf import data, scoring
from renn_tf._utils.files import write_json
from renn_tf.cli.startup import load_keras
from renn_tf.client import Client
from renn_tf.data.class_mapping import match_model
from renn_tf.data.dataset import concatenate_splits
from renn_tf.data.readers.directory_tree import list_image_files
from renn_tf.images import read_image

if TYPE_CHECKING:
    from renn_tf.models import SplitModel

RESULTS = pages.RESULTS / "familiarity" / "quality"
GROUPS = 8
# ImageNet's classes that are flowers, as file name suffixes.
_FLOWERS = ("_cardoon", "_rapeseed", "_daisy", "_yellow_lady's_slipper")
_IMPOSTOR_FRACTION = 1 / 4
_MAX_TEST_IMAGES = 1000
_IMAGES_PER_SET = 100
_DARK_GAIN = 0.05

Directory = Annotated[Path, typer.Argument(exists=True, file_okay=False)]
app = pages.create_app(__doc__)


@dataclass(frozen=True)
class Result:
    """The fraction of each image set that a model's files reject, without and with the quality detector."""

    title: str
    reads_image: bool
    test_image_count: int
    without_detector: dict[str, float]
    with_detector: dict[str, float]


def list_object_files(directory: Path) -> list[str]:
    """Return every second image, without flowers. The other half was used to design the detector."""
    return [
        file for file in sorted(list_image_files(directory))[::2] if not Path(file).stem.endswith(_FLOWERS)
    ]


def split_off_impostors(population: data.Data, seed: int) -> tuple[data.Data, np.ndarray]:
    """Return the enrolled identities in random access groups, and the images of the other identities."""
    images, identities, _ = concatenate_splits(
        population.train, population.validation, population.test
    ).arrays()
    shuffled = np.random.default_rng(seed).permutation(population.num_classes)
    is_impostor = np.isin(identities, shuffled[: round(_IMPOSTOR_FRACTION * len(shuffled))])
    names = np.array(population.class_names)[identities[~is_impostor]]
    enrolled = data.from_arrays(images[~is_impostor], names, groups=GROUPS, split_seed=seed)
    return enrolled, images[is_impostor]


@app.command("classes")
def measure_classes(
    source: Annotated[str, typer.Argument(metavar="MODEL", help="A .keras file or a preset's name.")],
    data_path: Annotated[Path, typer.Argument(metavar="DATA", exists=True)],
    objects: Directory,
    name: Annotated[str, typer.Option(help="The row's title.")],
    results: pages.ResultsDirectory = RESULTS,
) -> None:
    """Measure the score that a trained classifier gets when it is exported with DATA."""
    load_keras(onednn=False)
    from renn_tf import zoo

    model = zoo.load(source)
    dataset = match_model(data.load(data_path, model.image_shape, fit=model.image_fit), model)
    _write_result(_measure_model(name, model, dataset, objects), results)


@app.command("faces")
def measure_faces(
    directory: face_benchmark.DataDirectory, objects: Directory, results: pages.ResultsDirectory = RESULTS
) -> None:
    """Measure the score of an access-control model. It reads the image, so the network needs no training."""
    load_keras(onednn=False)
    from renn_tf import zoo

    for name, title in faces_plan.DATASET_TITLES.items():
        population = data.load(face_benchmark.find_dataset(directory, name), face_benchmark.IMAGE_SIZE)
        enrolled, impostor_images = split_off_impostors(population, seed=0)
        width = faces_plan.WIDTHS["cnn"]
        model = zoo.build("cnn", enrolled.image_shape, GROUPS, "autogan", width=width, bits=faces_plan.BITS)
        model.class_names = enrolled.class_names
        model.needs_training = False
        _write_result(_measure_model(title, model, enrolled, objects, impostor_images), results)


def _measure_model(
    title: str,
    model: SplitModel,
    dataset: data.Data,
    objects: Path,
    impostor_images: np.ndarray | None = None,
) -> Result:
    from renn_tf import familiarity

    image_sets = _make_image_sets(model, dataset, objects)
    if impostor_images is not None:
        image_sets["other"] = impostor_images
    score = familiarity.resolve_export_detector(model, dataset)
    assert score is not None and score.quality_detector is not None
    baseline = replace(score, quality_detector=None)
    validation_scores = scoring.map_batches(
        lambda images: familiarity.scores_of(model, images, baseline),
        familiarity.sample_validation_images(dataset),
        model.d,
    )
    model.familiarity = baseline.calibrate(validation_scores)
    without_detector = _measure_rejection_rates(model, None, None, image_sets)
    model.familiarity = score
    return Result(
        title=title,
        reads_image=score.quality_detector.reads_image,
        test_image_count=len(image_sets["test"]),
        without_detector=without_detector,
        with_detector=_measure_rejection_rates(model, "int8", dataset, image_sets),
    )


def _make_image_sets(model: SplitModel, dataset: data.Data, objects: Path) -> dict[str, np.ndarray]:
    from renn_tf.familiarity.degradation import blur_images

    rng = np.random.default_rng(1)
    test_images, _, _ = dataset.test.arrays(_MAX_TEST_IMAGES)
    sources = test_images[rng.permutation(len(test_images))[:_IMAGES_PER_SET]]
    object_files = rng.permutation(list_object_files(objects))[:_IMAGES_PER_SET]
    object_images = np.stack([read_image(file, model.image_shape, model.image_fit) for file in object_files])

    def add_noise(images: np.ndarray, stddev: float | np.ndarray) -> np.ndarray:
        return images + stddev * rng.normal(size=(len(images), *model.image_shape))

    colors = rng.uniform(0, 255, (_IMAGES_PER_SET, 1, 1, model.image_shape[2]))
    colors[:10] = 0
    colors[10:20] = 255
    image_sets = {
        "test": test_images,
        "dim": 0.5 * sources,
        "other": object_images,
        "blank": add_noise(colors, rng.choice([0, 2, 6, 12], (_IMAGES_PER_SET, 1, 1, 1))),
        "dark": add_noise(_DARK_GAIN * sources, 1),
        "dark_objects": add_noise(_DARK_GAIN * object_images, 1),
        "blurred": blur_images(sources, 1 / 16),
    }
    return {name: np.rint(images).clip(0, 255).astype(np.uint8) for name, images in image_sets.items()}


def _measure_rejection_rates(
    model: SplitModel, quantize: str | None, dataset: data.Data | None, image_sets: dict[str, np.ndarray]
) -> dict[str, float]:
    from renn_tf import export

    with tempfile.TemporaryDirectory() as directory:
        export.save_bundle(model, directory, quantize=quantize, data=dataset, trust_server=True)
        client = Client(directory)
        return {
            name: float(np.mean([not answer.known for answer in client.classify(images)]))
            for name, images in image_sets.items()
        }


def _write_result(result: Result, results: Path) -> None:
    print(result, flush=True)
    stem = "".join(character if character.isalnum() else "_" for character in result.title.lower())
    write_json(results / f"{stem}.json", msgspec.to_builtins(result))


def read_results(results: Path) -> list[Result]:
    """Return the results in the order of their titles."""
    return [msgspec.json.decode(file.read_bytes(), type=Result) for file in sorted(results.glob("*.json"))]


if __name__ == "__main__":
    pages.run_app(app)
