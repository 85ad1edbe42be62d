"""`block_M=auto`: gives such pairs the values that the kernel itself suggests."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from tilelang_core import JITKernel, TileError, autotuner

from ..errors import without_our_caller
from ..options.pairs import Picks
from .bench import KernelBench

_FIRST_TRIED = 8


def settle_pairs(bench: KernelBench, target: str | None) -> list[dict[Picks, list[float]]]:
    """For each problem, the combinations that may fit and where they lie. It is empty if no pair says `auto`."""
    pairs, declared = bench.pairs, bench.subject.declared
    positions = pairs.left_to_auto(declared)
    if not positions:
        return []
    names = [list(pairs)[position].names[0] for position in positions]

    def build(listed: Picks, chosen: Mapping[str, Any]) -> JITKernel:
        for position, name in zip(positions, names, strict=True):
            pairs.settle(position, [chosen[name]])
        return bench.compile(listed, target)

    is_checked = pairs.settings.options.ref is not None
    try:
        spaces = {
            listed: autotuner.tile_space(functools.partial(build, listed), names, declared, is_checked)
            for listed in pairs.combinations()
        }
    except TileError as error:
        raise without_our_caller(error) from None
    values = {name: sorted({each[name] for space in spaces.values() for each in space.configs}) for name in names}
    for position, name in zip(positions, names, strict=True):
        pairs.settle(position, values[name])
    problems: dict[str, dict[Picks, list[float]]] = {}
    for listed, space in spaces.items():
        points = {}
        for chosen in space.configs:
            picks = dict(enumerate(listed))
            picks.update({at: values[name].index(chosen[name]) for at, name in zip(positions, names, strict=True)})
            points[tuple(picks.values())] = [*autotuner.coordinates(chosen), *listed]
        problems.setdefault(_problem(bench, points, target), {}).update(points)
    return list(problems.values())


def _problem(bench: KernelBench, combinations: Iterable[Picks], target: str | None) -> str:
    """That of the first which compiles. The search reports why others do not."""
    for picks in itertools.islice(combinations, _FIRST_TRIED):
        with contextlib.suppress(Exception):
            return bench.problem_of(picks, bench.compile(picks, target))
    return ""
