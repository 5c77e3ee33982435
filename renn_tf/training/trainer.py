"""Compile and fit the training copy of a model, and checkpoint each epoch."""

import logging
import math
import time
from collections.abc import Sequence

import keras
from rich.console import Console
from rich.progress import Progress

from renn_tf.errors import RennError
from renn_tf.models import SplitModel
from renn_tf.training import distributed, feature_cache
from renn_tf.training.checkpoint import Checkpoint
from renn_tf.training.datasets import TrainingDataset, ValidationDataset
from renn_tf.training.distributed import Logs, Strategy
from renn_tf.training.recipe import Recipe, make_loss, make_optimizer
from renn_tf.training.run_directory import RunDirectory
from renn_tf.training.settings import Settings

log = logging.getLogger(__name__)


class Trainer:
    """Compiles and fits a model. Construct it inside the strategy's scope.

    Attributes:
        model: The compiled model: `full_model`, without its frozen prefix if `uses_feature_cache`.
    """

    def __init__(
        self, full_model: SplitModel, recipe: Recipe, dataset: TrainingDataset, uses_feature_cache: bool
    ) -> None:
        self._full_model = full_model
        self._suffix = feature_cache.TrainableSuffix(full_model) if uses_feature_cache else None
        self._dataset = dataset
        self._epochs = recipe.epochs
        self.model = full_model if self._suffix is None else self._suffix.model

        uses_distillation = dataset.teacher_logits is not None
        loss, accuracy = make_loss(recipe, full_model.multi_label, full_model.output_kind, uses_distillation)
        self.model.compile(
            optimizer=make_optimizer(recipe, recipe.epochs * dataset.steps),
            loss=loss,
            metrics=[accuracy],
            steps_per_execution=dataset.steps_per_execution,
            jit_compile=recipe.jit_compile,
        )
        # An optimizer creates its slots in the first step, which is too late to restore them.
        if not self.model.optimizer.built:
            self.model.optimizer.build(self.model.trainable_variables)

    def fit(
        self,
        validation: ValidationDataset,
        strategy: Strategy | None,
        callbacks: Sequence[keras.callbacks.Callback],
    ) -> None:
        """Train for the remaining epochs."""
        dataset = self._dataset
        replica_count = strategy.num_replicas_in_sync if strategy else 1
        if dataset.batch_size < replica_count:
            raise RennError(
                f"`batch_size` must be at least the replica count, {replica_count}. "
                f"Received: batch_size={dataset.batch_size}"
            )
        validation_dataset = validation if validation.batch_size >= replica_count else None
        if distributed.is_multi_worker(strategy):
            distributed.fit_on_workers(
                self.model, strategy, dataset, validation_dataset, self._epochs, callbacks
            )
            return
        self.model.fit(
            dataset.to_fit_input(),
            epochs=self._epochs,
            initial_epoch=dataset.first_epoch,
            steps_per_epoch=dataset.steps,
            validation_data=validation_dataset,
            callbacks=list(callbacks),
            shuffle=False,
            verbose=0,
        )

    def copy_weights_to(self, model: SplitModel) -> None:
        """Copy the current weights to `model`, another instance of the full model."""
        if self._suffix is not None:
            self._suffix.update_full_model()
        model.set_weights(self._full_model.get_weights())


class CheckpointCallback(keras.callbacks.Callback):
    """Shows progress, writes a checkpoint after each epoch, and stops training on divergence.

    Attributes:
        last_finite: The checkpoint of the last epoch with finite weights and metrics.
        diverged: Whether a later epoch had a non-finite value.
    """

    # Lets Keras report batches from another thread, so that a GPU never waits for its loss to be read.
    async_safe = True

    def __init__(self, run_directory: RunDirectory, settings: Settings, resumed: Checkpoint | None) -> None:
        super().__init__()
        self.last_finite = resumed
        self.diverged = False
        self._run_directory = run_directory
        self._settings = settings
        console = Console(stderr=True)
        self.progress = Progress(console=console, transient=True, disable=not console.is_terminal)
        self._progress_task = self.progress.add_task("")

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch_start_time = time.monotonic()
        self._title = f"Epoch {epoch + 1}/{self.params['epochs']}"
        self.progress.reset(self._progress_task, total=self.params["steps"], description=self._title)
        self.progress.start()

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        self.progress.update(self._progress_task, completed=batch + 1)
        if not math.isfinite(logs["loss"]):
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self.progress.stop()
        metrics = {name: float(value) for name, value in logs.items()}
        row = {"epoch": epoch + 1, "seconds": round(time.monotonic() - self._epoch_start_time, 2), **metrics}
        previous_rows = self.last_finite.history if self.last_finite else []
        checkpoint = Checkpoint.capture(self.model, self._settings, [*previous_rows, row])
        if not checkpoint.is_finite or not all(math.isfinite(value) for value in metrics.values()):
            self.diverged = True
            self.model.stop_training = True
            return
        self._run_directory.write_checkpoint(checkpoint)
        self.last_finite = checkpoint
        metric_names = [name for name in ("loss", "accuracy", "val_loss", "val_accuracy") if name in metrics]
        summary = ", ".join(f"{name} {metrics[name]:.4f}" for name in metric_names)
        log.info("%s: %s (%.0f s)", self._title, summary, row["seconds"])
