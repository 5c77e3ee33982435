"""Test claims on results. Variants are compared only within one network, and at equal budgets."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from benchmarks.claims.verdicts import Claim, Evidence, is_significantly_greater
from renn_tf.audit.evaluation.statistics import is_leak
from renn_tf.experiments.metrics import LEAKAGE_METRICS, TABLE_METRICS, get_strongest_figure
from renn_tf.experiments.results import Result, Results

type Titles = Mapping[str, str]


class LessThan(NamedTuple):
    """Tests that a metric of `variant` is below `factor` times that of `reference_variant`, plus `slack`."""

    metric_name: str
    variant: str
    reference_variant: str
    slack: float = 0.0
    factor: float = 1.0

    def evaluate(self, variants: Results, titles: Titles) -> Evidence | None:
        """Return the comparison, or None if a value is missing or the budgets differ."""
        result = variants.get(self.variant)
        reference = variants.get(self.reference_variant)
        if result is None or reference is None or result.budget != reference.budget:
            return None
        metric = TABLE_METRICS[self.metric_name]
        estimate = metric.extract(result)
        reference_estimate = metric.extract(reference)
        if estimate is None or reference_estimate is None:
            return None
        text = f"{metric.format_value(result)} ({titles[self.variant]})"
        reference_text = f"{metric.format_value(reference)} ({titles[self.reference_variant]})"
        is_below = is_significantly_greater(reference_estimate.scale_by(self.factor), estimate, self.slack)
        return Evidence(f"{text} against {reference_text}", is_below)


class NoLeak(NamedTuple):
    """Tests that the strongest attack shows no leakage, by the audit's criterion.

    It can refute a privacy claim but never confirm one, since a stronger attacker may succeed.
    """

    metric_name: str
    variant: str

    def evaluate(self, variants: Results, titles: Titles) -> Evidence | None:
        """Return the comparison with chance, or None if the metric was not measured."""
        leakage_metric = LEAKAGE_METRICS[self.metric_name]
        result = variants.get(self.variant)
        estimate = get_strongest_figure(leakage_metric, result) if result else None
        if estimate is None:
            return None
        measured = TABLE_METRICS[self.metric_name].format_value(result)
        chance = TABLE_METRICS[f"{self.metric_name}_chance"].format_value(result)
        text = f"{measured} ({titles[self.variant]}) against {chance} (chance)"
        is_significant = is_leak(leakage_metric.metric, estimate)
        return Evidence(text, False if is_significant else None)


class Rule(NamedTuple):
    """A claim, a description of how it is tested, and the tests."""

    statement: str
    description: str
    tests: Sequence[LessThan | NoLeak]


def evaluate_rules(
    rules: Iterable[Rule], networks: Mapping[str, Results], titles: Titles, min_epochs: int = 0
) -> list[Claim]:
    """Return each claim with its evidence. `networks` is indexed by title and variant.

    The accuracy of a run with fewer than `min_epochs` epochs is ignored.
    """
    usable = {
        network: {name: _drop_unreliable_stages(result, min_epochs) for name, result in variants.items()}
        for network, variants in networks.items()
    }
    claims = []
    for rule in rules:
        evidence = []
        for network, variants in usable.items():
            for test in rule.tests:
                item = test.evaluate(variants, titles)
                if item is not None:
                    evidence.append(Evidence(f"{network}: {item.text}", item.supports))
        claims.append(Claim(rule.statement, rule.description, evidence))
    return claims


def _drop_unreliable_stages(result: Result, min_epochs: int) -> Result:
    """Drop a "tiny" audit, which would support any privacy claim, and the accuracy of a short run."""
    if result.audit is not None and result.audit.settings.effort == "tiny":
        result = msgspec.structs.replace(result, audit=None)
    if result.budget is not None and result.budget.epochs < min_epochs:
        result = msgspec.structs.replace(result, test=None)
    return result
