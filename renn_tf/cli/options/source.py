"""The options of the commands that take a SOURCE."""

import math
import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from renn_tf._utils.source_detection import PRETRAINED_SOURCE_TYPES
from renn_tf.errors import RennError

PANEL = "Pretrained network"

Source = Annotated[str, Argument(metavar="SOURCE", help=f"The network: {PRETRAINED_SOURCE_TYPES}.")]
ImageSize = Annotated[
    str | None, Option(metavar="N|HxW|HxWxC", help="The image size, such as 64, 96x64 or 64x64x1.")
]
EncoderUntil = Annotated[
    str | None,
    Option(
        metavar="LAYER",
        help="The device's last layer before the request; see `renn cuts`.",
        rich_help_panel=PANEL,
    ),
]
ProcessorUntil = Annotated[
    str | None, Option(metavar="LAYER", help="The server's last layer.", rich_help_panel=PANEL)
]
Weights = Annotated[
    str | None,
    Option(
        metavar="imagenet|none|FILE",
        help="The weights for a keras.applications name. Default: imagenet.",
        rich_help_panel=PANEL,
    ),
]
PixelRange = Annotated[
    str | None,
    Option(
        metavar="LOW,HIGH",
        help="The input range that a model file expects. Default: 0,255.",
        rich_help_panel=PANEL,
    ),
]


def parse_image_size(text: str | None) -> tuple[int, ...] | None:
    """Parse --image-size into (height, width[, channels])."""
    if text is None:
        return None
    if not re.fullmatch(r"\d+([x×,]\d+){0,2}", text.lower().replace(" ", "")):
        raise RennError(f"--image-size must be N (64), HxW (96x64) or HxWxC (64x64x1). Received: {text!r}")
    dimensions = tuple(int(dimension) for dimension in re.findall(r"\d+", text))
    return (dimensions[0], dimensions[0]) if len(dimensions) == 1 else dimensions


def parse_pixel_range(text: str | None) -> tuple[float, float] | None:
    """Parse --pixel-range into (low, high)."""
    if text is None:
        return None
    try:
        low, high = (float(bound) for bound in text.split(","))
        is_valid = -math.inf < low < high < math.inf
    except ValueError:
        is_valid = False
    if not is_valid:
        raise RennError(f"--pixel-range must be LOW,HIGH, such as 0,1 or -1,1. Received: {text!r}")
    return low, high


def check_model_file_exists(source: str) -> None:
    """Raise `RennError` if `source` is the path of a model file that does not exist."""
    path = Path(source)
    if path.suffix in (".keras", ".h5") and "://" not in source and not path.exists():
        raise RennError(f"There is no model file {source!r}.")


def check_run_finished(source: str) -> None:
    """Raise `RennError` if `source` is a run directory without a final model."""
    directory = Path(source)
    has_result = (directory / "model.keras").is_file() or (directory / "manifest.json").is_file()
    if (directory / "settings.json").is_file() and not has_result:
        raise RennError(
            f"The run in {source!r} has not finished, so it has no model.keras. "
            "Repeat its `renn train` command to resume from the last epoch."
        )


def make_already_split_error(source: str) -> RennError:
    """Return the error for a split model where an unsplit network is required."""
    return RennError(f"{source!r} is already split. Pass the Keras model that it was converted from.")
