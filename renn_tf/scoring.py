"""Accuracy metrics, and batched evaluation over a data split."""

import math
from collections.abc import Callable, Iterator
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike

from renn_tf._utils.progress import track_progress
from renn_tf.data import Split
from renn_tf.errors import RennError

_MAX_BATCH_SIZE = 256
_MAX_BATCH_PIXELS = 2**19

type Predict = Callable[[np.ndarray], ArrayLike]


class Evaluation(TypedDict):
    """The accuracy, the accuracy of the best constant prediction, and the number of images."""

    accuracy: float
    majority_accuracy: float
    images: int


def to_predicted_labels(
    scores: ArrayLike, multi_label: bool = False, output_kind: str = "probabilities"
) -> np.ndarray:
    """Convert scores `(n, classes)` to class indices `(n,)`, or for `multi_label` to a boolean per label."""
    if output_kind == "values":
        raise RennError(
            f"The model is a regression, so its scores have no class. Received: output_kind={output_kind!r}"
        )
    if multi_label:
        threshold = 0.0 if output_kind == "logits" else 0.5
        return np.asarray(scores) > threshold
    return np.asarray(scores).argmax(axis=-1)


def accuracy(scores: ArrayLike, labels: ArrayLike, output_kind: str = "probabilities") -> float:
    """Return the fraction of correct predictions, given probabilities or logits `(n, classes)`.

    Labels `(n,)` are class indices. Labels `(n, classes)` of 0 and 1 are multi-label, and each entry counts
    as one prediction. A score that is not finite counts as incorrect.

    Example:
        >>> scoring.accuracy(np.array([[0.9, 0.1], [0.8, 0.2]]), np.array([0, 1]))
        0.5
    """
    return float(compute_correctness(np.asarray(scores), np.asarray(labels), output_kind).mean())


def compute_correctness(scores: np.ndarray, labels: np.ndarray, output_kind: str) -> np.ndarray:
    """Return a boolean for each label: whether `scores` predict it correctly."""
    multi_label = labels.ndim == 2
    expected_shape = scores.shape if multi_label else scores.shape[:1]
    if scores.ndim != 2 or not len(scores) or labels.shape != expected_shape:
        raise ValueError(
            "`scores` must be a non-empty (n, classes) array, and `labels` must be (n,) or (n, classes). "
            f"Received: scores.shape={scores.shape}, labels.shape={labels.shape}"
        )
    is_finite = np.isfinite(scores) if multi_label else np.isfinite(scores).all(axis=1)
    return (to_predicted_labels(scores, multi_label, output_kind) == labels) & is_finite


def choose_batch_size(image_shape: tuple[int, ...], d: int = 1) -> int:
    """Return the batch size for inference on images of `image_shape`.

    It is a multiple of `d`, so that a model that takes its counterparts from the batch has complete packs.
    """
    image_count = min(_MAX_BATCH_SIZE, _MAX_BATCH_PIXELS // math.prod(image_shape[:2]))
    return d * max(1, image_count // d)


def iterate_batches(split: Split, d: int = 1) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield the index slice and the uint8 images of each batch of `split`, with a progress bar."""
    batch_size = choose_batch_size(split.images(slice(1)).shape[1:], d)
    for start in track_progress(range(0, len(split), batch_size), "Evaluating"):
        rows = slice(start, start + batch_size)
        yield rows, split.images(rows)


def map_batches(function: Predict, split: Split, d: int = 1) -> np.ndarray:
    """Apply `function` to each batch of uint8 images, and collect the results in one preallocated array."""
    results = np.empty(0)
    for rows, images in iterate_batches(split, d):
        batch = np.asarray(function(images))
        if rows.start == 0:
            results = np.empty((len(split), *batch.shape[1:]), batch.dtype)
        results[rows] = batch
    return results


def evaluate(predict: Predict, split: Split, d: int = 1, output_kind: str = "probabilities") -> Evaluation:
    """Evaluate `predict`, a function from uint8 images to scores of `output_kind`, on `split`.

    Only one batch of scores is in memory at a time. `majority_accuracy` is the accuracy of the best constant
    prediction on the same images.

    Example:
        >>> model, clothes = zoo.load("lenet_fashion_mnist"), data.load("sample")
        >>> scoring.evaluate(model.predict_on_batch, clothes.test.sample(200))["accuracy"] > 0.8
        True
    """
    if not len(split):
        raise RennError("There are no images to evaluate on.")
    correct_count = 0
    for rows, images in iterate_batches(split, d):
        correct_count += int(
            compute_correctness(np.asarray(predict(images)), split.labels[rows], output_kind).sum()
        )
    return Evaluation(
        accuracy=correct_count / split.labels.size,
        majority_accuracy=compute_majority_accuracy(split.labels),
        images=len(split),
    )


def compute_majority_accuracy(labels: np.ndarray) -> float:
    """Return the accuracy of the best constant prediction."""
    if labels.ndim == 2:
        positive_rates = labels.mean(axis=0)
        return float(np.maximum(positive_rates, 1 - positive_rates).mean())
    return float(np.bincount(labels).max() / len(labels))


def compute_auroc(in_distribution_scores: np.ndarray, ood_scores: np.ndarray) -> float:
    """Return the area under the ROC curve: the probability that an in-distribution score is the higher.

    A tie counts half, and NaN counts as the lowest score.
    """
    from sklearn.metrics import roc_auc_score

    is_in_distribution = np.arange(len(in_distribution_scores) + len(ood_scores)) < len(
        in_distribution_scores
    )
    scores = np.concatenate([in_distribution_scores, ood_scores]).astype(np.float64)
    min_score = float(np.finfo(np.float32).min)
    return float(roc_auc_score(is_in_distribution, np.nan_to_num(scores, nan=min_score)))
