"""The hyperparameters of a training run, and the optimizer and loss that they define."""

import math
from dataclasses import dataclass

import keras

from renn_tf._utils.types import Tensor
from renn_tf.errors import RennError, make_unknown_name_error
from renn_tf.training.losses import Distillation, make_task_loss
from renn_tf.training.muon import Muon

OPTIMIZERS = ("adam", "adamw", "muon", "sgd")
SCHEDULES = ("cosine", "constant")

_POSITIVE_INTEGER_FIELDS = ("epochs", "batch_size", "steps_per_execution", "validation_limit")
_EXCLUSIVE_MAXIMUMS = {
    "learning_rate": math.inf,
    "weight_decay": math.inf,
    "clip_norm": math.inf,
    "warmup": 1,
    "momentum": 1,
    "label_smoothing": 1,
    "shift": 0.5,
    "cutout": 1,
}


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of a training run.

    Attributes:
        epochs: Passes over the training split.
        batch_size: The global batch size, over all replicas.
        optimizer: "adamw"; "muon", which is AdamW with orthogonalized steps for convolutions; "sgd"
            (Nesterov); or "adam", which takes no weight decay.
        learning_rate: The schedule's peak.
        schedule: "constant", or "cosine", which warms up for a `warmup` fraction of the steps, then decays.
        weight_decay: Decoupled, and not applied to biases or normalization scales.
        momentum: SGD's and Muon's momentum, or Adam's first beta.
        clip_norm: The maximum norm of each gradient, or 0 for none.
        label_smoothing: The fraction of each label that is spread over all classes.
        shift: The maximum random shift of an image, as a fraction of its shorter side.
        flip: Whether half of the images are flipped horizontally.
        steps_per_execution: The maximum steps per backend call. More steps keep a GPU busy.
        validation_limit: The maximum number of validation images that are scored per epoch.
        jit_compile: Whether to use XLA, as in `keras.Model.compile`.
        distillation: The weight of the teacher's loss term, if `train` has a teacher.
        temperature: Softens the teacher's scores and the model's in that term; see `Distillation`.
        cache_features: Run the encoder's frozen prefix once for each image and its flip.
            `shift` and `cutout` then act on the feature map.
        bfloat16: Train in bfloat16, which is faster: on TensorFlow if the CPU has instructions for it, and
            on JAX with a GPU. Anywhere, the saved model is float32, with its kernels rounded to bfloat16.
        cutout: The side of a square that is masked at a random position in each image, as a fraction of
            the image's shorter side. It reduces overfitting in a long run.

    Example:
        >>> training.Recipe(epochs=30, optimizer="sgd", learning_rate=0.1, flip=True).batch_size
        64
    """

    epochs: int = 10
    batch_size: int = 64
    optimizer: str = "adamw"
    learning_rate: float = 0.002
    schedule: str = "cosine"
    warmup: float = 0.1
    weight_decay: float = 0.0
    momentum: float = 0.9
    clip_norm: float = 0.0
    label_smoothing: float = 0.0
    shift: float = 0.0
    flip: bool = False
    steps_per_execution: int = 1
    validation_limit: int = 2000
    jit_compile: bool | str = "auto"
    distillation: float = 0.5
    temperature: float = 2.0
    cache_features: bool = False
    bfloat16: bool = False
    cutout: float = 0.0

    def __post_init__(self) -> None:
        if self.optimizer not in OPTIMIZERS:
            raise make_unknown_name_error("optimizer", self.optimizer, OPTIMIZERS)
        if self.schedule not in SCHEDULES:
            raise make_unknown_name_error("schedule", self.schedule, SCHEDULES)
        for name in _POSITIVE_INTEGER_FIELDS:
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise RennError(f"`{name}` must be an integer of 1 or more. Received: {name}={value!r}")
        for name, maximum in _EXCLUSIVE_MAXIMUMS.items():
            value = getattr(self, name)
            if not 0 <= value < maximum:
                rule = "finite" if maximum == math.inf else f"below {maximum}"
                raise RennError(f"`{name}` must be 0 or more and {rule}. Received: {name}={value!r}")
        if not 0 <= self.distillation <= 1:
            raise RennError(f"`distillation` must be in [0, 1]. Received: distillation={self.distillation!r}")
        if not 0 < self.temperature < math.inf:
            raise RennError(
                f"`temperature` must be positive and finite. Received: temperature={self.temperature!r}"
            )


def make_optimizer(recipe: Recipe, steps: int) -> keras.optimizers.Optimizer:
    """Return the recipe's optimizer, with a learning rate schedule over `steps` steps."""
    optimizer_kwargs = {
        "learning_rate": _make_learning_rate(recipe, steps),
        "clipnorm": recipe.clip_norm or None,
    }
    if recipe.optimizer != "adam":
        optimizer_kwargs["weight_decay"] = recipe.weight_decay or None
    if recipe.optimizer == "sgd":
        optimizer = keras.optimizers.SGD(momentum=float(recipe.momentum), nesterov=True, **optimizer_kwargs)
    elif recipe.optimizer == "muon":
        optimizer = Muon(beta_1=recipe.momentum, **optimizer_kwargs)
    else:
        optimizer = keras.optimizers.Adam(beta_1=recipe.momentum, **optimizer_kwargs)
    optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma", "scale"])
    return optimizer


def _make_learning_rate(
    recipe: Recipe, steps: int
) -> float | keras.optimizers.schedules.LearningRateSchedule:
    peak_rate = float(recipe.learning_rate)
    if recipe.schedule == "constant":
        return peak_rate
    warmup_steps = int(recipe.warmup * steps)
    return keras.optimizers.schedules.CosineDecay(
        initial_learning_rate=peak_rate / (warmup_steps + 1),
        decay_steps=steps - warmup_steps,
        warmup_target=peak_rate if warmup_steps else None,
        warmup_steps=warmup_steps,
    )


def make_loss(
    recipe: Recipe, multi_label: bool, output_kind: str = "probabilities", uses_distillation: bool = False
) -> tuple[keras.losses.Loss, keras.metrics.Metric]:
    """Return the loss and the accuracy metric. With smoothing or distillation, labels are one-hot."""
    from_logits = output_kind == "logits"
    smoothing = recipe.label_smoothing
    loss, sample_accuracy = make_task_loss(
        multi_label, from_logits, smoothing, one_hot=uses_distillation or smoothing > 0
    )
    if not uses_distillation:
        return loss, keras.metrics.MeanMetricWrapper(sample_accuracy, name="accuracy")

    def compute_label_accuracy(targets: Tensor, scores: Tensor) -> Tensor:
        labels, _ = keras.ops.split(targets, 2, axis=-1)
        return sample_accuracy(labels, scores)

    distillation = Distillation(
        weight=recipe.distillation,
        temperature=recipe.temperature,
        from_logits=from_logits,
        multi_label=multi_label,
        label_smoothing=smoothing,
    )
    return distillation, keras.metrics.MeanMetricWrapper(compute_label_accuracy, name="accuracy")
