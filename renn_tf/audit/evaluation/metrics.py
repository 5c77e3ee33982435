"""The audit's metrics, and their formatting."""

from typing import NamedTuple


class Metric(NamedTuple):
    """The definition of one metric.

    Attributes:
        leak: +1 if a higher value means more leakage, or -1 if a lower value does.
        rate: Whether the value is in [0, 1].
    """

    title: str
    leak: int
    rate: bool = False


SMALL_GALLERY_SIZES = (10, 100)
ATTRIBUTE_METRIC = "worst_private_attribute_accuracy"
METRICS = {
    "reconstruction_rmse": Metric("RMSE", leak=-1),
    "psnr": Metric("PSNR, dB", leak=+1),
    "ssim": Metric("SSIM", leak=+1),
    "best_candidate_rmse": Metric("RMSE, best candidate", leak=-1),
    "recogniser_failure_rate": Metric("Evaluation classifier error", leak=-1, rate=True),
    "first_phase_error": Metric("Phase error, first guess", leak=-1),
    "phase_error": Metric("Phase error, best candidate", leak=-1),
    "rank": Metric("Rank, first guess", leak=-1),
    "which_of_d_accuracy": Metric("Picks the input among d", leak=+1, rate=True),
    "gallery_hit_rate": Metric("Found in the gallery", leak=+1, rate=True),
    "gallery_10_hit_rate": Metric("Found among 10", leak=+1, rate=True),
    "gallery_100_hit_rate": Metric("Found among 100", leak=+1, rate=True),
    "membership_auc": Metric("Is this the image? AUC", leak=+1, rate=True),
    "membership_hit_rate": Metric("Hits at 1% false positives", leak=+1, rate=True),
    "label_accuracy": Metric("Label", leak=+1, rate=True),
    "private_label_accuracy": Metric("Private label", leak=+1, rate=True),
    "best_candidate_label_accuracy": Metric("Label, best candidate", leak=+1, rate=True),
    "best_candidate_private_label_accuracy": Metric("Private label, best candidate", leak=+1, rate=True),
    ATTRIBUTE_METRIC: Metric("Worst private attribute", leak=+1, rate=True),
}


def is_percentage(metric: str) -> bool:
    """Return whether `metric` is displayed as a percentage."""
    return METRICS[metric].rate and metric != "membership_auc"


def format_percentage(fraction: float) -> str:
    """Format `fraction` as a percentage with one decimal, or with two below 1%."""
    if 0 < round(fraction, 6) < 0.01:
        return f"{fraction:.2%}"
    return f"{fraction:.1%}"


def format_metric(metric: str, value: float) -> str:
    """Format `value` at the precision of `metric`."""
    if is_percentage(metric):
        return format_percentage(value)
    if metric == "rank":
        return f"{value:,.1f}" if value < 1e6 else f"{value:.1e}"
    if metric == "psnr":
        return f"{value:.1f}"
    return f"{value:.3f}"
