"""Interleave timed calls, so that machine load affects all of them equally."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

WARM_UP_CALLS = 2  # the first traces or loads, and the second runs with memory already allocated


@dataclass(frozen=True)
class Schedule:
    """Take `rounds` samples of each call. A sample repeats it for `sample_seconds`, and at least once."""

    rounds: int
    sample_seconds: float


@dataclass(frozen=True)
class Quartiles:
    """The lower quartile, median and upper quartile."""

    low: float
    median: float
    high: float

    @classmethod
    def from_samples(cls, samples: Sequence[float]) -> Quartiles:
        """Return the quartiles of one or more samples."""
        if len(samples) == 1:
            return cls(samples[0], samples[0], samples[0])
        return cls(*statistics.quantiles(samples, n=4, method="inclusive"))


def time_interleaved(
    calls: Mapping[str, Callable[[], object]],
    schedule: Schedule,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, list[float]]:
    """Return the median seconds of each call in each round.

    The order is reversed after each round, so that drift does not bias the comparison.
    """
    for call in calls.values():
        for _ in range(WARM_UP_CALLS):
            call()
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = list(calls)
    gc.disable()  # otherwise garbage from tracing would be collected during a sample
    try:
        for _ in range(schedule.rounds):
            for name in order:
                samples[name].append(_take_sample(calls[name], schedule.sample_seconds, clock))
            order.reverse()
    finally:
        gc.enable()
    return samples


def _take_sample(call: Callable[[], object], seconds: float, clock: Callable[[], float]) -> float:
    durations: list[float] = []
    start = clock()
    now = start
    while not durations or now - start < seconds:
        call_start = now
        call()
        now = clock()
        durations.append(now - call_start)
    return statistics.median(durations)
