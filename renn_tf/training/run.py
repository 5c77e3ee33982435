"""Run one training job, from building the model to saving it."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

import keras

from renn_tf import familiarity, scoring
from renn_tf._utils.hashing import compute_weights_checksum
from renn_tf.data import Data
from renn_tf.data.class_mapping import get_data_provenance
from renn_tf.data.split_restoration import check_fine_tuning_data
from renn_tf.errors import RennError
from renn_tf.migrations.models import infer_output_kind
from renn_tf.models import SplitModel
from renn_tf.models.provenance import CompressionRecord
from renn_tf.training import data_matching, distributed, feature_cache, legacy_runs, mixed_precision
from renn_tf.training.checkpoint import Checkpoint
from renn_tf.training.datasets import TrainingDataset, ValidationDataset
from renn_tf.training.distillation import Teacher, TeacherLogits
from renn_tf.training.distributed import Strategy
from renn_tf.training.recipe import Recipe
from renn_tf.training.run_directory import RunDirectory
from renn_tf.training.settings import Section, Settings, make_settings
from renn_tf.training.trainer import CheckpointCallback, Trainer

if TYPE_CHECKING:
    import tensorflow as tf

MAX_SEED = 2**31 - 1
_MAX_ADAPT_IMAGES = 4096
_MIN_ADAPT_IMAGES = 256
_MAX_ADAPT_BYTES = 2**26
_DIVERGENCE_HINT = "Try a lower `learning_rate`."

log = logging.getLogger(__name__)


class Compression(Protocol):
    """The interface of `export.compression.Compression` that `train` uses."""

    @property
    def record(self) -> CompressionRecord: ...

    def apply(self, model: SplitModel, dataset: tf.data.Dataset) -> SplitModel: ...


def train(
    build: Callable[[], SplitModel],
    data: Data,
    recipe: Recipe,
    out: str | os.PathLike[str],
    seed: int = 0,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    *,
    strategy: Strategy | None = None,
    overwrite: bool = False,
    teacher: keras.Model | None = None,
    compression: Compression | None = None,
    keep: float | None = None,
) -> SplitModel:
    """Train a split model, fit its OOD score, write `out/model.keras`, and return the model.

    The same call resumes after the last finished epoch, with all optimizer state. If the loss stops being
    finite, the model of the last finite epoch is written and `RennError` is raised.

    Args:
        build: Returns a new split model. It is called twice: for the model that is trained, and for the
            one that is saved, which has no optimizer and no distribution strategy.
        data: The model trains on its training split and is validated each epoch. The test split is not used.
            Its classes are matched by name to those of a model that has names.
        recipe: The hyperparameters.
        out: The run directory. It also receives settings.json, history.json, curves.png and checkpoint.npz.
        seed: Seeds the weights, the order of the images and the augmentation.
        callbacks: Additional Keras callbacks.
        strategy: A `tf.distribute` strategy to train under. Do not call this inside its scope.
        overwrite: Restart if `out` holds a run with other settings, instead of raising.
        teacher: A model to distill, such as the source of a converted one. It takes pixels in 0..255 and
            returns probabilities or logits. Its `class_names`, if it has any, are matched to the data's.
        compression: An `export.compression.Compression`, which is applied before the model is written.
        keep: The OOD score's true positive rate on in-distribution images; see `familiarity.fit`.

    Example:
        >>> def build():
        ...     return zoo.build("lenet", (28, 28, 1), 10, method="masked", width=0.125)
        >>> model = training.train(build, data.load("sample"), recipes.for_model("lenet", epochs=1), "run")
    """
    check_seed(seed)
    if keep is not None or data.grouped:
        familiarity.check_data(data, keep)
    if not recipe.distillation:
        teacher = None
    run_directory = RunDirectory(out, strategy)
    stored_settings = None if overwrite else run_directory.read_settings()
    data = legacy_runs.restore_legacy_data(stored_settings, data)
    legacy_settings = run_directory.read_legacy_settings()
    if legacy_settings is not None and not legacy_runs.uses_data(legacy_settings, data):
        legacy_settings = None

    keras.utils.set_random_seed(seed)
    model = build()
    data = _prepare_data(model, data, legacy_settings)
    if stored_settings is None:
        check_fine_tuning_data(data, get_data_provenance(model), model.class_names)
    _record_training_data(model, data, legacy_settings)
    frozen_prefix = _get_cacheable_prefix(model, data, recipe)
    run_section: Section = {
        "seed": seed,
        "teacher": teacher is not None,
        "frozen_weights": None if frozen_prefix is None else compute_weights_checksum(frozen_prefix.weights),
    }
    settings = make_settings(model, data, recipe, run_section)

    with run_directory.lock():
        resumed = run_directory.open(settings, compression.record if compression else None, overwrite)
        if resumed is None:
            _adapt_model(model, data, seed)
        else:
            settings = replace(settings, earlier_release=resumed.settings.earlier_release)
            log.info("Resuming after epoch %d of %d.", len(resumed.history), recipe.epochs)
        training_dataset = TrainingDataset(
            data, recipe, seed, first_epoch=len(resumed.history) if resumed else 0
        )
        validation = ValidationDataset(data, recipe)
        has_remaining_epochs = training_dataset.first_epoch < recipe.epochs
        if has_remaining_epochs and teacher is not None:
            _attach_teacher_logits(Teacher(teacher, data), training_dataset, validation, data, recipe)

        with strategy.scope() if strategy else nullcontext():
            keras.utils.set_random_seed(seed)
            with mixed_precision.use_mixed_policy() if recipe.bfloat16 else nullcontext():
                training_model = build()
            _record_training_data(training_model, data, legacy_settings)
            training_model.set_weights(model.get_weights())
            trainer = Trainer(
                training_model, recipe, training_dataset, uses_feature_cache=frozen_prefix is not None
            )
            if resumed is not None:
                resumed.restore(trainer.model)
        if resumed is not None and "checksum" not in resumed.settings.model:
            trainer.copy_weights_to(model)
            legacy_runs.check_accuracy(model, resumed, validation.split)
        run_directory.start(settings)

        checkpoint_callback = CheckpointCallback(run_directory, settings, resumed)
        if has_remaining_epochs:
            if frozen_prefix is not None:
                log.info(
                    "Caching the features of the frozen layers, up to %s.", frozen_prefix.operations[-1].name
                )
                training_dataset.cache_features(frozen_prefix, recipe.epochs)
                validation.cache_features(frozen_prefix)
            try:
                with mixed_precision.enable_graph_rewrite() if recipe.bfloat16 else nullcontext():
                    trainer.fit(validation, strategy, [checkpoint_callback, *callbacks])
            finally:
                checkpoint_callback.progress.stop()

        checkpoint = _restore_last_finite(trainer.model, checkpoint_callback, settings)
        run_directory.write_checkpoint(checkpoint)
        trainer.copy_weights_to(model)
        if recipe.bfloat16:
            mixed_precision.round_kernels(model)
        if distributed.is_chief(strategy) and not checkpoint_callback.diverged:
            if compression is not None:
                batches = data.train.dataset(recipe.batch_size, shuffle=True, seed=seed)
                model = compression.apply(model, batches)
            _fit_familiarity(model, data, keep)
        run_directory.finish(model, checkpoint)

    if checkpoint_callback.diverged:
        raise RennError(
            f"The loss became NaN or infinite in epoch {len(checkpoint.history) + 1}. "
            f"{str(run_directory.model_path)!r} is the model after epoch {len(checkpoint.history)}. "
            f"{_DIVERGENCE_HINT}"
        )
    return model


def check_seed(seed: int) -> None:
    """Raise `RennError` unless `seed` is valid on every backend."""
    if not 0 <= seed <= MAX_SEED:
        raise RennError(f"`seed` must be in 0..{MAX_SEED}. Received: seed={seed}")


def _prepare_data(model: SplitModel, data: Data, legacy_settings: Settings | None) -> Data:
    """Return `data` matched to the model, after verifying that every image decodes."""
    if legacy_settings is None:
        data = data_matching.apply_image_fit(data, model.image_fit)
    else:
        data = legacy_runs.restore_legacy_splits(legacy_settings, data)
        model.update_provenance(data=data.origin())
    model.image_fit = data.fit or model.image_fit  # so that class matching does not refit the images
    data = data_matching.match_data_to_model(data, model)
    for split in (data.train, data.validation, data.test):
        split.check()
    return data


def _record_training_data(model: SplitModel, data: Data, legacy_settings: Settings | None) -> None:
    """Record the classes, the image fit and the provenance of `data` in a new model."""
    model.class_names = data.class_names
    model.output_kind = infer_output_kind(model)
    model.image_fit = data.fit or model.image_fit
    model.update_provenance(data=data.origin())
    model.familiarity = None
    if legacy_settings is not None:
        legacy_runs.restore_defaults(legacy_settings, model)


def _get_cacheable_prefix(model: SplitModel, data: Data, recipe: Recipe) -> keras.Model | None:
    if not recipe.cache_features:
        return None
    views_per_image = 2 if recipe.flip else 1
    view_count = views_per_image * len(data.train) + min(len(data.validation), recipe.validation_limit)
    return feature_cache.get_frozen_prefix(model, view_count)


def _adapt_model(model: SplitModel, data: Data, seed: int) -> None:
    max_images = _MAX_ADAPT_BYTES // math.prod(data.image_shape)
    count = min(max(max_images, _MIN_ADAPT_IMAGES), _MAX_ADAPT_IMAGES)
    images, _, _ = data.train.arrays(count, seed)
    model.adapt(images)


def _attach_teacher_logits(
    teacher: Teacher,
    training_dataset: TrainingDataset,
    validation: ValidationDataset,
    data: Data,
    recipe: Recipe,
) -> None:
    teacher_logits = TeacherLogits(teacher, training_dataset.split, data.num_classes, recipe.temperature)
    log.info("Distilling from a teacher with %.1f%% training accuracy.", 100 * teacher_logits.accuracy)
    if not data.multi_label and teacher_logits.accuracy <= scoring.compute_majority_accuracy(
        training_dataset.split.labels
    ):
        raise RennError(
            f"The teacher's training accuracy is {teacher_logits.accuracy:.1%}, which is no better than the "
            "majority baseline. Check its pixel range and its class order, or train without it: "
            "`distillation=0`."
        )
    training_dataset.teacher_logits = teacher_logits
    validation.teacher_logits = TeacherLogits(teacher, validation.split, data.num_classes, recipe.temperature)


def _restore_last_finite(
    model: keras.Model, checkpoint_callback: CheckpointCallback, settings: Settings
) -> Checkpoint:
    if checkpoint_callback.last_finite is None:
        raise RennError(
            f"The loss became NaN or infinite in epoch 1, so no model was written. {_DIVERGENCE_HINT}"
        )
    if checkpoint_callback.diverged:
        checkpoint_callback.last_finite.restore(model)
    # Capture again, because a callback such as EarlyStopping may have restored previous weights.
    return Checkpoint.capture(model, settings, checkpoint_callback.last_finite.history)


def _fit_familiarity(model: SplitModel, data: Data, keep: float | None) -> None:
    if not familiarity.can_fit(data):
        log.warning(
            "There are too few validation images (%d) to fit an OOD score, so the model cannot reject "
            "out-of-distribution images.",
            len(data.validation),
        )
        return
    score = familiarity.fit(model, data, keep)
    model.familiarity = score
    log.info(
        "The OOD threshold accepts %.0f%% of the images of these %s.",
        100 * score.kept,
        score.subject,
    )
