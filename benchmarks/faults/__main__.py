"""The command line: `python -m benchmarks.faults BASELINE [PART ...]`."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import msgspec
import numpy as np
import typer

from benchmarks import pages
from benchmarks.faults.results import (
    Cost,
    FalseAlarms,
    Outcomes,
    Results,
    TimingSample,
    read_results,
    render_page,
)
from renn_tf._utils.files import write_json, write_text
from renn_tf.errors import RennError

# Sends a task and a method to a worker, and returns its reply.
type RunTask = Callable[[str, str], object]

METHODS = ("masked", "plain")
BASELINE = "1db9ac0"
IMAGE_COUNT = 10_000
TIMING_ROUNDS = 30

app = pages.create_app(None)


class Part(StrEnum):
    faults = "faults"
    alarms = "alarms"
    cost = "cost"


@app.command()
def main(
    baseline: Annotated[Path, typer.Argument(exists=True, help=f"A checkout of commit {BASELINE}.")],
    parts: Annotated[list[Part] | None, typer.Argument(help="What to measure; by default all.")] = None,
    work: Annotated[Path | None, typer.Option(help="Keep the network and the bundles here.")] = None,
    results: pages.ResultsDirectory = pages.RESULTS,
    to: pages.PageDirectory = pages.DIRECTORY,
) -> None:
    """Measure, merge the results into faults.json, and write faults.md."""
    file = results / "faults.json"
    measured = read_results(file)
    with ExitStack() as stack:
        directory = work or Path(stack.enter_context(TemporaryDirectory(prefix="renn-faults-")))
        if not (directory / "images.npy").exists():
            _prepare_inputs(directory, measured)
        workers = {
            "before": stack.enter_context(_start_worker(baseline, directory, "before")),
            "now": stack.enter_context(_start_worker(pages.ROOT, directory, "now")),
        }
        for part in parts or Part:
            for method in METHODS:
                _measure_part(part, method, workers, measured)
                write_json(file, msgspec.to_builtins(measured))
    write_text(to / "faults.md", render_page(measured))


def _measure_part(part: Part, method: str, workers: dict[str, RunTask], measured: Results) -> None:
    if part is Part.faults:
        measured.faults[method] = {
            release: msgspec.convert(run_task("inject_faults", method), dict[str, Outcomes])
            for release, run_task in workers.items()
        }
    elif part is Part.alarms:
        measured.false_alarms[method] = msgspec.convert(
            workers["now"]("count_false_alarms", method), FalseAlarms
        )
    else:
        measured.costs[method] = _measure_costs(method, workers)


def _measure_costs(method: str, workers: dict[str, RunTask]) -> dict[str, Cost]:
    """Time the releases in alternating order, so that machine load affects both equally."""
    costs = {}
    for release, run_task in workers.items():
        costs[release] = Cost(msgspec.convert(run_task("count_body_bytes", method), int), [])
        run_task("take_timing_sample", method)  # to warm up
    order = list(workers)
    for _ in range(TIMING_ROUNDS):
        for release in order:
            sample = msgspec.convert(workers[release]("take_timing_sample", method), TimingSample)
            costs[release].turns.append(
                TimingSample(round(sample.seconds, 6), round(sample.processor_seconds, 6))
            )
        order.reverse()
    return costs


def _prepare_inputs(directory: Path, measured: Results) -> None:
    """Train the network that both releases convert, and write the images."""
    import keras
    from keras import layers

    from renn_tf import data
    from renn_tf.experiments import machine

    keras.utils.set_random_seed(0)
    network = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Rescaling(1 / 255),
            layers.Conv2D(16, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(name="first_pool"),
            layers.Conv2D(32, 3, strides=2, padding="same", activation="relu"),
            layers.Conv2D(64, 3, strides=2, padding="same", activation="relu"),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dense(10, name="logits"),
            layers.Softmax(),
        ]
    )
    sample = data.load("sample")
    images, labels, _ = sample.train.arrays()
    test_images, test_labels, _ = sample.test.arrays()
    network.compile("adam", "sparse_categorical_crossentropy")
    network.fit(images, labels, epochs=2, verbose=0)
    directory.mkdir(parents=True, exist_ok=True)
    network.save(directory / "network.keras")
    # The sample is too small, so it is padded with flipped images.
    all_images = np.concatenate([test_images, images])
    np.save(directory / "images.npy", np.concatenate([all_images, all_images[:, :, ::-1]])[:IMAGE_COUNT])
    measured.accuracy = float(np.mean(network.predict_on_batch(test_images).argmax(axis=1) == test_labels))
    measured.hardware = machine.describe_machine()["hardware"]
    measured.baseline = BASELINE


@contextmanager
def _start_worker(checkout: Path, directory: Path, release: str) -> Iterator[RunTask]:
    command = [
        sys.executable,
        "-P",
        str(Path(__file__).with_name("worker.py")),
        str(directory),
        str(directory / release),
    ]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve()), "TF_CPP_MIN_LOG_LEVEL": "3"}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:

        def run_task(task: str, method: str) -> object:
            print(task, method, file=process.stdin, flush=True)
            reply = process.stdout.readline() if process.stdout else ""
            if not reply:
                raise RennError(f"The worker for {checkout} exited. See its error above.")
            return json.loads(reply)

        try:
            yield run_task
        finally:
            process.kill()


if __name__ == "__main__":
    pages.run_app(app)
