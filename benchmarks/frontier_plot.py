"""Plot accuracy against three leakage metrics, and against the device's fraction of the MACs."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from renn_tf._utils.files import replace_atomically
from renn_tf.experiments.metrics import TABLE_METRICS
from renn_tf.experiments.results import Results

_PANELS = {
    "candidate": "RMSE of the attacker's best picture (more leakage →)",
    "gallery": "Input found in the gallery, %",
    "label": "Label guessed by the server, %",
    "device_share": "Device's share of the multiply-adds, %",
}
_COLORS = {"plain": "0.45", "noisy": "C1", "renn": "C3", "autogan": "C4", "bounded": "C0", "on_device": "C2"}
_MARKERS = "os^D"


def write_plot(networks: Mapping[str, Results], path: Path) -> None:
    """Write a PNG of `networks`, by title and variant. Color encodes the method, and marker the network."""
    figure = Figure((10, 7), layout="constrained")
    grid = figure.subplots(2, 2, sharey=True)
    for axes, (metric, label) in zip(grid.flat, _PANELS.items(), strict=True):
        for marker, variants in zip(_MARKERS, networks.values(), strict=False):
            _draw_network(axes, metric, variants, marker)
        axes.set(xlabel=label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_inverted(metric == "candidate")
        if metric == "gallery":
            axes.set_xscale("symlog", linthresh=0.1)
            axes.set_xlim(-0.02, 150)
            axes.xaxis.set_major_formatter("{x:g}")
    figure.supylabel("Test accuracy, %", size="medium")
    method_handles = [
        Line2D([], [], color=color, linewidth=5, label=name.replace("on_device", "not split"))
        for name, color in _COLORS.items()
    ]
    network_handles = [
        Line2D([], [], color="black", marker=marker, fillstyle="none", linestyle="", label=title)
        for marker, title in zip(_MARKERS, networks, strict=False)
    ]
    figure.legend(
        handles=method_handles, loc="outside upper center", ncols=len(method_handles), frameon=False
    )
    figure.legend(
        handles=network_handles, loc="outside lower center", ncols=len(network_handles), frameon=False
    )
    with replace_atomically(path) as temporary:
        figure.savefig(temporary, dpi=100)


def _draw_network(axes: Axes, metric: str, variants: Results, marker: str) -> None:
    bounded_points = []
    for variant, result in variants.items():
        x = TABLE_METRICS[metric].extract(result)
        y = TABLE_METRICS["accuracy"].extract(result)
        is_bounded = variant.startswith("bounded")
        color = _COLORS["bounded" if is_bounded else variant]
        if x and y:
            axes.errorbar(
                x.value,
                y.value,
                yerr=y.margin,
                xerr=x.margin or None,
                fmt=marker,
                color=color,
                elinewidth=0.6,
            )
            if is_bounded:
                bounded_points.append((x.value, y.value))
                bits = variant.removeprefix("bounded_")
                axes.annotate(
                    bits,
                    xy=bounded_points[-1],
                    xytext=(4, 4),
                    textcoords="offset points",
                    color=color,
                    size=8,
                )
        elif y and variant == "on_device":  # it sends nothing, so it is the baseline at any leakage
            axes.axhline(y.value, color=color, linestyle="--", linewidth=0.8)
            axes.plot(0.015, y.value, marker, color=color, transform=axes.get_yaxis_transform())
    if bounded_points:
        xs, ys = zip(*bounded_points, strict=True)
        axes.plot(xs, ys, color=_COLORS["bounded"], linewidth=0.8)
