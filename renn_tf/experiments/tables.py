"""Render `tables.md`, the page that `renn reproduce` writes.

It has the RENN paper's Tables 1 to 6 with the reported values above the measured ones, a comparison of each
network with its `plain` baseline, and the results of the strongest attack.
"""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from renn_tf.experiments import markdown
from renn_tf.experiments.grid import (
    CIFAR10_RESNETS,
    NETWORKS,
    OTHER_NETWORKS,
    PAPER_VALUES,
    PRIVATE_LABEL_NETWORKS,
    ROTATED_VARIANTS,
    TITLES,
    format_network_title,
)
from renn_tf.experiments.metrics import INFERENCE_ATTACKERS, TABLE_METRICS
from renn_tf.experiments.provenance import format_provenance
from renn_tf.experiments.results import Result, Results, index_by_variant

NOT_IN_PAPER = "–"

_UNPROTECTED = ("plain", "extra_layers")
_BASELINES = (*_UNPROTECTED, "noisy_0.2", "noisy_0.5", "noisy_1.0")
_COLUMN_TITLES = TITLES | {"homomorphic": "homomorphic"}
_RENN_VARIANT_TITLES = {"d3": "paper's", "d3_recipe": "recipe", "d3_generated_recipe": "recipe, generated"}
_LEAKAGE_COLUMNS = ("rmse", "candidate", "phase", "which", "gallery", "label", "private")


def render_tables_page(results: Results) -> str:
    """Return the page for `results` of the paper's grid."""
    leakage_tables = {}
    for network in NETWORKS:
        variants = index_by_variant(results, network)
        audited_results = {TITLES[variant]: result for variant, result in variants.items() if result.audit}
        if audited_results:
            leakage_tables[format_network_title(network)] = format_leakage_table(audited_results)
    template = markdown.load_templates(Path(__file__).with_name("templates")).get_template("tables.md.j2")
    return markdown.render_page(
        template,
        baseline_table=format_baseline_table(results),
        tables=format_paper_tables(results),
        leakage_tables=leakage_tables,
        provenance=format_provenance(results),
    )


def format_leakage_table(audited_results: Results) -> str:
    """Tabulate the strongest attack on each result, with a second row if another path leaks more."""
    rows = []
    for title, result in audited_results.items():
        primary_path = [TABLE_METRICS[name].format_value(result) for name in _LEAKAGE_COLUMNS]
        worst_path = [TABLE_METRICS[f"{name}_worst"].format_value(result) for name in _LEAKAGE_COLUMNS]
        rows.append(
            [
                title,
                TABLE_METRICS["error"].format_value(result),
                *primary_path,
                TABLE_METRICS["keyed"].format_value(result),
            ]
        )
        if worst_path != primary_path:
            rows.append([f"{title}, packed or alone", "", *worst_path, ""])
    titles = [TABLE_METRICS[name].title for name in ("error", *_LEAKAGE_COLUMNS, "keyed")]
    return markdown.format_table(["Run", *titles], rows)


def format_baseline_table(results: Results) -> str:
    """Tabulate the accuracy of each d = 3 variant against the `plain` baseline of equal budget."""
    rows = []
    for network in NETWORKS:
        baseline = results.get(f"{network}-plain")
        for variant, title in _RENN_VARIANT_TITLES.items():
            rotated = results.get(f"{network}-{variant}")
            cells = _format_baseline_cells(rotated, baseline) if rotated and baseline else None
            if cells:
                rows.append([format_network_title(network), title, *cells])
    header = ["Network", "Form", "Width", "Epochs × images", "Plain", "`renn`", "Difference", "Device's work"]
    return markdown.format_table(header, rows) if rows else "Not measured."


def _format_baseline_cells(rotated: Result, baseline: Result) -> list[str] | None:
    budget = baseline.budget
    if budget is None or budget != rotated.budget:
        return None
    accuracy = TABLE_METRICS["accuracy"]
    renn_accuracy = accuracy.extract(rotated)
    baseline_accuracy = accuracy.extract(baseline)
    device_macs = TABLE_METRICS["device_macs"].extract(rotated)
    baseline_macs = TABLE_METRICS["macs"].extract(baseline)
    if not (renn_accuracy and baseline_accuracy and device_macs and baseline_macs):
        return None
    difference = renn_accuracy.value - baseline_accuracy.value
    margin = math.hypot(renn_accuracy.margin, baseline_accuracy.margin)
    return [
        f"{budget.width:g}",
        f"{budget.epochs} × {budget.images:,}",
        accuracy.format_value(baseline),
        accuracy.format_value(rotated),
        f"{difference:+.2f} ± {margin:.1f}",
        f"{device_macs.value / baseline_macs.value:.0%}",
    ]


class Column(NamedTuple):
    """One metric of one variant."""

    title: str
    variant: str
    metric: str


def format_paper_tables(results: Results) -> dict[str, str]:
    """Return the tables by number. Tables 1 and 3 have several parts.

    Networks without results are omitted.
    """

    def format_table(networks: Iterable[str], columns: list[Column]) -> str:
        rows = []
        for network in networks:
            rows += _make_comparison_rows(results, format_network_title(network), network, columns)
        return _format_comparison_table([column.title for column in columns], rows)

    failure_on_originals = Column("originals", "plain", "failure_on_originals")
    return {
        "1_error": format_table(
            CIFAR10_RESNETS, _make_variant_columns("error", (*_UNPROTECTED, *ROTATED_VARIANTS, "d3_recipe"))
        ),
        "1_resnets": format_table(CIFAR10_RESNETS, _make_inversion_columns("inversion", _UNPROTECTED)),
        "1_others": format_table(OTHER_NETWORKS, _make_inversion_columns("inversion", _BASELINES)),
        "2": format_table(OTHER_NETWORKS, _make_variant_columns("error", (*_BASELINES, *ROTATED_VARIANTS))),
        "3_rank": format_table(NETWORKS, _make_variant_columns("rank", ROTATED_VARIANTS)),
        "3_time": format_table(
            NETWORKS, _make_variant_columns("seconds", ("extra_layers", *ROTATED_VARIANTS, "homomorphic"))
        ),
        "4": format_table(
            OTHER_NETWORKS, [*_make_inversion_columns("failure", _BASELINES), failure_on_originals]
        ),
        "5": format_table((*CIFAR10_RESNETS, *OTHER_NETWORKS), _make_phase_error_columns()),
        "6": _format_inference_table(results),
    }


def _make_variant_columns(metric: str, variants: Iterable[str]) -> list[Column]:
    return [Column(_COLUMN_TITLES[variant], variant, metric) for variant in variants]


def _make_inversion_columns(metric_prefix: str, baselines: Iterable[str]) -> list[Column]:
    """Return a column for each of the two attackers. Without a rotation, they are identical."""
    columns = _make_variant_columns(f"{metric_prefix}_1", baselines)
    for variant in ROTATED_VARIANTS:
        for metric in (f"{metric_prefix}_1", f"{metric_prefix}_2"):
            columns.append(
                Column(f"{_COLUMN_TITLES[variant]}, {TABLE_METRICS[metric].title}", variant, metric)
            )
    return columns


def _make_phase_error_columns() -> list[Column]:
    columns = []
    for variant in ROTATED_VARIANTS:
        columns.append(Column(_COLUMN_TITLES[variant], variant, "first_phase"))
        columns.append(Column("±", variant, "first_phase_spread"))
    return columns


def _format_inference_table(results: Results) -> str:
    """Return Table 6, which has a row for each variant and a column for each attacker."""
    titles = {metric: TABLE_METRICS[metric].title for metric in ("task_error", *INFERENCE_ATTACKERS)}
    rows = []
    for network in PRIVATE_LABEL_NETWORKS:
        for variant in ("extra_layers", *ROTATED_VARIANTS):
            columns = [Column(title, variant, metric) for metric, title in titles.items()]
            row_title = f"{format_network_title(network)}: {_COLUMN_TITLES[variant]}"
            rows += _make_comparison_rows(results, row_title, network, columns)
    return _format_comparison_table(list(titles.values()), rows)


def _make_comparison_rows(
    results: Results, title: str, network: str, columns: list[Column]
) -> list[list[str]]:
    """Return the paper's row, if it has one, and the measured row. Without measurements, return []."""
    measured_cells = [
        TABLE_METRICS[column.metric].format_value(results.get(f"{network}-{column.variant}"))
        for column in columns
    ]
    if not any(measured_cells):
        return []
    bold_cells = [f"**{cell}**" if cell else "" for cell in measured_cells]
    paper_cells = [_format_paper_value(network, column) for column in columns]
    if all(cell == NOT_IN_PAPER for cell in paper_cells):
        return [[title, "ours", *bold_cells]]
    return [[title, "paper", *paper_cells], ["", "ours", *bold_cells]]


def _format_paper_value(network: str, column: Column) -> str:
    value = PAPER_VALUES.get(column.metric, {}).get(network, {}).get(column.variant)
    return NOT_IN_PAPER if value is None else TABLE_METRICS[column.metric].format_string.format(value)


def _format_comparison_table(titles: Sequence[str], rows: list[list[str]]) -> str:
    return markdown.format_table(["Network", "", *titles], rows) if rows else "Not measured."
