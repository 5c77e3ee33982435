"""The training loop for attack networks: NumPy batches of one fixed shape, on any Keras backend."""

import logging
import threading
import time
from collections.abc import Callable, Iterator

import keras
import numpy as np

from renn_tf._utils.internals import enable_onednn_kernels
from renn_tf._utils.types import Tensor
from renn_tf.errors import RennError

log = logging.getLogger(__name__)

type LossFunction = Callable[[Tensor, Tensor], Tensor]
# The network's input or inputs, and the targets.
type Batch = tuple[np.ndarray | list[np.ndarray], np.ndarray]

_VALIDATION_RUNS = 5
_LOG_INTERVAL_SECONDS = 30
_CONSTRUCTION_LOCK = threading.Lock()


class AttackNetwork(keras.Model):
    """A functional model that can be built from any thread, and trains on oneDNN kernels if available."""

    def __init__(self, inputs: Tensor | list[Tensor], outputs: Tensor) -> None:
        # Keras modifies this class's bases when it builds the first instance, which is not thread-safe.
        with _CONSTRUCTION_LOCK:
            super().__init__(inputs, outputs)

    def train_step(self, *arguments: Tensor) -> Tensor:
        with enable_onednn_kernels(self):
            return super().train_step(*arguments)

    def reset_metrics(self) -> None:
        """Skip the reset: the running loss is unused, and resetting takes a fifth of a small step's time."""


def train_network(
    network: keras.Model,
    loss: LossFunction,
    *,
    get_batch: Callable[[np.ndarray], Batch],
    validate: Callable[[], float],
    row_count: int,
    steps: int,
    rng: np.random.Generator,
    batch_size: int = 32,
    learning_rate: float = 4e-3,
    initial_weights: list[np.ndarray] | None = None,
) -> None:
    """Train `network`, and restore the weights with the lowest validation error.

    Args:
        get_batch: Returns the batch for an array of indices below `row_count`.
        validate: Returns the network's current validation error.
        initial_weights: Defaults to random weights from `rng`.

    Raises:
        RennError: If training diverges, since the attack's poor score would be mistaken for protection.
    """
    if initial_weights:
        network.set_weights(initial_weights)
    else:
        _initialize_kernels(network, rng)
    optimizer = create_optimizer(learning_rate, steps)
    optimizer.build(network.trainable_weights)
    network.compile(optimizer, loss)
    validation_steps = {steps * run_index // _VALIDATION_RUNS for run_index in range(1, _VALIDATION_RUNS + 1)}
    batches = _iter_batch_indices(row_count, batch_size, rng)
    best_error = np.inf
    best_weights = None
    last_log_time = time.monotonic()
    for step in range(1, steps + 1):
        network.train_on_batch(*get_batch(next(batches)))
        if time.monotonic() > last_log_time + _LOG_INTERVAL_SECONDS:
            log.info("  Training an attack network: step %d of %d.", step, steps)
            last_log_time = time.monotonic()
        if step in validation_steps:
            error = validate()
            if not np.isfinite(error):
                raise RennError("its network diverged in training")
            if error < best_error:
                best_error = error
                best_weights = network.get_weights()
    network.set_weights(best_weights)


def create_optimizer(peak_learning_rate: float, steps: int) -> keras.optimizers.Optimizer:
    """Return Adam with a linear warmup over the first tenth of `steps`, followed by cosine decay to zero."""
    warmup_steps = max(1, steps // 10)
    schedule = keras.optimizers.schedules.CosineDecay(
        initial_learning_rate=0.1 * peak_learning_rate,
        decay_steps=max(1, steps - warmup_steps),
        warmup_target=peak_learning_rate,
        warmup_steps=warmup_steps,
    )
    return keras.optimizers.Adam(schedule, beta_2=0.99)


def _initialize_kernels(network: keras.Model, rng: np.random.Generator) -> None:
    """Sample He-normal kernels from `rng`, without touching the global random state."""
    kernels = [weight for weight in network.trainable_weights if weight.name == "kernel"]
    for kernel in kernels:
        gain = 0.1 if kernel is kernels[-1] else 1.0
        scale = gain * np.sqrt(2 / np.prod(kernel.shape[:-1]))
        kernel.assign((scale * rng.standard_normal(kernel.shape)).astype(np.float32))


def _iter_batch_indices(row_count: int, batch_size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield batches of indices indefinitely, reshuffling on every pass over the rows."""
    pending = np.empty(0, dtype=int)
    while True:
        while len(pending) < batch_size:
            pending = np.concatenate([pending, rng.permutation(row_count)])
        yield pending[:batch_size]
        pending = pending[batch_size:]
