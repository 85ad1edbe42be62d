"""Turns a lowered kernel into a sketch. Operations are told apart by their declared effects."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ... import ir
from ...hardware.target import Target
from ...ir import Effect, dtypes, ops
from .formulas import OPAQUE, Formula, element, formula, names_in
from .pricing import Bill, is_product, regions
from .scopes import Knowledge, OpenLoop, Surroundings
from .steps import Assignment, Backlog, Cost, Fork, Leave, LinePart, Meeting, Order, Repetition, Segment, SketchStep

_COMMITS = {
    Effect.COMMITS_COPIES: Backlog.LOADS, Effect.COMMITS_BULK_COPIES: Backlog.STORES,
    Effect.COMMITS_GEMMS: Backlog.GEMMS
}  # fmt: skip
_AWAITS = {
    Effect.AWAITS_COPIES: Backlog.LOADS, Effect.AWAITS_BULK_COPIES: Backlog.STORES, Effect.AWAITS_GEMMS: Backlog.GEMMS
}  # fmt: skip
_BLOCK_WIDE = Effect.BLOCK_BARRIER | Effect.CLUSTER_BARRIER
_ORDERING = _BLOCK_WIDE | Effect.GROUP_BARRIER | Effect.SIGNALS | Effect.WAITS_FOR_GROUP | Effect.EXITS
for _each in (*_COMMITS, *_AWAITS):
    _ORDERING |= _each
#: A segment of fewer instructions than this, and nothing else, joins the next one.
_SLIGHT = 24


def sketch(launch: Knowledge, target: Target, maps: Mapping[int, Any]) -> list[SketchStep]:
    threads = launch.kernel.threads
    shares = (np.arange(threads + -threads % target.warp_size) < threads).astype(float)
    return _Sketcher(target, maps).block(launch.kernel.body, Surroundings(launch, shares, (0, threads)))


def _orders(root: Any) -> bool:
    return any(ir.does(call, _ORDERING) or ir.op_of(call) is ops.MBARRIER_INIT for call in ir.find(root, ir.Call))


def _barrier(region: ir.Region) -> Formula:
    name, index = hash(region.source), formula(ir.starts(region)[-1])
    return lambda values: (name, index(values))


def _conjuncts(condition: Any) -> list[Any]:
    return [*_conjuncts(condition.a), *_conjuncts(condition.b)] if type(condition) is ir.And else [condition]


def _loaded_into(stmt: ir.Stmt) -> Any:
    """The private variable into which a statement loads, if it does nothing else."""
    if ir.op_of(stmt) is ops.MOVE:
        name = ir.args(stmt)[0].source
    elif type(stmt) in (ir.Bind, ir.Store) and type(stmt.value) is ir.Load:
        name = stmt.var if type(stmt) is ir.Bind else stmt.buffer
    else:
        return None
    return name if type(stmt) is ir.Bind or ir.scope_of(name) in ir.PRIVATE else None


def _can_fold(loop: ir.Stmt) -> bool:
    if loop.kind == ir.ForKind.SERIAL or ir.as_int(loop.extent) is None or _orders(loop) or ir.has_jump(loop.body):
        return False
    barriers = [ir.starts(each) for call in ir.find(loop, ir.Call) for each in regions(call, "barrier")]
    if ir.variables(barriers) & set(ir.defined_in(loop)) or ir.find(loop, ir.While):
        return False
    return all(ir.as_int(inner.extent) is not None for inner in ir.find(loop.body, ir.For))


class _Sketcher:
    def __init__(self, target: Target, maps: Mapping[int, Any]) -> None:
        self._target, self._maps = target, maps
        self._steps: list[SketchStep] = []
        #: The work of the segment that is still open, and the barriers on which its loads land.
        self._parts: list[LinePart] = []
        self._landings: list[Meeting] = []
        self._is_epilogue = False
        #: The variables into which loads are on their way, and whether an earlier segment started them.
        self._coming: frozenset[int] = frozenset()
        self._is_ahead = self._is_stalled = False

    def block(self, body: Any, here: Surroundings) -> list[SketchStep]:
        return self._apart(lambda: self._statements(body, here))

    def _apart(self, read: Callable[[], None]) -> list[SketchStep]:
        outer = self._steps, self._parts, self._landings
        loading = self._coming, self._is_ahead, self._is_stalled
        self._steps, self._parts, self._landings = [], [], []
        self._coming, self._is_ahead, self._is_stalled = frozenset(), False, False
        read()
        self._close()
        steps = self._steps
        self._steps, self._parts, self._landings = outer
        self._coming, self._is_ahead, self._is_stalled = loading
        return steps

    def _close(self, may_go_on: bool = False) -> None:
        """A warp waits for a load into registers only where it needs the value, if it `may_go_on`."""
        if parts := [part for part in self._parts if part.cost.any()]:
            threads = np.repeat(np.any([part.warps for part in parts], axis=0), self._target.warp_size)
            is_ahead = may_go_on and bool(self._coming) and not self._is_stalled
            self._steps.append(Segment(threads, frozenset(), parts, is_ahead))
            if is_ahead and any(part.cost[Cost.LOADS] for part in parts):
                self._steps.append(Meeting(threads, frozenset(), Order.COMMIT, (None, None), queue=Backlog.REGISTERS))
            self._coming, self._is_ahead, self._is_stalled = self._coming if is_ahead else frozenset(), is_ahead, False
        self._steps += self._landings
        self._parts, self._landings = [], []

    def _add(self, step: SketchStep) -> None:
        cost = sum((part.cost for part in self._parts), np.zeros(len(Cost)))
        if type(step) is Leave or cost[Cost.ISSUED] > _SLIGHT or cost[Cost.PASSES :].any():
            self._close(may_go_on=type(step) is Meeting)
        self._steps.append(step)

    def _await_loads(self, stmt: ir.Stmt, here: Surroundings) -> None:
        if self._coming and self._coming & names_in(stmt):
            was_ahead, self._coming, self._is_ahead = self._is_ahead, frozenset(), False
            if was_ahead:
                self._add(Meeting(here.threads, frozenset(), Order.AWAIT, (None, None), queue=Backlog.REGISTERS))
            self._is_stalled |= not was_ahead

    def _statements(self, body: Any, here: Surroundings) -> None:
        for stmt in ir.statements(body) if here.shares.any() else ():
            self._await_loads(stmt, here)
            if group := ir.ThreadGroup.of(stmt):
                place = np.arange(len(here.shares)) - group.first
                members = here.shares * ((place >= 0) & (place < group.count))
                self._statements(group.body, replace(here, shares=members, group=(group.first, group.count)))
            elif type(stmt) in (ir.For, ir.While):
                self._loop(stmt, here)
            elif type(stmt) is ir.IfThenElse:
                self._pay(stmt, here)
                whole = stmt.else_case is not None
                self._branch(stmt, [stmt.condition] if whole else _conjuncts(stmt.condition), here)
            elif type(stmt) in (ir.Break, ir.Continue) or ir.does(stmt, Effect.EXITS):
                self._add(Leave(here.threads, frozenset(), {ir.Continue: 1, ir.Break: 2}.get(type(stmt), 3)))
            elif inner := ir.blocks_of(stmt):
                self._statements(inner, here)
            elif type(stmt) is not ir.AllocBuffer:
                bill = self._pay(stmt, here)
                self._define(stmt, here)
                for call in ir.find(stmt, ir.Call):
                    self._order(call, stmt, bill, here)

    def _pay(self, stmt: ir.Stmt, here: Surroundings) -> Bill:
        bill = Bill(stmt, here, self._target, self._maps, self._is_epilogue)
        self._parts += bill.parts
        if any(part.cost[Cost.LOADS] for part in bill.parts):
            name = _loaded_into(stmt)
            self._coming |= {hash(name)} if name is not None else set()
            self._is_stalled |= name is None
        return bill

    def _define(self, stmt: ir.Stmt, here: Surroundings) -> None:
        if ir.op_of(stmt) is ops.MOVE:
            target, source = ir.args(stmt)
            if ir.scope_of(target.source) in ir.PRIVATE:
                start = ir.starts(source)[-1]
                is_float = dtypes.is_float(ir.dtype_of(source))
                value = (lambda values: values[OPAQUE]) if is_float else element(source.source, start)
                here.launch.define(hash(target.source), value, names_in([start, source.source]))
            return
        if type(stmt) is not ir.Bind and (type(stmt) is not ir.Store or ir.scope_of(stmt.buffer) not in ir.PRIVATE):
            return
        name = stmt.var if type(stmt) is ir.Bind else stmt.buffer
        if ir.dtype_of(name) == "handle":
            return
        value, used = formula(stmt.value), names_in(stmt.value)
        here.launch.define(hash(name), value, used)
        is_scalar = type(stmt) is ir.Bind or set(ir.static_shape(name)) <= {1}
        if is_scalar and not dtypes.is_float(ir.dtype_of(name)):
            if self._landings and type(stmt) is ir.Store:
                self._close()
            followed = (lambda values: values[OPAQUE]) if here.is_folded else value
            self._steps.append(Assignment(here.threads, used, hash(name), followed, type(stmt) is ir.Store))

    def _loop(self, loop: ir.Stmt, here: Surroundings) -> None:
        control = loop.extent if type(loop) is ir.For else loop.condition
        index = hash(loop.loop_var) if type(loop) is ir.For else None
        written = frozenset(hash(each.buffer) for each in ir.accesses(loop.body) if each.writes)
        is_folded = index is not None and (here.is_folded or _can_fold(loop))
        extent = ir.as_int(control) or int(here.in_block(formula(control), np.flatnonzero(here.shares)[:1])[0].max())
        inside = replace(here, loops=(*here.loops, OpenLoop(index or hash(loop), extent, is_folded, written)))
        if is_folded:
            self._statements(loop.body, inside)
            return
        self._pay(loop, here)
        multiplies = any(map(is_product, ir.find(loop.body, ir.Call)))
        self._is_epilogue &= not multiplies
        body = self.block(loop.body, inside)
        is_rolled = index is None or ir.attrs(loop).rolled
        origin = ir.location(loop.span)
        self._add(Repetition(here.threads, names_in(control), index, formula(control), body, origin, is_rolled))
        self._is_epilogue |= multiplies

    def _branch(self, stmt: ir.Stmt, conditions: list[Any], here: Surroundings) -> None:
        """A condition in which threads differ only says who is active, as it does in the first block."""
        if not conditions:
            self._statements(stmt.then_case, here)
            return
        condition, *rest = conditions
        roots = here.launch.roots(names_in(condition))
        moves = bool(roots & {*(loop.index for loop in here.loops), *here.launch.wave})
        is_followed = ir.has_jump(stmt) or not here.varies(condition) or (moves and _orders(stmt))
        if is_followed and not here.is_folded:
            body = self._apart(lambda: self._branch(stmt, rest, here))
            otherwise = self.block(stmt.else_case, here)
            self._add(Fork(here.threads, names_in(condition), formula(condition), body, otherwise))
            return
        taken, is_guess = here.in_block(formula(condition), np.arange(len(here.shares)))
        share = 1 if is_guess else (taken != 0).mean(axis=0)
        if (here.shares * share).any():
            self._branch(stmt, rest, replace(here, shares=here.shares * share))
        self._statements(stmt.else_case, replace(here, shares=here.shares * (1 - share)))

    def _order(self, call: ir.Call, stmt: ir.Stmt, bill: Bill, here: Surroundings) -> None:
        def meeting(order: Order, *operands: Formula, amount: float = 0, queue: Backlog | None = None) -> Meeting:
            used = names_in([*(ir.starts(each) for each in barriers), *plain])
            return Meeting(here.threads, used, order, ir.location(stmt.span), operands, amount, queue)

        op, barriers = ir.op_of(call), regions(call, "barrier")
        plain = [each for each in ir.args(call) if type(each) is not ir.Region and not bill.landing]
        if op is None or op.kind is ir.Kind.PURE:
            return
        if barriers:
            barrier, second = _barrier(barriers[0]), formula(plain[0] if plain else 0)
            if bill.landing:
                self._landings.append(meeting(Order.LAND, barrier, amount=bill.landing))
            elif op is ops.MBARRIER_INIT:
                self._add(meeting(Order.INIT, barrier, second))
            elif op is ops.MBARRIER_EXPECT:
                self._add(meeting(Order.ARRIVE, barrier, second, amount=ir.attrs(call).arrive))
            elif ir.does(call, Effect.WAITS_FOR_GROUP):
                self._add(meeting(Order.WAIT, barrier, second))
            elif ir.does(call, Effect.SIGNALS):
                after = Backlog.LOADS if ir.does(call, Effect.ARRIVES_AFTER_COPIES) else None
                after = Backlog.GEMMS if ir.does(call, Effect.COMMITS_GEMMS) else after
                self._add(meeting(Order.ARRIVE, barrier, formula(0), amount=1, queue=after))
        elif ir.does(call, Effect.GROUP_BARRIER):
            self._add(meeting(Order.MEET, *map(formula, plain[:2]), amount=ir.any_attr(call, "wait") is True))
        elif ir.does(call, _BLOCK_WIDE) and ir.any_attr(call, "only") != "arrive":
            self._add(meeting(Order.MEET, lambda _: here.group, formula(here.group[1]), amount=1))
        else:
            for order, queues in ((Order.COMMIT, _COMMITS), (Order.AWAIT, _AWAITS)):
                for queue in (queue for effect, queue in queues.items() if ir.does(call, effect)):
                    self._add(meeting(order, amount=ir.any_attr(call, "pending") or 0, queue=queue))
