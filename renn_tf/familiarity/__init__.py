"""Out-of-distribution (OOD) detection, with which a model can answer "none of these".

The familiarity score measures how closely an image resembles the training images. It is computed from
features that the device already has.
"""

from renn_tf.familiarity.fitting import (
    can_fit,
    check_data,
    fit,
    is_capped_default,
    resolve_export_detector,
    sample_validation_images,
)
from renn_tf.familiarity.inference import (
    OUTPUT_NAME,
    add_score_output,
    compute_scores_during,
    get_current_detector,
    scores_of,
)
from renn_tf.ood_detector import Familiarity

__all__ = [
    "OUTPUT_NAME",
    "Familiarity",
    "add_score_output",
    "can_fit",
    "check_data",
    "compute_scores_during",
    "fit",
    "get_current_detector",
    "is_capped_default",
    "resolve_export_detector",
    "sample_validation_images",
    "scores_of",
]
