"""The report's plots. They do not use pyplot, so the caller's Matplotlib backend is unaffected."""

import io
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure as Plot
from matplotlib.ticker import PercentFormatter

from renn_tf.audit.evaluation.metrics import METRICS, is_percentage
from renn_tf.audit.records import Audit, Figure
from renn_tf.audit.report.example_images import to_rgb

_LABEL_SPACING = 17  # minimum distance between label centers, in points
_POINTS_PER_INCH = 72


class _Point(NamedTuple):
    number: int
    position: tuple[float, float]
    color: str


def render_grid(rows: list[tuple[str, np.ndarray]]) -> bytes:
    """Return a PNG of labeled rows of images `(count, H, W, C)`."""
    count, height, width, _ = rows[0][1].shape
    plot = Plot(figsize=(0.75 * count, 0.8 * len(rows) * height / width))
    plot.subplots_adjust(left=0, bottom=0, right=1, top=1, hspace=0.05)
    white_column = ((0, 0), (0, 0), (0, 1), (0, 0))
    for axes, (label, images) in zip(plot.subplots(len(rows)), rows, strict=True):
        padded = np.pad(to_rgb(images), white_column, constant_values=1)
        axes.imshow(np.concatenate(padded, axis=1), interpolation="nearest")
        axes.set_axis_off()
        axes.text(-0.02, 0.5, label, transform=axes.transAxes, ha="right", va="center", size=9)
    return encode_png(plot)


def assign_colors(audits: list[Audit]) -> dict[str, str]:
    """Return a color for each method in `audits`."""
    methods = sorted({audit.model.method for audit in audits})
    return {method: to_hex(f"C{number}") for number, method in enumerate(methods)}


def plot_tradeoff(audits: list[Audit], metric: str) -> Plot:
    """Plot accuracy against `metric`, with leakage increasing to the right, and number the points."""
    plot = Plot(figsize=(4.2, 3.3), layout="constrained")
    axes = plot.subplots()
    points = []
    for number, audit in enumerate(audits, 1):
        leakage_estimate = audit.strongest.get(metric)
        accuracy = audit.model.accuracy
        color = assign_colors(audits)[audit.model.method]
        if accuracy and audit.model.sends_nothing:
            axes.axhline(accuracy.value, color=color, linestyle="--", linewidth=0.8)
        if accuracy and leakage_estimate:
            position = (leakage_estimate.value, accuracy.value)
            axes.errorbar(
                *position,
                yerr=_get_error_bars(accuracy),
                xerr=_get_error_bars(leakage_estimate),
                fmt="o",
                color=color,
                elinewidth=0.8,
            )
            axes.axvline(leakage_estimate.baseline, color="0.7", linestyle=":", zorder=0)
            points.append(_Point(number, position, color))
    axes.margins(0.12)
    axes.set(xlabel=f"{METRICS[metric].title} (more leakage →)", ylabel="Accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    if is_percentage(metric):
        axes.xaxis.set_major_formatter(PercentFormatter(xmax=1))
    axes.locator_params(nbins=5)
    axes.xaxis.set_inverted(METRICS[metric].leak < 0)
    axes.spines[["top", "right"]].set_visible(False)
    plot.draw_without_rendering()
    _annotate_points(axes, points)
    return plot


def encode_png(plot: Plot) -> bytes:
    """Return a plot as the bytes of a PNG file."""
    buffer = io.BytesIO()
    plot.savefig(buffer, format="png", dpi=150, bbox_inches="tight")
    return buffer.getvalue()


def _annotate_points(axes: Axes, points: list[_Point]) -> None:
    """Put each point's number at the nearest free position, with a leader line."""
    centers = [
        axes.transData.transform(point.position) * _POINTS_PER_INCH / axes.figure.dpi for point in points
    ]
    angles = np.radians(np.arange(45, 405, 30))
    ring = _LABEL_SPACING * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    offsets = np.concatenate([1.05 * radius * ring for radius in range(1, len(points) + 2)])
    occupied = list(centers)
    for center, point in zip(centers, points, strict=True):
        positions = center + offsets
        clearances = np.linalg.norm(positions[:, None] - np.array(occupied), axis=2).min(axis=1)
        offset = offsets[np.argmax(clearances >= _LABEL_SPACING)]  # the first with enough clearance
        occupied.append(center + offset)
        axes.annotate(
            str(point.number),
            xy=point.position,
            xytext=tuple(offset),
            textcoords="offset points",
            arrowprops={"arrowstyle": "-", "color": point.color, "linewidth": 0.5, "shrinkA": 0},
            color=point.color,
            ha="center",
            va="center",
            size=9,
        )


def _get_error_bars(estimate: Figure) -> np.ndarray:
    return np.abs([[estimate.value - estimate.low], [estimate.high - estimate.value]])
