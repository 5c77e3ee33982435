"""Pause a real `training.train` between steps, so that several runs can be interleaved."""

import dataclasses
import math
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory

import keras
import numpy as np

from benchmarks.speed.fixtures import CLASSES, make_random_images
from renn_tf import data, training
from renn_tf.data.dataset import concatenate_splits
from renn_tf.errors import RennError
from renn_tf.models import SplitModel

_EPOCH_STEPS = 2000  # more than a measurement takes, so that validation is never timed
_IMAGES = 256


class _TrainingAborted(Exception):
    """Ends a run without the final validation and save."""


class SteppedTrainer(keras.callbacks.Callback):
    """`step()` executes one backend call, which trains on `images_per_step` images.

    The run has its own thread, with the input pipeline and the callbacks of `renn train`.
    """

    images_per_step: int

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self.batch_size = batch_size
        self._commands: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._statuses: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def step(self) -> None:
        """Run to the start of the next step."""
        self._commands.put(True)
        self._wait()

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        self.images_per_step = self.batch_size * self.model.steps_per_execution
        self._statuses.put(None)
        if not self._commands.get():
            raise _TrainingAborted

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        raise RennError("A training run diverged or ended while it was being timed.")

    def _wait(self) -> None:
        if error := self._statuses.get():
            raise error

    @classmethod
    @contextmanager
    def start(
        cls, build: Callable[[], SplitModel], shape: tuple[int, ...], recipe: training.Recipe
    ) -> Iterator[SteppedTrainer]:
        """Start training `build()` on random images of that shape, and yield before the first step."""
        trainer = cls(recipe.batch_size)
        dataset = _make_long_epoch_data(shape, recipe.batch_size)

        def run() -> None:
            try:
                with TemporaryDirectory() as run_directory, suppress(_TrainingAborted):
                    training.train(build, dataset, recipe, run_directory, callbacks=[trainer])
            except Exception as error:
                trainer._statuses.put(error)

        thread = threading.Thread(target=run)
        thread.start()
        try:
            trainer._wait()
            yield trainer
        finally:
            trainer._commands.put(False)
            thread.join()


def _make_long_epoch_data(shape: tuple[int, ...], batch_size: int) -> data.Data:
    dataset = data.from_arrays(make_random_images(_IMAGES, shape), np.arange(_IMAGES) % CLASSES)
    repeats = math.ceil(_EPOCH_STEPS * batch_size / len(dataset.train))
    repeated_splits = [dataset.train] * repeats
    return dataclasses.replace(dataset, train=concatenate_splits(*repeated_splits))
