"""Multi-worker training. Keras 3's `fit` fails under `MultiWorkerMirroredStrategy`, so the loop is here.

TensorFlow is imported only if there is a strategy. Without one, training runs on any backend.
"""

import json
import math
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeGuard

import keras
import numpy as np

from renn_tf._utils.types import Tensor
from renn_tf.errors import RennError
from renn_tf.training.datasets import BatchDataset, TrainingDataset, ValidationDataset

if TYPE_CHECKING:
    import tensorflow as tf

type Strategy = tf.distribute.Strategy
type Logs = dict[str, float]


def strategy_from_environment(all_gpus: bool = False) -> Strategy | None:
    """Return the strategy for `TF_CONFIG`'s cluster, else for all local GPUs if asked, else None.

    Call it before anything else uses TensorFlow. It waits until every worker has started.

    Example:
        >>> training.strategy_from_environment() is None  # with no TF_CONFIG
        True
    """
    tf_config = os.environ.get("TF_CONFIG", "").strip()
    in_cluster = tf_config not in ("", "{}")
    if not in_cluster and not all_gpus:
        return None
    if keras.backend.backend() != "tensorflow":
        raise RennError("TF_CONFIG and `all_gpus` require the TensorFlow backend. Unset KERAS_BACKEND.")
    import tensorflow as tf

    if all_gpus and not tf.config.list_physical_devices("GPU"):
        raise RennError("TensorFlow finds no GPU on this machine. Omit `all_gpus` to train on the CPU.")
    if not in_cluster:
        return tf.distribute.MirroredStrategy()
    if not _is_valid_tf_config(tf_config):
        raise RennError(
            "TF_CONFIG must list the workers and identify this task, as in "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}.'
        )
    return tf.distribute.MultiWorkerMirroredStrategy()


def _is_valid_tf_config(tf_config: str) -> bool:
    try:
        config = json.loads(tf_config)
        jobs = config["cluster"]
        task = config["task"]
        return set(jobs) <= {"chief", "worker"} and 0 <= int(task["index"]) < len(jobs[task["type"]])
    except ValueError, KeyError, TypeError:
        return False


def is_multi_worker(strategy: Strategy | None) -> TypeGuard[Strategy]:
    """Return True if the strategy has workers in other processes."""
    if strategy is None:
        return False
    import tensorflow as tf

    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)


def is_chief(strategy: Strategy | None) -> bool:
    """Return True if this process is the one that writes files."""
    return not is_multi_worker(strategy) or strategy.extended.should_checkpoint


def broadcast_bytes(strategy: Strategy | None, payload: bytes) -> bytes:
    """Return the chief's `payload` on every worker, so that the workers need no shared file system."""
    if not is_multi_worker(strategy):
        return payload
    length = int(_broadcast_from_chief(strategy, np.array([len(payload)], np.int64))[0])
    # The bytes are sent as 64-bit integers, and there must be at least one.
    word_count = length // 8 + 1
    padded = payload[:length].ljust(8 * word_count, b"\0")
    return _broadcast_from_chief(strategy, np.frombuffer(padded, np.int64)).tobytes()[:length]


def _broadcast_from_chief(strategy: Strategy, integers: np.ndarray) -> np.ndarray:
    """Broadcast by summing the chief's `integers` and zeros from every other replica."""
    import tensorflow as tf

    def get_contribution(context: tf.distribute.experimental.ValueContext) -> Tensor:
        is_first = context.replica_id_in_sync_group == 0
        return tf.constant(integers if is_first else np.zeros_like(integers))

    values = strategy.experimental_distribute_values_from_function(get_contribution)
    return strategy.reduce("SUM", values, axis=None).numpy()


def fit_on_workers(
    model: keras.Model,
    strategy: Strategy,
    dataset: TrainingDataset,
    validation: ValidationDataset | None,
    epochs: int,
    callbacks: Sequence[keras.callbacks.Callback],
) -> None:
    """Train as `model.fit` does. Each worker reads only its replicas' rows of every batch."""
    train_step = _distribute_step(strategy, model.train_step)
    test_step = _distribute_step(strategy, model.test_step)
    callback_list = keras.callbacks.CallbackList(
        list(callbacks), model=model, epochs=epochs, steps=dataset.steps, verbose=0
    )
    model.stop_training = False
    logs: Logs = {}
    callback_list.on_train_begin()
    for epoch in range(dataset.first_epoch, epochs):
        model.reset_metrics()
        callback_list.on_epoch_begin(epoch)
        for step in range(dataset.steps):
            callback_list.on_train_batch_begin(step)
            logs = train_step(dataset, (epoch - dataset.first_epoch) * dataset.steps + step)
            callback_list.on_train_batch_end(step, logs)
            # Callbacks may run in another thread, and all workers have to stop at the same step.
            if not math.isfinite(logs["loss"]) or model.stop_training:
                break
        logs = _get_metrics(model)
        if validation is not None:
            model.reset_metrics()
            for step in range(validation.steps):
                test_step(validation, step)
            logs |= {f"val_{name}": value for name, value in _get_metrics(model).items()}
        callback_list.on_epoch_end(epoch, logs)
        if model.stop_training:
            break
    callback_list.on_train_end(logs)


def _get_metrics(model: keras.Model) -> Logs:
    return {name: float(value) for name, value in model.get_metrics_result().items()}


def _distribute_step(
    strategy: Strategy, step: Callable[[Tensor], Tensor]
) -> Callable[[BatchDataset, int], Logs]:
    """Return a function that runs `step` on a batch, and returns its logs averaged over the replicas."""
    import tensorflow as tf

    @tf.function(autograph=False)
    def run(batch: Tensor) -> dict[str, Tensor]:
        logs = strategy.run(step, args=(batch,))
        return {name: strategy.reduce("MEAN", logs[name], axis=None) for name in sorted(logs)}

    def run_batch(dataset: BatchDataset, index: int) -> Logs:
        def get_replica_rows(context: tf.distribute.experimental.ValueContext) -> tuple[Tensor, Tensor]:
            rows = slice(context.replica_id_in_sync_group, None, context.num_replicas_in_sync)
            inputs, targets = dataset.get_batch(index, rows)
            return tf.constant(inputs), tf.constant(targets)

        try:
            logs = run(strategy.experimental_distribute_values_from_function(get_replica_rows))
            return {name: float(value) for name, value in logs.items()}
        except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError) as error:
            raise RennError(
                "Another worker has stopped. Repeat the command on all of them to resume."
            ) from error

    return run_batch
