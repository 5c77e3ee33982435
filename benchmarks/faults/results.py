"""The benchmark's stored results, and its page."""

import statistics
from pathlib import Path

import msgspec

from benchmarks import pages

FAULTS = {
    "replayed": "An earlier reply is replayed",
    "swapped": "Two replies change places",
    "request_bit": "One bit flips in a request",
    "reply_bit": "One bit flips in a reply",
    "weight_bit": "One bit is flipped in a server's file",
    "other_weights": "A server has other weights of the same shapes",
    "memory_bit": "One bit of a weight flips after it was loaded",
    "fork": "Forked processes share a client",
}


class Outcomes(msgspec.Struct):
    """Call counts by outcome. A prediction is `wrong` if its label differs from the fault-free one."""

    error: int = 0
    right: int = 0
    wrong: int = 0
    hung: int = 0

    @property
    def calls(self) -> int:
        """The total call count."""
        return self.error + self.right + self.wrong + self.hung


class FalseAlarms(msgspec.Struct):
    """The number of images, and of those that raised an error without a fault."""

    pictures: int
    alarms: int


class TimingSample(msgspec.Struct):
    """The wall time per image, and the CPU time of the client and its servers."""

    seconds: float
    processor_seconds: float


class Cost(msgspec.Struct):
    """The bytes per image, and the timing samples."""

    body_bytes: int
    turns: list[TimingSample]


class Results(msgspec.Struct):
    """Each dict is indexed by method. `faults` and `costs` are then indexed by "before" or "now"."""

    hardware: str = ""
    baseline: str = ""
    accuracy: float = 0.0
    faults: dict[str, dict[str, dict[str, Outcomes]]] = {}
    false_alarms: dict[str, FalseAlarms] = {}
    costs: dict[str, dict[str, Cost]] = {}


def read_results(file: Path) -> Results:
    """Return the stored results, or empty ones."""
    return msgspec.json.decode(file.read_bytes(), type=Results) if file.exists() else Results()


def render_page(results: Results) -> str:
    """Return the text of `faults.md`."""
    return pages.render_template(
        "faults.md.j2",
        results=results,
        faults=FAULTS,
        compute_quartiles=_compute_quartiles,
        compute_ratios=_compute_ratios,
    )


def _compute_ratios(costs: dict[str, Cost], field: str) -> list[float]:
    pairs = zip(costs["now"].turns, costs["before"].turns, strict=True)
    return [getattr(now, field) / getattr(before, field) for now, before in pairs]


def _compute_quartiles(samples: list[float]) -> list[float]:
    """Return the lower quartile, the median and the upper quartile."""
    return statistics.quantiles(samples, n=4, method="inclusive")
