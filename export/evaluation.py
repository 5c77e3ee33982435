"""Measure the accuracy and the out-of-distribution (OOD) detection of a model or a bundle.

Importing this module does not import TensorFlow, so that a bundle can be evaluated against a server without
it. Images are processed in batches, so memory use does not grow with the dataset.
"""

import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from renn_tf import ood_detector, scoring
from renn_tf._utils.progress import track_progress
from renn_tf.data import Split
from renn_tf.data.readers.directory_tree import list_image_files
from renn_tf.errors import RennError
from renn_tf.export.report import Accuracy
from renn_tf.images import read_image
from renn_tf.probabilities import to_probabilities

if TYPE_CHECKING:
    from renn_tf.client import Answer, Client
    from renn_tf.client.device import Device, ProcessFn
    from renn_tf.client.manifest import Manifest
    from renn_tf.export.reference import Trace
    from renn_tf.models import SplitModel
    from renn_tf.models.protocol import Protocol

BATCH_SIZE = 32  # images per batch through a staged bundle

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OodThreshold:
    """The minimum familiarity of an in-distribution image, and the rate that it was calibrated for."""

    value: float
    true_positive_rate: float


@dataclass(frozen=True)
class OodMetrics:
    """How well familiarity separates in-distribution from OOD images. The field names are JSON keys.

    Attributes:
        known_kept: The fraction of in-distribution images at or above the threshold.
        unknown_refused: The fraction of OOD images that are rejected.
        area_under_curve: The AUROC: the probability that an in-distribution image outscores an OOD image.
        limit: The threshold.
        keep: The true positive rate that the threshold was calibrated for, on validation images.
    """

    known_kept: float
    unknown_refused: float
    area_under_curve: float
    unknown_images: int
    limit: float
    keep: float

    @classmethod
    def from_scores(
        cls, in_distribution_scores: np.ndarray, ood_scores: np.ndarray, threshold: OodThreshold
    ) -> OodMetrics:
        """Compute the metrics from the familiarity of the two sets of images."""
        min_score = np.float32(threshold.value)
        return cls(
            known_kept=float(np.mean(in_distribution_scores >= min_score)),
            unknown_refused=float(np.mean(~(ood_scores >= min_score))),  # NaN counts as rejected
            area_under_curve=scoring.compute_auroc(in_distribution_scores, ood_scores),
            unknown_images=len(ood_scores),
            limit=threshold.value,
            keep=threshold.true_positive_rate,
        )

    def __str__(self) -> str:
        return (
            f"At the threshold calibrated to accept {self.keep:.0%}, {self.known_kept:.2%} of these images "
            f"are accepted, and {self.unknown_refused:.2%} of {self.unknown_images:,} out-of-distribution "
            f"images are rejected. The AUROC is {self.area_under_curve:.4f}."
        )


class Predictor(ABC):
    """A common interface to a Keras model and a bundle.

    Attributes:
        spec: The model, or the bundle's manifest.
        threshold: None if the model has no familiarity score.
    """

    spec: SplitModel | Manifest
    threshold: OodThreshold | None

    @abstractmethod
    def predict(self, images: np.ndarray) -> np.ndarray:
        """Return the scores of a batch of uint8 images."""

    @abstractmethod
    def classify(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores and the familiarity of a batch."""

    def select_usable_indices(self, image_count: int, get_image: Callable[[int], np.ndarray]) -> np.ndarray:
        """Return the indices of the images that may be evaluated."""
        return np.arange(image_count)

    def select_usable_images(self, split: Split) -> Split:
        """Return the subset of `split` that may be evaluated."""
        indices = self.select_usable_indices(len(split), lambda index: split.images(np.array([index])))
        return split.take(indices)


class KerasPredictor(Predictor):
    """Runs a split model in Keras."""

    def __init__(self, model: SplitModel) -> None:
        from renn_tf import familiarity

        self.spec = model
        self._model = model
        self._detector = detector = familiarity.get_current_detector(model)
        self.threshold = None if detector is None else OodThreshold(detector.limit, detector.kept)

    def predict(self, images: np.ndarray) -> np.ndarray:
        return self._model.predict_on_batch(images)

    def classify(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        from renn_tf import familiarity

        return self.predict(images), familiarity.scores_of(self._model, images, self._detector)


class BundlePredictor(Predictor):
    """Runs a bundle's exported files. `is_remote` is True if `client` calls a server."""

    def __init__(self, client: Client, is_remote: bool = False) -> None:
        self._is_remote = is_remote
        self.spec = client.manifest
        self._client = client
        ood_spec = client.manifest.familiarity
        self.threshold = None if ood_spec is None else OodThreshold(ood_spec.limit, ood_spec.kept)

    def predict(self, images: np.ndarray) -> np.ndarray:
        return np.stack([answer.scores for answer in self._request_answers(images)])

    def classify(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        answers = self._request_answers(images)
        scores = np.stack([answer.scores for answer in answers])
        return scores, np.array([answer.familiarity for answer in answers], np.float32)

    def select_usable_indices(self, image_count: int, get_image: Callable[[int], np.ndarray]) -> np.ndarray:
        """If images are each other's counterparts, a server gets only full packs of distinct images."""
        manifest = self._client.manifest
        if not self._is_remote or manifest.counterparts != "images":
            return np.arange(image_count)
        first_index_by_hash: dict[bytes, int] = {}
        for index in range(image_count):
            first_index_by_hash.setdefault(hashlib.sha256(get_image(index).tobytes()).digest(), index)
        distinct_indices = list(first_index_by_hash.values())
        packed_count = len(distinct_indices) - len(distinct_indices) % manifest.d
        if not packed_count:
            raise RennError(
                f"This model sends {manifest.d} distinct images in each request, and there are only "
                f"{len(distinct_indices)}. Pass more images, or omit `servers`."
            )
        if packed_count < image_count:
            log.warning(
                "Skipped %d of %d images, which fill no pack of %d distinct images and would be sent singly.",
                image_count - packed_count,
                image_count,
                manifest.d,
            )
        return np.array(distinct_indices[:packed_count])

    def _request_answers(self, images: np.ndarray) -> list[Answer]:
        """Classify `images`. Those that fill no pack are sent singly, but only to a local processor."""
        manifest = self._client.manifest
        if self._is_remote or manifest.counterparts != "images":
            return self._client.classify(images)
        image_by_bytes = {image.tobytes(): image for image in images}
        distinct_images = np.stack(list(image_by_bytes.values()))
        packed_count = len(distinct_images) - len(distinct_images) % manifest.d
        answers = self._client.classify(distinct_images[:packed_count]) if packed_count else []
        if packed_count < len(distinct_images):
            answers += self._client.classify(distinct_images[packed_count:], pack=False)
        answer_by_bytes = dict(zip(image_by_bytes, answers, strict=True))
        return [answer_by_bytes[image.tobytes()] for image in images]


def sample_image_files(directory: Path, max_count: int | None) -> list[str]:
    """Return the image files under `directory`, or a seeded random sample of `max_count` of them."""
    files = list_image_files(directory)
    if not files:
        raise RennError(f"The directory {str(directory)!r} contains no images.")
    indices = np.random.default_rng(0).permutation(len(files))[:max_count]
    return [files[index] for index in sorted(indices)]


def compute_file_familiarity(predictor: Predictor, files: list[str]) -> np.ndarray:
    """Return the familiarity of each image file, decoded as a client decodes it."""
    spec = predictor.spec

    def load_image(index: int) -> np.ndarray:
        return read_image(files[index], spec.image_shape, spec.image_fit)

    indices = predictor.select_usable_indices(len(files), load_image)
    batch_size = scoring.choose_batch_size(tuple(spec.image_shape), spec.d)
    familiarity_batches = []
    for start in track_progress(range(0, len(indices), batch_size), "Out-of-distribution images"):
        images = np.stack([load_image(index) for index in indices[start : start + batch_size]])
        _, familiarity = predictor.classify(images)
        familiarity_batches.append(familiarity)
    return np.concatenate(familiarity_batches)


def calibrate_threshold(predictor: Predictor, validation: Split, keep: float) -> OodThreshold:
    """Return the threshold for the true positive rate `keep`, as an export with this data would set it."""
    split = predictor.select_usable_images(validation.sample(ood_detector.MAX_VALIDATION_IMAGES))
    ood_detector.check_true_positive_rate(keep, len(split))
    familiarity = scoring.map_batches(lambda images: predictor.classify(images)[1], split, predictor.spec.d)
    return OodThreshold(ood_detector.compute_threshold(familiarity, keep), keep)


def evaluate_with_familiarity(predictor: Predictor, split: Split) -> tuple[scoring.Evaluation, np.ndarray]:
    """Return the accuracy and each image's familiarity from one pass, so that no image is sent twice."""
    familiarity_batches = []

    def predict(images: np.ndarray) -> np.ndarray:
        scores, familiarity = predictor.classify(images)
        familiarity_batches.append(familiarity)
        return scores

    result = scoring.evaluate(predict, split, predictor.spec.d, predictor.spec.output_kind)
    return result, np.concatenate(familiarity_batches)


def measure_accuracy(
    model: SplitModel,
    protocol: Protocol,
    device: Device,
    process: ProcessFn,
    split: Split,
    threshold: float | None,
) -> Accuracy:
    """Score Keras and a staged bundle on the same images and entropy, so that only the runtime differs.

    Args:
        threshold: The OOD threshold, if the bundle has a familiarity output.
    """
    from renn_tf.export.validation import compute_keras_scores

    keras_correct_count = 0.0
    bundle_correct_count = 0.0
    agreement_count = 0.0
    accepted_count = 0
    for images, labels, trace in _iter_bundle_traces(device, process, split):
        expected = compute_keras_scores(model, protocol, images, trace)
        expected = to_probabilities(expected, model.output_kind, model.multi_label)
        actual = to_probabilities(trace.scores, model.output_kind, model.multi_label)
        keras_correct_count += len(images) * scoring.accuracy(expected, labels)
        bundle_correct_count += len(images) * scoring.accuracy(actual, labels)
        expected_labels = scoring.to_predicted_labels(expected, model.multi_label)
        actual_labels = scoring.to_predicted_labels(actual, model.multi_label)
        agreement_count += len(images) * float((expected_labels == actual_labels).mean())
        if threshold is not None and trace.familiarity is not None:
            accepted_count += int((trace.familiarity >= np.float32(threshold)).sum())
    image_count = len(split)
    return Accuracy(
        images=image_count,
        majority=scoring.compute_majority_accuracy(split.labels),
        keras=keras_correct_count / image_count,
        bundle=bundle_correct_count / image_count,
        agreement=agreement_count / image_count,
        known=None if threshold is None else accepted_count / image_count,
    )


def compute_bundle_familiarity(device: Device, process: ProcessFn, split: Split) -> np.ndarray:
    """Return a staged bundle's `familiarity` output for each image."""
    familiarity_batches = []
    for _, _, trace in _iter_bundle_traces(device, process, split):
        assert trace.familiarity is not None  # `Device` has validated the files against the manifest
        familiarity_batches.append(trace.familiarity.ravel())
    return np.concatenate(familiarity_batches)


def _iter_bundle_traces(
    device: Device, process: ProcessFn, split: Split
) -> Iterator[tuple[np.ndarray, np.ndarray, Trace]]:
    from renn_tf.export.reference import run_files

    for index, (images, labels) in enumerate(split.batches(BATCH_SIZE)):
        yield images, labels, run_files(device, process, images, seed=index * BATCH_SIZE)
