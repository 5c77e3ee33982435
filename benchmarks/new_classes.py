"""Compare a preset with a new output layer against training from scratch, on a small dataset.

python -m benchmarks.new_classes run PHOTOS
python -m benchmarks.new_classes page
"""

import dataclasses
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from benchmarks import pages
from renn_tf import data, scoring
from renn_tf._utils.files import write_json, write_text
from renn_tf.cli.startup import load_keras

if TYPE_CHECKING:
    from renn_tf.models import SplitModel

RESULT = pages.RESULTS / "new_classes.json"
PRESET = "resnet20_cifar10"
TRAINING_IMAGES = 256

app = pages.create_app(__doc__)


@dataclass(frozen=True)
class Result:
    """The test accuracy per seed, for both initializations."""

    preset: str
    epochs: int
    training_images: int
    test_images: int
    from_preset: list[float]
    from_nothing: list[float]
    hardware: str


@app.command()
def run(
    image_directory: Annotated[
        Path, typer.Argument(metavar="PHOTOS", exists=True, file_okay=False, help="One directory per class.")
    ],
    seeds: Annotated[int, typer.Option(min=1, help="Each samples training images and weights.")] = 1,
) -> None:
    """Train both models with the recipe that `renn train` uses for them."""
    load_keras()
    from renn_tf import training, zoo
    from renn_tf.experiments import machine
    from renn_tf.zoo import heads, recipes, transfer

    preset = zoo.load(PRESET)
    dataset = data.load(image_directory, preset.image_shape)
    recipe = recipes.for_model(preset.provenance.architecture or "transfer", preset.method)

    def build_from_preset() -> SplitModel:
        model = zoo.load(PRESET, class_names=dataset.class_names)
        transfer.cap_batch_norm_momentum(model)
        return model

    def build_from_scratch() -> SplitModel:
        model = heads.build_untrained_copy(preset, dataset.num_classes)
        transfer.cap_batch_norm_momentum(model)
        return model

    accuracies: dict[str, list[float]] = {"from_preset": [], "from_nothing": []}
    for seed in range(seeds):
        subset = dataclasses.replace(
            dataset,
            train=dataset.train.sample(TRAINING_IMAGES, seed),
            validation=dataset.validation.sample(TRAINING_IMAGES // 8, seed),
        )
        for name, build in (("from_preset", build_from_preset), ("from_nothing", build_from_scratch)):
            with tempfile.TemporaryDirectory() as run_directory:
                model = training.train(build, subset, recipe, run_directory, seed)
            accuracy = scoring.evaluate(model.predict_on_batch, subset.test, model.d)["accuracy"]
            accuracies[name].append(accuracy)
            print(f"Seed {seed}, {name}: {accuracy:.1%}", flush=True)

    result = Result(
        preset=PRESET,
        epochs=recipe.epochs,
        training_images=TRAINING_IMAGES,
        test_images=len(dataset.test),
        from_preset=accuracies["from_preset"],
        from_nothing=accuracies["from_nothing"],
        hardware=machine.describe_machine()["hardware"],
    )
    write_json(RESULT, msgspec.to_builtins(result))


def render_page() -> str:
    """Return new_classes.md."""
    result = msgspec.json.decode(RESULT.read_bytes(), type=Result)
    return pages.render_template("new_classes.md.j2", result=result, mean=statistics.fmean)


@app.command("page")
def write_page(to: pages.PageDirectory = pages.DIRECTORY) -> None:
    """Write new_classes.md from the result."""
    write_text(to / "new_classes.md", render_page())


if __name__ == "__main__":
    pages.run_app(app)
