"""Compute OOD scores: in Keras, and inside the functions that are exported to the device."""

import functools
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from renn_tf._utils.hashing import compute_weights_checksum
from renn_tf._utils.types import Tensor
from renn_tf.errors import RennError
from renn_tf.familiarity import feature_extraction, quality
from renn_tf.familiarity.identity import score_identities
from renn_tf.familiarity.image_statistics import compute_image_statistics
from renn_tf.familiarity.mahalanobis import score_classes
from renn_tf.models import SplitModel
from renn_tf.ood_detector import INPUT_IMAGE, Familiarity, FeatureLocation

OUTPUT_NAME = "familiarity"  # of a device file's output, and the name scope of the ops that compute it

type DeviceFunction = Callable[..., dict[str, Tensor]]


def extract_features(model: SplitModel, location: FeatureLocation, images: np.ndarray) -> np.ndarray:
    """Run the model on one batch of images, and return the features `(images, n)` at `location`."""
    batch = _convert_to_batch(model, images)
    if len(batch) == 1:  # on some CPUs, a batch of 1 makes oneDNN much slower, also in later calls
        batch = np.repeat(batch, 2, axis=0)
    tensor = (
        ops.convert_to_tensor(batch)
        if location == INPUT_IMAGE
        else _run_and_capture(model, location, batch)[-1]
    )
    return ops.convert_to_numpy(feature_extraction.to_feature_vectors(tensor, location))[: len(images)]


def _convert_to_batch(model: SplitModel, images: np.ndarray) -> np.ndarray:
    batch = np.asarray(images, np.float32)
    if batch.shape[1:] not in (model.image_shape, model.image_shape[:2]):
        raise RennError(
            f"This model takes batches of {model.image_shape} images. Received: images.shape={batch.shape}"
        )
    return batch.reshape(len(images), *model.image_shape)


def can_capture(model: SplitModel, location: FeatureLocation) -> bool:
    """Return True if the layer at `location` runs, with one row for each image.

    A model that overrides `call` may skip one of its layers, or call it with another batch size.
    """
    batch_size = 2 * model.d
    captured = _run_and_capture(model, location, np.zeros((batch_size, *model.image_shape), np.float32))
    return bool(captured) and captured[-1].shape[0] == batch_size


def _run_and_capture(model: SplitModel, location: FeatureLocation, batch: np.ndarray) -> list[Tensor]:
    network = model.extractor if location.part == "extractor" else model
    with feature_extraction.capture_tensors(model, location) as captured:
        network(batch, training=False)
    return captured


def score_features(features: Tensor, detector: Familiarity) -> Tensor:
    """Return the OOD score `(batch, 1)` of feature vectors, before the quality detector's penalty."""
    if detector.subject == "people":
        return score_identities(features, detector.shape)
    return score_classes(features, detector.shape)


def _compute_score(features: Tensor, images: Tensor, detector: Familiarity) -> Tensor:
    """Return the OOD score `(batch, 1)`. `images` may be None unless the quality detector reads them."""
    scores = score_features(features, detector)
    quality_detector = detector.quality_detector
    if quality_detector is None:
        return scores
    quality_inputs = compute_image_statistics(images) if quality_detector.reads_image else features
    return scores - quality.compute_penalty(quality_inputs, quality_detector)


def scores_of(model: SplitModel, images: np.ndarray, score: Familiarity | None = None) -> np.ndarray:
    """Return the OOD score of each image, from the detector `score`, which defaults to the model's own.

    Example:
        >>> model = zoo.load("lenet_fashion_mnist")
        >>> score = familiarity.fit(model, data.load("sample"))
        >>> noise = np.random.default_rng(0).uniform(0, 255, (2, 28, 28, 1))
        >>> (familiarity.scores_of(model, noise, score) >= score.limit).tolist()
        [False, False]
    """
    score = score or get_current_detector(model)
    if score is None:
        raise RennError(
            "This model has no familiarity score for its current weights. Call `familiarity.fit`."
        )
    features = ops.convert_to_tensor(extract_features(model, score.tap, np.asarray(images)))
    batch = ops.convert_to_tensor(_convert_to_batch(model, images))
    return ops.convert_to_numpy(_compute_score(features, batch, score))[:, 0]


def compute_scores_during(run: Callable[[], object], model: SplitModel, detector: Familiarity) -> np.ndarray:
    """Return the OOD scores of the batch that `run` passes through the model, with its random values."""
    with (
        feature_extraction.capture_tensors(model, detector.tap) as captured,
        feature_extraction.capture_tensors(model, INPUT_IMAGE) as images,
    ):
        run()
    features = feature_extraction.to_feature_vectors(captured[-1], detector.tap)
    return ops.convert_to_numpy(_compute_score(features, images[-1], detector))[:, 0]


def add_score_output(
    function: DeviceFunction, model: SplitModel, detector: Familiarity | None
) -> DeviceFunction:
    """Add the output "familiarity" to a device step, if that step computes the detector's features.

    Its other outputs are unchanged, and do not depend on the new one.
    """
    if detector is None:
        return function

    @functools.wraps(function)
    def run_with_score(*args: Tensor, **kwargs: Tensor) -> dict[str, Tensor]:
        with (
            feature_extraction.capture_tensors(model, detector.tap) as captured,
            feature_extraction.capture_tensors(model, INPUT_IMAGE) as images,
        ):
            outputs = function(*args, **kwargs)
        if not captured:
            return outputs
        with keras.name_scope(OUTPUT_NAME):
            features = feature_extraction.to_feature_vectors(captured[-1], detector.tap)
            scores = _compute_score(features, images[-1] if images else None, detector)
        return {**outputs, OUTPUT_NAME: scores}

    return run_with_score


def get_current_detector(model: SplitModel) -> Familiarity | None:
    """Return the model's detector, or None if it has none or its weights have changed since the fit."""
    detector = model.familiarity
    if detector is None or detector.checksum != compute_model_checksum(model):
        return None
    return detector


def compute_model_checksum(model: SplitModel) -> int:
    """Return a CRC-32 of everything that the features depend on."""
    submodels = [
        submodel for submodel in (model.extractor, model.processor, model.head) if submodel is not None
    ]
    weights = [weight for submodel in submodels for weight in submodel.weights]
    return compute_weights_checksum(weights, prefix=repr((model.d, model.image_shape)).encode())
