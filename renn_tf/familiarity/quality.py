"""The quality detector: a small classifier that lowers the OOD score of blank, dark and blurred images.

A distance to the class centroids misses them, because an image without content has unremarkable features.
"""

import warnings
from dataclasses import replace

import numpy as np
from keras import ops

from renn_tf._utils.types import Tensor
from renn_tf.models import SplitModel
from renn_tf.ood_detector import FeatureLocation, QualityDetector, compute_threshold

_HIDDEN_UNITS = 16
_MAX_FALSE_POSITIVE_RATE = 0.005
_L2_PENALTY = 0.3
_MAX_ITERATIONS = 150
_EPSILON = 1e-4


def can_read_image(model: SplitModel, location: FeatureLocation) -> bool:
    """Return True if the device step that computes the features at `location` also has the input image."""
    return location.part == "extractor" or not model.rounds


def fit_detector(
    clean_inputs: np.ndarray,
    degraded_inputs: np.ndarray,
    validation_inputs: np.ndarray,
    *,
    reads_image: bool,
    penalty_scale: float,
) -> QualityDetector:
    """Train a one-hidden-layer classifier of `degraded_inputs` against `clean_inputs`, both `(rows, n)`.

    The penalty starts at the decision boundary, or at a higher logit if more than 0.5% of
    `validation_inputs` exceed that boundary. So data that is itself dark or smooth is not rejected.

    Args:
        reads_image: Whether the inputs are image statistics or the OOD features.
        penalty_scale: The penalty per unit of logit above the threshold.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier

    inputs = np.concatenate([clean_inputs, degraded_inputs])
    is_degraded = np.arange(len(inputs)) >= len(clean_inputs)
    mean = inputs.mean(axis=0)
    stddev = max(float(inputs.std(axis=0).mean()), _EPSILON)
    classifier = MLPClassifier(
        (_HIDDEN_UNITS,), solver="lbfgs", alpha=_L2_PENALTY, max_iter=_MAX_ITERATIONS, random_state=0
    )
    # The threshold below bounds the false positive rate whether or not L-BFGS has converged.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        classifier.fit((inputs - mean) / stddev, is_degraded)

    hidden_kernel, output_kernel = classifier.coefs_
    hidden_bias, output_bias = classifier.intercepts_
    detector = QualityDetector(
        reads_image=reads_image,
        mean=mean,
        hidden_kernel=np.asarray(hidden_kernel / stddev, np.float32),
        hidden_bias=np.asarray(hidden_bias, np.float32),
        output_kernel=np.asarray(output_kernel, np.float32),
        output_bias=float(output_bias[0]),
        penalty_scale=penalty_scale,
    )
    logits = ops.convert_to_numpy(_compute_logits(ops.convert_to_tensor(validation_inputs), detector))
    threshold = max(compute_threshold(logits, _MAX_FALSE_POSITIVE_RATE), 0.0)
    return replace(detector, output_bias=detector.output_bias - threshold)


def compute_penalty(inputs: Tensor, detector: QualityDetector) -> Tensor:
    """Return the `(batch, 1)` amount to subtract from the OOD score, which is 0 for a usable image.

    It is continuous, so that rounding on another runtime cannot make the score jump.
    """
    return detector.penalty_scale * ops.relu(_compute_logits(inputs, detector))


def _compute_logits(inputs: Tensor, detector: QualityDetector) -> Tensor:
    hidden = ops.relu(ops.matmul(inputs - detector.mean, detector.hidden_kernel) + detector.hidden_bias)
    return ops.matmul(hidden, detector.output_kernel) + detector.output_bias
