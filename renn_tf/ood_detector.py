"""The out-of-distribution (OOD) detector as a model stores it, and the calibration of its threshold.

A higher score means in-distribution. `renn_tf.familiarity` fits the detector and computes its scores. This
module does not import Keras, so that the client and the command line can use it.
"""

import base64
import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import msgspec
import numpy as np

from renn_tf.errors import RennError

MAX_VALIDATION_IMAGES = 1000  # for calibrating a threshold


def compute_threshold(validation_scores: np.ndarray, keep: float) -> float:
    """Return the score that a fraction `keep` of new in-distribution images is expected to reach."""
    # Weibull's plotting position: a new score is below the i-th lowest of n with probability i / (n + 1).
    return float(np.float32(np.quantile(validation_scores, 1 - keep, method="weibull")))


def compute_max_true_positive_rate(validation_count: int) -> float:
    """Return the expected true positive rate when the threshold is the lowest validation score."""
    return validation_count / (validation_count + 1)


def check_true_positive_rate(keep: float, validation_count: int | None = None) -> None:
    """Raise unless `keep` is in (0, 1), and `validation_count` images suffice to calibrate it."""
    if not 0 < keep < 1:
        raise RennError(f"`keep` must be above 0 and below 1, such as 0.95. Received: keep={keep!r}")
    if validation_count is not None and keep > compute_max_true_positive_rate(validation_count):
        required_count = math.ceil(round(keep / (1 - keep), 6))
        raise RennError(
            f"A threshold that accepts {100 * keep:g}% of in-distribution images requires "
            f"{required_count:,} validation images, and there are {validation_count:,}. Lower `keep`. "
            f"Received: keep={keep!r}"
        )


Subject = Literal["classes", "people"]
SubmodelName = Literal["extractor", "processor", "head"]


@dataclass(frozen=True)
class FeatureLocation:
    """The tensor in a model from which the detector reads its features.

    Attributes:
        part: The name of the submodel that contains the layer.
        path: The names of the nested models, and last that of the layer. Empty for the submodel itself.
        side: Whether the features are the layer's input or its output.
    """

    part: SubmodelName
    path: tuple[str, ...]
    side: Literal["input", "output"]


INPUT_IMAGE = FeatureLocation("extractor", (), "input")


@dataclass(frozen=True, eq=False)
class FeatureStatistics:
    """The distribution of the n-dimensional training features: k centroids in an r-dimensional subspace.

    Attributes:
        mean: The mean feature, `(n,)`.
        projection: Maps a centered feature to its r coordinates, `(n, r)`.
        centres: The centroid of each class or identity in those coordinates, `(k, r)`.
        variances: For classes, the within-class variance of each coordinate, and last the variance outside
            the subspace, `(r + 1,)`. Empty for identities.
    """

    mean: np.ndarray
    projection: np.ndarray
    centres: np.ndarray
    variances: np.ndarray


@dataclass(frozen=True, eq=False)
class QualityDetector:
    """A classifier with one hidden layer, whose logit is positive for a blank, dark or blurred image.

    Attributes:
        reads_image: True if its n inputs are statistics of the image, False if they are the OOD features.
        mean: Subtracted from the inputs, `(n,)`.
        penalty_scale: How much the score falls per unit of a positive logit.
    """

    reads_image: bool
    mean: np.ndarray
    hidden_kernel: np.ndarray
    hidden_bias: np.ndarray
    output_kernel: np.ndarray
    output_bias: float
    penalty_scale: float


@dataclass(frozen=True, eq=False)
class Familiarity:
    """An out-of-distribution detector. An image whose score is at least `limit` is in-distribution.

    Attributes:
        subject: What an in-distribution image shows: one of the "classes", or one of the enrolled "people".
        tap: The tensor from which the features are read.
        shape: The statistics of the training features.
        checksum: The checksum of the weights that the detector was fitted for. It is invalid for any others.
        validation_scores: The scores of the validation images, which determine the threshold.
        kept: The true positive rate: the fraction of in-distribution images that the threshold accepts.
        quality_detector: Lowers the score of blank, dark and blurred images. None in an older model file.
    """

    subject: Subject
    tap: FeatureLocation
    shape: FeatureStatistics
    checksum: int
    validation_scores: np.ndarray
    kept: float
    quality_detector: QualityDetector | None = None

    @property
    def limit(self) -> float:
        """The threshold: the lowest score that counts as in-distribution."""
        return compute_threshold(self.validation_scores, self.kept)

    def keeping(self, share: float) -> Self:
        """Return a copy whose threshold accepts the fraction `share` of in-distribution images."""
        check_true_positive_rate(share, len(self.validation_scores))
        return replace(self, kept=float(share))

    def calibrate(self, validation_scores: np.ndarray) -> Self:
        """Return a copy whose threshold is set on `validation_scores`, such as those of exported files."""
        scores = np.asarray(validation_scores, np.float32).ravel()
        if not np.isfinite(scores).all():
            raise RennError(
                "The familiarity score of a validation image is not finite, so no threshold can be set."
            )
        return replace(
            self, validation_scores=scores, kept=min(self.kept, compute_max_true_positive_rate(len(scores)))
        )

    def to_config(self) -> dict[str, Any]:
        """Return the detector as a JSON object."""
        return msgspec.to_builtins(self, enc_hook=_encode_array)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Deserialize and validate the result of `to_config`."""
        try:
            detector = msgspec.convert(config, cls, dec_hook=_decode_array)
        except (msgspec.ValidationError, KeyError) as error:
            raise RennError(f"The model's familiarity score is damaged: {error}.") from None
        if not (0 < detector.kept < 1 and detector.validation_scores.size):
            raise RennError("The model's familiarity score is damaged: it has no valid threshold.")
        return detector


def _encode_array(array: np.ndarray) -> dict[str, Any]:
    encoded = base64.b64encode(array.astype("<f4").tobytes())
    return {"shape": list(array.shape), "float32": encoded.decode()}


def _decode_array(array_type: type, stored: Any) -> np.ndarray:
    array_bytes = base64.b64decode(stored["float32"])
    return np.frombuffer(array_bytes, "<f4").reshape(stored["shape"])
