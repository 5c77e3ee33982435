"""Fit an OOD detector on training images, and calibrate its threshold on validation images."""

import functools
import itertools
import logging
from dataclasses import dataclass, replace

import numpy as np
from keras import ops

from renn_tf import scoring
from renn_tf.data import Data, Split
from renn_tf.data.class_mapping import get_data_provenance
from renn_tf.errors import RennError
from renn_tf.familiarity import feature_extraction, identity, inference, quality
from renn_tf.familiarity.degradation import degrade_images
from renn_tf.familiarity.image_statistics import compute_image_statistics
from renn_tf.familiarity.mahalanobis import choose_component_count, fit_class_statistics
from renn_tf.models import SplitModel
from renn_tf.ood_detector import (
    INPUT_IMAGE,
    MAX_VALIDATION_IMAGES,
    Familiarity,
    FeatureLocation,
    FeatureStatistics,
    Subject,
    check_true_positive_rate,
    compute_max_true_positive_rate,
)

# A rejected member can retry, but an accepted impostor gains access. So identities get a higher threshold.
DEFAULT_TRUE_POSITIVE_RATES: dict[Subject, float] = {"classes": 0.95, "people": 0.9}
MIN_VALIDATION_IMAGES = 10
_MAX_TRAINING_IMAGES = 2048
_IMAGES_PER_CLASS = 2
_IMAGES_PER_IDENTITY = 8
_MAX_DEGRADED_IMAGES = 2048
_MAX_DEGRADATIONS_PER_IMAGE = 8
_MIN_PENALTY_SCALE = 0.1
_MIN_AUROC_GAIN = 0.03  # that network features need over pixels

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _FitResult:
    location: FeatureLocation
    statistics: FeatureStatistics
    training_features: np.ndarray
    validation_features: np.ndarray


def fit(model: SplitModel, data: Data, keep: float | None = None) -> Familiarity:
    """Return an OOD detector for the model's current weights. Store it as `model.familiarity`.

    `training.train` calls this itself. After your own `fit`, call it last: any change to the weights
    invalidates the detector. It needs no OOD images, and does not use the test split.

    Args:
        model: A trained or converted model. It is not modified.
        data: The in-distribution images. With access groups, the detector models the enrolled identities.
        keep: The fraction of in-distribution images that the threshold accepts. Defaults to 0.95, or to 0.9
            for identities.

    Example:
        >>> model = zoo.load("lenet_fashion_mnist")
        >>> model.familiarity = familiarity.fit(model, data.load("sample"), keep=0.9)
    """
    check_data(data, keep)
    validation = sample_validation_images(data)
    subject: Subject = "people" if data.grouped else "classes"
    fit_statistics = _fit_identities if subject == "people" else _fit_classes
    result = fit_statistics(model, data.train, validation)
    detector = Familiarity(
        subject=subject,
        tap=result.location,
        shape=result.statistics,
        checksum=inference.compute_model_checksum(model),
        validation_scores=np.zeros(0, np.float32),
        kept=DEFAULT_TRUE_POSITIVE_RATES[subject] if keep is None else keep,
    )
    return _add_quality_detector(model, detector, data, result.validation_features, result.training_features)


def can_fit(data: Data) -> bool:
    """Return True if `data` has enough validation images to calibrate a threshold."""
    return len(data.validation) >= MIN_VALIDATION_IMAGES


def check_data(data: Data, keep: float | None) -> None:
    """Raise unless `data` has enough validation images to calibrate a threshold for the rate `keep`."""
    if not can_fit(data):
        warning = " Without a score, an access-control model admits every impostor." if data.grouped else ""
        raise RennError(
            f"A familiarity score needs {MIN_VALIDATION_IMAGES} validation images, and {data.name} has "
            f"{len(data.validation)}.{warning} Add images, so that there are more for validation."
        )
    if keep is not None:
        check_true_positive_rate(keep, len(sample_validation_images(data)))


def sample_validation_images(data: Data) -> Split:
    """Return the images on which the threshold is calibrated."""
    return data.validation.sample(MAX_VALIDATION_IMAGES)


def resolve_export_detector(
    model: SplitModel, data: Data | None, keep: float | None = None
) -> Familiarity | None:
    """Return the detector for a bundle of this model. It is never one that was fitted for other weights.

    That is the model's own if it is current, else one that is fitted on `data`, else None.

    Raises:
        RennError: No detector can be fitted, and the model controls access or has a stale detector.
    """
    requires_identities = _was_trained_on_groups(model) or (data is not None and data.grouped)
    detector = inference.get_current_detector(model)
    if detector is not None and (detector.subject == "people" or not requires_identities):
        if detector.quality_detector is None:
            detector = _upgrade_detector(model, detector, data)
        return detector if keep is None else detector.keeping(keep)

    # `Model.fit` records nothing about its data, so the labels of such a model may be access groups.
    may_have_groups = model.is_for_access_control and not get_data_provenance(model)
    if data is not None and not data.grouped and (requires_identities or may_have_groups):
        raise RennError(
            "An access-control model needs a familiarity score for its enrolled identities, so `data` "
            "must have identity labels: load it with `groups`. If the labels are not access groups, set "
            f"`model.familiarity = familiarity.fit(model, data)`. Received: data={data.name!r}, no groups"
        )
    if data is not None and (can_fit(data) or data.grouped or keep is not None):
        return _refit_detector(model, data, keep)

    remedy = "Pass the training data as `data`, or use familiarity.fit."
    if data is not None:
        remedy = f"Pass `data` with at least {MIN_VALIDATION_IMAGES} validation images."
    if keep is not None:
        raise RennError(f"`keep` requires a current familiarity score, and the model has none. {remedy}")
    if requires_identities or model.is_for_access_control:
        raise RennError(
            "This access-control model has no current familiarity score for its enrolled identities, so "
            f"it would admit every impostor. {remedy} Load the data with `groups`."
        )
    if model.familiarity is not None:
        raise RennError(
            "The model's weights have changed since its familiarity score was fitted, so the bundle could "
            f"not reject out-of-distribution images. {remedy} To export without a score, set "
            "`model.familiarity = None`."
        )
    return None


def _refit_detector(model: SplitModel, data: Data, keep: float | None) -> Familiarity:
    """Fit a new detector. Without `keep`, it has the true positive rate of the stale one it replaces."""
    detector = fit(model, data, keep)
    stale_detector = model.familiarity
    if keep is not None or stale_detector is None or stale_detector.subject != detector.subject:
        return detector
    if is_capped_default(stale_detector.kept):
        return detector
    return detector.keeping(stale_detector.kept)


def is_capped_default(keep: float) -> bool:
    """Return True if `keep` is what `fit` lowers its default to when there are few validation images."""
    capped_rates = (compute_max_true_positive_rate(count) for count in itertools.count(MIN_VALIDATION_IMAGES))
    return keep in itertools.takewhile(
        lambda rate: rate < max(DEFAULT_TRUE_POSITIVE_RATES.values()), capped_rates
    )


def _upgrade_detector(model: SplitModel, detector: Familiarity, data: Data | None) -> Familiarity:
    """Add the quality detector that a stored OOD detector lacks, if `data` can train one."""
    if data is None or not can_fit(data) or data.grouped != (detector.subject == "people"):
        log.warning(
            "The model's familiarity score has no quality detector, so it may accept blank, dark and blurred "
            "images. Pass the training data as `data` to add one."
        )
        return detector
    validation_features = _extract_split_features(model, detector.tap, sample_validation_images(data))
    return _add_quality_detector(model, detector, data, validation_features)


def _add_quality_detector(
    model: SplitModel,
    detector: Familiarity,
    data: Data,
    validation_features: np.ndarray,
    training_features: np.ndarray | None = None,
) -> Familiarity:
    """Return `detector` with a quality detector, and with its threshold set on the penalized scores."""
    reads_image = quality.can_read_image(model, detector.tap)
    sample = data.train.sample(_MAX_TRAINING_IMAGES)
    validation_inputs = validation_features
    if reads_image:
        clean_inputs = scoring.map_batches(_measure_images, sample)
        validation_inputs = scoring.map_batches(_measure_images, sample_validation_images(data))
    elif training_features is None:
        clean_inputs = _extract_split_features(model, detector.tap, sample)
    else:
        clean_inputs = training_features

    rng = np.random.default_rng(0)

    def compute_degraded_inputs(images: np.ndarray) -> np.ndarray:
        degraded = degrade_images(images, rng)
        return (
            _measure_images(degraded)
            if reads_image
            else inference.extract_features(model, detector.tap, degraded)
        )

    degraded_count = min(_MAX_DEGRADED_IMAGES, _MAX_DEGRADATIONS_PER_IMAGE * len(sample))
    sources = sample.take(np.arange(degraded_count) % len(sample))
    degraded_inputs = scoring.map_batches(compute_degraded_inputs, sources, model.d)
    # A network may give NaN for a blank image. The clients already treat a NaN score as OOD.
    degraded_inputs = degraded_inputs[np.isfinite(degraded_inputs).all(axis=1)]

    scores = inference.score_features(ops.convert_to_tensor(validation_features), detector)
    # One unit of logit then moves the highest validation score below the lowest.
    penalty_scale = max(float(np.ptp(ops.convert_to_numpy(scores))), _MIN_PENALTY_SCALE)
    quality_detector = quality.fit_detector(
        clean_inputs, degraded_inputs, validation_inputs, reads_image=reads_image, penalty_scale=penalty_scale
    )
    scores = scores - quality.compute_penalty(ops.convert_to_tensor(validation_inputs), quality_detector)
    return replace(detector, quality_detector=quality_detector).calibrate(ops.convert_to_numpy(scores))


def _measure_images(images: np.ndarray) -> np.ndarray:
    return ops.convert_to_numpy(compute_image_statistics(ops.convert_to_tensor(images)))


def _was_trained_on_groups(model: SplitModel) -> bool:
    if model.familiarity is not None and model.familiarity.subject == "people":
        return True
    origin = get_data_provenance(model)
    return bool(origin.get("groups") or origin.get("listed_groups"))


def _fit_classes(model: SplitModel, train: Split, validation: Split) -> _FitResult:
    location = _choose_network_features(model)
    sample = train.sample(_MAX_TRAINING_IMAGES, per_class=_IMAGES_PER_CLASS)
    if sample.labels.ndim == 1:
        labels = np.unique(sample.labels, return_inverse=True)[1]
    else:  # a multi-label image belongs to no single centroid
        labels = np.zeros(len(sample), np.int64)
    features = _extract_split_features(model, location, sample)
    statistics = fit_class_statistics(features, labels, choose_component_count(model, features.shape[1]))
    return _FitResult(location, statistics, features, _extract_split_features(model, location, validation))


def _fit_identities(model: SplitModel, train: Split, validation: Split) -> _FitResult:
    """Fit on the input pixels, unless the network's features separate the identities much better.

    A pretrained network handles poses and backgrounds that pixels cannot. But the network was trained on
    these identities, so it separates them from each other better than it will separate them from impostors.
    """
    sample = train.sample(_MAX_TRAINING_IMAGES, per_class=_IMAGES_PER_IDENTITY)
    pixel_result, auroc = _fit_identities_at(model, INPUT_IMAGE, sample, validation)
    required_auroc = auroc + _MIN_AUROC_GAIN
    if required_auroc >= 1:
        return pixel_result
    network_result, auroc = _fit_identities_at(model, _choose_network_features(model), sample, validation)
    return network_result if auroc > required_auroc else pixel_result


def _fit_identities_at(
    model: SplitModel, location: FeatureLocation, sample: Split, validation: Split
) -> tuple[_FitResult, float]:
    """Fit on the features at `location`. Also return their AUROC of genuine against impostor scores."""
    assert sample.private_labels is not None and validation.private_labels is not None
    identities, identity_indices = np.unique(sample.private_labels, return_inverse=True)
    training_features = _extract_split_features(model, location, sample)
    statistics = identity.fit_identity_statistics(training_features, identity_indices)
    features = _extract_split_features(model, location, validation)

    similarities = ops.convert_to_numpy(
        identity.compute_cosine_similarities(ops.convert_to_tensor(features), statistics)
    )
    # Against the centroids of all other identities, a member's image is an impostor's.
    is_genuine = validation.private_labels[:, None] == identities
    impostor_scores = np.where(is_genuine, -1.0, similarities).max(axis=1)
    auroc = scoring.compute_auroc(similarities.max(axis=1), impostor_scores)
    return _FitResult(location, statistics, training_features, features), auroc


def _choose_network_features(model: SplitModel) -> FeatureLocation:
    location = feature_extraction.find_deepest_features(model)
    return location if inference.can_capture(model, location) else feature_extraction.EXTRACTOR_OUTPUT


def _extract_split_features(model: SplitModel, location: FeatureLocation, split: Split) -> np.ndarray:
    features = scoring.map_batches(
        functools.partial(inference.extract_features, model, location), split, model.d
    )
    if not np.isfinite(features).all():
        raise RennError("The model's features are not finite, so no familiarity score can be fitted.")
    return features
