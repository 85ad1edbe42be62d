"""Counts the arithmetic and the memory traffic of a traced program, so that a time can become a rate."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import ir
from ..ir import dtypes, ops

if TYPE_CHECKING:
    from .kernel import JITKernel

_MOST_POINTS = 1 << 18
_ARITHMETIC = (ir.Add, ir.Sub, ir.Mul, ir.Div, ir.Min, ir.Max, ir.Call)
_MATH = frozenset(ops.MATH.values())


@dataclass(frozen=True)
class Work:
    """What one call does."""

    #: Of the matrix products if there are any, else of all float arithmetic. None if the data decides a loop's length.
    flops: int | None
    #: The least that must cross the memory bus: no element counts more than once for reading and once for writing.
    bytes: int
    #: The dtypes that matrix products multiply.
    operands: frozenset[str]


@dataclass(frozen=True)
class _Points:
    """The executions of a statement, as points with the values of the variables that steer control, and a weight."""

    values: dict[ir.Var, Any]
    weight: Any
    known: bool = True

    def scaled(self, factor: Any) -> _Points:
        return _Points(self.values, self.weight * factor, self.known)

    def evaluate(self, expr: Any) -> Any:
        """The value at each point, or None if it depends on data."""
        try:
            if ir.op_of(expr) is ops.IF_THEN_ELSE:
                return np.where(*(ir.tabulate(part, self.values) for part in ir.args(expr)))
            return ir.tabulate(expr, self.values)
        except KeyError:
            return None


class _Counter:
    def __init__(self, func: ir.PrimFunc) -> None:
        self.steering = _steering_variables(func)
        self.products = self.arithmetic = 0.0
        self.known = True
        self.operands: set[str] = set()
        self.traffic: dict[tuple[ir.Buffer, str], float] = defaultdict(float)

    def block(self, body: Any, points: _Points, threads: int) -> None:
        """`threads` is how many threads run a scalar statement here."""
        for stmt in ir.statements(body):
            if type(stmt) in (ir.IfThenElse, ir.While):
                self.simple(stmt, points, threads)  # Its condition.
            if kernel := ir.Kernel.of(stmt):
                self.block(kernel.body, self.nest(points, kernel.blocks, kernel.grid), kernel.threads)
            elif group := ir.ThreadGroup.of(stmt):
                self.block(group.body, points, group.count)
            elif loop := ir.ParallelLoop.of(stmt):
                self.block(loop.body, self.nest(points, loop.indices, loop.extents), 1)
            elif type(stmt) is ir.For:
                self.block(stmt.body, self.nest(points, [stmt.loop_var], [stmt.extent]), threads)
            elif type(stmt) is ir.While:
                self.block(stmt.body, _Points(points.values, points.weight, known=False), threads)
            elif type(stmt) is ir.IfThenElse:
                taken = points.evaluate(stmt.condition)
                self.block(stmt.then_case, points if taken is None else points.scaled(taken), threads)
                if stmt.else_case is not None:
                    self.block(stmt.else_case, points if taken is None else points.scaled(~taken), threads)
            else:
                self.simple(stmt, points, threads)

    def nest(self, points: _Points, indices: Sequence[ir.Var], extents: Sequence[Any]) -> _Points:
        for index, extent in zip(indices, extents, strict=True):
            count = points.evaluate(ir.expr(extent))
            if count is None:
                points = _Points(points.values, points.weight, known=False)
            elif index in self.steering:
                points = _enumerate(points, index, np.maximum(count, 0))
            else:
                points = points.scaled(np.maximum(count, 0))
        return points

    def simple(self, stmt: ir.Stmt, points: _Points, threads: int) -> None:
        if type(stmt) is ir.Bind and stmt.var in self.steering and (value := points.evaluate(stmt.value)) is not None:
            points.values[stmt.var] = value
        op, exprs = ir.op_of(stmt), ir.own_exprs(stmt)
        if op and op.kind is ir.Kind.DECLARATION:
            return
        runs = float(points.weight.sum()) * (1 if op and op.kind is ir.Kind.TILE else threads)
        if type(stmt) is ir.Store:
            self.access(stmt.buffer, "w", runs, points)
        for node in ir.find(exprs, (ir.Load, *_ARITHMETIC)):
            if type(node) is ir.Load:
                self.access(node.source, "r", runs, points)
            elif type(node) is ir.Call and ir.op_of(node) not in _MATH:
                self.regions(node, points if op and op.kind is ir.Kind.TILE else points.scaled(threads))
            elif dtypes.is_float(ir.dtype_of(node)):
                self.arithmetic += runs
                self.known &= points.known

    def regions(self, call: ir.Call, points: _Points) -> None:
        op, operands = ir.op_of(call), ir.args(call)
        for position, operand in enumerate(operands):
            if op and type(operand) is ir.Region:
                for effect in op.effect(position):
                    self.access(operand.source, effect, _total(points, ir.extents(operand)), points)
        if op is ops.GEMM:
            a, b, c = operands[:3]
            depth = ir.extents(a)[-2 if ir.attrs(call).get("transpose_a") else -1]
            self.products += 2 * _total(points, [*ir.extents(c), depth])
            self.operands.update((ir.dtype_of(a), ir.dtype_of(b)))
            self.known &= points.known
        elif op in (ops.REDUCE, ops.SCAN):
            self.arithmetic += _total(points, ir.extents(operands[0]))

    def access(self, buffer: ir.Buffer, effect: str, elements: float, points: _Points) -> None:
        if ir.scope_of(buffer) == "global":
            self.traffic[buffer, effect] += elements if points.known else np.inf


def _total(points: _Points, factors: Sequence[Any]) -> float:
    """The product of some sizes, summed over all executions."""
    weight = points.weight
    for factor in factors:
        value = points.evaluate(factor)
        weight = weight * (1 if value is None else value)
    return float(weight.sum())


def _enumerate(points: _Points, index: ir.Var, count: Any) -> _Points:
    """A point for each iteration of a loop; where those are too many, for one drawn at random."""
    count = np.broadcast_to(count, points.weight.shape).astype(np.int64)
    if count.sum() > _MOST_POINTS:
        copies = max(1, _MOST_POINTS // len(count))
        parent = np.repeat(np.arange(len(count)), copies)
        iteration = (np.random.default_rng(0).random(len(parent)) * count[parent]).astype(np.int64)
        weight = (points.weight * count / copies)[parent]
    else:
        parent = np.repeat(np.arange(len(count)), count)
        iteration = np.arange(len(parent)) - (np.cumsum(count) - count)[parent]
        weight = points.weight[parent]
    values = {name: value[parent] if np.ndim(value) else value for name, value in points.values.items()}
    return _Points({**values, index: iteration}, weight, points.known)


def _steering_variables(func: ir.PrimFunc) -> set[ir.Var]:
    """The variables on which a loop's length or a branch depends."""
    steering = ir.variables([list(kernel.grid) for kernel in ir.kernels(func)])
    for stmt in reversed(list(ir.walk(func.body))):
        if type(stmt) in (ir.For, ir.IfThenElse) or (type(stmt) is ir.Bind and stmt.var in steering):
            steering |= ir.variables(ir.own_exprs(stmt))
    return steering


def count_work(kernel: JITKernel, bound: Mapping[str, Any]) -> Work:
    """The work of a call from `kernel.bind`, counted in the program as it was written.

    Tiles count whole, their padding included, and a branch that the data decides counts as taken.
    """
    func = getattr(kernel.prim_func, "func", kernel.prim_func)
    numbers = {ir.MULTIPROCESSORS: 1, **bound}  # However many share the work, its total is the same.
    names = [name for name in (*func.params, *ir.symbols(func)) if not ir.is_buffer(name)]
    values = {name: numbers[name.name] for name in names if isinstance(numbers.get(name.name), int | float)}
    start = _Points(values, np.ones(1))
    counter = _Counter(func)
    counter.block(func.body, start, 1)
    moved = sum(
        min(elements, _total(start, ir.shape_of(buffer))) * dtypes.bits(ir.dtype_of(buffer)) / 8
        for (buffer, _), elements in counter.traffic.items()
    )
    flops = round(counter.products or counter.arithmetic) if counter.known else None
    return Work(flops, round(moved), frozenset(counter.operands))
