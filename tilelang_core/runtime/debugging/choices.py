"""Reads the tiles, launches and blocks that a user asks for, and says what would do if they are not there."""

from __future__ import annotations

import difflib
import itertools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from ...simulator.watching import Coordinates
from ..launch.blame import at_caller
from .outline import ON_CHIP, LaunchOutline, Outline, WriteSite
from .recording import WatchedCall

#: Without a choice, a grid of up to this many blocks is compared whole.
_FEW_BLOCKS = 8


def launches_of(outline: Outline, launch: Any) -> list[LaunchOutline]:
    if launch is None:
        return outline.launches
    count = len(outline.launches)
    if type(launch) is not int or not -count <= launch < count:
        raise at_caller(f"there is no launch {launch!r}", f"choose one of {', '.join(map(str, range(count)))}")
    return [outline.launches[launch]]


def sites_of(launches: list[LaunchOutline], tiles: Any) -> list[WriteSite]:
    sites = [site for launch in launches for site in launch.sites]
    if isinstance(tiles, str) and (tiles != "all" or any(site.name == tiles for site in sites)):
        tiles = [name.strip() for name in tiles.split(",")]
    if tiles is None or isinstance(tiles, str):
        whole = [site for site in sites if site.view is None]
        return ([site for site in whole if site.scope in ON_CHIP] if tiles is None else []) or whole
    known = list(dict.fromkeys(site.name for site in sites))
    wanted = list(tiles) if isinstance(tiles, Iterable) else [tiles]
    for name in wanted:
        if not isinstance(name, str) or name not in known:
            near = difflib.get_close_matches(str(name), known, 1)
            where = f"launch {launches[0].number}" if len(launches) == 1 and launches[0].has_others else "the kernel"
            message = f"{where} writes no tile called {name!r:.60}" + (f"; did you mean {near[0]}?" if near else "")
            raise at_caller(message, f"choose among {', '.join(known)}" if known else None)
    return [site for site in sites if site.name in wanted]


def block_in(call: WatchedCall, launch: LaunchOutline, block: Any) -> Coordinates | None:
    """None if it is not in that launch's grid."""
    grid = call.footprints.grids[launch.number]
    try:
        if isinstance(block, Mapping):
            if not block.keys() <= set(launch.axes):
                return None
            given = [operator.index(block.get(name, 0)) for name in launch.axes]
        elif isinstance(block, tuple | list):
            given = list(map(operator.index, block))
        else:
            row, x = divmod(operator.index(block), max(grid[0], 1))
            given = [x, *divmod(row, max(grid[1], 1))[::-1]]
    except TypeError:
        return None
    x, y, z = [*given, 0, 0, 0][:3]
    return (
        (x, y, z) if len(given) <= 3 and all(0 <= at < size for at, size in zip((x, y, z), grid, strict=True)) else None
    )


def blocks_of(call: WatchedCall, launches: list[LaunchOutline], block: Any) -> list[tuple[LaunchOutline, Coordinates]]:
    """One block of each launch that has it."""
    found = [(launch, at) for launch in launches if (at := block_in(call, launch, block))]
    if launches and not found:
        grids = " or ".join(dict.fromkeys(str(call.grid(launch)) for launch in launches))
        fix = "; or ".join(dict.fromkeys(_ways_to_name(call, launch) for launch in launches))
        raise at_caller(f"block {block!r:.60} is not in the grid {grids}", fix)
    return found


def _ways_to_name(call: WatchedCall, launch: LaunchOutline) -> str:
    grid = call.grid(launch)
    if not all(grid):
        return "pass arguments for which there are blocks"
    ranges = ", ".join(f"{name} from 0 to {size - 1}" for name, size in zip(launch.axes, grid, strict=True))
    return f"pass a number from 0 to {math.prod(grid) - 1}, or a tuple or dict with {ranges}"


def sample(call: WatchedCall, launch: LaunchOutline, is_whole: bool) -> Iterable[Coordinates]:
    """A small grid whole; else its first block, its middle one, the last along each axis, and the last."""
    grid = call.footprints.grids[launch.number]
    if is_whole or math.prod(grid) <= _FEW_BLOCKS:
        return ((x, y, z) for z, y, x in itertools.product(*map(range, grid[::-1])))
    x, y, z = (size - 1 for size in grid)
    return dict.fromkeys([(0, 0, 0), (x // 2, y // 2, z // 2), (x, 0, 0), (0, y, 0), (0, 0, z), (x, y, z)])
