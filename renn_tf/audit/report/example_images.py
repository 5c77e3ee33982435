"""The report's example images, arranged in titled rows."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from renn_tf.audit.evaluation.statistics import is_leak
from renn_tf.audit.records import Figures, Measurements

EXAMPLE_COUNT = 8
_FIRST_RMSE = "reconstruction_rmse"
_BEST_RMSE = "best_candidate_rmse"


@dataclass
class Examples:
    """The first `EXAMPLE_COUNT` test images in [0, 1], not cherry-picked, and their reconstructions.

    Attributes:
        first: Each attack's first candidates, by attack name.
        best: The best candidates of each attack that has several.
        sweep: The reconstructions by phase error in degrees.
    """

    originals: np.ndarray
    captions: list[str]
    mean_image: np.ndarray
    first: dict[str, np.ndarray] = field(default_factory=dict)
    best: dict[str, np.ndarray] = field(default_factory=dict)
    sweep: dict[int, np.ndarray] = field(default_factory=dict)


class ImageRow(NamedTuple):
    """A row of images, with the mean RMSE of their attack over all test images."""

    title: str
    images: np.ndarray
    rmse: float


def to_rgb(images: np.ndarray) -> np.ndarray:
    """Return three channels in [0, 1]: the first three, or else the first channel repeated."""
    channels = [0, 1, 2] if images.shape[-1] >= 3 else [0, 0, 0]
    return images[..., channels].clip(0, 1)


def get_attack_rows(audit: Measurements, examples: Examples, names: list[str]) -> list[ImageRow]:
    """Return a row of first candidates for each attack in `names`, and of best candidates if any."""
    rows = []
    for name in names:
        result = audit.attacks[name]
        if name in examples.first:
            rows.append(ImageRow(result.title, examples.first[name], result.figures[_FIRST_RMSE].value))
        if name in examples.best:
            title = f"{result.title}, best of {audit.model.d}"
            rows.append(ImageRow(title, examples.best[name], result.figures[_BEST_RMSE].value))
    return rows


def get_main_rows(audit: Measurements, examples: Examples) -> list[ImageRow]:
    """Return the report's main rows. The first is a server's reconstruction, and the last is the baseline."""

    def create_row(estimates: Figures, metric: str, leak_title: str, no_leak_title: str) -> ImageRow | None:
        estimate = estimates[metric]
        reconstructions = examples.first if metric == _FIRST_RMSE else examples.best
        if estimate.attack not in reconstructions:
            return None
        return ImageRow(
            leak_title if is_leak(metric, estimate) else no_leak_title,
            reconstructions[estimate.attack],
            estimate.value,
        )

    rows = []
    if audit.model.sends_shares:
        servers = [view for view in audit.views.values() if view.role == "server"]
        for number, view in enumerate(servers, 1):
            rows.append(
                create_row(
                    view.strongest,
                    _FIRST_RMSE,
                    f"What server {number} reconstructed",
                    f"Server {number}'s best guess",
                )
            )
        combined_estimates = audit.views["together"].strongest
        rows.append(
            create_row(
                combined_estimates,
                _FIRST_RMSE,
                "What both servers reconstructed together",
                "Both servers' best guess",
            )
        )
    else:
        rows.append(
            create_row(
                audit.strongest, _FIRST_RMSE, "What the server reconstructed", "The server's best guess"
            )
        )
    if audit.model.is_rotated:
        d = audit.model.d
        if "packed" in audit.views:
            title = f"When {d} images are sent together"
            rows.append(create_row(audit.views["packed"].strongest, _BEST_RMSE, title, title))
        elif _is_best_candidate_informative(audit):
            title = f"The best of its {d} guesses"
            rows.append(create_row(audit.strongest, _BEST_RMSE, title, title))
        title = "If it stole the device's secret key"
        rows.append(create_row(audit.keyed, _FIRST_RMSE, title, title))
    mean_images = np.broadcast_to(examples.mean_image, examples.originals.shape)
    rows.append(ImageRow("A guess with no information", mean_images, audit.strongest[_FIRST_RMSE].baseline))
    return [row for row in rows if row is not None]


def _is_best_candidate_informative(audit: Measurements) -> bool:
    """Return whether the best candidate is a significant leak, and clearly better than the first.

    Even the best of several uninformed candidates resembles the image, so a low RMSE alone is not enough.
    """
    best = audit.strongest[_BEST_RMSE]
    return is_leak(_BEST_RMSE, best) and best.value < 0.95 * audit.strongest[_FIRST_RMSE].value
