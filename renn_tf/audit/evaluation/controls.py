"""Positive controls, and the other checks that can invalidate an audit.

A control gives the attackers a task at which they must succeed. If they fail it, their failure against the
protected request is not evidence of protection.
"""

import math
from typing import NamedTuple

from renn_tf.audit.evaluation.levels import estimate_sample_size, estimate_topic_sample_size, is_undecided
from renn_tf.audit.evaluation.statistics import compute_advantage, compute_p_value, get_best_case, is_leak
from renn_tf.audit.records import TOPICS, Figure, Measurements, ModelResult
from renn_tf.audit.simulation.budget import MIN_TEST_IMAGES
from renn_tf.audit.simulation.target import MAX_SHORT_CODE_SIZE

_TASKS = {
    "reconstruction_rmse": "reconstruct the image",
    "label_accuracy": "read the label",
    "membership_auc": "recognize a known image",
}
# A control's confidence interval must exceed the baseline by this fraction of its width.
_MARGIN = 0.25
# A better constant prediction can also beat the baseline, so the paired test must pass too.
_MAX_P_VALUE = 0.01


class Control(NamedTuple):
    """The attackers' result on one `task`, with the protection removed."""

    task: str
    metric: str
    figure: Figure

    @property
    def passed(self) -> bool:
        return is_successful(self.metric, self.figure)

    @property
    def is_undecided(self) -> bool:
        """Whether the control has not passed, but its interval is too wide to conclude that it failed."""
        return not self.passed and is_undecided(self.metric, self.figure)


def is_successful(metric: str, estimate: Figure) -> bool:
    """Return whether `estimate` is a leak, or beats the baseline by a margin proportional to its interval."""
    clearance = compute_advantage(metric, estimate, get_best_case(metric, estimate))
    margin = _MARGIN * (estimate.high - estimate.low)
    return is_leak(metric, estimate) or (
        clearance > margin and compute_p_value(metric, estimate) < _MAX_P_VALUE
    )


def get_controls(audit: Measurements) -> list[Control]:
    """Return the three controls that every model with a server has."""
    return [
        Control(task, metric, audit.keyed[metric]) for metric, task in _TASKS.items() if metric in audit.keyed
    ]


def find_problems(audit: Measurements) -> list[str]:
    """Return the reasons why a release cannot rely on `audit`. A gate passes only if there are none."""
    model = audit.model
    if model.sends_nothing:
        return []
    problems = []
    if audit.effort == "tiny":
        problems.append("The tiny effort barely trains its attackers. It tests the audit, and not the model.")
    if model.limit_broken:
        problems.append(describe_bound_violation(model))
    if model.accuracy and _is_untrained(model.accuracy, audit.keyed["label_accuracy"]):
        problems.append(
            f"The model is correct on only {model.accuracy.value:.1%} of this data. If it is untrained, "
            "or this is the wrong data, these results say nothing about the model that you ship."
        )
    if _has_too_few_test_images(audit):
        problems.append(_describe_image_shortage(audit))
    failed_tasks = [
        control.task for control in get_controls(audit) if not control.passed and not control.is_undecided
    ]
    if failed_tasks:
        problems.append(
            f"{_describe_control_access(model)}, our attackers could not {' or '.join(failed_tasks)}. "
            "Either the request holds very little, or they failed to learn. Do not read that as "
            "protection."
        )
    if _is_phase_control_failed(audit):
        problems.append(
            "Our attackers could not unmix the request, though that can be done for one of this size. They "
            "failed to learn. Do not read that as protection."
        )
    return problems


def estimate_required_test_images(audit: Measurements) -> int | None:
    """Return the test sample size that would decide every topic and control, or None if all are decided."""
    if audit.model.sends_nothing:
        return None
    sample_sizes = [estimate_topic_sample_size(audit, topic) or 0 for topic in TOPICS]
    sample_sizes += [
        estimate_sample_size(control.metric, control.figure)
        for control in get_controls(audit)
        if control.is_undecided
    ]
    if audit.samples.test < MIN_TEST_IMAGES:
        sample_sizes.append(MIN_TEST_IMAGES)
    return max(sample_sizes) or None


def find_private_label_problem(audit: Measurements) -> str | None:
    """Return a warning if the attackers cannot predict the private label even from the original images."""
    classifier = audit.recogniser
    if classifier is None or classifier.label != "private_label":
        return None
    if is_successful("recogniser_failure_rate", classifier.originals):
        return None
    if any(
        is_successful(metric, estimate) for metric, estimate in audit.keyed.items() if "private" in metric
    ):
        return None
    return (
        "The attackers could not read the private label even from the original images, so their failure to "
        "read it from a request shows nothing. Provide more images."
    )


def describe_bound_violation(model: ModelResult) -> str:
    """Return a sentence on how `model` violates its declared bound."""
    if any(check.is_flawed for check in model.masks.values()):
        reason = "the masks that should hide the image are reused, or are not fully random"
    elif model.sends_shares:
        reason = "one server alone did better than guessing"
    elif model.measured_bits is None:
        reason = "the device adds no noise"
    else:
        reason = f"the signal and noise that the device sends carry {model.measured_bits:.3g} bits"
    declared_bits = model.guarantee["bits"] if model.guarantee else 0
    return f"The stated limit of {declared_bits:.3g} bits does not hold: {reason}."


def _has_too_few_test_images(audit: Measurements) -> bool:
    """Return whether there are fewer than `MIN_TEST_IMAGES` test images, or a control is undecided.

    The minimum applies whatever the results are, so that sampling noise cannot pass the gate.
    """
    if audit.samples.test < MIN_TEST_IMAGES:
        # The tiny effort uses few images by design, and is reported as a separate problem.
        available_count = audit.samples.test_available or audit.samples.test
        return audit.effort != "tiny" or available_count < MIN_TEST_IMAGES
    return any(control.is_undecided for control in get_controls(audit))


def _describe_image_shortage(audit: Measurements) -> str:
    return (
        f"{audit.samples.test:,} test images are too few to show that an attack fails. About "
        f"{estimate_required_test_images(audit):,} are needed."
    )


def _describe_control_access(model: ModelResult) -> str:
    if model.sends_shares:
        return "Even with what both servers receive"
    if model.is_rotated:
        return "Even with the device's secret key"
    return "Even though the request is not obfuscated"


def _is_untrained(accuracy: Figure, attack_accuracy: Figure) -> bool:
    """Return whether the model's advantage over chance is significantly below half of the attackers'.

    A model that is indistinguishable from chance, on a sufficient sample, also counts as untrained.
    """
    midpoint = (attack_accuracy.low + attack_accuracy.baseline) / 2
    if is_successful("label_accuracy", attack_accuracy) and accuracy.high < midpoint:
        return True
    return not is_successful("label_accuracy", accuracy) and not is_undecided("label_accuracy", accuracy)


def _is_phase_control_failed(audit: Measurements) -> bool:
    """Return whether the attackers failed to recover a phase that is known to be recoverable.

    A large feature mixed with generated or real counterparts can always be unmixed.
    """
    model = audit.model
    if (
        model.counterparts not in ("generated", "images")
        or math.prod(model.feature_shape) <= MAX_SHORT_CODE_SIZE
    ):
        return False
    if audit.samples.test < MIN_TEST_IMAGES and _has_too_few_test_images(audit):
        return False
    return not all(
        is_successful("phase_error", view.strongest["phase_error"]) for view in audit.views.values()
    )
