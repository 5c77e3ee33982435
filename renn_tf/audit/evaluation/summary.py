"""Select the strongest attack for each metric, and build the audit's summary."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from renn_tf.audit.evaluation.metrics import ATTRIBUTE_METRIC, METRICS
from renn_tf.audit.evaluation.statistics import get_worst_case, is_interval_beyond
from renn_tf.audit.records import AttackResult, Figure, Figures, Measurements, ModelResult, Repeat, Summary

type Attacks = dict[str, AttackResult]

REQUEST_COUNTS = (1, 2, 5, 10)
# The metrics that are tracked over repeated requests for one image.
REPEAT_METRICS = ("reconstruction_rmse", "gallery_hit_rate", "label_accuracy", "private_label_accuracy")
HEADLINE_METRICS = (
    "reconstruction_rmse",
    "best_candidate_rmse",
    "phase_error",
    "which_of_d_accuracy",
    "gallery_hit_rate",
    "gallery_100_hit_rate",
    "gallery_10_hit_rate",
    "membership_auc",
    "membership_hit_rate",
    "label_accuracy",
    "best_candidate_label_accuracy",
    "private_label_accuracy",
    "best_candidate_private_label_accuracy",
    ATTRIBUTE_METRIC,
)
LEAK_KEYS = (*HEADLINE_METRICS, *(f"two_request_{metric}" for metric in REPEAT_METRICS), "keyed_rmse")
SUMMARY_KEYS = (
    *LEAK_KEYS,
    "accuracy",
    "device_only_accuracy",
    "gallery_size",
    "mean_image_rmse",
    "device_mac_share",
    "bits",
)
# Hits in a large gallery can be too rare to select an attack, so a smaller gallery is used.
_SELECTION_METRICS = {
    "gallery_hit_rate": "gallery_100_hit_rate",
    "membership_hit_rate": "gallery_100_hit_rate",
}


class _Candidate(NamedTuple):
    """One attack's estimate of a metric, and the estimate that ranks it against other attacks."""

    attack: str
    figure: Figure
    selection_figure: Figure


def select_strongest(attacks: Attacks, requests: int = 1, keyed: bool = False) -> Figures:
    """Return each metric's strongest estimate, with the name of its attack.

    An attacker with more `requests`, or with the key, can also run every attack that needs less access.
    """
    candidates: dict[str, list[_Candidate]] = {}
    for name, result in _filter_attacks(attacks, requests, keyed).items():
        for metric, estimate in result.figures.items():
            selection_estimate = result.figures.get(_SELECTION_METRICS.get(metric, metric), estimate)
            candidates.setdefault(metric, []).append(_Candidate(name, estimate, selection_estimate))
    best = {metric: _select_estimate(metric, candidates[metric]) for metric in candidates}
    attributes = select_strongest_attributes(attacks, requests, keyed)
    if attributes:
        most_exposed = max(attributes, key=lambda name: attributes[name].value)
        best[ATTRIBUTE_METRIC] = replace(attributes[most_exposed], attribute=most_exposed)
    return best


def select_strongest_attributes(attacks: Attacks, requests: int = 1, keyed: bool = False) -> Figures:
    """Return the strongest estimate for each private attribute."""
    candidates: dict[str, list[_Candidate]] = {}
    for name, result in _filter_attacks(attacks, requests, keyed).items():
        for attribute, estimate in result.attributes.items():
            candidates.setdefault(attribute, []).append(_Candidate(name, estimate, estimate))
    return {attribute: _select_estimate(ATTRIBUTE_METRIC, candidates[attribute]) for attribute in candidates}


def summarize_repeats(attacks: Attacks, model: ModelResult) -> list[Repeat]:
    """Return the strongest estimates and the proven bound for each of `REQUEST_COUNTS`."""
    repeats = []
    for count in REQUEST_COUNTS:
        estimates = {
            name: estimate
            for name, estimate in select_strongest(attacks, count).items()
            if name in REPEAT_METRICS
        }
        bits = count * model.limit["bits"] if model.limit else None
        repeats.append(Repeat(requests=count, bits=bits, figures=estimates))
    return repeats


def get_summary_figures(audit: Measurements) -> dict[str, Figure | None]:
    """Return the estimate behind each summary key that is measured on a sample."""
    estimates = {metric: audit.strongest.get(metric) for metric in HEADLINE_METRICS}
    two_request_estimates = next((repeat.figures for repeat in audit.repeats if repeat.requests == 2), {})
    for metric in REPEAT_METRICS:
        estimates[f"two_request_{metric}"] = two_request_estimates.get(metric)
    estimates["keyed_rmse"] = audit.keyed.get("reconstruction_rmse")
    estimates["accuracy"] = audit.model.accuracy
    estimates["device_only_accuracy"] = audit.model.device_only_accuracy
    return estimates


def build_summary(audit: Measurements, gallery_size: int | None) -> Summary:
    """Return a number for each of `SUMMARY_KEYS`, or None where a key does not apply."""
    summary: Summary = {
        key: estimate.value if estimate else None for key, estimate in get_summary_figures(audit).items()
    }
    reconstruction = audit.strongest.get("reconstruction_rmse")
    summary["gallery_size"] = gallery_size
    summary["mean_image_rmse"] = reconstruction.baseline if reconstruction else None
    summary["device_mac_share"] = audit.model.costs.device_share
    summary["bits"] = audit.model.limit["bits"] if audit.model.limit else None
    return summary


def iter_candidate_figures(audit: Measurements, key: str) -> Iterator[tuple[str, str, Figure]]:
    """Yield `(attack, metric, estimate)` for every keyless attack that competes for the summary `key`."""
    metric = key.removeprefix("two_request_")
    requests = 2 if key.startswith("two_request_") else 1
    for name, result in _filter_attacks(audit.attacks, requests, keyed=False).items():
        if metric in result.figures:
            yield name, metric, result.figures[metric]
        if metric == ATTRIBUTE_METRIC:
            for estimate in result.attributes.values():
                yield name, metric, estimate


def _filter_attacks(attacks: Attacks, requests: int, keyed: bool) -> Attacks:
    return {
        name: result
        for name, result in attacks.items()
        if result.requests <= requests and (keyed or result.group != "keyed")
    }


def _select_estimate(metric: str, candidates: list[_Candidate]) -> Figure:
    """Select on the validation images, so that selection bias on the test images cannot appear as a leak.

    Only an attack whose test interval is entirely beyond the selected attack's interval overrides it.
    """
    sign = METRICS[metric].leak

    def get_validation_scores(candidate: _Candidate) -> tuple[float, float]:
        return sign * (candidate.selection_figure.validation or 0), sign * (candidate.figure.validation or 0)

    selected = max(candidates, key=get_validation_scores)
    best_on_test = max(candidates, key=lambda candidate: sign * candidate.figure.value)
    if is_interval_beyond(metric, best_on_test.figure, get_worst_case(metric, selected.figure)):
        selected = best_on_test
    return replace(selected.figure, attack=selected.attack)
