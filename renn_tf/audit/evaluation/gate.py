"""Release gate: threshold conditions on an audit's summary."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

from renn_tf.audit.evaluation.controls import find_private_label_problem, find_problems
from renn_tf.audit.evaluation.metrics import ATTRIBUTE_METRIC, METRICS
from renn_tf.audit.evaluation.statistics import is_leak
from renn_tf.audit.evaluation.summary import (
    LEAK_KEYS,
    SUMMARY_KEYS,
    get_summary_figures,
    iter_candidate_figures,
)
from renn_tf.audit.records import Measurements
from renn_tf.audit.simulation.budget import MIN_TEST_IMAGES
from renn_tf.errors import RennError, make_unknown_name_error
from renn_tf.facts import MAX_PROTECTIVE_BITS

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_CONDITION = re.compile(
    r"\s*(?P<key>\w+)\s*(?P<comparison>[<>]=?)\s*(?P<number>(\d+\.?\d*|\.\d+)(e-?\d+)?)\s*(?P<percent>%?)\s*",
    re.ASCII,
)
_FRACTION_SUFFIXES = ("rate", "accuracy", "share", "rmse", "auc")


@dataclass(frozen=True)
class Threshold:
    """A failure condition such as `gallery_hit_rate>1%`. A model that meets it must not ship."""

    key: str
    comparison: str
    limit: float

    @classmethod
    def parse(cls, text: str) -> Threshold:
        """Parse a condition, and raise `RennError` if it is malformed or could not detect a leak."""
        match = _CONDITION.fullmatch(text)
        if not match:
            raise RennError(
                "A condition must be a summary key, < or >, and a number. Put it in quotes in a shell: "
                f"'best_candidate_rmse<0.15'. Received: {text!r}"
            )
        key = match["key"]
        if key not in SUMMARY_KEYS:
            raise make_unknown_name_error("summary key", key, SUMMARY_KEYS)
        threshold = float(match["number"])
        if match["percent"]:
            threshold /= 100
        if key.endswith(_FRACTION_SUFFIXES) and threshold > 1:
            raise RennError(f"{key} must be in [0, 1]. Write a fraction, or add %. Received: {text!r}")
        leak_comparison = _get_leak_comparison(key)
        if leak_comparison and not match["comparison"].startswith(leak_comparison):
            raise RennError(
                f"{text!r} would fail safe models and pass leaking ones. Use {leak_comparison} with {key}."
            )
        return cls(key, match["comparison"], threshold)

    def find_failure(self, audit: Measurements) -> str | None:
        """Return why `audit` fails this condition, or None if the entire 95% interval passes."""
        if audit.model.sends_nothing and self.key in LEAK_KEYS:
            return None
        value = audit.summary.get(self.key)
        if value is None:
            return f"{self.key} {self._describe_missing_value(audit)}, so it cannot pass."
        if self._is_met(round(value, 9)):
            return f"{self.key} is {value:.4g}, which is {self._condition_text}."
        reason = self._check_other_attacks(audit) or self._check_interval(audit, value)
        if not reason and self.key.startswith("two_request_"):
            reason = self._check_repeat_count(audit)
        if not reason and "private" in self.key:
            reason = find_private_label_problem(audit)
        return reason

    @property
    def _condition_text(self) -> str:
        return f"{self.comparison} {self.limit:g}"

    def _is_met(self, value: float) -> bool:
        return _COMPARISONS[self.comparison](value, self.limit)

    def _describe_missing_value(self, audit: Measurements) -> str:
        if self.key != "bits":
            return "does not apply to this model and data"
        if audit.model.guarantee and not audit.model.limit_broken:
            return f"is above {MAX_PROTECTIVE_BITS}, which counts as no limit"
        return "is not proven"

    def _check_other_attacks(self, audit: Measurements) -> str | None:
        """Return a failure reason if any attack meets the condition with a significant leak.

        The summary has only the attack selected on validation images, and another may score higher on the
        test images.
        """
        for attack, metric, estimate in iter_candidate_figures(audit, self.key):
            if self._is_met(estimate.value) and is_leak(metric, estimate):
                return (
                    f"{self.key} is {estimate.value:.4g} for the attack {attack!r}, "
                    f"which is {self._condition_text}."
                )
        return None

    def _check_interval(self, audit: Measurements, value: float) -> str | None:
        estimate = get_summary_figures(audit).get(self.key)
        if self.key == ATTRIBUTE_METRIC:  # a rare attribute can have a low value and the widest interval
            estimate = max(audit.attributes.values(), key=lambda attribute: attribute.high)
        if estimate is None:
            return None
        direction, bound = (
            ("high", estimate.high) if self.comparison.startswith(">") else ("low", estimate.low)
        )
        if not self._is_met(bound):
            return None
        count = estimate.count
        return (
            f"{self.key} is {value:.4g}, but may be as {direction} as {bound:.4g}. The sample of {count:,} "
            f"test images is too small to decide whether it is {self._condition_text}. Provide more test "
            "images, or use the full effort, which takes more of them."
        )

    def _check_repeat_count(self, audit: Measurements) -> str | None:
        """Return a failure reason if too few images were sent twice. A bound of 0 bits needs no repeats."""
        guarantee = audit.model.limit
        if (guarantee and guarantee["bits"] == 0) or not has_too_few_repeats(audit):
            return None
        return (
            f"{self.key} is undecided: {audit.samples.resent} test images were sent twice, and "
            f"{MIN_TEST_IMAGES} are needed. Provide more test images, or use the full effort."
        )


def has_too_few_repeats(audit: Measurements) -> bool:
    """Return whether requests are randomized, and too few images were resent to evaluate repeats."""
    has_repeated_attack = any(result.group == "repeated" for result in audit.attacks.values())
    return has_repeated_attack and audit.samples.resent < MIN_TEST_IMAGES


def find_gate_failures(audit: Measurements, thresholds: Sequence[Threshold]) -> list[str]:
    """Return every reason why `audit` fails the gate. Empty `thresholds` disable the gate."""
    if not thresholds:
        return []
    reasons = [threshold.find_failure(audit) for threshold in thresholds]
    reasons.extend(find_problems(audit))
    return [reason for reason in dict.fromkeys(reasons) if reason]  # deduplicated, in order


def _get_leak_comparison(key: str) -> str | None:
    """Return ">" if a high value of `key` means leakage, "<" if a low value does, or else None."""
    if key == "bits":
        return ">"
    if key not in LEAK_KEYS:
        return None
    metric = "reconstruction_rmse" if key == "keyed_rmse" else key.removeprefix("two_request_")
    return ">" if METRICS[metric].leak > 0 else "<"
