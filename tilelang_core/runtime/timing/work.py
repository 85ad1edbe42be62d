"""Counts the arithmetic and the memory traffic of a traced program, so that a time can become a rate."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ... import ir
from ...ir import dtypes, ops
from ..compiling.compiled import CompiledKernel
from .work_points import Jump, Points
from .work_steering import Steering, flops_in, has_work, is_flop
from .work_traffic import Bounds, Rows, Tally, total

_GEMMS, _ARITHMETIC = "gemms", "arithmetic"
_DOUBT = 0.02  # A count is given if its bounds are this close.


@dataclass(frozen=True)
class Work:
    """What one call does. A count is None if it depends on values that could not be followed."""

    #: Of the GEMMs if there are any, else of all float arithmetic.
    flops: int | None
    #: The least that must cross the memory bus: no element counts more than once for reading and once for writing.
    bytes: int | None
    #: The dtypes that GEMMs multiply.
    operands: frozenset[str]
    #: The dtypes of the results of what `flops` counts.
    sums: frozenset[str]


class _Counter:
    def __init__(self, steering: Steering) -> None:
        self.steering, self.tally = steering, Tally()
        self.thread: ir.Var | None = None

    def block(self, body: Any, points: Points, threads: int) -> None:
        """`threads` is how many threads run a scalar statement here."""
        points = points.but()
        for stmt in ir.statements(body):
            self.statement(stmt, points, threads)
            jump = points.follow(stmt)
            if ir.has_jump(stmt):
                points = points.but(least=0) if jump is None else points.scaled(jump == Jump.NONE)
                points = _chosen(points, self.steering.ends_by_data(stmt))

    def statement(self, stmt: ir.Stmt, points: Points, threads: int) -> None:
        if ir.kind_of(stmt) is ir.Kind.DECLARATION or not has_work(stmt):
            return
        runs = points.scaled(1 if ir.is_collective(stmt) else threads)
        for expr in ir.own_exprs(stmt):
            self.expression(expr, runs)
        if type(stmt) is ir.Store:
            self.access(stmt.buffer, "w", list(stmt.indices), None, runs)
        if not ir.blocks_of(stmt):
            return
        points = _chosen(points, self.steering.controls(stmt))
        if kernel := ir.Kernel.of(stmt):
            self.thread = kernel.thread
            inside = points.nest([*kernel.blocks, kernel.thread], [*kernel.grid, kernel.threads])
            self.block(kernel.body, inside.scaled(1 / kernel.threads), kernel.threads)
        elif group := ir.ThreadGroup.of(stmt):
            if (thread := points.values.get(self.thread)) is not None:
                is_member = (thread >= group.first) & (thread < group.first + group.count)
                members = float((points.weight * is_member).sum())
                points = points.scaled(is_member * (members and points.weight.sum() / members))
            self.block(group.body, points, group.count)
        elif loop := ir.ParallelLoop.of(stmt):
            inside = _chosen(points, self.steering.is_data(list(loop.extents))).nest(loop.indices, loop.extents)
            inside.forget(stmt)
            self.block(loop.body, inside, 1)
        elif type(stmt) is ir.For:
            self.block(stmt.body, points.serial(stmt), threads)
        elif type(stmt) is ir.IfThenElse:
            self.branch(stmt.condition, (stmt.then_case, stmt.else_case), points, threads=threads)
        else:
            inside = points.but(least=0, most=np.inf) if type(stmt) is ir.While else points.but()
            inside.forget(stmt)
            self.block(stmt.body, inside, threads)

    def branch(self, condition: Any, arms: Sequence[Any], points: Points, threads: int | None = None) -> None:
        """The arms are statements if `threads` is given, and else values."""
        count: Callable[..., None] = functools.partial(self.block, threads=threads) if threads else self.expression
        if (taken := points.evaluate(condition)) is not None:
            count(arms[0], points.scaled(taken))
            count(arms[1], points.scaled(~taken))
            return
        outer, tallies = self.tally, [Tally(), Tally()]
        for self.tally, arm in zip(tallies, arms, strict=True):
            count(arm, points)
        self.tally = outer
        outer.add_either(*tallies)

    def expression(self, expr: Any, points: Points) -> None:
        pending, flops = [expr], 0
        while pending:
            node = pending.pop()
            if self.steering.chooses(node):
                condition, *arms = ir.args(node)
                pending.append(condition)
                self.branch(condition, arms, _chosen(points, True))
                continue
            pending += _operands(node)
            flops += is_flop(node)
            if type(node) is ir.Load:
                self.access(node.source, "r", list(node.indices), None, points)
            elif type(node) is ir.Call:
                self.regions(node, points)
        self.tally.add(_ARITHMETIC, total(points.scaled(flops)))

    def regions(self, call: ir.Call, points: Points) -> None:
        op, operands = ir.op_of(call), ir.args(call)
        for position, operand in enumerate(operands):
            if op and type(operand) is ir.Region:
                for effect in op.effect(position):
                    self.access(operand.source, effect, ir.starts(operand), ir.extents(operand), points)
        if op in ops.TILE_GEMMS:
            a, _, c = operands[:3]
            depth = ir.extents(a)[-2 if ir.attrs(call).transpose_a else -1]
            self.tally.add(_GEMMS, total(points, [4 if ir.any_attr(call, "pair") else 2, *ir.extents(c), depth]))
        elif op in (ops.REDUCE, ops.SCAN) and dtypes.is_float(ir.dtype_of(operands[0])):
            self.tally.add(_ARITHMETIC, total(points, ir.extents(operands[0])))

    def access(self, buffer: ir.Buffer, effect: str, starts: list[Any], extents: Any, points: Points) -> None:
        if ir.scope_of(buffer) != "global":
            return
        extents = extents or [1] * len(starts)
        is_gather = self.steering.is_data(starts)
        if (is_gather or points.is_chosen) and self.steering.axes[buffer]:
            if self.steered(buffer, effect, starts, extents, points):
                return
            points = points.but(least=0)
        self.tally.add((buffer, effect), total(points, extents))

    def steered(self, buffer: ir.Buffer, effect: str, starts: list[Any], extents: list[Any], points: Points) -> bool:
        """Note which rows an access touches, if that is known."""
        axes, shape = sorted(self.steering.axes[buffer]), ir.shape_of(buffer)
        others = [axis for axis in range(len(shape)) if axis not in axes]
        points = points.nest([None] * len(others), [extents[axis] for axis in others])
        sizes = [points.evaluate(size) for size in shape]
        box = [[points.evaluate(side[axis]) for axis in axes] for side in (starts, extents)]
        if not points.least or any(each is None for each in (*box[0], *box[1])):
            return False
        if any(size is None or np.ndim(size) or not size for size in sizes):
            return False
        rows = Rows([int(sizes[axis]) for axis in axes], math.prod(int(sizes[axis]) for axis in others))
        self.tally.rows.setdefault((buffer, effect), rows).add(points, *box)
        return True


def _chosen(points: Points, by_data: bool) -> Points:
    """With no tensors to read, the data chooses nothing: both ways are counted."""
    return points.but(is_chosen=True) if by_data and points.tensors else points


def _operands(node: Any) -> list[Any]:
    """Here indices count too."""
    if type(node) is ir.Region:
        return [*ir.starts(node), *ir.extents(node)]
    return list(node.indices) if type(node) is ir.Load else ir.operands(node)


def _amounts(func: ir.PrimFunc, steering: Steering, start: Points) -> dict[Hashable, Bounds]:
    """The operations of each kind, and the bytes that are read and written in each tensor."""
    counter = _Counter(steering)
    counter.block(func.body, start, 1)
    amounts = {kind: counter.tally.bounds(kind) for kind in (*counter.tally.kinds, _GEMMS, _ARITHMETIC)}
    for kind in amounts.keys() - {_GEMMS, _ARITHMETIC}:
        size, width = total(start, ir.shape_of(kind[0])).most, dtypes.bits(ir.dtype_of(kind[0])) / 8
        amounts[kind] = Bounds(*(min(each, size) * width for each in amounts[kind]))
    return amounts


def _counts(amounts: Mapping[Hashable, Bounds]) -> tuple[int | None, int | None]:
    def settled(amount: Bounds) -> int | None:
        return round(amount.most) if amount.least >= (1 - _DOUBT) * amount.most else None

    moved = (amount for kind, amount in amounts.items() if kind not in (_GEMMS, _ARITHMETIC))
    flops = amounts[_GEMMS if amounts[_GEMMS].most else _ARITHMETIC]
    return settled(flops), settled(functools.reduce(Bounds.plus, moved, Bounds()))


def _readable(func: ir.PrimFunc, steering: Steering, bound: Mapping[str, Any]) -> dict[ir.Buffer, torch.Tensor]:
    """The tensors that the program leaves as they are, and that have one element for each of its own."""
    written = steering.storage.written(func.body)
    return {
        buffer: tensor
        for buffer in func.params
        if ir.is_buffer(buffer) and buffer not in written and isinstance(tensor := bound.get(buffer.name), torch.Tensor)
        if tensor.ndim == len(ir.shape_of(buffer)) > 0
        if tensor.itemsize * 8 == dtypes.bits(ir.dtype_of(buffer)) or tensor.dtype == torch.bool
    }


def count_work(kernel: CompiledKernel, bound: Mapping[str, Any]) -> Work:
    """The work of a call from `kernel.bind`, counted in the program as it was written.

    Tiles count whole, their padding included. Where the data decides a loop, a branch or an index, the call's tensors
    are read, so they must be as they were before the run.
    """
    return work_of(kernel._func, bound)


def work_of(func: ir.PrimFunc, bound: Mapping[str, Any]) -> Work:
    numbers = {ir.MULTIPROCESSORS: 1, **bound}  # However many share the work, its total is the same.
    names = [name for name in (*func.params, *ir.symbols(func)) if not ir.is_buffer(name)]
    values = {name: numbers[name.name] for name in names if isinstance(numbers.get(name.name), int | float)}
    steering = Steering(func)
    start = Points(steering.variables, {}, values, np.ones(1))
    amounts = _amounts(func, steering, start)
    if any(each.least != each.most for each in amounts.values()) and (tensors := _readable(func, steering, bound)):
        closer = _amounts(func, steering, start.but(tensors=tensors))
        for kind, amount in amounts.items():
            found = closer.get(kind, Bounds())
            amounts[kind] = Bounds(max(amount.least, found.least), min(amount.most, found.most))
    gemms = [ir.args(call) for call in ir.calls(func.body, *ops.TILE_GEMMS)]
    operands = frozenset(ir.dtype_of(operand) for gemm in gemms for operand in gemm[:2])
    folded = (ir.args(call)[0] for call in ir.calls(func.body, ops.REDUCE, ops.SCAN))
    sums = [gemm[2] for gemm in gemms] or [*flops_in(func.body), *folded]
    return Work(*_counts(amounts), operands, frozenset(map(ir.dtype_of, sums)))
