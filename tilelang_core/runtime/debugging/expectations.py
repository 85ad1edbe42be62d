"""Compares tiles with what the user's functions say that they should hold."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ... import ir
from ...errors import TileError
from ..checking.composite import ReadOnly
from ..launch.blame import at_caller
from ..launch.tensors import copied, dtype_name
from .outline import WriteSite
from .recording import WatchedCall
from .records import WatchedTile, WatchedTiles, spelled
from .rounding import Roundings, Slack, epsilon, judge

_HALF_STEP = 0.6  # A value may be rounded twice.
_NARROW = (torch.bfloat16, torch.float16)


class Expectation:
    """One function, for the writes of one tile."""

    def __init__(self, call: WatchedCall, name: str, function: Any, sites: list[WriteSite]) -> None:
        self.name, self.function = name, function
        self.whole: torch.Tensor | None = None  #: What it gave for all of a tensor.
        outputs = {param.name for param in call.kernel.params if param.is_output}
        self.arguments = {key: value for key, value in call.bound.items() if key not in outputs}
        indices = list(dict.fromkeys(index for site in sites for index in site.index_names))
        example = f"lambda {', '.join([*self.arguments, *indices])}: ..."
        if not callable(function):
            message = f"the expectation for {name} must be a function, but it is {type(function).__name__}"
            raise at_caller(message, f'write expect={{"{name}": {example}}}')
        parameters = inspect.signature(function).parameters.values()
        self.takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.parameters = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self.required = {each.name for each in self.parameters if each.default is each.empty}
        known = [*self.arguments, *indices, "threads"]
        if unknown := sorted(self.required.difference(known)):
            fix = f"take any of {', '.join(known)}"
            raise at_caller(f"the expectation for {name} takes {unknown[0]}, which is no argument or index there", fix)
        if not any(self.applies(site) for site in sites):
            places = "; ".join(f"line {site.place[1]} has {', '.join(site.index_names)}" for site in sites)
            raise at_caller(
                f"no write of {name} has all the indices that its expectation takes", f"choose one: {places}"
            )

    def applies(self, site: WriteSite) -> bool:
        return self.required <= {*self.arguments, *site.index_names, "threads"}

    def ends_iteration(self, tile: WatchedTile, following: WatchedTile | None) -> bool:
        """Whether it is the last write in an iteration of the innermost loop that the function asks about."""
        if following is None or tile.positions is not None:
            return True
        taken, levels = {each.name for each in self.parameters}, tile._site.levels
        depth = max(
            (at + 1 for at, level in enumerate(levels) if self.takes_all or taken & level.named.keys()), default=0
        )
        here, there = (
            [*zip((level.counter for level in each._site.levels), each._iteration, strict=True)][:depth]
            for each in (tile, following)
        )
        return here != there

    def _call(self, tile: WatchedTile, arguments: Mapping[str, Any]) -> Any:
        known = {**arguments, "threads": tile.threads, **tile.indices}
        given = {each.name: known[each.name] for each in self.parameters if each.name in known}
        ordered = [given.pop(each.name, each.default) for each in self.parameters if each.kind is each.POSITIONAL_ONLY]
        with torch.no_grad():
            return self.function(*ordered, **({**known, **given} if self.takes_all and not ordered else given))

    def _call_safely(self, tile: WatchedTile) -> Any:
        """The arguments may be large, so only a function that would change them gets copies."""
        with contextlib.suppress(ReadOnly.Refused), ReadOnly(self.arguments):
            return self._call(tile, self.arguments)
        taken = self.arguments if self.takes_all else [each.name for each in self.parameters]
        return self._call(tile, copied(self.arguments, taken))

    def value(self, tile: WatchedTile, tensor_shape: tuple[int, ...] | None) -> torch.Tensor | None:
        shape, where = tuple(tile.value.shape), f"the expectation for {self.name} at {spelled(tile.indices)}"
        try:
            result = self._call_safely(tile)
        except Exception as error:
            error.add_note(f"This was {where}.")
            raise
        if result is None:
            return None
        if isinstance(result, bool | int | float | np.generic):
            result = torch.tensor(result, dtype=torch.float64 if isinstance(result, float) else None)
        elif isinstance(result, np.ndarray | list | tuple):
            result = torch.tensor(result)
        if not isinstance(result, torch.Tensor):
            raise at_caller(f"{where} gave {type(result).__name__}", f"give a tensor of shape {shape}, or None")
        if tile.positions and tuple(result.shape) == tensor_shape:
            if not _is_final(tile._site):
                return None
            if self.required <= self.arguments.keys():
                self.whole = result
            for axis, along in enumerate(tile.positions):
                result = result.index_select(axis, along.to(result.device))
        if not result.ndim:
            return result.detach().cpu().expand(shape)
        if [size for size in result.shape if size != 1] != [size for size in shape if size != 1]:
            whole = f" or {tensor_shape}" if tensor_shape else ""
            fix = (
                f"give a tensor of shape {shape}{whole}; pad a tile at an edge with zeros, or give None to leave it out"
            )
            raise at_caller(f"{where} has shape {tuple(result.shape)}, but the tile has {shape}", fix)
        return result.detach().cpu().reshape(shape)


def compare(call: WatchedCall, tiles: WatchedTiles, expectations: Mapping[str, Expectation]) -> None:
    """Judges the writes of a block, which must be those of all its tiles."""
    roundings = Roundings(tiles, call.has_tf32)
    inputs = {value.dtype for value in call.bound.values() if torch.is_tensor(value)}
    for tile, following in _with_next(tiles, lambda tile: tile.name in expectations):
        expectation, site = expectations[tile.name], tile._site
        # A run that was stopped may not have come to the end of the iteration.
        is_open = following is None and (tiles.is_cut or tiles.finding is not None) and not _is_last_in_text(site)
        if is_open or not expectation.applies(site) or not expectation.ends_iteration(tile, following):
            continue
        if tile.positions and following and _same_places(tile, following):
            continue
        whole = call.shape_of(site.buffer) if tile.positions else None
        if (expected := expectation.value(tile, whole)) is not None:
            slack = _with_theirs(roundings.of(tile), tile, expected, inputs)
            # NaN expects nothing of an element that nothing has written.
            compared = tile.defined if tile.positions else tile.defined | ~expected.double().isnan()
            if judge(tile, expected, slack, compared) and tiles.first_wrong is None:
                tiles.first_wrong = tile


def _with_next(tiles: WatchedTiles, is_wanted: Callable[[WatchedTile], bool]) -> list[tuple[WatchedTile, Any]]:
    """Each write, and the next one of the same tile."""
    pairs, later = [], dict[Any, WatchedTile]()
    for tile in filter(is_wanted, reversed(tiles)):
        pairs.append((tile, later.get((tile.name, tile.buffer))))
        later[tile.name, tile.buffer] = tile
    return pairs[::-1]


def _is_last_in_text(site: WriteSite) -> bool:
    """Whether no later statement of its loop writes the tile."""
    later = site.launch.sites[site.launch.sites.index(site) + 1 :]
    loops = {stmt for stmt in site.around if type(stmt) in (ir.For, ir.While)}
    return not any(
        each.buffer == site.buffer and each.view == site.view and loops <= set(each.around) for each in later
    )


def _is_final(site: WriteSite) -> bool:
    """Whether a store can be held to the values that its tensor has at the end."""
    later = (each for launch in site.outline.launches[site.launch.number + 1 :] for each in launch.sites)
    if any(each.buffer == site.buffer for each in later):
        return False
    if any(ir.any_attr(call, "combiner") for call in ir.find(site.stores, ir.Call)):
        message = f"this line updates {site.name} atomically, so no one block gives it its final values"
        raise TileError(message, *site.place, "give an expectation for the tile that the block adds")
    return True


def _same_places(a: WatchedTile, b: WatchedTile) -> bool:
    return all(map(torch.equal, (*(a.positions or ()), a.defined), (*(b.positions or ()), b.defined)))


def _with_theirs(slack: Slack, tile: WatchedTile, expected: torch.Tensor, inputs: set[torch.dtype]) -> Slack:
    """The expectation has roundings too. It may have been computed in an argument's narrow dtype, and then widened."""
    dtype = expected.dtype
    if not expected.is_floating_point() or (dtype == tile.value.dtype and not (slack.relative or slack.step)):
        return slack
    if slack.relative and dtype.itemsize > 2 and not torch.equal(expected, expected.round()):
        dtype = next((each for each in _NARROW if each in inputs and (expected.to(each) == expected).all()), dtype)
    own = epsilon(dtype_name(tile.value.dtype)) if tile.value.is_floating_point() else 0.0
    theirs = torch.finfo(dtype).eps
    if slack.step <= own and not (expected.to(tile.value.dtype).to(expected.dtype) == expected).all():
        slack = slack._replace(step=0.0)
        own *= _HALF_STEP  # Only two values that are both rounded can be a whole step apart.
    return slack | Slack(theirs / 2 if slack.relative and dtype.itemsize > 1 else 0.0, step=max(own, theirs))
