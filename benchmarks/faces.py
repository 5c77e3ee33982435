"""Repeat the experiments of the AutoGAN-DRP paper on the AT&T, Yale B and CelebA faces.

python -m benchmarks.faces run FOLDER [--shard 0/4] [--only 'yale-*']
python -m benchmarks.faces page

FOLDER contains yale_b_64.npz, and att_faces/ or the att_faces_64.npz that `pack FOLDER` makes of it.
It may contain celeba/, with a directory per identity.
"""

import fnmatch
import json
import math
import re
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import numpy as np
import typer

from benchmarks import faces_plan, faces_report, pages
from benchmarks.faces_plan import RESULTS, Result, Setting
from renn_tf import data
from renn_tf._utils.files import replace_atomically, write_json
from renn_tf.cli.startup import load_keras
from renn_tf.data.class_selection import ClassSelection
from renn_tf.data.readers import directory_tree
from renn_tf.data.readers.image_directory import read_image_directory
from renn_tf.data.readers.table.structure import AUTO_COLUMNS
from renn_tf.errors import RennError
from renn_tf.options import AutoGanOptions

if TYPE_CHECKING:
    from renn_tf.models import SplitModel
    from renn_tf.training import Recipe

IMAGE_SIZE = (64, 64)
STEPS = 500  # the paper's number of global steps
_RECIPE_OVERRIDES = {"yale": {"shift": 0.0}}  # its faces are pixel-aligned
_FILES = {"att": ("att_faces_64.npz", "att_faces"), "yale": ("yale_b_64.npz",), "celeba": ("celeba",)}

DataDirectory = Annotated[
    Path, typer.Argument(metavar="FOLDER", exists=True, file_okay=False, help="The datasets' directory.")
]
app = pages.create_app(__doc__)


@app.command()
def run(
    directory: DataDirectory,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Run shard I of N, counted from 0.")] = "0/1",
    only: Annotated[str, typer.Option(metavar="PATTERN", help="Select runs by name.")] = "*",
    steps: Annotated[int, typer.Option(min=1, help="Global steps of Algorithm 1.")] = STEPS,
    effort: Annotated[str, typer.Option(help="The attack budget.")] = "quick",
    list_names: Annotated[bool, typer.Option("--list", help="Only print the run names.")] = False,
    results: pages.ResultsDirectory = RESULTS,
) -> None:
    """Execute the runs that have no result yet, in order of priority."""
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise RennError(f"--shard must be I/N with 0 <= I < N, such as 0/4. Received: {shard!r}")
    shard_index = int(match[1])
    shard_count = int(match[2])
    selected = [
        (setting, seed)
        for setting, seed in faces_plan.list_runs()
        if fnmatch.fnmatch(setting.format_name(seed), only)
    ]
    if not selected:
        raise RennError(f"No run matches {only!r}. See --list.")
    for setting, seed in selected[shard_index::shard_count]:
        name = setting.format_name(seed)
        path = results / f"{name}.json"
        if list_names:
            print(name)
        elif path.exists():
            stored = json.loads(path.read_text("utf-8"))
            if (stored["steps"], stored["effort"]) != (steps, effort):
                raise RennError(
                    f"{str(path)!r} was made with other --steps or --effort. Delete it, or change --results."
                )
        else:
            result = measure_setting(setting, seed, directory, steps, effort)
            write_json(path, {**asdict(setting), **result})
            accuracy = result["validation_accuracy"]
            print(f"{name}: validation accuracy {accuracy:.1%}, {result['seconds']} s", flush=True)


def train_model(setting: Setting, faces: data.Data, seed: int, steps: int) -> tuple[SplitModel, Recipe]:
    """Train the model of `setting` for about `steps` global steps, and return it with its recipe."""
    from renn_tf import training, zoo
    from renn_tf.zoo import recipes

    options: dict[str, Any] = {"width": setting.width, "code_size": setting.code_size}
    if setting.method == "autogan":
        options.update(epsilon=setting.epsilon, bits=setting.bits)
    else:  # match the number of updates of autogan's classifier
        _, _, classifier_steps, _ = AutoGanOptions().local_steps
        steps *= classifier_steps
    recipe = recipes.for_model(setting.structure, setting.method, **_RECIPE_OVERRIDES.get(setting.data, {}))
    steps_per_epoch = math.ceil(len(faces.train) / recipe.batch_size)
    recipe = replace(recipe, epochs=max(1, round(steps / steps_per_epoch)))

    def build() -> SplitModel:
        return zoo.build(setting.structure, faces.image_shape, faces.num_classes, setting.method, **options)

    with tempfile.TemporaryDirectory() as run_directory:  # weights trained on faces are not retained
        return training.train(build, faces, recipe, run_directory, seed), recipe


def measure_setting(setting: Setting, seed: int, directory: Path, steps: int, effort: str) -> Result:
    """Train and evaluate one model. `seed` determines the split, the groups and the initial weights."""
    load_keras()
    from sklearn.neighbors import KNeighborsClassifier

    from renn_tf import costs, scoring
    from renn_tf.audit.epsilon import check_epsilon
    from renn_tf.experiments import machine
    from renn_tf.experiments.results import AuditSettings
    from renn_tf.experiments.runner import run_audit

    start_time = time.monotonic()
    faces = data.load(find_dataset(directory, setting.data), IMAGE_SIZE, setting.groups, seed)
    model, recipe = train_model(setting, faces, seed, steps)
    rng = np.random.default_rng(seed)

    def run_split(split: data.Split) -> tuple[np.ndarray, float]:
        """Return the codes that the server receives, and the accuracy of its predictions."""
        entropy = rng.random((len(split), model.entropy_size), np.float32)
        features, keys = model.encoder([split.images(slice(None)).astype(np.float32), entropy])
        scores = model.decoder([model.processor(features), keys])
        return np.asarray(features)[:, 0], scoring.accuracy(scores, split.labels)

    training_codes, _ = run_split(faces.train)
    _, validation_accuracy = run_split(faces.validation)
    test_codes, accuracy = run_split(faces.test)
    nearest_neighbor = KNeighborsClassifier(n_neighbors=1).fit(training_codes, faces.train.private_labels)
    report = check_epsilon(model, faces, effort=effort, seed=seed)
    result = Result(
        steps=steps,
        effort=effort,
        seed=seed,
        accuracy=accuracy,
        validation_accuracy=validation_accuracy,
        test_images=len(faces.test),
        people=len(faces.private_names or ()),
        person_accuracy=float(nearest_neighbor.score(test_codes, faces.test.private_labels)),
        distances=msgspec.to_builtins(report.distances),
        met=report.met,
        device_macs=costs.measure(model).device_macs,
        recipe=asdict(recipe),
        seconds=0,
        machine=machine.describe_machine(),
    )
    if setting.audited:
        audit = run_audit(model, faces, None, AuditSettings(effort=effort, seed=seed))
        result["audit"] = msgspec.to_builtins(audit)
    result["seconds"] = round(time.monotonic() - start_time)
    return result


def find_dataset(directory: Path, name: str) -> Path:
    """Return the file or directory of the dataset `name`."""
    for file in _FILES[name]:
        if (directory / file).exists():
            return directory / file
    raise RennError(f"{str(directory)!r} has no {' or '.join(_FILES[name])}.")


@app.command()
def pack(directory: DataDirectory) -> None:
    """Write FOLDER/att_faces/ as att_faces_64.npz, which gives the same splits and loads faster."""
    packed_name, directory_name = _FILES["att"]
    examples = read_image_directory(
        directory_tree.Directory(directory / directory_name), IMAGE_SIZE, AUTO_COLUMNS, ClassSelection()
    )
    images = examples.images[np.arange(len(examples.split_ids))]
    with replace_atomically(directory / packed_name) as temporary:
        np.savez_compressed(temporary, x=images, y=examples.labels.values, class_names=examples.labels.names)


@app.command("page")
def write_page(results: pages.ResultsDirectory = RESULTS, to: pages.PageDirectory = pages.DIRECTORY) -> None:
    """Write autogan.md and its plots from the results."""
    faces_report.write_page(faces_plan.read_results(results), to)


if __name__ == "__main__":
    pages.run_app(app)
