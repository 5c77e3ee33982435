from benchmarks.speed.timing import WARM_UP_CALLS, Quartiles, Schedule, time_interleaved


class FakeClock:
    """A clock that advances only during the calls from `make_call`."""

    def __init__(self):
        self.now, self.calls = 0, []

    def __call__(self):
        return self.now

    def make_call(self, name, durations):
        durations = iter([1000] * WARM_UP_CALLS + durations)

        def call():
            self.calls.append(name)
            self.now += next(durations)

        return call


def test_time_interleaved_alternates_order_after_warm_up():
    clock = FakeClock()
    calls = {"a": clock.make_call("a", [1, 2, 3]), "b": clock.make_call("b", [4, 5, 6])}
    assert time_interleaved(calls, Schedule(rounds=3, sample_seconds=0), clock) == {
        "a": [1, 2, 3],
        "b": [4, 5, 6],
    }
    assert "".join(clock.calls[2 * WARM_UP_CALLS :]) == "abbaab"


def test_time_interleaved_takes_median_of_repeated_calls():
    clock = FakeClock()
    assert time_interleaved(
        {"a": clock.make_call("a", [1, 2, 30])}, Schedule(rounds=1, sample_seconds=10), clock
    ) == {"a": [2]}


def test_quartiles_ignore_outlier():
    assert Quartiles.from_samples([3, 1, 500, 2, 4]) == Quartiles(2, 3, 4)
