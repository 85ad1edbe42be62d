"""How far a tile may be from its exact value, from the roundings on the way to it.

The check of an output asks what went into a buffer at any time. Here the order of the writes is known, so a tile is
allowed only the roundings that came before it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import ml_dtypes
import torch

from ... import ir
from ...ir import dtypes, ops
from ..checking.scales import Scales
from .outline import WriteSite
from .records import WatchedTile

#: Relative errors: of one step that computes in this type, and the least that is allowed for once anything has.
_STEP = {"float64": 2.0**-48, "float32": 2.0**-20}
_LEAST = {"float64": 5e-13, "float32": 1e-5}
_TF32 = 2.0**-10
_MOST, _COARSEST = 0.125, 2.0**-8
#: An exponential turns an absolute error into a relative one. It is taken to magnify a rounding at most this many
#: times, unless the result is still slight.
_STEEPEST, _SLIGHT = 8, 1e-3
#: The share of the values that may lie so near a tie that they round either way.
_TIES = 0.02
POWERS = [ops.MATH[name] for name in ("exp", "exp2", "exp10", "expm1", "pow", "sinh", "cosh")]
_TO_WHOLE = [ops.MATH[name] for name in ("floor", "ceil", "trunc", "rint", "round")]
_EXACT = [ops.MATH[name] for name in ("abs", "neg", "copysign", "max_nan", "min_nan")]
_INEXACT = [op for op in (*ops.MATH.values(), ops.IEEE) if op not in _EXACT]


class Slack(NamedTuple):
    relative: float = 0.0  #: The error before the result is rounded to the tile's dtype.
    size: float = 0.0  #: Of the terms of a sum, whose errors stay where they cancel.
    step: float = 0.0  #: The spacing of the tile's dtype, if the statement rounds to it.
    is_whole: bool = False  #: It is rounded to whole numbers.

    def __or__(self, other: Slack) -> Slack:
        return Slack._make(map(max, self, other))


class Arithmetic(NamedTuple):
    """What a statement does to the values that it is given."""

    inner: float
    step: float
    is_whole: bool
    exponents: set[ir.Buffer]  #: The tiles of which it takes powers.
    cancelling: set[ir.Buffer]  #: Those that it sums or subtracts last.
    terms: int

    @property
    def only_moves(self) -> bool:
        return not (self.inner or self.is_whole)


def epsilon(dtype: str) -> float:
    return float(ml_dtypes.finfo(dtypes.to_numpy(dtype)).eps) if dtypes.is_float(dtype) else 0.0


def _rounds(source: str, dtype: str) -> bool:
    return dtypes.is_float(dtype) and source != dtype and dtypes.bits(source) >= dtypes.bits(dtype)


@functools.lru_cache(1024)
def arithmetic_of(site: WriteSite, has_tf32: bool) -> Arithmetic:
    dtype, parts = ir.dtype_of(site.buffer), site.parts
    results = {store.value for store in site.stores if type(store) is ir.Store}
    errors, rounds, terms, is_whole = [0.0], False, 0, bool(ir.calls(parts, *_TO_WHOLE))

    def round_to(kind: str, is_last: bool) -> None:
        nonlocal rounds
        rounds |= is_last
        errors.append(_STEP.get(kind) or (_STEP["float32"] if is_last else epsilon(kind)))

    for node in (*ir.find(parts, (ir.Add, ir.Sub, ir.Mul, ir.Div, ir.Mod)), *ir.calls(parts, *_INEXACT)):
        if dtypes.is_float(ir.dtype_of(node)):
            round_to(ir.dtype_of(node), node in results)
    casts = [(ir.dtype_of(each.value), ir.dtype_of(each), each in results) for each in ir.find(parts, ir.Cast)]
    for access in ir.accesses(parts):
        if not access.writes or access.call is None:
            continue
        kind, is_last = ir.dtype_of(access.buffer), site.outline.storage.of(access.buffer) == site.buffer
        source = ir.args(access.call)[0]
        if access.op in ops.TILE_GEMMS or ir.any_attr(access.call, "combiner") == "sum":
            if dtypes.is_float(kind):
                round_to(kind, is_last)
            if access.op in ops.TILE_GEMMS and has_tf32 and ir.dtype_of(source) == "float32":
                errors.append(_TF32)
            if access.op is ops.REDUCE:
                terms = ir.as_int(ir.extents(source)[ir.attrs(access.call).dim]) or 1
        else:
            casts.append((ir.dtype_of(source), kind, is_last))
    for source, kind, is_last in casts:
        is_whole |= dtypes.is_float(source) and dtypes.is_integer(kind)
        if _rounds(source, kind):
            rounds |= is_last
            errors.append(0.0 if is_last else epsilon(kind))
    tops = [each.value if type(each) is ir.Cast else each for each in results]
    differences = [each for each in tops if type(each) is ir.Sub]
    operands = [each for top in differences for each in ir.operands(top) if type(each) is ir.Load]
    cancelling = site.reads if terms else site.outline.storage.read(operands)
    powers = ir.calls(parts, *POWERS)
    exponents = site.outline.storage.read(site.outline.with_definitions(powers))
    # What a statement rounds in a narrow type, it may round before it takes a power.
    inner = max(errors) * (_STEEPEST if powers and max(errors) > _STEP["float32"] else 1)
    return Arithmetic(inner, epsilon(dtype) * rounds, is_whole, exponents, cancelling, terms or 1)


def _typical(tile: WatchedTile) -> float:
    sizes = tile.value.flatten()[:: tile.value.numel() // 512 | 1].double().abs()
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    return float(sizes.median()) if len(sizes) else 0.0


class Roundings:
    """Follows the errors through the writes of a block, which must be those of all its tiles.

    The writes that are `agreed` on have their own rounding, but no error from before it.
    """

    def __init__(self, tiles: Iterable[WatchedTile], has_tf32: bool, agreed: Container[WatchedTile] = ()) -> None:
        self._has_tf32 = has_tf32
        self._slack: dict[WatchedTile, Slack] = {}
        self._coarsest: dict[WatchedTile, float] = {}
        self._typical = functools.cache(_typical)
        for tile in tiles:
            inputs, does = list(tile._inputs.values()), arithmetic_of(tile._site, has_tf32)
            slack = self.after(tile, inputs)
            self._slack[tile] = Slack(step=slack.step) if tile in agreed else slack
            steps = [self._slack[each].step / 2 for each in inputs if not does.only_moves]
            own = does.inner, _from_earlier_launches(tile._site, has_tf32)
            self._coarsest[tile] = max([*own, *steps, *(self._coarsest[each] for each in inputs)])

    def of(self, tile: WatchedTile) -> Slack:
        return self._slack[tile]

    def usual(self, tile: WatchedTile) -> Slack:
        """That of the coarsest rounding on the way, had nothing magnified it."""
        return self.of(tile)._replace(relative=min(self._coarsest[tile], _COARSEST), size=0.0)

    def _error(self, tile: WatchedTile) -> float:
        """As an operand, relative to its values."""
        slack = self._slack[tile]
        error = math.hypot(slack.relative, slack.step / 2)
        if slack.relative and slack.size and (typical := self._typical(tile)):
            error = max(error, min(error * slack.size / typical, max(2 * self._coarsest[tile], _SLIGHT)))
        return max(error, 1 / max(self._typical(tile), 1)) if slack.is_whole and slack.relative else error

    def after(self, tile: WatchedTile, inputs: list[WatchedTile]) -> Slack:
        """From its statement and from these of its operands, the others being exact."""
        does = arithmetic_of(tile._site, self._has_tf32)
        earlier = _from_earlier_launches(tile._site, self._has_tf32)
        if does.only_moves:
            slack = functools.reduce(operator.or_, (self._slack[each] for each in inputs), Slack(earlier))
            return slack | Slack(step=does.step)
        inherited = [earlier, *map(self._error, inputs)]
        for each in tile._inputs.values():
            if each._site.buffer in does.exponents:
                error = max(self._error(each) if each in inputs else 0.0, _STEP["float32"])
                most = self._coarsest[each] + self._slack[each].step / 2
                inherited.append(min(error * self._typical(each), max(most * _STEEPEST, _SLIGHT)))
        sizes = (self._typical(each) for each in tile._inputs.values() if each._site.buffer in does.cancelling)
        size = max(sizes, default=0.0) * math.sqrt(does.terms)
        error = min(math.hypot(max(inherited), does.inner), _MOST)
        return Slack(error, size, epsilon(ir.dtype_of(tile._site.buffer)) if error else does.step, does.is_whole)


@functools.lru_cache(1024)
def _from_earlier_launches(site: WriteSite, has_tf32: bool) -> float:
    """A tensor that another launch wrote may have had any rounding of the launches so far."""
    sites = [each for launch in site.outline.launches[: site.launch.number] for each in launch.sites]
    if not any(each.buffer in site.reads and dtypes.is_float(ir.dtype_of(each.buffer)) for each in sites):
        return 0.0
    return max(max(does.inner, does.step / 2) for does in (arithmetic_of(each, has_tf32) for each in sites))


def _least(slack: Slack, *tensors: torch.Tensor) -> float:
    is_double = all(each.dtype == torch.float64 for each in tensors)
    return max(slack.relative, _LEAST["float64" if is_double else "float32"]) if slack.relative else 0.0


def beyond(actual: torch.Tensor, expected: torch.Tensor, slack: Slack) -> torch.Tensor:
    """The elements that rounding does not explain. Equal infinities are right, and so is NaN in both."""
    if not (slack.relative or actual.is_floating_point() or expected.is_floating_point()):
        return actual.long() != expected.long()
    relative, ours, theirs = _least(slack, actual, expected), actual.double(), expected.double()
    error = (ours - theirs).abs().nan_to_num(math.inf, math.inf)
    error.masked_fill_((ours == theirs) | (ours.isnan() & theirs.isnan()), 0)
    floats = [torch.finfo(each.dtype) for each in (actual, expected) if each.is_floating_point() and slack.step]
    allowed = theirs.abs().nan_to_num(0, 0) * max(2 * relative, slack.step + relative)
    allowed += max((info.smallest_normal * info.eps for info in floats), default=0.0)
    wrong = error > allowed
    if relative and wrong.any():
        rows = theirs.reshape(-1, theirs.shape[-1] if theirs.ndim else 1)
        scale = Scales(rows, bool(slack.size)).of(slice(None), slice(None)).expand(rows.shape).reshape(theirs.shape)
        allowed += 4 * relative * scale.clamp(min=slack.size)
        wrong = error > allowed
    if slack.is_whole and relative and int(wrong.sum()) <= 1 + wrong.numel() * (_TIES + float(allowed.mean())):
        return error > allowed + 1
    return wrong


def strays(actual: torch.Tensor, expected: torch.Tensor, slack: Slack, ties: float = 0.0) -> bool:
    """Whether the mean error is beyond rounding. The last rounding does not change that mean, however coarse it is."""
    ours, theirs = actual.double(), expected.double()
    error, sizes = (each[ours.isfinite() & theirs.isfinite()] for each in ((ours - theirs).abs(), theirs.abs()))
    if not error.any():
        return False
    size, relative = float(sizes.mean()), _least(slack, actual, expected)
    flip = 1.0 if slack.is_whole else slack.step * size
    return float(error.mean()) > relative * max(size, slack.size) + flip * (ties + 4 / len(error))


def judge(tile: WatchedTile, expected: torch.Tensor, slack: Slack, compared: Any = True) -> bool:
    """Gives a write its expected value and its wrong elements, among those `compared`. Says whether there are any."""
    tile.expected = expected
    tile.wrong = (beyond(tile.value, expected, slack) | ~tile.defined) & compared
    if is_wrong := bool(tile.wrong.any()):
        complain(tile)
    return is_wrong


def complain(tile: WatchedTile) -> None:
    assert tile.wrong is not None and tile.expected is not None
    error = (tile.value.double() - tile.expected.double()).abs().nan_to_num(math.inf).masked_fill(~tile.wrong, -1)
    worst = tuple(map(int, torch.unravel_index(error.argmax(), error.shape))) if error.ndim else ()
    actual, expected = (_number(each[worst]) for each in (tile.value, tile.expected))
    count, unwritten = int(tile.wrong.sum()), int((tile.wrong & ~tile.defined).sum())
    total = int((tile.defined | tile.wrong).sum()) if tile.positions else tile.value.numel()
    tile.problem = "differs"
    tile.message = f"{count} of {total} elements {'differs' if count == 1 else 'differ'}"
    if unwritten:
        tile.message += f", and {unwritten} of them were never written or come from elements that were not"
    if tile.defined[worst]:
        tile.message += f". The worst is {tile.element(worst)}: {actual}, where {expected} is expected."
    else:
        tile.message += f". One is {tile.element(worst)}, where {expected} is expected."


def _number(value: torch.Tensor) -> str:
    return f"{float(value):.6g}" if value.is_floating_point() else str(value.item())
