"""`kernel.profile`: builds, checks and times the stamped kernel, and reads what it counted."""

from __future__ import annotations

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...errors import TileError
from ..checking.calling import written_tensors
from ..checking.reference import check_against
from ..checking.tolerance import Limits
from ..compiling.compiled import CompiledKernel
from ..estimating.results import Estimate
from ..estimating.summary import estimate
from ..launch import tensors
from ..launch.blame import at_caller
from ..timing.timer import Contender, time_in_turns
from . import nsight
from .build import StampedBuild, require_profilable
from .reading import Recording
from .results import HardwareCounters, LaunchProfile, Profile
from .verdicts import judge

_TIMED_SECONDS, _MOST_RUNS = 0.05, 20
_DISTURBED, _MOST_TRIES = 1.1, 8
#: Above this overhead, the kernel is built again without timelines and the stamps of its brief sites.
_LITTLE_OVERHEAD = 1.03
_BRIEF_CYCLES, _BRIEF_SHARE, _MOST_LEFT_OUT = 150, 0.06, 0.2
_LONGEST_SECONDS = 1  # In this, 32 bits of cycles do not wrap on any GPU.


def profile(kernel: CompiledKernel, bound: Mapping[str, Any], ncu: bool) -> Profile:
    require_profilable(kernel)
    call = Rerun(kernel, bound)
    build = StampedBuild(kernel, call.bound)
    build.keep_occupancy()
    guess = None
    with contextlib.suppress(TileError):  # Only some causes need it.
        guess = estimate(build.kernel, call.bound)
    found = measure(build, call, guess)
    if found.overhead > _LITTLE_OVERHEAD:
        build = StampedBuild(kernel, call.bound, brief_sites(found.launches))
        build.keep_occupancy()
        found = min(found, measure(build, call, guess, found.launches), key=lambda each: each.overhead)
    call.restore(everything=True)
    return replace(found, counters=nsight.measure(build.kernel, call.bound)) if ncu else found


def brief_sites(launches: Sequence[LaunchProfile]) -> dict[str, set[int]]:
    """The sites in loops that were found to take little longer than their stamps, and so do better without them."""
    found: dict[str, set[int]] = defaultdict(set)
    for launch in launches:
        visits = defaultdict(list)
        for span in (span for timeline in launch.timelines for lane in timeline.lanes for span in lane.spans):
            visits[span.site].append(span.cycles)
        shares = np.max([cycles / max(cycles.sum(), 1) for cycles in launch.cycles.values()], axis=0)
        spare = _MOST_LEFT_OUT
        for site in sorted(visits, key=lambda site: shares[site]):
            is_brief = launch.sites[site].loops and statistics.fmean(visits[site]) < _BRIEF_CYCLES
            if is_brief and shares[site] <= min(spare, _BRIEF_SHARE):
                found[launch.name].add(site)
                spare -= shares[site]
    return found


def measure(build: StampedBuild, call: Rerun, guess: Estimate | None, traced: Sequence[LaunchProfile] = ()) -> Profile:
    """The sums come from a timed run. A timeline slows its block, so those come from another, or are `traced`."""
    kernel = build.kernel
    device = kernel._dispatcher.device(call.bound).torch_device
    tallies, plain = build.counters(device), kernel.runner(call.bound)

    def start_afresh() -> None:
        call.restore()
        for each in tallies:
            tensors.clear(each)

    def following(blocks: Sequence[Mapping[int, str]]) -> Contender:
        arguments = build.arguments(tallies, [list(each) for each in blocks])
        return Contender(build.runner({**call.bound, **arguments}), start_afresh, is_warm=True)

    stamped = following(nobody := [dict[int, str]() for _ in tallies])
    agrees = call.agree(plain, stamped.run)
    contenders = [Contender(plain, call.restore, is_warm=True), stamped]
    timed = time_in_turns(contenders, device, seconds=_TIMED_SECONDS, most_runs=_MOST_RUNS)
    seconds, slowed = (each.median for each in timed)
    if slowed > _LONGEST_SECONDS:
        message = f"a call of {kernel.name} takes {seconds:.1f} s, and the profiler's clocks last {_LONGEST_SECONDS} s"
        raise at_caller(message, fix="profile a smaller problem")
    run_undisturbed(stamped, slowed, device)
    sums = read(build, tallies, nobody, slowed)
    if not traced:
        followed = [
            Recording(table, tally, {}).worth_following() if len(grids) == 1 else {}
            for table, tally, grids in zip(build.tables, tallies, build.grids, strict=True)
        ]
        run_undisturbed(following(followed), slowed, device)
        traced = read(build, tallies, followed, slowed)
    launches = tuple(replace(each, timelines=other.timelines) for each, other in zip(sums, traced, strict=True))
    spills = {name: each.spill_bytes for name, each in kernel.resources.items()}
    verdict = judge(launches, seconds, kernel.pipelines, spills, guess)
    unasked = HardwareCounters("No stall reasons: they were not asked for.")
    return Profile(verdict.text, verdict.cause, *verdict.place, seconds, slowed / seconds, agrees, launches, unasked)


def run_undisturbed(stamped: Contender, usual_seconds: float, device: Any) -> None:
    """The counters are those of the last run. If another program took the GPU during it, they hold that time too."""
    for _ in range(_MOST_TRIES):
        if time_in_turns([stamped], device, seconds=0, runs=1)[0].samples[-1] <= _DISTURBED * usual_seconds:
            return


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
