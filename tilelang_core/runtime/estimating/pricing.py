"""What one statement costs a warp: its arithmetic, its products, and its accesses of memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ... import ir
from ...hardware.gemm import GemmFamily
from ...hardware.target import Target
from ...ir import Effect, dtypes, ops
from . import patterns
from .arithmetic import instructions, is_slow
from .formulas import formula, names_in, value_of
from .patterns import BANK_BYTES, BURST, SECTOR
from .scopes import Surroundings
from .steps import Cost, LinePart, TensorUse, Vector

_WARPS_SAMPLED = 8
#: So many of L2's slices update a sector at once, and so many neighbouring lines lie in the same one.
_SLICES, _LINES_TOGETHER = 96, 4
#: Most of an index becomes an instruction's constant offset, or is shared with its neighbours.
_SHARE_OF_INDICES = 0.25


def is_product(node: Any) -> bool:
    op = ir.op_of(node)
    return op is not None and op.kind is ir.Kind.THREAD and len(ir.any_attr(node, "shape") or ()) == 3


def regions(call: Any, scope: str) -> list[ir.Region]:
    return [each for each in ir.args(call) if type(each) is ir.Region and ir.scope_of(each.source) == scope]


def bytes_in(region: ir.Region) -> float:
    return math.prod(ir.as_int(each) or 1 for each in ir.extents(region)) * dtypes.bits(ir.dtype_of(region)) / 8


def receivers(call: Any) -> int:
    """The blocks in which a bulk load lands."""
    op = ir.op_of(call)
    assert op is not None
    mask = ir.args(call)[op.operands.index("blocks")] if "blocks" in op.operands else 0
    return 2 if (known := ir.as_int(mask)) is None else max(1, known.bit_count())


class Bill:
    """The parts of one statement. `maps` has the call that made each tensor map."""

    def __init__(self, stmt: ir.Stmt, here: Surroundings, target: Target, maps: Mapping[int, Any], late: bool) -> None:
        self._here, self._target, self._maps = here, target, maps
        is_repeated = any(not loop.is_folded for loop in here.loops)
        self._new = functools.partial(
            LinePart, ir.location(stmt.span), here.warps, is_epilogue=late, is_repeated=is_repeated
        )
        self.parts = [self._new(np.zeros(len(Cost)))]
        self._cost = self.parts[0].cost
        self.landing = 0.0  #: The bytes that a bulk copy brings.
        if type(stmt) is ir.Store:
            self._count(stmt.value, stmt)
            self._access(stmt.buffer, list(stmt.indices), None, True, None)
        else:
            for expr in ir.own_exprs(stmt):
                self._count(expr, stmt)

    # Arithmetic

    def _count(self, node: Any, parent: Any, share: float = 1) -> frozenset[int]:
        """Gives the variables that a value changes with. One that a loop does not change is computed outside it."""
        kind, loops = type(node), self._here.loops
        if kind in (ir.IntImm, ir.FloatImm) or not isinstance(node, ir.Expr | ir.Region):
            return frozenset()
        if kind is ir.Var:
            return self._here.launch.roots(frozenset([hash(node)]))
        if kind is ir.Load:
            return self._access(node.source, list(node.indices), None, False, None)
        op = ir.op_of(node)
        if op is not None and op.kind is not ir.Kind.PURE:
            self._operation(node, op)
            return frozenset([hash(self._here.launch.kernel.thread), *(loop.index for loop in loops)])
        operands = (each for each in ir.operands(node) if type(each) is not ir.Region)
        names = frozenset[int]().union(*(self._count(each, node, share) for each in operands))
        folded = {loop.index for loop in loops if loop.is_folded}
        serial = [loop for loop in loops if not loop.is_folded]
        is_hoisted = serial and serial[-1].index not in names and not serial[-1].written & names
        if names - folded and not is_hoisted:
            issued, special = instructions(node, parent)
            times = share * self._times(names)
            self._cost[Cost.ISSUED] += issued * times
            self._cost[Cost.SLOW] += issued * times * is_slow(node)
            self._cost[Cost.SPECIAL] += special * times
        return names

    def _times(self, names: frozenset[int]) -> int:
        changing = (each for each in self._here.loops if each.index in names or each.written & names)
        return math.prod(loop.extent for loop in changing if loop.is_folded)

    def _operation(self, call: ir.Call, op: ir.Op) -> None:
        if op.kind is ir.Kind.DECLARATION:
            return
        times = self._here.times
        self._cost[Cost.ISSUED] += times
        self._cost[Cost.SLOW] += times * (op is ops.CONVERT_PAIR)
        if is_product(call):
            self._product(call, op)
        elif ir.does(call, Effect.STARTS_BULK_COPY):
            self._bulk_copy(call, op)
        elif op.kind is ir.Kind.THREAD:
            if ir.does(call, Effect.CROSS_LANE):
                self._cost[[Cost.CHAINED, Cost.PASSES]] += 1, times
            for position, each in enumerate(ir.args(call)):
                if type(each) is ir.Region:
                    self._access(each.source, ir.starts(each), bytes_in(each), "w" in op.effect(position), call)
                else:
                    self._count(each, call)

    def _product(self, call: ir.Call, op: ir.Op) -> None:
        (m, n, k), private = ir.attrs(call).shape, regions(call, "local")
        kept = 0.5 if "metadata:r" in op.operands else 1  # Of a sparse operand.
        families = self._target.families_of(GemmFamily)
        warps = min(next((each.warps for each in families if op in each.spells), 1), int(self._here.warps.sum()) or 1)
        bits = max(8, dtypes.bits(ir.any_attr(call, "a_dtype") or ir.dtype_of(private[0] if private else call.args[0])))
        times = self._here.times / warps
        is_background = ir.does(call, Effect.STARTS_GEMM)
        self._cost[Cost.BACKGROUND if is_background else Cost.PRODUCTS] += 2 * m * n * k * kept * bits / 16 * times
        self._cost[Cost.PRIVATE] += max(map(bytes_in, private), default=0) / 4 * self._here.times
        if is_background:
            rows = n + m * kept * (type(ir.args(call)[0]) is not ir.Region)
            self._cost[Cost.OPERANDS] += rows * k * bits / 8 / BANK_BYTES * times

    # Memory

    def _access(self, buffer: ir.Buffer, indices: list[Any], width: float | None, writes: bool, call: Any) -> Any:
        """Gives the variables that its value changes with."""
        scope, itemsize = ir.scope_of(buffer), dtypes.bits(ir.dtype_of(buffer)) / 8
        width = width or itemsize
        if scope in ir.PRIVATE:
            names = self._here.launch.roots(names_in(indices)) | {hash(buffer)}
            self._cost[Cost.PRIVATE] += (scope == "local") * width / 4 * self._times(names)
            return names
        if scope not in ("shared", "global"):
            return frozenset([hash(buffer)])
        names = frozenset([hash(buffer)]).union(*(self._count(each, None, _SHARE_OF_INDICES) for each in indices))
        index, size = formula(indices[-1] if indices else 0), self._bytes_of(buffer)
        lanes = self._lanes()
        found, is_guess = self._here.in_block(index, lanes.ravel())
        addresses = (found * itemsize).astype(np.int64) % max(1, int(size))
        requests = addresses[:: max(1, len(addresses) // 3)].reshape(-1, lanes.shape[1])
        part = self._new(np.zeros(len(Cost)))
        part.cost[Cost.ISSUED] = call is None
        if scope == "shared":
            self._in_banks(part, requests, math.ceil(width), writes, call)
        else:
            blocks = self._here.in_wave(index)
            self._in_sectors(part, requests, addresses, math.ceil(width), writes, call)
            moved = patterns.distinct(addresses.reshape(1, -1), BURST) * BURST / len(addresses) / len(lanes)
            times = self._here.times if call is not None or writes else self._times(names)
            part.footprint = TensorUse(hash(buffer), size, writes, moved * times, len(np.unique(blocks)) / len(blocks))
            if ir.does(call, Effect.ATOMIC):
                lines = patterns.distinct(addresses.reshape(1, -1), BANK_BYTES)
                lines *= len(np.unique(blocks * itemsize // BANK_BYTES))
                spread = max(1, min(lines, math.ceil(size / BANK_BYTES)) / _LINES_TOGETHER)
                fewest = patterns.distinct(requests, SECTOR) / _SLICES
                updates = self._repeats(requests) * max(fewest, patterns.distinct(requests, BANK_BYTES) / spread)
                part.cost[Cost.UPDATES], part.contention = updates, updates / fewest
        part.cost *= self._here.times if call is not None or writes else self._times(names)
        part.cost[Cost.CHAINED] = scope == "shared" and not writes
        if is_guess:
            part.ways, part.efficiency, part.used = None, None, 1
        self.parts.append(part)
        return names

    def _lanes(self) -> Vector:
        """The threads of some active warps. One that is idle repeats an active one, which costs nothing."""
        is_active = self._here.threads.reshape(-1, self._target.warp_size)
        threads = np.arange(is_active.size).reshape(is_active.shape)
        lanes = np.where(is_active, threads, threads[:, :1] + is_active.argmax(axis=1)[:, None])
        return lanes[is_active.any(axis=1)][:_WARPS_SAMPLED]

    def _bytes_of(self, buffer: ir.Buffer) -> float:
        sizes = (value_of(formula(size), self._here.launch.known, 1 << 40) for size in ir.shape_of(buffer))
        return float(math.prod(sizes) * dtypes.bits(ir.dtype_of(buffer)) / 8)

    def _in_banks(self, part: LinePart, requests: Vector, width: int, writes: bool, call: Any) -> None:
        if ir.op_of(call) in (ops.LDMATRIX, ops.STMATRIX):  # Eight lanes give the rows of each matrix.
            requests = requests[:, : 8 * int(bytes_in(regions(call, "local")[0]) // 4)]
        taken, fewest = patterns.passes(requests, min(1 << (width - 1).bit_length(), 16))
        if ir.does(call, Effect.ATOMIC):
            part.contention = self._repeats(requests)
        part.ways = taken / fewest
        if taken == fewest > 1:  # Neighbouring parts of the warp that want the same words are served together.
            taken = max(taken / 2, patterns.distinct(requests, width) * width / BANK_BYTES)
        part.cost[Cost.PASSES] = taken * part.contention

    def _repeats(self, requests: Vector) -> float:
        lanes = self._here.threads.sum() / np.count_nonzero(self._here.warps)
        return max(1.0, patterns.repeats(requests) - (self._target.warp_size - lanes))

    def _in_sectors(self, part: LinePart, requests: Vector, all_: Vector, width: int, writes: bool, call: Any) -> None:
        sectors = patterns.distinct(requests, SECTOR)
        part.efficiency = min(1.0, math.ceil(patterns.distinct(requests, width) * width / SECTOR) / sectors)
        whole = all_.reshape(1, -1)
        part.used = min(
            1.0, math.ceil(patterns.distinct(whole, width) * width / SECTOR) / patterns.distinct(whole, SECTOR)
        )
        part.cost[Cost.PASSES] = patterns.distinct(requests, BANK_BYTES)
        if writes:
            part.cost[Cost.STORED] = sectors * SECTOR
        elif ir.does(call, Effect.STARTS_COPY):
            part.cost[[Cost.COPIED, Cost.PASSES]] = sectors * SECTOR, 0
        else:  # The first cache serves what the block has just loaded.
            missed = patterns.distinct(whole, SECTOR) * requests.shape[1] / all_.size
            part.cost[[Cost.LOADS, Cost.LOADED]] = min(1, missed / sectors), missed * SECTOR

    def _bulk_copy(self, call: ir.Call, op: ir.Op) -> None:
        operands, is_load = ir.args(call), bool(regions(call, "barrier"))
        made = next((self._maps[hash(each)] for each in operands if hash(each) in self._maps), None)
        if made is not None:
            tensor, box = ir.args(made)[0], ir.attrs(made).box
            place: Sequence[Any] = operands[len(op.operands) - 1 :]
            sizes = (value_of(formula(each), self._here.launch.known, math.inf) for each in ir.args(made)[1:])
            itemsize = dtypes.bits(ir.dtype_of(tensor)) / 8
            whole, inside = math.prod(box) * itemsize, math.prod(map(min, box, sizes)) * itemsize
            row = box[0] * itemsize
        elif found := regions(call, "global"):
            tensor, place, whole, inside = found[0].source, ir.starts(found[0]), bytes_in(found[0]), bytes_in(found[0])
            row = whole
        else:
            return
        blocks = list(zip(*(self._here.in_wave(formula(each)).tolist() for each in place), strict=True))
        part, times = self._new(np.zeros(len(Cost))), self._here.times
        self.landing = whole * receivers(call) * times
        part.cost[[Cost.BOXES, Cost.COPIED if is_load else Cost.STORED]] = times, inside * times
        if is_load:
            part.cost[[Cost.FILLED, Cost.NARROW]] = (
                (whole - inside) * times,
                max(0, BANK_BYTES / row - 1) * inside * times,
            )
        part.cost[Cost.OPERANDS] = self.landing / BANK_BYTES
        distinct = len(set(blocks)) / len(blocks)
        part.footprint = TensorUse(hash(tensor), self._bytes_of(tensor), not is_load, inside * times, distinct)
        self.parts.append(part)
