"""Extract the tables' metrics from a run's result, in the paper's units and with their sampling error."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from renn_tf.audit.evaluation.metrics import METRICS
from renn_tf.audit.records import Figure
from renn_tf.experiments.results import Result

_MILLIONTH = 1e-6
_Z_95 = 1.96


class Estimate(NamedTuple):
    """A value, and the half-width of its 95% confidence interval."""

    value: float
    margin: float = 0.0

    @classmethod
    def from_proportion(cls, proportion: float, count: int) -> Estimate:
        """Return a `proportion` of `count` trials, in percent.

        The Agresti-Coull interval adds two successes and two failures, so its width is never zero.
        """
        adjusted_count = count + 4
        center = (proportion * count + 2) / adjusted_count
        margin = _Z_95 * math.sqrt(center * (1 - center) / adjusted_count)
        return cls(proportion, margin).scale_by(100)

    def scale_by(self, factor: float) -> Estimate:
        """Return the value and the margin, both multiplied by a positive `factor`."""
        return Estimate(factor * self.value, factor * self.margin)

    def complement(self) -> Estimate:
        """Return 100 minus this percentage, such as the error rate for an accuracy."""
        return Estimate(100 - self.value, self.margin)


class TableMetric(NamedTuple):
    """A table column. `extract` returns None if the result does not contain the metric."""

    title: str
    format_string: str
    extract: Callable[[Result], Estimate | None]

    def format_value(self, result: Result | None) -> str:
        """Format the metric as a table cell, which is empty if it was not measured."""
        estimate = None if result is None else self.extract(result)
        return "" if estimate is None else self.format_string.format(estimate.value)


class LeakageMetric(NamedTuple):
    """An audit metric, with its column title and format."""

    title: str
    metric: str
    format_string: str

    @property
    def scale(self) -> int:
        """100 for a proportion that is displayed in percent, and otherwise 1."""
        return 100 if self.format_string.endswith("%") else 1


LEAKAGE_METRICS = {
    "rmse": LeakageMetric("RMSE", "reconstruction_rmse", "{:.3f}"),
    "candidate": LeakageMetric("RMSE, best of d", "best_candidate_rmse", "{:.3f}"),
    "phase": LeakageMetric("Phase error, best of d", "phase_error", "{:.3f}"),
    "which": LeakageMetric("Picks the input", "which_of_d_accuracy", "{:.1f}%"),
    "gallery": LeakageMetric("Found in the gallery", "gallery_hit_rate", "{:.2f}%"),
    "gallery_100": LeakageMetric("Found among 100", "gallery_100_hit_rate", "{:.1f}%"),
    "label": LeakageMetric("Label guessed", "label_accuracy", "{:.1f}%"),
    "private": LeakageMetric("Private label guessed", "private_label_accuracy", "{:.1f}%"),
}
# Maps the audit's attack names to the paper's notation.
INVERSION_ATTACKERS = {"inversion_1": "dec(a′)", "inversion_2": "dec(x)"}
INFERENCE_ATTACKERS = {
    "inference_1": "net(I)",
    "inference_2": "net(a′)",
    "inference_3": "net(Î)",
    "inference_4_k1": "1-NN",
    "inference_4_k3": "3-NN",
    "inference_4_k5": "5-NN",
}


def get_strongest_figure(leakage_metric: LeakageMetric, result: Result) -> Figure | None:
    """Return the result of the strongest attack without the key, on the model's primary request path."""
    return result.audit.strongest.get(leakage_metric.metric) if result.audit else None


def _to_estimate(audit_estimate: Figure | None, scale: float = 1) -> Estimate | None:
    if audit_estimate is None:
        return None
    return Estimate(audit_estimate.value, margin=(audit_estimate.high - audit_estimate.low) / 2).scale_by(
        scale
    )


def _get_accuracy(result: Result) -> Estimate | None:
    return Estimate.from_proportion(result.test.accuracy, result.test.images) if result.test else None


def _get_error_rate(result: Result) -> Estimate | None:
    accuracy = _get_accuracy(result)
    return accuracy.complement() if accuracy else None


def _get_seconds(result: Result) -> Estimate | None:
    return Estimate(result.time.seconds) if result.time else None


def _get_cost(name: str, scale: float, result: Result) -> Estimate | None:
    return Estimate(scale * getattr(result.model.costs, name)) if result.model else None


def _get_total_macs(result: Result) -> Estimate | None:
    if result.model is None:
        return None
    return Estimate(_MILLIONTH * (result.model.costs.device_macs + result.model.costs.server_macs))


def _get_paper_figure(attack: str, metric: str, result: Result) -> Figure | None:
    return result.audit.paper.get(attack, {}).get(metric) if result.audit else None


def _get_paper_estimate(attack: str, metric: str, result: Result) -> Estimate | None:
    return _to_estimate(_get_paper_figure(attack, metric, result))


def _get_first_phase_stddev(result: Result) -> Estimate | None:
    audit_estimate = _get_paper_figure("inversion_1", "first_phase_error", result)
    return Estimate(audit_estimate.std) if audit_estimate else None


def _get_inference_error(attack: str, result: Result) -> Estimate | None:
    accuracy = _to_estimate(_get_paper_figure(attack, "private_label_accuracy", result), scale=100)
    return accuracy.complement() if accuracy else None


def _get_failure_on_originals(result: Result) -> Estimate | None:
    if result.audit is None or result.audit.recogniser is None:
        return None
    return _to_estimate(result.audit.recogniser.originals)


def _get_min_estimate(names: Iterable[str], result: Result) -> Estimate | None:
    estimates = [TABLE_METRICS[name].extract(result) for name in names]
    return min((estimate for estimate in estimates if estimate), default=None)


def _get_keyed_rmse(result: Result) -> Estimate | None:
    return _to_estimate(result.audit.keyed_rmse) if result.audit else None


def _get_strongest_estimate(leakage_metric: LeakageMetric, result: Result) -> Estimate | None:
    return _to_estimate(get_strongest_figure(leakage_metric, result), leakage_metric.scale)


def _get_chance_level(leakage_metric: LeakageMetric, result: Result) -> Estimate | None:
    audit_estimate = get_strongest_figure(leakage_metric, result)
    return Estimate(leakage_metric.scale * audit_estimate.baseline) if audit_estimate else None


def _get_worst_case(leakage_metric: LeakageMetric, result: Result) -> Estimate | None:
    """Return the higher leakage of a packed request and a single-image request."""
    primary_path = _get_strongest_estimate(leakage_metric, result)
    any_path = result.audit.summary.get(leakage_metric.metric) if result.audit else None
    if any_path is None:
        return primary_path
    # The summary's attack is selected on the validation split, so it can be the weaker on the test split.
    estimates = [Estimate(leakage_metric.scale * any_path)]
    if primary_path is not None:
        estimates.insert(0, primary_path)
    return max(estimates, key=lambda estimate: METRICS[leakage_metric.metric].leak * estimate.value)


def _build_table_metrics() -> dict[str, TableMetric]:
    metrics = {
        "accuracy": TableMetric("Accuracy", "{:.2f}%", _get_accuracy),
        "error": TableMetric("Error", "{:.2f}%", _get_error_rate),
        "task_error": TableMetric("Task", "{:.2f}%", _get_error_rate),
        "seconds": TableMetric("Seconds", "{:.3g}", _get_seconds),
        "macs": TableMetric("Multiply-adds", "{:,.1f} M", _get_total_macs),
        "device_macs": TableMetric("Device", "{:,.1f} M", partial(_get_cost, "device_macs", _MILLIONTH)),
        "server_macs": TableMetric("Server", "{:,.1f} M", partial(_get_cost, "server_macs", _MILLIONTH)),
        "device_share": TableMetric("Device's share", "{:.0f}%", partial(_get_cost, "device_share", 100)),
        "request_bytes": TableMetric("Request", "{:,.0f} B", partial(_get_cost, "request_bytes", 1)),
        "first_phase": TableMetric(
            "Angle", "{:.4f}", partial(_get_paper_estimate, "inversion_1", "first_phase_error")
        ),
        "first_phase_spread": TableMetric("±", "{:.4f}", _get_first_phase_stddev),
        "rank": TableMetric("Rank", "{:,.2f}", partial(_get_paper_estimate, "inversion_1", "rank")),
        "failure_on_originals": TableMetric("Originals", "{:.2f}", _get_failure_on_originals),
        "best_inversion": TableMetric("RMSE", "{:.3f}", partial(_get_min_estimate, INVERSION_ATTACKERS)),
        "best_inference": TableMetric("Error", "{:.1f}%", partial(_get_min_estimate, INFERENCE_ATTACKERS)),
        "keyed": TableMetric("RMSE with the key", "{:.3f}", _get_keyed_rmse),
    }
    for attack, title in INVERSION_ATTACKERS.items():
        metrics[attack] = TableMetric(
            title, "{:.4f}", partial(_get_paper_estimate, attack, "reconstruction_rmse")
        )
        failure = partial(_get_paper_estimate, attack, "recogniser_failure_rate")
        metrics[attack.replace("inversion", "failure")] = TableMetric(title, "{:.2f}", failure)
    for attack, title in INFERENCE_ATTACKERS.items():
        metrics[attack] = TableMetric(title, "{:.2f}%", partial(_get_inference_error, attack))
    for name, leakage_metric in LEAKAGE_METRICS.items():
        metrics[name] = TableMetric(
            leakage_metric.title,
            leakage_metric.format_string,
            partial(_get_strongest_estimate, leakage_metric),
        )
        metrics[f"{name}_worst"] = TableMetric(
            leakage_metric.title, leakage_metric.format_string, partial(_get_worst_case, leakage_metric)
        )
        metrics[f"{name}_chance"] = TableMetric(
            "Chance", leakage_metric.format_string, partial(_get_chance_level, leakage_metric)
        )
    return metrics


TABLE_METRICS = _build_table_metrics()
