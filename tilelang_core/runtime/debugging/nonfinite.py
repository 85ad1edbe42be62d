"""Finds where NaNs and infinities come from."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from ... import ir
from ...ir import dtypes, ops
from .outline import WriteSite
from .records import WatchedTile
from .rounding import POWERS

#: These make infinities of finite values.
_UNBOUNDED = [*POWERS, *(ops.MATH[name] for name in ("divide", "rsqrt", "log", "log2", "log10", "log1p"))]


def first_nonfinite(tiles: Sequence[WatchedTile]) -> WatchedTile | None:
    """An infinity is meant if it comes from a constant or an argument, as a mask's does.

    It may be meant, too, if it comes from a tile that was not watched.
    """
    watched = {tile._site.buffer for tile in tiles}
    infinities: dict[WatchedTile, set[float]] = {}
    held: dict[str, set[float]] = {}
    has_nans: set[WatchedTile] = set()
    for tile in tiles:
        if overflow := tile._overflow:
            limit = dtypes.limits(overflow.dtype)[overflow.value > 0]
            message = (
                f"{overflow.value:.6g} is cast to {overflow.dtype} at line {overflow.lineno}, which ends at {limit:g}."
            )
            return _marked(tile, "overflow", message)
        values = tile.value.float() if tile.value.itemsize == 1 else tile.value
        kept = held.pop(tile.buffer, set())  # Elements that the statement does not write stay as they were.
        if not tile.value.is_floating_point() or not (odd := ~values.isfinite() & tile.defined).any():
            continue
        constants, is_unbounded, loads = _sources(tile._site)
        inputs = tile._inputs.values()
        if (nans := odd & values.isnan()).any():
            if not any(map(math.isnan, constants)) and has_nans.isdisjoint(inputs):
                return _marked(tile, "nan", _counted(tile, nans, "NaN"))
            has_nans.add(tile)
        meant = set(constants).union(*(infinities.get(each, ()) for each in inputs), kept)
        infinities[tile] = held[tile.buffer] = set(values[odd & ~nans].unique().tolist())
        if any(ir.scope_of(each) != "global" for each in tile._site.reads - watched):
            meant |= {-math.inf} if is_unbounded else infinities[tile]
        for infinity in sorted(infinities[tile] - meant):
            if is_unbounded or not (meant or (loads and (infinity < 0 or ir.op_of(tile._site.stmts[-1]) is ops.COPY))):
                return _marked(tile, "infinity", _counted(tile, odd & (values == infinity), str(infinity)))
    return None


@functools.lru_cache(1024)
def _sources(site: WriteSite) -> tuple[list[float], bool, bool]:
    """The statement's constants that are not finite, whether it can make infinities, and whether it loads floats."""
    constants = [node.value for node in ir.find(site.parts, ir.FloatImm) if not math.isfinite(node.value)]
    divides = any(type(node.b) is not ir.FloatImm for node in ir.find(site.parts, ir.Div))
    loads = any(ir.scope_of(each) == "global" and dtypes.is_float(ir.dtype_of(each)) for each in site.reads)
    return constants, divides or bool(ir.calls(site.parts, *_UNBOUNDED)), loads


def _counted(tile: WatchedTile, mask: torch.Tensor, what: str) -> str:
    count, first = int(mask.sum()), tile.element(tuple(mask.nonzero()[0].tolist()))
    return f"{first} is {what}" + (f", as are {count - 1} more of its {mask.numel()} elements." if count > 1 else ".")


def _marked(tile: WatchedTile, problem: str, message: str) -> WatchedTile:
    """What a comparison said of the write follows."""
    tile.problem, tile.message = problem, f"{message} {tile.message}".strip()
    return tile
