"""The values worth trying for parameters that are left to `auto`.

Each parameter is doubled, and the kernel traced again. What changes says what it is: a number of threads or stages, a
side of a GEMM or of another tile, or something else. It also says how the tiles grow, so what cannot fit is dropped
without being traced.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ... import ir
from ...hardware.gemm import GemmFamily
from ...hardware.target import Target
from ...ir import ops
from ..compiling.variants import Request
from ..estimating.formulas import formula, value_of
from ..jit.kernel import JITKernel
from ..launch.blame import at_caller
from .workshop import request_of

AUTO = "auto"
_POWERS = tuple(1 << power for power in range(15))
_STAGES = (1, 2, 3, 4, 6, 8)
_WARP_GROUPS = (0.25, 0.5, 1, 2, 4, 8)
_WARP_GROUPS_OF_A_GEMM = (1, 2, 3, 4)
_SIDES, _DEPTHS = (16, 32, 64, 96, 128, 192, 256), (32, 64, 128, 256)
#: A GEMM with a shorter side wastes the tensor cores, which pays only until there are so many blocks for each SM.
_FULL_SIDE, _PLENTY = 64, 8
_OTHERS = (1, 2, 4, 8, 16, 32)
#: A parameter with no default is first traced at the value for a word in its name, or else at each of the others.
_FIRST_VALUES = {"stage": 2, "thread": 128, "warp": 4, "split": 2, "enable": True, "use_": True}
_GUESSES = (64, 128, 32, 16, 2, 1)
_ANY_SIZE = 4099  #: Stands for a run-time size.
#: The accumulators of a thread, in registers: fewer leave its tensor cores idle, and more must spill.
_FEWEST_ACCUMULATORS, _MOST_ACCUMULATORS = 8, 208
_MOST_CONFIGS = 20_000

#: The sizes in a program, by their kind and their place in it.
_Sizes = dict[tuple[Any, ...], float]


@dataclass(frozen=True)
class TileSpace:
    values: dict[str, list[Any]]  #: For each name.
    configs: list[dict[str, Any]]  #: Those that may fit, the nearest to the defaults first.


def tile_space(
    build: Callable[[dict[str, Any]], JITKernel], names: Sequence[str], defaults: Mapping[str, Any], is_checked: bool
) -> TileSpace:
    """Tiles that leave a ragged edge need not be right, so the odd ones are offered only if the result `is_checked`."""

    def trace(config: Mapping[str, Any]) -> Request:
        return request_of(functools.partial(build, dict(config)))

    first, request = _first(trace, names, defaults)
    sizes, form, target = _sizes_in(request.func), _form(request.func), request.target
    values, powers = dict[str, list[Any]](), {}

    def probe(name: str, value: int) -> _Sizes | None:
        with contextlib.suppress(Exception):
            func = trace({**first, name: value}).func
            return _sizes_in(func) if _form(func) == form else {("form",): 0}
        return None

    for name, value in first.items():
        if isinstance(value, bool):
            values[name] = [False, True]
            continue
        factor, other = next(((by, found) for by in (2, 0.5) if (found := probe(name, int(value * by)))), (2, sizes))
        if ("form",) in other:
            raise at_caller(f"{name} sets the shape of a tensor, so it cannot be left to auto", f"give {name} a value")
        changed = {
            key: other[key] / size for key, size in sizes.items() if size and other.get(key, size) not in (size, 0)
        }
        powers[name] = {key: round(math.log(ratio, factor)) for key, ratio in changed.items()}
        offered = _offered(value, powers[name], sizes, target)
        values[name] = _covering(value, offered, powers[name], sizes, functools.partial(probe, name), is_checked)
    if (count := math.prod(map(len, values.values()))) > _MOST_CONFIGS:
        raise at_caller(f"auto would have {count:,} combinations to choose from", f"give {names[-1]} a value")

    splitting = (own for own in powers.values() if any(key[0] == "blocks" for key in own))
    sides = {key for own in splitting for key in own if key[0] == "gemm"}

    def grown(config: Mapping[str, Any]) -> _Sizes:
        found = {
            key: size
            for key, size in sizes.items()
            if key[0] in ("staged", "held", "summed", "blocks", "threads", "gemm")
        }
        for name, own in powers.items():
            for key in own.keys() & found.keys():
                found[key] *= (config[name] / first[name]) ** own[key]
        return found

    every = [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]
    faults = [_fault(grown(config), sides, target) if target.is_gpu else 0 for config in every]
    least = min(faults)
    configs = [config for config, fault in zip(every, faults, strict=True) if fault == least]
    configs.sort(key=lambda config: math.dist(coordinates(config), coordinates(first)))
    return TileSpace(values, configs)


def coordinates(config: Mapping[str, Any]) -> list[float]:
    """Where a configuration lies among the others: a doubling is one step."""
    return [float(value) if isinstance(value, bool) else math.log2(value) for value in config.values()]


def first_values(names: Sequence[str], defaults: Mapping[str, Any], guess: int = _GUESSES[0]) -> dict[str, Any]:
    """Those to trace a kernel with before anything is known of it."""
    values = {name: next((value for word, value in _FIRST_VALUES.items() if word in name), guess) for name in names}
    for name in names:
        if isinstance(default := defaults.get(name), int):
            values[name] = default if default > 0 or isinstance(default, bool) else 2
        elif default is not None:
            raise at_caller(
                f"auto chooses whole numbers and switches, but {name} is {default!r:.40}", "list its values"
            )
    return values


def _first(trace: Callable[..., Request], names: Sequence[str], defaults: Mapping[str, Any]) -> tuple[Any, Request]:
    errors = []
    for config in [first_values(names, defaults, guess) for guess in _GUESSES]:
        try:
            return config, trace(config)
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _form(func: ir.PrimFunc) -> str:
    return repr([[ir.show(size) for size in ir.shape_of(each)] for each in func.params if ir.is_buffer(each)])


def _sizes_in(func: ir.PrimFunc) -> _Sizes:
    return {
        (kind, number, *place): size
        for number, kernel in enumerate(ir.kernels(func))
        for kind, *place, size in _measures(kernel)
    }


def _measures(kernel: ir.Kernel) -> Iterator[tuple[Any, ...]]:
    def count(extent: Any) -> tuple[str, int]:
        known = ir.as_int(extent)
        guess = value_of(formula(extent), defaultdict(lambda: _ANY_SIZE), 1) if known is None else known
        return "run-time count" if known is None else "count", guess

    yield "threads", kernel.threads
    yield "blocks", math.prod(ir.as_int(size) or 0 for size in kernel.grid)
    loops, gemms = ir.find(kernel.body, ir.For), ir.calls(kernel.body, ops.GEMM)
    extents = [*kernel.grid, *(loop.extent for loop in loops if loop.kind != ir.ForKind.PARALLEL)]
    for number, (kind, size) in enumerate(map(count, extents)):
        yield kind, number, size
    for number, loop in enumerate(loops):
        if nest := ir.ParallelLoop.of(loop):
            yield "side", number, count(loop.extent)[1]
            yield "held", "loop", number, math.prod(count(each)[1] for each in nest.extents) / kernel.threads
        elif stages := ir.attrs(loop).stages:
            yield "stages", number, stages
            copies = (ir.args(call) for call in ir.calls(loop.body, ops.COPY))
            tiles = dict.fromkeys(to.source for source, to in copies if ir.scope_of(source.source) == "global")
            for place, tile in enumerate(each for each in tiles if ir.scope_of(each) == "shared"):
                yield "staged", number, place, ir.bytes_of(tile) * stages
    for number, gemm in enumerate(gemms):
        a, _, c = ir.args(gemm)[:3]
        yield from (("gemm", number, axis, ir.as_int(ir.extents(c)[axis]) or 0) for axis in (-2, -1))
        yield "depth", number, ir.as_int(ir.extents(a)[-2 if ir.attrs(gemm).transpose_a else -1]) or 0
    sums = {ir.args(gemm)[2].source for gemm in gemms}
    for number, buffer in enumerate(stmt.buffer for stmt in ir.find(kernel.body, ir.AllocBuffer)):
        yield "tile", number, ir.bytes_of(buffer)
        if ir.scope_of(buffer) == "fragment":
            yield "summed" if buffer in sums else "held", number, ir.bytes_of(buffer) / 4 / kernel.threads


def _offered(value: int, powers: Mapping[Any, int], sizes: _Sizes, target: Target) -> list[int]:
    """A parameter need not be the size itself: it may count warps, say, where the size is that of the threads."""
    has_gemms = any(key[0] == "gemm" for key in sizes)
    threads = [groups * target.warp_group for groups in (_WARP_GROUPS_OF_A_GEMM if has_gemms else _WARP_GROUPS)]
    usual = {"threads": [each for each in threads if each <= target.most_threads], "stages": _STAGES}
    for kind, wanted in {**usual, "gemm": _SIDES, "depth": _DEPTHS}.items():
        for key in (key for key, power in powers.items() if key[0] == kind and power == 1):
            scaled = (each * value / sizes[key] for each in wanted)
            return sorted({value, *(int(each) for each in scaled if each == int(each))})
    is_side = any(key[0] in ("side", "tile") and power > 0 for key, power in powers.items())
    return sorted({value, *(_POWERS if is_side else _OTHERS)})


def _covering(
    value: int,
    offered: list[int],
    powers: Mapping[Any, int],
    sizes: _Sizes,
    probe: Callable[[int], _Sizes | None],
    is_checked: bool,
) -> list[int]:
    """Without the values that overshoot the problem, or that would leave a part of it out."""
    least, finest = next(((each, found) for each in (1, min(offered)) if (found := probe(each))), (value, sizes))
    counts = [key for key in sizes if key[0].endswith("count") and finest.get(key, 0) > sizes[key]]
    counts = counts or [key for key in sizes if key[0].endswith("count") and powers.get(key, 0) < 0]
    if not counts or any(key[0] in ("threads", "stages") for key in powers):
        return offered
    key = max(counts, key=lambda each: (each[0] == "count", finest[each]))
    whole, is_known = finest[key] * least, key[0] == "count"
    wanted = max(whole, _FULL_SIDE * any(each[0] == "gemm" for each in powers))
    enough = min((each for each in offered if each >= wanted and is_known), default=math.inf)

    def is_safe(each: int) -> bool:
        if value % each == 0 or (is_known and whole % each == 0):
            return True
        return (is_checked or each in _POWERS) and (probe(each) or {}).get(key, 0) * each >= whole

    return [each for each in offered if each <= enough and is_safe(each)] or [value]


def _fault(sizes: _Sizes, sides: Collection[Any], target: Target) -> int:
    """2 if it cannot fit, 1 if it must spill or leave warps idle, and else 0. The `sides` divide the grid."""
    staged = defaultdict[Any, float](float)
    for key, size in sizes.items():
        staged[key[1:3]] += size * (key[0] == "staged")
    if max(staged.values(), default=0) > target.shared_bytes:
        return 2
    summed, held, blocks = ([sizes[key] for key in sizes if key[0] == kind] for kind in ("summed", "held", "blocks"))
    if summed:
        is_short = any(size < _FULL_SIDE for key, size in sizes.items() if key in sides)
        is_wasteful = is_short and max(blocks) > _PLENTY * target.multiprocessors
        is_wasteful |= not all(_divides(sizes, key, target) for key in sizes if key[0] == "gemm" and key[-1] == -2)
        return int(is_wasteful or not _FEWEST_ACCUMULATORS <= max(summed) <= _MOST_ACCUMULATORS)
    return int(not 1 <= max(held, default=1) <= target.most_registers)


def _divides(sizes: _Sizes, key: tuple[Any, ...], target: Target) -> bool:
    """Whether the warps can share a GEMM evenly, with the card's best instructions if it has the rows for them."""
    rows, columns, warps = sizes[key], sizes[*key[:-1], -1], int(sizes["threads", key[1]]) // target.warp_size
    for family in target.families_of(GemmFamily):
        unit_rows, unit_columns, _ = family.instructions[0].shape
        unit_rows, teams = unit_rows * family.warps, warps // family.warps
        if rows >= unit_rows and teams:
            splits = ((down, teams // down) for down in range(1, teams + 1) if teams % down == 0)
            return any(rows % (unit_rows * down) == columns % (unit_columns * across) == 0 for down, across in splits)
    return True
