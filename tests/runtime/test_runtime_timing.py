"""The timer, on the host's clock."""

import itertools
import time

import pytest

from tilelang_core import Contender, Times, time_in_turns
from tilelang_core.runtime.timing import timer


class Clock:
    """Time passes only inside the functions that it makes."""

    def __init__(self):
        self.now, self.calls = 0.0, []

    def perf_counter(self):
        return self.now

    process_time = staticmethod(time.process_time)

    def taking(self, name, *seconds):
        """A function whose calls take these times, and the last from then on."""
        durations = itertools.chain(seconds, itertools.repeat(seconds[-1]))

        def run():
            self.calls.append(name)
            self.now += next(durations)

        return run


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timer, "time", Clock())
    return timer.time


@pytest.mark.parametrize("first", [(0.1,), (0.6,), (30,), (0.9, 0.9)])
@pytest.mark.parametrize("usual", [1e-5, 0.3])
def test_a_first_call_is_never_timed(clock, first, usual):
    (times,) = time_in_turns([Contender(clock.taking("f", *first, usual))], "cpu")
    assert len(times.samples) > 1 and times.samples == pytest.approx([usual] * len(times.samples))


def test_a_slow_function_is_timed_once_after_its_first_call(clock):
    cold, warm = Contender(clock.taking("cold", 9, 3)), Contender(clock.taking("warm", 2), is_warm=True)
    assert [each.samples for each in time_in_turns([cold, warm], "cpu")] == [[3], [2]]
    assert clock.calls == ["cold", "cold", "warm"]


def test_contenders_take_turns_and_restoring_is_not_timed(clock):
    quick = Contender(clock.taking("quick", 1e-5), restore=clock.taking("restore", 1e-4))
    times = time_in_turns([quick, Contender(clock.taking("slow", 0.02))], "cpu")
    assert [each.median for each in times] == pytest.approx([1e-5, 0.02])
    assert clock.calls.count("restore") == clock.calls.count("quick")
    measured = [name for name in clock.calls if name != "restore"][-sum(len(each.samples) for each in times) :]
    assert [name for name, _ in itertools.groupby(measured)] == ["quick", "slow"] * 5


def test_a_beaten_function_is_given_up(clock):
    (times,) = time_in_turns([Contender(clock.taking("f", 1e-3))], "cpu", give_up_above=1e-4)
    assert times.median == pytest.approx(1e-3) and len(clock.calls) < 10


@pytest.mark.parametrize(
    ("samples", "is_noisy"),
    [
        ([1, 1.1, 1.05, 0.98, 1.2], False),
        ([1] * 19 + [500], False),
        ([1, 3], True),
        ([1, 1, 2, 9, 9], True),
        ([1] + [200] * 19, True),
    ],
)
def test_a_wide_spread_is_noisy(samples, is_noisy):
    assert Times(samples).is_noisy == is_noisy


@pytest.mark.parametrize(("cores_of_others", "preemptions", "is_noisy"), [(1, 2, True), (0, 2, False), (1, 0, False)])
def test_steady_times_are_noisy_if_others_took_the_core(clock, monkeypatch, cores_of_others, preemptions, is_noisy):
    monkeypatch.setattr(timer, "_seconds_of_others", lambda: cores_of_others * clock.now)
    monkeypatch.setattr(timer, "_preemptions", lambda: preemptions * len(clock.calls))
    assert time_in_turns([Contender(clock.taking("f", 8e-3))], "cpu")[0].is_noisy == is_noisy
