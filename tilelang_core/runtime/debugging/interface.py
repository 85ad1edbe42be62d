"""`watch`, `first_wrong_tile` and `block_of`, which `JITKernel` offers."""

from __future__ import annotations

import abc
import itertools
import math
import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ... import ir
from ...errors import CannotCompare, TileError
from ...simulator.watching import Coordinates
from ..checking.coverage import never_written
from ..compiling.compiled import CompiledKernel
from ..launch.blame import at_caller, caller
from ..launch.tensors import copied
from . import choices, expectations, versions
from .locating import writer_of
from .nonfinite import first_nonfinite
from .outline import ON_CHIP, LaunchOutline, WriteSite
from .recording import WatchedCall
from .records import BlockWrite, WatchedTile, WatchedTiles

#: Of the blocks of an edited launch that feed a wrong block, this many are looked into.
_FEEDERS = 4


def watch(call: WatchedCall, tiles: Any, block: Any, launch: Any, expect: Any) -> WatchedTiles:
    launches = choices.launches_of(call.outline, launch)
    sites = choices.sites_of(launches, tiles)
    judge = None if expect is None else _judge(call, launches, expect)
    result = WatchedTiles()
    for each, at in choices.blocks_of(call, list(dict.fromkeys(site.launch for site in sites)), block):
        own = [site for site in sites if site.launch is each]
        part = call.record(each, at, own) if judge is None else judge.judged(each, at, own)
        result += [tile for tile in part if tile._site in own]
        result.first_wrong = result.first_wrong or part.first_wrong
        result.first_nonfinite = result.first_nonfinite or first_nonfinite(part)
        result.finding, result.is_cut = part.finding, part.is_cut
        if part.finding or part.is_cut:
            break
    if result.finding or (result.is_cut and call.work_left is None):
        reason = f"{type(result.finding).__name__}: {result.finding}" if result.finding else "they fill 1 GiB"
        filename, lineno = caller()
        message = f"these are only the first {len(result)} writes, since the block did not end. {reason}"
        warnings.warn_explicit(message, UserWarning, filename or "", lineno or 0)
    return result


def first_wrong_tile(call: WatchedCall, expect: Any, block: Any, launch: Any) -> WatchedTile | None:
    launches = choices.launches_of(call.outline, launch)
    judge = _judge(call, launches, expect)
    launches = [each for each in launches if judge.concerns(each)]
    is_sample = block is None or (isinstance(block, str) and block == "all")
    sample = ((each, at) for each in launches for at in choices.sample(call, each, block is not None))
    for each, at in sample if is_sample else choices.blocks_of(call, launches, block):
        tiles = judge.judged(each, at, [])
        if wrong := tiles.first_wrong:
            wrong.message += f" The block later fails: {tiles.finding.message}." if tiles.finding else ""
            return wrong
        if tiles.finding:
            raise tiles.finding
        if tiles.is_cut:
            limit = "1 GiB of tiles" if call.work_left is None else "work_limit"
            message = (
                f"no tile was wrong in the {len(tiles)} writes of block {at[: len(each.axes)]} before {limit} ended it"
            )
            raise at_caller(message, "use a problem with shorter loops, or a larger work_limit")
    judge.conclude(launches, is_sample)
    return None


def block_of(call: WatchedCall, tensor: Any, index: Any) -> BlockWrite | None:
    sites = (site for launch in call.outline.launches for site in launch.sites if site.scope == "global")
    written = {site.name: site.buffer for site in sites if call.shape_of(site.buffer) is not None}
    if not isinstance(tensor, str) or tensor not in written:
        raise at_caller(f"the kernel stores to no tensor called {tensor!r:.60}", f"choose among {', '.join(written)}")
    shape = call.shape_of(written[tensor]) or ()
    try:
        given = tuple(map(operator.index, index if isinstance(index, tuple | list) else [index]))
    except TypeError:
        given = None
    if given is None or len(given) != len(shape) or not all(-n <= at < n for at, n in zip(given, shape, strict=True)):
        raise at_caller(f"{index!r:.60} is no element of {tensor}", f"pass a tuple of indices within its shape {shape}")
    return writer_of(call, written[tensor], tuple(map(operator.mod, given, shape)))


class _TileJudge(abc.ABC):
    def __init__(self, call: WatchedCall) -> None:
        self.call = call

    def concerns(self, launch: LaunchOutline) -> bool:
        return True

    @abc.abstractmethod
    def judged(self, launch: LaunchOutline, block: Coordinates, also: Sequence[WriteSite]) -> WatchedTiles:
        """All the writes of a block, with their expected values. It also looks through the views among `also`."""

    @abc.abstractmethod
    def conclude(self, launches: list[LaunchOutline], is_sample: bool) -> None:
        """No tile was wrong. Raises if that would mislead."""


def _judge(call: WatchedCall, launches: list[LaunchOutline], expect: Any) -> _TileJudge:
    if isinstance(expect, CompiledKernel):
        return _ByVersion(call, expect)
    if isinstance(expect, Mapping) and expect:
        return _ByFunctions(call, launches, expect)
    names = ", ".join(dict.fromkeys(site.name for launch in launches for site in launch.sites))
    raise at_caller(
        f"expect must be a compiled kernel or a dict of functions, but it is {expect!r:.60}",
        f"pass what a jit function's .compile(...) gives, or a function for any of {names}",
    )


def _whole(launch: LaunchOutline, also: Sequence[WriteSite] = ()) -> list[WriteSite]:
    return [site for site in launch.sites if site.view is None or site in also]


class _ByFunctions(_TileJudge):
    def __init__(self, call: WatchedCall, launches: list[LaunchOutline], expect: Mapping[str, Any]) -> None:
        super().__init__(call)
        self.sites = choices.sites_of(launches, list(expect))
        self.has_met_any = False
        self.expectations = {
            name: expectations.Expectation(call, name, function, [site for site in self.sites if site.name == name])
            for name, function in expect.items()
        }

    def concerns(self, launch: LaunchOutline) -> bool:
        return any(site.launch is launch and self.expectations[site.name].applies(site) for site in self.sites)

    def judged(self, launch: LaunchOutline, block: Coordinates, also: Sequence[WriteSite]) -> WatchedTiles:
        tiles = self.call.record(launch, block, _whole(launch, [*also, *self.sites]))
        expectations.compare(self.call, tiles, self.expectations)
        self.has_met_any |= any(tile.name in self.expectations for tile in tiles)
        return tiles

    def conclude(self, launches: list[LaunchOutline], is_sample: bool) -> None:
        """A function that gives None has left the tile out itself."""
        if not self.has_met_any:
            names = " or ".join(self.expectations)
            message = f"nothing was compared, since no block that was looked at writes {names}"
            raise TileError(message, *self.sites[0].place, "see whether this line is reached, or choose another block")
        for site in {site.name: site for site in self.sites}.values() if is_sample else ():
            if (whole := self.expectations[site.name].whole) is not None and site.name in self.call.bound:
                self._require_stored(site, whole.detach().cpu())

    def _require_stored(self, site: WriteSite, expected: torch.Tensor) -> None:
        """An element that no block stores is in no tile."""
        bound = copied(self.call.bound, (), torch.device("cpu"))
        missed = (never_written(self.call.kernel, bound, [site.name]) or {}).get(site.name)
        if missed is None or missed.shape != expected.shape or not missed.any():
            return
        if site.name in self.expectations[site.name].arguments:
            missed &= bound[site.name].double() != expected.double()
        if (missed := missed & ~expected.double().isnan()).any():
            first = [int(at) for at in torch.unravel_index(missed.flatten().byte().argmax(), missed.shape)]
            message = f"no block stores {int(missed.sum())} elements of {site.name}, such as {site.name}{first}"
            raise TileError(message, *site.place, "see whether the grid and the loops cover the tensor")


class _ByVersion(_TileJudge):
    def __init__(self, call: WatchedCall, kernel: CompiledKernel) -> None:
        super().__init__(call)
        try:
            self.earlier = WatchedCall(kernel, call.args, call.work_left)
        except TileError as error:
            raise _cannot(f"the earlier one does not run on these arguments: {error.message}") from None
        counts = [len(each.outline.launches) for each in (call, self.earlier)]
        if counts[0] != counts[1]:
            raise _cannot(f"this one has {counts[0]} launches, and the earlier one {counts[1]}")

    def _before(self, launch: LaunchOutline) -> LaunchOutline:
        before = self.earlier.outline.launches[launch.number]
        ours, theirs = (
            {site.name: ir.static_shape(site.buffer) for site in each.sites if site.scope in ON_CHIP}
            for each in (launch, before)
        )
        for name in (name for name in ours if theirs.get(name, ours[name]) != ours[name]):
            raise _cannot(f"their tile sizes differ: {name} has the shape {ours[name]}, and had {theirs[name]}")
        return before

    def judged(self, launch: LaunchOutline, block: Coordinates, also: Sequence[WriteSite]) -> WatchedTiles:
        call, earlier, before = self.call, self.earlier, self._before(launch)
        tiles, sites = call.record(launch, block, _whole(launch, also)), versions.paired_sites(launch, before)

        def compared(other: Coordinates) -> versions.VersionComparison:
            old = earlier.record(before, other, _whole(before))
            return versions.VersionComparison(tiles, old, sites, [call.has_tf32, earlier.has_tf32])

        options = [compared(block)] if choices.block_in(earlier, before, block) else []
        if not options or (options[0].is_whole and not options[0].stores_same_elements):
            # The blocks may be numbered in another way.
            if (other := self._same_work(tiles, before)) not in (None, block):
                options += [each for each in [compared(other)] if each.stores_same_elements]
            grids = call.grid(launch), earlier.grid(before)
            if grids[0] != grids[1] and not any(each.stores_same_elements for each in options):
                raise _cannot(f"their blocks do other work: the grid is {grids[0]}, and was {grids[1]}")

        def lateness(option: versions.VersionComparison) -> float:
            return tiles.index(wrong) if (wrong := option.first_wrong()) else math.inf

        best = max(options, key=lateness) if len(options) > 1 else options[0]
        tiles.first_wrong = best.first_wrong()
        if tiles.first_wrong is not None:
            tiles.first_wrong = self._upstream(tiles.first_wrong, launch, block)
        elif best.old.finding and not tiles.finding:
            raise _cannot(f"the earlier one fails: {best.old.finding.message}")
        else:
            tiles.is_cut |= best.old.is_cut
        return tiles

    def _same_work(self, tiles: WatchedTiles, before: LaunchOutline) -> Coordinates | None:
        """The earlier version's block that stored the first element that this one does."""
        for key, stored in versions.stored_by(tiles).items():
            for site in before.sites:
                if site.key == key and self.earlier.shape_of(site.buffer) is not None:
                    found = writer_of(self.earlier, site.buffer, tuple(stored.places[0].tolist()), [before])
                    return choices.block_in(self.earlier, before, found.block) if found else None
        return None

    def _upstream(self, wrong: WatchedTile, launch: LaunchOutline, block: Coordinates) -> WatchedTile:
        """A write that only reads what an edited launch wrote leads into that launch."""
        launches = self.call.outline.launches[: launch.number]
        if not any(site.buffer in wrong._site.reads for each in launches for site in each.sites):
            return wrong
        for each, blocks in zip(launches, self.call.footprints.needed(launch, [block]), strict=False):
            if versions.is_edited(each, self.earlier.outline.launches[each.number]):
                feeders = list(choices.sample(self.call, each, False) if blocks is None else blocks)
                for at in dict.fromkeys(itertools.chain(feeders[: _FEEDERS - 1], feeders[-1:])):
                    if cause := self.judged(each, at, []).first_wrong:
                        return cause
        return wrong

    def conclude(self, launches: list[LaunchOutline], is_sample: bool) -> None:
        for launch in launches if is_sample else ():
            grids = self.call.grid(launch), self.earlier.grid(self._before(launch))
            if math.prod(grids[0]) != math.prod(grids[1]):
                raise _cannot(f"their blocks agree as far as they go, but the grid is {grids[0]}, and was {grids[1]}")


def _cannot(reason: str) -> CannotCompare:
    fix = "compare versions with the same arguments, tile sizes and grid, or pass functions as expect"
    return CannotCompare(f"the two kernels cannot be compared tile by tile, since {reason}", *caller(), fix)
