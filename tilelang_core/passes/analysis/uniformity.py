"""Uniformity analysis: which threads of a block are sure to hold equal values, at each statement.

A value is described by a partition of the threads. It is followed through names, variables, branches, loops, shuffles
and votes, so `T.shfl_sync(x, 0)` is uniform within a warp, and a variable that one role sets is uniform in that role.
`Divergence` is the quick and coarser form, which passes ask first.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ... import ir
from ...ir import ops
from .divergence import Divergence

_COMMUTATIVE = (ir.Add, ir.Mul, ir.Min, ir.Max, ir.BitwiseAnd, ir.BitwiseOr, ir.BitwiseXor)


@dataclass(frozen=True, eq=False)
class Spread:
    """How a value differs between threads."""

    classes: Any = None  #: Threads with equal entries hold equal values. None if all do.
    table: Any = None  #: The value in each thread, if the thread index alone decides it.
    #: It is each thread's own by construction: it comes from the thread index or from an atomic's turn. Otherwise, as
    #: for a warp's total or the result of external code, it may well be equal although that cannot be proved.
    own: bool = False
    sure: bool = False  #: Threads with different entries hold different values.
    left: bool = False  #: It comes from what the thread's iterations of a parallel loop left.

    def differs(self, active: Any) -> bool:
        """Whether any two of these threads may hold different values."""
        return self.classes is not None and len(active) > 1 and bool(np.ptp(self.classes[active]))


UNIFORM = Spread()
State = dict[ir.Buffer, Spread]  #: Of the variables and local arrays.


def _tabled(table: Any) -> Spread:
    if np.all(table == table.flat[0]):
        return Spread(table=table.reshape(-1)[0])
    return Spread(np.unique(table, return_inverse=True)[1], table, own=True, sure=True)


def _paired(a: Any, b: Any) -> Any:
    return np.unique(a * (int(b.max()) + 1) + b, return_inverse=True)[1]


def _joined(*parts: Spread) -> Spread:
    """Any function of these values."""
    varying = [part for part in parts if part.classes is not None]
    if not varying:
        return UNIFORM
    classes = varying[0].classes
    for part in varying[1:]:
        classes = classes if part.classes is classes else _paired(classes, part.classes)
    return Spread(classes, own=any(part.own for part in varying), left=any(part.left for part in varying))


def _chosen(condition: Spread, a: Spread, b: Spread) -> Spread:
    """`a` in the threads where the condition holds, and `b` in the others."""
    if a is b:
        return a
    if a.table is not None and b.table is not None:
        if condition.table is not None:
            return _tabled(np.where(condition.table, a.table, b.table))
        if np.array_equal(a.table, b.table):
            return a
    if condition.table is not None:
        holds = np.asarray(condition.table)
        if not holds.ndim:
            return a if holds else b
        first, second = (0 if part.classes is None else part.classes for part in (a, b))
        return Spread(np.where(holds, 2 * first, 2 * second + 1), own=True, left=a.left or b.left)
    return _joined(condition, a, b)


def _merged(condition: Spread, a: State, b: State) -> State:
    return {name: _chosen(condition, a.get(name, UNIFORM), b.get(name, UNIFORM)) for name in a.keys() | b.keys()}


def _widened(state: State, others: State) -> State:
    """With each of these buffers holding its old value or the other one."""
    return {**state, **{name: _joined(state.get(name, UNIFORM), other) for name, other in others.items()}}


def _progress(state: State) -> int:
    """A measure that grows whenever a loop's state becomes less certain."""
    return sum(
        1 + (part.table is None) + part.own + (0 if part.classes is None else len(np.unique(part.classes)))
        for part in state.values()
    )


def tells_threads_apart(kernel: ir.Kernel, loop: ir.Stmt, group: tuple[int, int], warp_size: int) -> bool:
    """Whether a parallel loop surely uses a value that is each thread's own, and not one that its group shares."""
    if not Divergence.of(kernel).shows_in(loop):
        return False
    uniformity, active = Uniformity(kernel, warp_size), np.arange(group[0], sum(group))
    given = ir.variables(loop) - {*ir.defined_in(loop), *ir.Storage(kernel.body).written(loop)}
    return any(each.own and each.differs(active) for each in (uniformity.of(name, loop) for name in given))


class Uniformity:
    def __init__(self, kernel: ir.Kernel, warp_size: int) -> None:
        self._threads, self._warp_size = np.arange(kernel.threads), warp_size
        self._storage = ir.Storage(kernel.body)
        self._names: dict[ir.Var, Spread] = {kernel.thread: _tabled(self._threads.astype(ir.dtype_of(kernel.thread)))}
        self._definitions: dict[ir.Var, ir.Expr] = {}
        self._before: dict[ir.Stmt, State] = {}
        self._trips: dict[ir.Stmt, Spread] = {}
        self._jumps: list[tuple[Spread, State]] = []
        self._block(kernel.body, {}, UNIFORM)

    def of(self, node: Any, at: ir.Stmt) -> Spread:
        """An expression or a region, as the statement `at` finds it."""
        return self._value(ir.expr(node), self._before[at])

    def trips(self, loop: ir.Stmt) -> Spread:
        """Threads of one class run the same iterations of this loop, each as far as the others."""
        return self._trips[loop]

    def conjuncts(self, condition: ir.Expr) -> list[ir.Expr]:
        """The parts of a condition that `and` joins, through names that stand for plain arithmetic."""
        whole = self._definitions.get(condition, condition)
        if type(whole) is not ir.And or not (whole is condition or ir.is_arithmetic(whole)):
            return [condition]
        return self.conjuncts(whole.a) + self.conjuncts(whole.b)

    # Expressions

    def _value(self, node: Any, state: State) -> Spread:
        kind = type(node)
        if kind is ir.Var:
            return self._held(node, state) if ir.is_buffer(node) else self._names.get(node, UNIFORM)
        if kind is ir.IntImm:
            return Spread(table=ir.tabulate(node, {}))
        if kind is ir.Load:
            held, place = self._held(node.source, state), _joined(*(self._value(i, state) for i in node.indices))
            return held if self._is_scalar(node.source) else _joined(held, place)
        if kind is ir.Region:
            parts = [self._value(each, state) for each in (node.source, *ir.starts(node), *ir.extents(node))]
            return replace(_joined(*parts), sure=all(part.sure for part in parts if part.classes is not None))
        if kind is ir.Call:
            return self._call(node, state)
        if kind is ir.Select:
            return _chosen(*(self._value(each, state) for each in (node.condition, node.true_value, node.false_value)))
        if kind in ir.BINARY:
            return self._butterfly(node, state) or self._binary(node, state)
        if kind not in (ir.Cast, ir.Not, ir.BitwiseNot):
            return UNIFORM
        operand = node.value if kind is ir.Cast else node.a
        inner, name = self._value(operand, state), ir.var("x", ir.dtype_of(operand))
        if inner.table is not None:
            return _tabled(ir.tabulate(ir.map_operands(node, lambda _: name), {name: inner.table}))
        return replace(inner, sure=inner.sure and ir.dtype_of(node) == "int64")

    def _held(self, buffer: ir.Buffer, state: State) -> Spread:
        """A buffer's contents; or, for one that `T.make_tensor` declared, its address."""
        owner = self._storage.of(buffer)
        return state.get(owner) or self._names.get(owner, UNIFORM)

    def _is_scalar(self, buffer: ir.Buffer) -> bool:
        is_private = ir.scope_of(buffer) in ir.PRIVATE and not self._storage.is_viewed(buffer)
        return is_private and set(ir.static_shape(buffer)) <= {1}

    def _binary(self, node: Any, state: State) -> Spread:
        kind, a, b = type(node), self._value(node.a, state), self._value(node.b, state)
        if a.table is not None and b.table is not None:
            return _tabled(ir.apply_binary(kind, np.asarray(a.table), np.asarray(b.table)))
        moving, fixed = (a, b) if b.classes is None else (b, a)
        keeps_apart = kind in (ir.Add, ir.Sub) or (
            kind is ir.Mul and fixed.table is not None and bool(fixed.table.all())
        )
        if keeps_apart and fixed.classes is None and ir.dtype_of(node) in ("int32", "int64"):
            return replace(moving, table=None)
        return _joined(a, b)

    def _butterfly(self, node: Any, state: State) -> Spread | None:
        """`x + T.shfl_xor(x, d)` is equal in the two lanes that exchange."""
        for own, other in ((node.a, node.b), (node.b, node.a)) if type(node) in _COMMUTATIVE else ():
            other = self._definitions.get(other, other) if type(own) is ir.Var else other
            if ir.op_of(other) is ops.SHUFFLE and ir.same(other.args[0], own):
                classes, sources = self._value(own, state).classes, self._sources(other, state)
                if classes is not None and sources is not None:
                    return Spread(_paired(np.minimum(classes, classes[sources]), np.maximum(classes, classes[sources])))
        return None

    def _call(self, call: ir.Call, state: State) -> Spread:
        op, operands = ir.op_of(call), [self._value(each, state) for each in ir.args(call)]
        if op is ops.IF_THEN_ELSE:
            return _chosen(*operands)
        if op is ops.SHUFFLE:
            return self._shuffled(call, operands[0], operands[1], state)
        if op is ops.SYNC_COUNT:
            return UNIFORM
        if op in (ops.VOTE, ops.ACTIVE_MASK):
            return _joined(Spread(self._threads // self._warp_size), *operands[1:])
        if op is ops.ATOMIC:
            return Spread(self._threads, own=True)
        return _joined(*operands, UNIFORM if ir.kind_of(call) is ir.Kind.PURE else Spread(self._threads))

    def _shuffled(self, call: ir.Call, value: Spread, lane: Spread, state: State) -> Spread:
        if value.classes is None:
            return value
        by_number, sources = ir.attrs(call).mode == "idx", self._sources(call, state)
        if sources is not None and value.table is not None:
            return _tabled(value.table[sources])
        if sources is not None:
            return Spread(value.classes[sources], own=lane.own or (value.own and not by_number))
        if by_number and (width := ir.as_int(call.args[2])):
            return _joined(Spread(self._threads // width), lane)
        return Spread(self._threads, own=value.own)

    def _sources(self, shuffle: ir.Call, state: State) -> Any:
        """The thread whose value each thread gets, or None if that is known only at run time."""
        lane, width = self._value(shuffle.args[1], state).table, ir.as_int(shuffle.args[2])
        if lane is None or not width:
            return None
        lane, place = np.asarray(lane, np.int64), self._threads % width
        modes = {"idx": lane % width, "xor": place ^ lane, "up": place - lane, "down": place + lane}
        wanted = np.broadcast_to(modes[ir.attrs(shuffle).mode], place.shape)
        if ir.attrs(shuffle).mode == "xor" and wanted.max() >= width:
            return None
        sources = np.where((wanted >= 0) & (wanted < width), self._threads - place + wanted, self._threads)
        return sources if sources.max() < len(sources) else None

    # Statements. `path` is what decides which threads of the innermost loop's iteration come here.

    def _block(self, body: ir.Body, state: State, path: Spread) -> State:
        for stmt in ir.statements(body):
            self._before[stmt] = state
            state = self._statement(stmt, state, path)
        return state

    def _statement(self, stmt: ir.Stmt, state: State, path: Spread) -> State:
        kind = type(stmt)
        if ir.ParallelLoop.of(stmt):
            return {**state, **dict.fromkeys(self._private(stmt), Spread(self._threads, own=True, left=True))}
        if kind in (ir.For, ir.While):
            return self._loop(stmt, state)
        if kind is ir.IfThenElse:
            return self._branch(self._value(stmt.condition, state), stmt.then_case, stmt.else_case, state, path)
        if group := ir.ThreadGroup.of(stmt):
            inside = _tabled((group.first <= self._threads) & (self._threads < group.first + group.count))
            return self._branch(inside, group.body, None, state, path)
        if kind in (ir.Break, ir.Continue):
            self._jumps.append((path, state))
        elif kind is ir.AllocBuffer:
            return {**state, stmt.buffer: UNIFORM}
        elif kind is ir.Bind:
            self._names[stmt.var], self._definitions[stmt.var] = self._value(stmt.value, state), stmt.value
        elif ir.op_of(stmt) is ops.FROM_ADDRESS:
            self._names[stmt.value.args[0]] = replace(self._value(stmt.value.args[1], state), own=True, sure=True)
        elif kind is ir.Store and self._is_scalar(stmt.buffer):
            return {**state, stmt.buffer: self._value(stmt.value, state)}
        if not (written := self._private(stmt)):
            return state
        operands = ir.args(stmt) if ir.kind_of(stmt) is ir.Kind.TILE else ir.own_exprs(stmt)
        if ir.op_of(stmt) in (ops.COPY, ops.FILL) and all(map(self._is_scalar, written)):
            source = operands[ir.op_of(stmt) is ops.FILL]
            return {**state, **dict.fromkeys(written, _joined(self._value(source, state)))}
        return _widened(state, dict.fromkeys(written, _joined(*(self._value(each, state) for each in operands))))

    def _private(self, stmt: ir.Stmt) -> set[ir.Buffer]:
        return {buffer for buffer in self._storage.written(stmt) if ir.scope_of(buffer) in ir.PRIVATE}

    def _branch(self, condition: Spread, then: ir.Body, otherwise: ir.Body, state: State, path: Spread) -> State:
        arms = (self._block(arm, state, _joined(path, condition)) for arm in (then, otherwise))
        return _merged(condition, *arms)

    def _loop(self, loop: ir.Stmt, state: State) -> State:
        outer, written, progress = self._jumps, self._private(loop), -1
        while progress != (progress := _progress(state)):
            self._jumps = []
            after = self._block(loop.body, state, UNIFORM)
            skips = _joined(*(path for path, _ in self._jumps))
            for each in (after, *(left for _, left in self._jumps)):
                state = _widened(state, {name: _joined(skips, each.get(name, UNIFORM)) for name in written})
        if type(loop) is ir.While:
            self._before[loop] = state
        self._jumps, self._trips[loop] = outer, _joined(skips, self.of(ir.own_exprs(loop)[0], loop))
        return _widened(state, dict.fromkeys(written, self._trips[loop]))
