"""Combining values across threads: shuffles within a warp, shared memory between warps."""

from __future__ import annotations

import math

from ... import ir
from ...ir import ops
from ...layout.algebra import REGISTER, REPLICA, THREAD, Digit
from .. import regions
from ..conversions import shuffled_digits
from ..expand_reductions import combine, working_dtype
from .context import Lowering, unrolled
from .loops import Lower


def lower_finalize(stmt: ir.Stmt, lowering: Lowering, facts: ir.Facts) -> ir.Body:
    """Leaves the total in every thread that holds a part. All fold in one order, so their totals are equal."""
    (region, *scratch), options = ir.args(stmt), ir.attrs(stmt)
    partial, dtype = lowering.physical(region.source), ir.dtype_of(region)
    across = options.get("across", ())
    digits = [Digit(REPLICA, 1, size, THREAD, stride) for size, stride in zip(across[::2], across[1::2], strict=True)]
    near, far = shuffled_digits(digits, facts.group, lowering.warp_size)
    registers = lowering.layout(region.source).extent(REGISTER)
    r, register = facts.counter("r", registers)
    own = ir.load(partial, [register.expr()])
    swaps = [ops.SHUFFLE(own, digit.stride, lowering.warp_size, -1, dtype=dtype, mode="xor") for digit in near]
    body: list[ir.Body] = (
        [
            unrolled(
                r, registers, [ir.store(partial, [register.expr()], combine(options, own, other)) for other in swaps]
            )
        ]
        if near
        else []
    )
    if not far:
        return body
    rows, writers = ir.static_shape(scratch[0].source)
    shared, thread = lowering.physical(scratch[0].source), facts.thread

    def slot(number: ir.Index) -> ir.Index:
        """A thread's column of the scratch: its number without the digits that shuffles folded."""
        for digit in sorted(near, key=lambda digit: -digit.stride):
            number = number // (2 * digit.stride) * digit.stride + number % digit.stride
        return number

    (p, piece), (r, row), (w, other) = (
        facts.counter("piece", registers // rows),
        facts.counter("r", rows),
        facts.counter("w", math.prod(digit.size for digit in far)),
    )
    mine, scale, peer = [(piece * rows + row).expr()], 1, slot(thread)
    for digit in far:
        stride = slot(ir.Index.of(digit.stride)).const
        peer, scale = (
            peer + (other // scale % digit.size - thread // digit.stride % digit.size) * stride,
            scale * digit.size,
        )
    leads = ir.eq(sum((thread // digit.stride % 2 * digit.stride for digit in near), ir.Index.of(0)).expr(), 0)
    gathered = combine(options, ir.load(partial, mine), ir.load(shared, [(row * writers + peer).expr()]))
    steps = [
        ir.if_then(ir.lt(0, piece.expr()), lowering.barrier(facts)),
        ir.if_then(leads, unrolled(r, rows, ir.store(shared, [(row * writers + slot(thread)).expr()], ir.load(partial, mine)))),
        lowering.barrier(facts),
        unrolled(r, rows, [
            ir.store(partial, mine, ir.dtypes.identity(options["combiner"], dtype)),
            ir.loop(w, scale, ir.store(partial, mine, gathered), ir.ForKind.UNROLLED if scale <= 32 else ir.ForKind.SERIAL),
        ]),
    ]  # fmt: skip
    return [body, unrolled(p, registers // rows, steps)]


def lower_scan(stmt: ir.Stmt, lowering: Lowering, facts: ir.Facts, lower: Lower) -> ir.Body:
    """A warp takes each line, a warp's width at a time, and carries the total along. Many short lines get a thread each."""
    (source, target), options = ir.args(stmt), ir.attrs(stmt)
    axes, dim = regions.long_axes(source), options["dim"]
    extents, dtype = ir.extents(source), working_dtype(ir.dtype_of(target))
    others = [axis for axis in axes if axis != dim]
    lines, length = ir.Index.of(math.prod(facts.exact(extents[axis]) for axis in others)), extents[dim]
    (first, threads), lanes = facts.group, lowering.warp_size
    if not ir.is_collective(stmt):
        threads = 1
    if first % lanes or threads % lanes or (lines.low * 2 >= threads and dim != axes[-1]):
        lanes = 1
    thread, teams = facts.thread if threads > 1 else ir.Index.of(0), threads // lanes
    turn, piece, line, step = (ir.var(name) for name in ("turn", "piece", "line", "step"))
    lane = (thread % lanes).expr()
    offsets, rest = {dim: ir.sub(ir.sub(length, 1), step) if options.get("reverse") else step}, line
    for axis in reversed(others):
        offsets[axis], rest = (
            (rest if axis == others[0] else ir.floormod(rest, extents[axis])),
            ir.floordiv(rest, extents[axis]),
        )
    at = [offsets[axis] for axis in axes]
    identity = ir.const(ir.dtypes.identity(options["combiner"], dtype), dtype)
    carry, running = (lowering.compilation.scratch(name, [1], dtype, "var") for name in ("carry", "running"))
    total, valid = ir.load(running, [0]), ir.lt(step, length)
    body = [
        ir.bind(step, ir.add(ir.mul(piece, lanes), lane)),
        ir.store(
            running,
            [0],
            ir.if_then_else(valid, ir.cast(ir.load(source.source, regions.element(source, at)), dtype), identity),
        ),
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
    one_line = [
        ir.allocate(carry),
        ir.allocate(running),
        ir.store(carry, [0], identity),
        ir.loop(piece, ir.ceildiv(length, lanes), body),
    ]
    each = [
        ir.bind(line, ir.add(ir.mul(turn, teams), (thread // lanes).expr())),
        ir.if_then(ir.lt(line, lines.expr()), one_line),
    ]
    return lower(ir.loop(turn, ir.ceildiv(lines.expr(), teams), each), facts)
