"""The task loss and accuracy for each output kind, and the distillation loss."""

from collections.abc import Callable

import keras
from keras import losses, metrics, ops

from renn_tf._utils.types import Config, Tensor

_EPSILON = 1e-7

type SampleAccuracyFunction = Callable[[Tensor, Tensor], Tensor]


def make_task_loss(
    multi_label: bool, logits: bool, smoothing: float, one_hot: bool
) -> tuple[keras.losses.Loss, SampleAccuracyFunction]:
    """Return the cross-entropy, and a function that computes the accuracy of each sample."""
    if multi_label:
        loss = losses.BinaryCrossentropy(from_logits=logits, label_smoothing=smoothing)
        threshold = 0.0 if logits else 0.5
        return loss, lambda labels, scores: metrics.binary_accuracy(labels, scores, threshold)
    if one_hot:
        loss = losses.CategoricalCrossentropy(from_logits=logits, label_smoothing=smoothing)
        return loss, metrics.categorical_accuracy
    return losses.SparseCategoricalCrossentropy(from_logits=logits), metrics.sparse_categorical_accuracy


@keras.saving.register_keras_serializable(package="renn_tf")
class Distillation(keras.losses.Loss):
    """Learn from a teacher's scores as well as from the labels (Hinton et al., 2015).

    A target is the one-hot labels followed by the teacher's logits, `(batch, 2 * classes)`.

    Args:
        weight: The weight of the teacher's term, in [0, 1].
        temperature: Divides both models' logits in that term. Above 1, unlikely classes count more.
        from_logits: Whether the student returns logits, and not probabilities.
        multi_label: Whether each score is an independent binary label.
        label_smoothing: Applies to the label term.

    Example:
        >>> targets = np.float32([[1, 0, 4.0, -4.0]])  # class 0, and the teacher agrees
        >>> float(training.Distillation()(targets, np.float32([[0.999, 0.001]]))) < 0.01
        True
    """

    def __init__(
        self,
        weight: float = 0.5,
        temperature: float = 2.0,
        from_logits: bool = False,
        multi_label: bool = False,
        label_smoothing: float = 0.0,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        self.weight = weight
        self.temperature = temperature
        self.from_logits = from_logits
        self.multi_label = multi_label
        self.label_smoothing = label_smoothing

    def call(self, targets: Tensor, scores: Tensor) -> Tensor:
        labels, teacher_logits = ops.split(targets, 2, axis=-1)
        logits = scores if self.from_logits else to_logits(scores, self.multi_label)
        if self.multi_label:
            cross_entropy = losses.binary_crossentropy
            soft_targets = ops.sigmoid(teacher_logits / self.temperature)
        else:
            cross_entropy = losses.categorical_crossentropy
            soft_targets = ops.softmax(teacher_logits / self.temperature)
        teacher_entropy = cross_entropy(soft_targets, soft_targets)
        divergence = (
            cross_entropy(soft_targets, logits / self.temperature, from_logits=True) - teacher_entropy
        )
        label_loss = cross_entropy(labels, logits, from_logits=True, label_smoothing=self.label_smoothing)
        return (1 - self.weight) * label_loss + self.weight * self.temperature**2 * divergence

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "weight": self.weight,
            "temperature": self.temperature,
            "from_logits": self.from_logits,
            "multi_label": self.multi_label,
            "label_smoothing": self.label_smoothing,
        }


def to_logits(probabilities: Tensor, is_multi_label: bool) -> Tensor:
    """Invert a softmax, up to a constant, or a sigmoid if `is_multi_label`."""
    log_probabilities = ops.log(ops.maximum(probabilities, _EPSILON))
    if is_multi_label:
        return log_probabilities - ops.log(ops.maximum(1 - probabilities, _EPSILON))
    return log_probabilities
