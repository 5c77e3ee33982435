import tracemalloc

import numpy as np
import pytest

from renn_tf import data, scoring


def test_accuracy_counts_nan_as_incorrect():
    scores = np.array([[0.9, 0.1], [0.2, 0.8], [0.6, 0.4], [np.nan, np.nan]])
    assert scoring.accuracy(scores, np.array([0, 1, 1, 0])) == 0.5


def test_multi_label_accuracy_counts_each_entry():
    scores = np.array([[0.9, 0.1, 0.6], [0.2, np.nan, 0.7]])
    assert scoring.accuracy(scores, np.array([[1, 0, 0], [0, 0, 1]])) == 4 / 6


def test_accuracy_rejects_labels_that_would_broadcast():
    with pytest.raises(ValueError, match=r"labels\.shape=\(3, 1\)"):
        scoring.accuracy(np.eye(3), np.zeros((3, 1)))


def test_evaluate_scores_every_image_in_complete_packs():
    labels = (np.arange(600) % 4 == 0).astype(int)
    images = np.broadcast_to(255 * labels[:, None, None], (600, 2, 2)).astype(np.uint8)
    sizes = []

    def predict(batch):
        sizes.append(len(batch))
        return np.eye(2)[batch[:, 0, 0, 0].clip(0, 1)]

    result = scoring.evaluate(predict, data.from_arrays(images, labels, images, labels).test, d=3)
    assert result == {"accuracy": 1.0, "majority_accuracy": 0.75, "images": 600}
    assert len(sizes) > 1 and not any(size % 3 for size in sizes)


def test_accuracy_threshold_depends_on_output_kind():
    scores, labels = np.array([[0.2, -0.2]]), np.array([[1, 0]])
    assert (scoring.accuracy(scores, labels), scoring.accuracy(scores, labels, "logits")) == (0.5, 1)


def test_accuracy_rejects_regression():
    scores = np.array([[0.2, -0.2]])
    with pytest.raises(ValueError, match="regression"):
        scoring.accuracy(scores, np.array([0]), "values")


def test_evaluate_holds_one_batch_of_scores():
    images = np.random.default_rng(0).integers(0, 256, (4000, 4, 4), np.uint8)
    split = data.from_arrays(images, np.arange(4000) % 2).train
    tracemalloc.start()
    scoring.evaluate(lambda batch: np.ones((len(batch), 1000), np.float32), split)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(split) * 1000 * 4 / 4


def test_compute_auroc_counts_ties_half_and_nan_lowest():
    assert scoring.compute_auroc(np.array([1.0, 3.0]), np.array([1.0, np.nan])) == 3.5 / 4
