"""Fine-tune a trained model so that its device layers are sparse, or lose less accuracy in int8.

The result is a split model of built-in Keras layers, which saves, exports and audits like any other.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from renn_tf._utils.internals import list_sublayers
from renn_tf.conversion.cloning import find_custom_classes, find_unsupported_base_arguments
from renn_tf.errors import RennError
from renn_tf.export import preconditions
from renn_tf.export.compression.labels import get_default_loss, remap_labels
from renn_tf.export.compression.layers import list_device_layers
from renn_tf.export.compression.pruning import Pruning
from renn_tf.export.compression.quantization_aware import simulate_int8
from renn_tf.migrations.models import infer_output_kind
from renn_tf.models import SplitModel, copy_as_float32
from renn_tf.models.provenance import CompressionRecord

log = logging.getLogger(__name__)

# Recovering from pruning takes a higher learning rate than recovering from quantization.
_PRUNING_LEARNING_RATE = 5e-4
_QUANTIZATION_LEARNING_RATE = 5e-5
_PROGRESS_LINES = 10


def check_options(sparsity: float | None) -> None:
    """Raise `RennError` if `compress` would reject `sparsity` or the backend. Call it before training."""
    if sparsity is not None and not 0 < sparsity < 1:
        raise RennError(
            "`sparsity` is the fraction of weights to prune, and must be between 0 and 1. Received: "
            f"sparsity={sparsity}"
        )
    if keras.backend.backend() != "tensorflow":
        raise RennError("Pruning and quantization-aware fine-tuning need KERAS_BACKEND=tensorflow.")


@dataclass(frozen=True)
class Compression:
    """The arguments of `compress`, which `training.train` applies at the end of a run."""

    sparsity: float | None = None
    quantize_aware: bool = False
    epochs: int = 1

    def __post_init__(self) -> None:
        check_options(self.sparsity)

    @property
    def record(self) -> CompressionRecord:
        """The value of `provenance.compression` for a compressed model."""
        return CompressionRecord(sparsity=self.sparsity, quantize_aware=self.quantize_aware)

    def apply(self, model: SplitModel, dataset: tf.data.Dataset) -> SplitModel:
        """Call `compress` on `model` with these arguments."""
        return compress(model, dataset, self.sparsity, self.quantize_aware, self.epochs)


def compress(
    model: SplitModel,
    dataset: tf.data.Dataset,
    sparsity: float | None = None,
    quantize_aware: bool = False,
    epochs: int = 1,
    learning_rate: float | None = None,
    loss: keras.losses.Loss | str | None = None,
    **fit_options: Any,
) -> SplitModel:
    """Return a fine-tuned float32 copy of a trained model. The processor trains too, and stays dense.

    The new weights invalidate the model's familiarity score. Export then requires `data`, to fit a new one.

    Args:
        dataset: Batches of (images, labels), of known length. If it has `class_names`, as one from
            `image_dataset_from_directory` does, its labels are matched to the model's classes by name.
        sparsity: The final fraction of zeros in each kernel on the device. A frozen kernel trains too.
        quantize_aware: Train with those layers' kernels and inputs rounded as `quantize="int8"` rounds them.
        learning_rate: Adam's peak rate, after a short warm-up and before a cosine decay. By default 5e-4
            with pruning, and 5e-5 without.
        loss: By default the cross-entropy for the model's `output_kind`, or a regression's squared error.
        **fit_options: Passed on to `fit`, such as `verbose` or `callbacks`.

    Example:
        >>> batches = data.load("sample").train.sample(256).dataset(32)
        >>> smaller = export.compress(zoo.load("run/model.keras"), batches, sparsity=0.5)
    """
    check_options(sparsity)
    if sparsity is None and not quantize_aware:
        raise RennError("`compress` requires `sparsity`, `quantize_aware=True` or both. Received: neither")
    if learning_rate is None:
        learning_rate = _QUANTIZATION_LEARNING_RATE if sparsity is None else _PRUNING_LEARNING_RATE
    if not learning_rate > 0:
        raise RennError(f"`learning_rate` must be above 0. Received: learning_rate={learning_rate}")
    step_count = _count_steps(dataset, epochs)
    # This short fine-tuning cannot train a new model, but would mark it as trained.
    preconditions.check_trained(model)

    tuned_model = _copy_model(model)
    tuned_model.output_kind = infer_output_kind(model)
    dataset = remap_labels(dataset, tuned_model)
    layers = list_device_layers(tuned_model)
    if not layers:
        raise RennError("The device submodels have no convolution or dense layer to compress.")
    callbacks = [*fit_options.pop("callbacks", ()), _ProgressLogger(step_count)]
    if sparsity is not None:
        callbacks.append(Pruning(layers, sparsity, step_count))
    fit_options.setdefault("verbose", 0)

    with ExitStack() as stack:
        stack.enter_context(_unfreeze_layers(layers))
        tuned_model.compile(
            optimizer=_make_optimizer(learning_rate, step_count),
            loss=get_default_loss(tuned_model, dataset) if loss is None else loss,
            jit_compile=False,
        )
        if quantize_aware:
            first_images, *_ = next(iter(dataset))
            stack.enter_context(simulate_int8(layers, lambda: tuned_model(first_images)))
        tuned_model.fit(dataset, epochs=epochs, callbacks=callbacks, shuffle=False, **fit_options)
    tuned_model.update_provenance(compression=Compression(sparsity, quantize_aware).record)
    return _copy_model(tuned_model)  # drops the optimizer and the traced step that simulates int8


def _count_steps(dataset: tf.data.Dataset, epochs: int) -> int:
    # The cardinality is negative for an infinite dataset, or one of unknown length.
    if not isinstance(dataset, tf.data.Dataset) or dataset.cardinality() < 1 or epochs < 1:
        raise RennError(
            "`dataset` must be a tf.data.Dataset of known length, such as data.train.dataset(64, "
            f"shuffle=True), and `epochs` must be at least 1. Received: epochs={epochs}"
        )
    return epochs * int(dataset.cardinality())


def _copy_model(model: SplitModel) -> SplitModel:
    custom_objects = find_custom_classes(model)
    for layer in list_sublayers(model):
        if isinstance(layer, keras.layers.Lambda):
            raise RennError(
                f"Layer {layer.name!r} is a Lambda, which cannot be rebuilt. Use a built-in Keras layer."
            )
        if type(layer) in custom_objects.values() and find_unsupported_base_arguments(layer).intersection(
            layer.get_config()
        ):
            raise RennError(f"Layer {layer.name!r} cannot be rebuilt. Give its __init__ **kwargs.")
    with keras.saving.custom_object_scope(custom_objects):
        return copy_as_float32(model)


def _make_optimizer(peak_rate: float, step_count: int) -> keras.optimizers.Optimizer:
    warmup_steps = step_count // 10 + 1
    schedule = keras.optimizers.schedules.CosineDecay(
        initial_learning_rate=0.0,
        decay_steps=max(step_count - warmup_steps, 1),
        warmup_target=peak_rate,
        warmup_steps=warmup_steps,
    )
    return keras.optimizers.Adam(schedule)


@contextmanager
def _unfreeze_layers(layers: Sequence[keras.Layer]) -> Iterator[None]:
    frozen = [layer for layer in layers if not layer.trainable]
    for layer in frozen:
        layer.trainable = True
    yield
    for layer in frozen:
        layer.trainable = False


class _ProgressLogger(keras.callbacks.Callback):
    """Logs the loss about `_PROGRESS_LINES` times over `step_count` steps."""

    def __init__(self, step_count: int) -> None:
        super().__init__()
        self._step_count = step_count
        self._log_interval = math.ceil(step_count / _PROGRESS_LINES)
        self._step = 0

    def on_train_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
        self._step += 1
        if self._step % self._log_interval == 0 or self._step == self._step_count:
            loss = (logs or {}).get("loss", math.nan)
            log.info("Fine-tuning: step %d of %d, loss %.3f", self._step, self._step_count, loss)
