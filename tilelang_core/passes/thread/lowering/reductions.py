"""Combining values across threads: shuffles within a warp, shared memory between warps."""

from __future__ import annotations

import math

from .... import ir
from ....ir import ops
from ....layout.algebra import REPLICA, THREAD, Digit
from ...analysis.lane_exchanges import shuffled_digits
from ...building import regions
from ...building.combiners import combine
from .context import Lowering, unrolled
from .loops import Lower


def lower_finalize(stmt: ir.Stmt, lowering: Lowering, facts: ir.Facts) -> ir.Body:
    """Leaves the total in every thread that holds a part. All fold in one order, so their totals are equal."""
    partial, options = lowering.physical(ir.args(stmt)[0].source), ir.attrs(stmt)
    pairs = zip(options.across[::2], options.across[1::2], strict=True)
    digits = [Digit(REPLICA, 1, size, THREAD, stride) for size, stride in pairs]
    near, far = shuffled_digits(digits, facts.group, lowering.warp_size)
    (registers,) = ir.static_shape(partial)
    r, register = facts.counter("r", registers)
    own, butterfly = ir.load(partial, [register.expr()]), []
    for digit in near:  # Each lane folds in the lane that differs from it in this digit.
        other = ops.SHUFFLE(own, digit.stride, lowering.warp_size, -1, dtype=ir.dtype_of(partial), mode="xor")
        butterfly.append(ir.store(partial, [register.expr()], combine(options, own, other)))
    within_warps = unrolled(r, registers, butterfly) if near else None
    return [within_warps, _between_warps(stmt, near, far, lowering, facts) if far else None]


def _between_warps(stmt: ir.Stmt, near: list[Digit], far: list[Digit], lowering: Lowering, facts: ir.Facts) -> ir.Stmt:
    """Threads publish their parts, as many registers at a time as the scratch has rows, and each folds its peers'."""
    (region, scratch), options, thread = ir.args(stmt), ir.attrs(stmt), facts.thread
    partial, shared = lowering.physical(region.source), lowering.physical(scratch.source)
    (registers,), (rows, writers) = ir.static_shape(partial), ir.static_shape(scratch.source)
    p, piece = facts.counter("piece", registers // rows)
    r, row = facts.counter("r", rows)
    w, other = facts.counter("w", math.prod(digit.size for digit in far))
    mine = [(piece * rows + row).expr()]

    def column(number: ir.Index) -> ir.Index:
        """A thread's column of the scratch: its number without the digits that shuffles folded."""
        for digit in sorted(near, key=lambda digit: -digit.stride):
            number = number // (2 * digit.stride) * digit.stride + number % digit.stride
        return number

    peer, peers = column(thread), 1
    for digit in far:
        distance = other // peers % digit.size - thread // digit.stride % digit.size
        peer += distance * column(ir.Index.of(digit.stride)).const
        peers *= digit.size
    leads = ir.eq(sum((thread // digit.stride % 2 * digit.stride for digit in near), ir.Index.of(0)).expr(), 0)
    publish = ir.store(shared, [(row * writers + column(thread)).expr()], ir.load(partial, mine))
    total = combine(options, ir.load(partial, mine), ir.load(shared, [(row * writers + peer).expr()]))
    gather = [
        ir.store(partial, mine, ir.dtypes.identity(options.combiner, ir.dtype_of(partial))),
        ir.loop(w, peers, ir.store(partial, mine, total), ir.ForKind.UNROLLED if peers <= 32 else ir.ForKind.SERIAL),
    ]
    steps = [
        ir.if_then(ir.lt(0, piece.expr()), lowering.barrier(facts)),
        ir.if_then(leads, unrolled(r, rows, publish)),
        lowering.barrier(facts),
        unrolled(r, rows, gather),
    ]
    return unrolled(p, registers // rows, steps)


def lower_scan(stmt: ir.Stmt, lowering: Lowering, facts: ir.Facts, lower: Lower) -> ir.Body:
    """A warp takes each line, unless there are enough lines side by side to give each thread its own."""
    source, dim = ir.args(stmt)[0], ir.attrs(stmt).dim
    axes, extents = regions.long_axes(source), ir.extents(source)
    lines = ir.Index.of(math.prod(facts.exact(extents[axis]) for axis in axes if axis != dim))
    (first, threads), lanes = facts.group, lowering.warp_size
    if not ir.is_collective(stmt):
        threads = 1
    if first % lanes or threads % lanes or (lines.low * 2 >= threads and dim != axes[-1]):
        lanes = 1
    thread = facts.thread if threads > 1 else ir.Index.of(0)
    turn, line, teams = ir.var("turn"), ir.var("line"), threads // lanes
    body = [
        ir.bind(line, ir.add(ir.mul(turn, teams), (thread // lanes).expr())),
        ir.if_then(ir.lt(line, lines.expr()), _scan_line(stmt, line, (thread % lanes).expr(), lanes, lowering)),
    ]
    return lower(ir.loop(turn, ir.ceildiv(lines.expr(), teams), body), facts)


def _scan_line(stmt: ir.Stmt, line: ir.Var, lane: ir.Expr, lanes: int, lowering: Lowering) -> ir.Body:
    """A team of `lanes` scans a line, one element a lane at a time, and carries the total along."""
    (source, target), options = ir.args(stmt), ir.attrs(stmt)
    length, dtype = ir.extents(source)[options.dim], ir.dtypes.working(ir.dtype_of(target))
    piece, step = ir.var("piece"), ir.var("step")
    along = ir.sub(ir.sub(length, 1), step) if options.reverse else step
    at = _offsets(source, options.dim, line, along)
    identity = ir.const(ir.dtypes.identity(options.combiner, dtype), dtype)
    carry, running = (lowering.compilation.scratch(name, [1], dtype, "var") for name in ("carry", "running"))
    total, valid = ir.load(running, [0]), ir.lt(step, length)
    value = ir.cast(ir.load(source.source, regions.element(source, at)), dtype)
    body = [
        ir.bind(step, ir.add(ir.mul(piece, lanes), lane)),
        ir.store(running, [0], ir.if_then_else(valid, value, identity)),
    ]
    for distance in (2**power for power in range(lanes.bit_length() - 1)):
        earlier = ir.var("earlier", dtype)
        body.append(ir.bind(earlier, ops.SHUFFLE(total, distance, lanes, -1, dtype=dtype, mode="up")))
        body.append(ir.store(running, [0], ir.select(ir.le(distance, lane), combine(options, earlier, total), total)))
    body += [
        ir.store(running, [0], combine(options, ir.load(carry, [0]), total)),
        ir.if_then(valid, ir.store(target.source, regions.element(target, at), total)),
        ir.store(carry, [0], ops.SHUFFLE(total, lanes - 1, lanes, -1, dtype=dtype, mode="idx") if lanes > 1 else total),
    ]
    start = [ir.allocate(carry), ir.allocate(running), ir.store(carry, [0], identity)]
    return [start, ir.loop(piece, ir.ceildiv(length, lanes), body)]


def _offsets(region: ir.Region, dim: int, line: ir.Expr, along: ir.Expr) -> list[ir.Expr]:
    """An offset for each long axis: `along` for `dim`, and for the others the digits of the line's number."""
    axes, extents = regions.long_axes(region), ir.extents(region)
    others, offsets = [axis for axis in axes if axis != dim], {dim: along}
    for axis in reversed(others):
        offsets[axis] = line if axis == others[0] else ir.floormod(line, extents[axis])
        line = ir.floordiv(line, extents[axis])
    return [offsets[axis] for axis in axes]
