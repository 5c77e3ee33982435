"""Run a teacher once over a split, and store its logits for distillation."""

import keras
import numpy as np
from keras import ops

from renn_tf import scoring
from renn_tf.data import Data, Split
from renn_tf.data.class_mapping import map_classes_to_outputs
from renn_tf.errors import RennError
from renn_tf.probabilities import is_probability_matrix
from renn_tf.training.losses import to_logits

# The maximum number of logits stored per image, so that memory does not grow with images times classes.
MAX_STORED_LOGITS = 128


class Teacher:
    """Converts a model's scores to logits, in the order of the data's classes.

    Whether it returns probabilities or logits is inferred once, from a sample of the training images.
    """

    def __init__(self, model: keras.Model, data: Data) -> None:
        self._model = model
        self._num_classes = data.num_classes
        self._multi_label = data.multi_label

        sample = data.train.sample(scoring.choose_batch_size(data.image_shape))
        scores = self._predict_scores(sample.images(slice(None)))
        # A single sigmoid represents two classes.
        self._is_binary = scores.shape[1:] == (1,) and not data.multi_label and data.num_classes == 2
        if scores.shape[1:] != (self._num_classes,) and not self._is_binary:
            raise RennError(
                f"`teacher` must return {self._num_classes} scores. Received: shape={scores.shape[1:]}"
            )
        self._outputs_probabilities = self._is_probability_matrix(scores)

        self._output_indices: list[int] | None = None
        names = getattr(model, "class_names", None)
        if names != data.class_names:
            # This also rejects a teacher without class names if the class order is ambiguous.
            output_indices, _ = map_classes_to_outputs(
                data.class_names, self._num_classes, names, data.name, data.ordered
            )
            self._output_indices = None if names is None else output_indices

    def compute_logits(self, images: np.ndarray) -> np.ndarray:
        """Return float32 `(images, classes)`."""
        scores = self._predict_scores(images)
        if self._outputs_probabilities:
            if not self._is_probability_matrix(scores):
                raise RennError(
                    "The teacher's scores are probabilities for some images, and not for others. "
                    "End it in a softmax or a sigmoid."
                )
            scores = ops.convert_to_numpy(to_logits(scores, self._multi_label or self._is_binary))
        if self._is_binary:
            scores = np.concatenate([np.zeros_like(scores), scores], axis=1)
        return scores if self._output_indices is None else scores[:, self._output_indices]

    def _predict_scores(self, images: np.ndarray) -> np.ndarray:
        scores = np.asarray(self._model.predict_on_batch(images.astype(np.float32)), np.float32)
        if not np.isfinite(scores).all():
            raise RennError("`teacher` must return finite scores. Received: NaN or infinity")
        return scores

    def _is_probability_matrix(self, scores: np.ndarray) -> bool:
        return is_probability_matrix(scores, self._multi_label or self._is_binary)


class TeacherLogits:
    """A teacher's logits for each image of a split, indexed like the split.

    Beyond the top `MAX_STORED_LOGITS`, an image's logits are replaced by one value, which preserves their
    total probability at the distillation `temperature`.

    Attributes:
        accuracy: The teacher's accuracy on the split.
    """

    def __init__(self, teacher: Teacher, split: Split, num_classes: int, temperature: float) -> None:
        stored_count = min(num_classes, MAX_STORED_LOGITS)
        self._num_classes = num_classes
        self._output_indices = np.zeros((len(split), stored_count), np.int32)
        self._top_logits = np.zeros((len(split), stored_count), np.float32)
        self._remainder_logits = np.zeros((len(split), 1), np.float32)

        correct_count = 0
        for rows, images in scoring.iterate_batches(split):
            logits = teacher.compute_logits(images)
            correct_count += int(scoring.compute_correctness(logits, split.labels[rows], "logits").sum())
            order = np.argpartition(-logits, stored_count - 1, axis=1)
            partitioned_logits = np.take_along_axis(logits, order, axis=1)
            self._output_indices[rows] = order[:, :stored_count]
            self._top_logits[rows] = partitioned_logits[:, :stored_count]
            if stored_count < num_classes:
                total = np.logaddexp.reduce(
                    partitioned_logits[:, stored_count:] / temperature, axis=1, keepdims=True
                )
                self._remainder_logits[rows] = temperature * (total - np.log(num_classes - stored_count))
        self.accuracy = correct_count / max(split.labels.size, 1)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        logits = np.repeat(self._remainder_logits[indices], self._num_classes, axis=1)
        np.put_along_axis(logits, self._output_indices[indices], self._top_logits[indices], axis=1)
        return logits
