"""A claim, its evidence and the resulting verdict."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from renn_tf.experiments.metrics import Estimate


def is_significantly_greater(higher: Estimate, lower: Estimate, slack: float = 0.0) -> bool | None:
    """Return whether `higher + slack` exceeds `lower`, or None if the gap is within sampling error."""
    gap = higher.value + slack - lower.value
    if abs(gap) <= math.hypot(higher.margin, lower.margin):
        return None
    return gap > 0


class Evidence(NamedTuple):
    """A formatted comparison, and whether it supports the claim. None means inconclusive."""

    text: str
    supports: bool | None


@dataclass(frozen=True)
class Claim:
    """A statement, the rule that tests it, and the evidence from the results."""

    statement: str
    rule: str
    evidence: list[Evidence]

    @property
    def verdict(self) -> str:
        """The summary of the evidence. A claim holds only if every comparison supports it."""
        outcomes = [item.supports for item in self.evidence]
        if not outcomes:
            return "Not measured"
        if False in outcomes:
            return "Holds only in part" if True in outcomes else "Does not hold"
        if None in outcomes:
            return "Holds where we can tell" if True in outcomes else "Too close to call"
        return "Holds"

    @property
    def tally(self) -> str:
        """The outcome counts, such as "2 for, 1 against, 3 too close"."""
        outcomes = [item.supports for item in self.evidence]
        labels = {True: "for", False: "against", None: "too close"}
        counts = [
            f"{outcomes.count(outcome)} {label}" for outcome, label in labels.items() if outcome in outcomes
        ]
        return ", ".join(counts)

    @property
    def example(self) -> Evidence | None:
        """The first comparison that contradicts the claim, or else the first comparison."""
        counterexamples = [item for item in self.evidence if item.supports is False]
        return next(iter(counterexamples or self.evidence), None)
