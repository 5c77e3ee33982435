"""Compare the leakage and the costs of several audited models in one HTML report."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from renn_tf._utils.files import write_text
from renn_tf.audit.evaluation.interpretation import read_audit
from renn_tf.audit.evaluation.levels import LEVELS, compute_exposure
from renn_tf.audit.evaluation.verdict import format_level
from renn_tf.audit.records import TOPICS, Audit
from renn_tf.audit.report import html, plots
from renn_tf.audit.report.result import Report
from renn_tf.errors import RennError

_COMPARED_METRICS = (
    "reconstruction_rmse",
    "best_candidate_rmse",
    "gallery_hit_rate",
    "membership_auc",
    "label_accuracy",
    "private_label_accuracy",
    "worst_private_attribute_accuracy",
)
_TIE_TOLERANCE = 0.05


class Entry(NamedTuple):
    """One audit in the comparison, with a unique number and name."""

    number: int
    name: str
    audit: Audit


class _Leakage(NamedTuple):
    """A sort key that orders models by increasing leakage."""

    sends_requests: bool
    level_sum: int
    exposure: float


def compare(audits: Sequence[Report | str | os.PathLike[str]], out: str | os.PathLike[str]) -> Path:
    """Write an HTML comparison of the models' leakage and costs, with plots, and return its path.

    Args:
        audits: Each is a `Report`, an audit directory or its `audit.json`.
        out: An `.html` file, or the output directory for `compare.html`.

    Example:
        >>> audit.compare(["audit", "audit/audit.json"], "compare.html").name
        'compare.html'
    """
    if isinstance(audits, str | os.PathLike) or len(audits) < 2:
        raise RennError("`audits` must have at least two audits. Create each with `renn audit`.")
    results = [audit.result if isinstance(audit, Report) else read_audit(audit) for audit in audits]
    paths = [None if isinstance(audit, Report) else os.fspath(audit) for audit in audits]
    entries = _create_entries(results, paths)
    metrics = [metric for metric in _COMPARED_METRICS if any(metric in audit.strongest for audit in results)]
    if not any(audit.model.is_rotated for audit in results):  # the only candidate is then the first
        metrics = [metric for metric in metrics if metric != "best_candidate_rmse"]
    audits_with_accuracy = [audit for audit in results if audit.model.accuracy]
    plotted_metrics = [
        metric for metric in metrics if any(metric in audit.strongest for audit in audits_with_accuracy)
    ]
    best_entries = _select_least_leaking(entries)
    document = html.render_template(
        "compare.html.j2",
        entries=entries,
        conclusion=_describe_conclusion(entries, best_entries),
        cost_sentences=[_describe_costs(entry) for entry in best_entries],
        metrics=metrics,
        colors=plots.assign_colors(results),
        plots={metric: plots.encode_png(plots.plot_tradeoff(results, metric)) for metric in plotted_metrics},
        differences=_find_differing_settings(results),
    )
    path = Path(out) if Path(out).suffix.lower() in (".html", ".htm") else Path(out, "compare.html")
    write_text(path, document)
    return path


def _create_entries(audits: list[Audit], paths: list[str | None]) -> list[Entry]:
    """Name each model. A duplicate name gets the first detail that distinguishes it."""
    details = []
    for number, (audit, path) in enumerate(zip(audits, paths, strict=True), 1):
        model = audit.model
        origin = path or f"SHA-256 {str(model.sha256)[:8]}"
        details.append(
            [model.method, f"d = {model.d}", f"version {model.version}", origin, f"audit {number}"]
        )
    entries = []
    for index, audit in enumerate(audits):
        name = audit.model.name
        duplicate_details = [
            details[other_index]
            for other_index, other_audit in enumerate(audits)
            if other_index != index and other_audit.model.name == name
        ]
        for detail_index, detail in enumerate(details[index]):
            if duplicate_details and all(
                other_details[detail_index] != detail for other_details in duplicate_details
            ):
                name = f"{name} ({detail})"
                break
        entries.append(Entry(index + 1, name, audit))
    return entries


def _compute_leakage(audit: Audit) -> _Leakage:
    return _Leakage(
        sends_requests=not audit.model.sends_nothing,
        level_sum=sum(LEVELS.index(topic.level) for topic in audit.verdict.topics.values()),
        exposure=sum(compute_exposure(audit, topic) for topic in TOPICS),
    )


def _select_least_leaking(entries: list[Entry]) -> list[Entry]:
    """Return the entries with the least leakage, within `_TIE_TOLERANCE`. Invalid audits are excluded."""
    valid_entries = [entry for entry in entries if not entry.audit.problems]
    if not valid_entries:
        return []
    min_leakage = min(_compute_leakage(entry.audit) for entry in valid_entries)
    tie_threshold = min_leakage._replace(exposure=min_leakage.exposure + _TIE_TOLERANCE)
    return [entry for entry in valid_entries if _compute_leakage(entry.audit) <= tie_threshold]


def _describe_conclusion(entries: list[Entry], best_entries: list[Entry]) -> str:
    if not best_entries:
        return "None of these audits can say which model leaks least. The warnings below give the reasons."
    names = " and ".join(f"{entry.number}. {entry.name}" for entry in best_entries)
    if len(best_entries) > 1:
        sentence = f"Models {names} leak least, about equally."
    else:
        sentence = f"Model {names} leaks least: {_summarize_levels(best_entries[0].audit)}."
    invalid_numbers = [str(entry.number) for entry in entries if entry.audit.problems]
    if invalid_numbers:
        sentence += f" This leaves out model {' and '.join(invalid_numbers)}, whose audit proves nothing."
    return sentence


def _summarize_levels(audit: Audit) -> str:
    if audit.model.sends_nothing:
        return "it sends nothing"
    parts = []
    for name, topic in audit.verdict.topics.items():
        level_text = format_level(audit.model, topic.level)
        subject = TOPICS[name].lower()
        parts.append(
            f"nothing was found of {subject}"
            if level_text == "nothing found"
            else f"{subject} is {level_text}"
        )
    return ", ".join(parts)


def _describe_costs(entry: Entry) -> str:
    """Describe the model's device size, round trips and traffic."""
    model = entry.audit.model
    if model.source == "encoder":
        return f"Model {entry.number} is an encoder alone, so its costs are unknown."
    sentence = f"The size of model {entry.number} on the device is {html.format_device_size(model.costs)}"
    if model.sends_nothing:
        return f"{sentence}, and the device does all the work."
    round_trips = "1 round trip" if model.rounds == 1 else f"{model.rounds} round trips"
    sentence += f". Each image takes {round_trips} and {html.format_traffic(model.costs)} of traffic."
    if model.sends_shares:
        sentence += " It protects nothing unless its two servers' operators do not share what they see."
    return sentence


def _find_differing_settings(audits: list[Audit]) -> list[str]:
    attacked = [audit for audit in audits if not audit.model.sends_nothing]
    settings = {
        "data": {audit.data for audit in audits if audit.data},
        "effort": {audit.effort for audit in attacked},
        "gallery size": {str(audit.summary["gallery_size"]) for audit in attacked},
    }
    return [name for name, values in settings.items() if len(values) > 1]
