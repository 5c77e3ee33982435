"""Match a dataset's labels to a model: remap the class indices and choose the loss."""

import keras
import tensorflow as tf

from renn_tf.data.class_mapping import get_data_provenance, map_classes_to_outputs
from renn_tf.models import SplitModel
from renn_tf.training.losses import make_task_loss


def get_default_loss(model: SplitModel, dataset: tf.data.Dataset) -> keras.losses.Loss:
    """Return the cross-entropy for `model.output_kind`, or the mean squared error for a regression."""
    if model.output_kind == "values":
        return keras.losses.MeanSquaredError()
    labels = dataset.element_spec[1]
    is_one_hot = tuple(labels.shape[1:]) == (model.num_classes,)
    loss, _ = make_task_loss(
        model.multi_label, logits=model.output_kind == "logits", smoothing=0.0, one_hot=is_one_hot
    )
    return loss


def remap_labels(dataset: tf.data.Dataset, model: SplitModel) -> tf.data.Dataset:
    """Return `dataset` with the model's class indices, if it has `class_names` to match them by."""
    class_names = getattr(dataset, "class_names", None)
    if class_names is None or model.output_kind == "values":
        return dataset
    class_indices, _ = map_classes_to_outputs(
        list(class_names),
        model.num_classes,
        model.class_names,
        has_explicit_names=bool(get_data_provenance(model)),
    )

    def remap_batch(images: tf.Tensor, labels: tf.Tensor, *weights: tf.Tensor) -> tuple[tf.Tensor, ...]:
        has_class_columns = tuple(labels.shape[1:]) == (len(class_indices),)
        if has_class_columns:
            labels = tf.cast(labels, tf.float32) @ tf.one_hot(class_indices, model.num_classes)
        else:
            labels = tf.gather(class_indices, tf.cast(labels, tf.int32))
        return images, labels, *weights

    return dataset.map(remap_batch)
