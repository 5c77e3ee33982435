"""Format the rows' samples for the page's tables."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks.speed.timing import Quartiles

type Rows = Mapping[str, Any]

NETWORKS = {"lenet": "LeNet", "resnet20": "ResNet-20", "resnet56": "ResNet-56"}
_UNITS = {"images/s": 1.0, "ms": 1e3, "s": 1.0, "MB": 1e-6, "%": 100.0, "×": 1.0}


class Comparison(NamedTuple):
    """One table row. `mac_ratio` is what `result` would be if time were proportional to multiply-adds."""

    workload: str
    result: str
    measured: str = ""
    baseline: str = ""
    mac_ratio: str = ""


def format_number(value: float) -> str:
    """Format `value` with three significant digits, without an exponent."""
    rounded = float(f"{value:.3g}")
    if rounded == 0:
        return "0"
    exponent = math.floor(math.log10(abs(rounded)))
    decimals = max(0, 2 - exponent)
    return f"{rounded:,.{decimals}f}"


def format_samples(samples: Sequence[float], unit: str) -> str:
    """Format the median of `samples` in `unit`, with the quartiles if there are several."""
    if unit == "images/s":
        samples = [1 / seconds for seconds in samples]
    quartiles = Quartiles.from_samples([_UNITS[unit] * value for value in samples])
    separator = "" if unit in ("%", "×") else " "
    median = f"{format_number(quartiles.median)}{separator}{unit}"
    if len(samples) == 1:
        return median
    return f"{median} ({format_number(quartiles.low)}–{format_number(quartiles.high)})"


def format_ratio(numerators: Sequence[float], denominators: Sequence[float], unit: str = "×") -> str:
    """Format the per-round ratios, which cancel a slowdown that affects an entire round."""
    return format_samples([a / b for a, b in zip(numerators, denominators, strict=True)], unit)


def list_comparisons(rows: Rows) -> list[Comparison]:
    """Return the comparisons of the measured rows."""
    builders = {
        "train-resnet20": _compare_training,
        "train-lenet": _compare_training,
        "one-image": _compare_one_image,
        "key": _compare_key,
        "cold-start": _summarize_cold_start,
    }
    return [
        comparison for name, build in builders.items() if name in rows for comparison in build(rows[name])
    ]


def _compare_training(row: Rows) -> Iterator[Comparison]:
    pairs = [(f"d = {d}, critic off", f"d{d}_critic_off", "extra_layers") for d in _list_d_values(row)]
    pairs += [(f"d = {d}, everything on", f"d{d}", "plain") for d in _list_d_values(row)]
    pairs += [(f"d = {d}, everything on, our recipe", f"d{d}_recipe", "plain") for d in _list_d_values(row)]
    pairs += [("d = 3, critic off", "d3_critic_off", "pytorch")]
    for description, variant_name, baseline_name in pairs:
        if not {variant_name, baseline_name} <= row["figures"].keys():
            continue
        variant_metrics = row["figures"][variant_name]
        baseline_metrics = row["figures"][baseline_name]
        title = "PyTorch" if baseline_name == "pytorch" else f"`{baseline_name}`"
        yield Comparison(
            workload=f"Training {NETWORKS[row['network']]}, {description}",
            result=f"{format_ratio(baseline_metrics['seconds'], variant_metrics['seconds'])} the speed",
            measured=format_samples(variant_metrics["seconds"], "images/s"),
            baseline=f"{title}: {format_samples(baseline_metrics['seconds'], 'images/s')}",
            mac_ratio=format_samples([baseline_metrics["macs"] / variant_metrics["macs"]], "×"),
        )


def _compare_one_image(row: Rows) -> Iterator[Comparison]:
    name = NETWORKS[row["network"]]
    for d in _list_d_values(row):
        yield _compare_times(f"{name}, one image, d = {d}", row, f"d{d}", "extra_layers", "`extra_layers`")
    for d in _list_d_values(row):
        workload = f"{name}, each image of a pack, d = {d}"
        yield _compare_times(workload, row, f"d{d}_packed", f"extra_layers_batch{d}", "`extra_layers`")


def _compare_key(row: Rows) -> Iterator[Comparison]:
    for d in _list_d_values(row):
        workload = f"Key and rotation in {NETWORKS[row['network']]}'s encoder, d = {d}"
        yield _compare_times(workload, row, f"d{d}_key", f"d{d}_rest", "the rest", "%")


def _summarize_cold_start(row: Rows) -> Iterator[Comparison]:
    measurements = row["figures"]
    yield Comparison("`renn --help`", format_samples(measurements["help"]["seconds"], "s"))
    yield Comparison("`renn predict --server`", format_samples(measurements["predict"]["seconds"], "s"))
    yield Comparison(
        "`renn predict --server`, memory", format_samples(measurements["predict"]["bytes"], "MB")
    )


def _compare_times(
    workload: str, row: Rows, variant_name: str, baseline_name: str, title: str, unit: str = "×"
) -> Comparison:
    variant_metrics = row["figures"][variant_name]
    baseline_metrics = row["figures"][baseline_name]
    return Comparison(
        workload=workload,
        result=f"{format_ratio(variant_metrics['seconds'], baseline_metrics['seconds'], unit)} the time",
        measured=format_samples(variant_metrics["seconds"], "ms"),
        baseline=f"{title}: {format_samples(baseline_metrics['seconds'], 'ms')}",
        mac_ratio=format_samples([variant_metrics["macs"] / baseline_metrics["macs"]], unit),
    )


def _list_d_values(row: Rows) -> list[int]:
    """Return the values of d in a row's variant names, which start like "d3"."""
    matches = [re.match(r"d(\d+)", name) for name in row["figures"]]
    return sorted({int(match[1]) for match in matches if match})
