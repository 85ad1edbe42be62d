"""`kernel.profile`: builds, checks and times the stamped kernel, and reads what it counted."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...errors import TileError
from ..checking.calling import written_tensors
from ..checking.reference import check_against
from ..checking.tolerance import Limits
from ..compiling.compiled import CompiledKernel
from ..estimating.results import LineEstimate
from ..estimating.summary import estimate
from ..launch import tensors
from ..timing.timer import Contender, time_in_turns
from . import nsight
from .build import StampedBuild, require_profilable
from .reading import Recording
from .results import HardwareCounters, LaunchProfile, Profile
from .verdicts import judge

_TIMED_SECONDS, _MOST_RUNS = 0.05, 20


def profile(kernel: CompiledKernel, bound: Mapping[str, Any], ncu: bool) -> Profile:
    require_profilable(kernel)
    call = Rerun(kernel, bound)
    build = StampedBuild(kernel, call.bound)
    build.keep_occupancy()
    facts: Sequence[LineEstimate] = ()
    with contextlib.suppress(TileError):  # Only some causes need them.
        facts = estimate(build.kernel, call.bound).lines
    found = measure(build, call, facts)
    call.restore(everything=True)
    return replace(found, counters=nsight.measure(build.kernel, call.bound)) if ncu else found


def measure(build: StampedBuild, call: Rerun, facts: Sequence[LineEstimate]) -> Profile:
    """A first run checks the result and finds the blocks that are worth following."""
    kernel = build.kernel
    device = kernel._dispatcher.device(call.bound).torch_device
    tallies, plain = build.counters(device), kernel.runner(call.bound)
    agrees = call.agree(plain, build.runner({**call.bound, **build.arguments(tallies, [[]] * len(tallies))}))
    followed = [
        Recording(table, tally, {}).worth_following() if len(grids) == 1 else {}
        for table, tally, grids in zip(build.tables, tallies, build.grids, strict=True)
    ]
    stamped = build.runner({**call.bound, **build.arguments(tallies, [list(each) for each in followed])})

    def start_afresh() -> None:
        call.restore()
        for each in tallies:
            each.zero_()

    # The counters are those of the last timed run, so they were made with L2 flushed, as the time was.
    contenders = [Contender(plain, call.restore, is_warm=True), Contender(stamped, start_afresh, is_warm=True)]
    timed = time_in_turns(contenders, device, seconds=_TIMED_SECONDS, most_runs=_MOST_RUNS)
    seconds, slowed = (each.median for each in timed)
    launches = read(build, tallies, followed, slowed)
    verdict = judge(
        launches, kernel.pipelines, {name: each.spill_bytes for name, each in kernel.resources.items()}, facts
    )
    unasked = HardwareCounters("No stall reasons: they were not asked for.")
    return Profile(verdict.text, verdict.cause, *verdict.place, seconds, slowed / seconds, agrees, launches, unasked)


def read(
    build: StampedBuild, tallies: Sequence[torch.Tensor], followed: Sequence[Mapping[int, str]], seconds: float
) -> tuple[LaunchProfile, ...]:
    """The kernels that were launched."""
    places, count = build.kernel._signature.places, build.kernel._multiprocessors()
    return tuple(
        Recording(table, tally, blocks).profile(launch.symbol, places[launch.place], count, seconds)
        for launch, table, tally, blocks, size in zip(
            build.launches, build.tables, tallies, followed, build.blocks, strict=True
        )
        if size and table.sites
    )


class Rerun:
    """A call that can be made again and again, on copies of what it writes."""

    def __init__(self, kernel: CompiledKernel, given: Mapping[str, Any]) -> None:
        self.kernel, self.given, self.written = kernel, given, written_tensors(kernel, given)
        self.bound = tensors.copied(given, [each.name for each in self.written])
        for each in self.written:
            if each.is_output:
                tensors.clear(given[each.name])

    def restore(self, everything: bool = False) -> None:
        for each in self.written:
            if everything or (each.read and not each.is_output) or tensors.is_shared(each.name, self.bound):
                tensors.assign(self.bound[each.name], self.given[each.name])

    def agree(self, plain: Callable[[], Any], stamped: Callable[[], Any]) -> bool | None:
        expected = self._results(plain)
        if self._is_close(self._results(stamped), expected):
            return True
        return False if self._is_close(self._results(plain), expected) else None

    def _results(self, run: Callable[[], Any]) -> dict[str, torch.Tensor]:
        self.restore(everything=True)
        run()
        return {each.name: self.bound[each.name].clone() for each in self.written}

    def _is_close(self, results: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]) -> bool:
        if all(torch.equal(tensors.as_bits(results[name]), tensors.as_bits(expected[name])) for name in results):
            return True
        return all(each.passed for each in check_against(self.kernel, self.given, results, expected, Limits()))
