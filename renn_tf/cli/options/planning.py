"""The device constraint of the commands that select a cut."""

import math
from typing import Annotated

from typer import BadParameter, Option


def _validate_device_size(megabytes: float | None) -> float | None:
    if megabytes is not None and not 0 < megabytes < math.inf:
        raise BadParameter("It must be a positive number of megabytes.")
    return megabytes


DeviceSize = Annotated[
    float | None,
    Option(metavar="MB", callback=_validate_device_size, help="The maximum size of the device's int8 files."),
]
