"""Dependence analysis for a vector loop: which accesses of its iterations may reach the same element."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import ir
from ...hardware.copies import ThreadCopies
from ..analysis.vector_widths import Widths
from ..driver import Compilation


@dataclass(frozen=True)
class VectorLanes:
    lane: ir.Var
    count: int
    ordered: bool  #: A lane may depend on an earlier one, as those of a parallel loop never do.
    copier: ThreadCopies | None  #: The family that may do its copies to shared memory asynchronously.

    def shared(self, condition: Any, facts: ir.Facts) -> ir.Expr:
        """The condition with each comparison that no run straddles taken at the first lane."""
        if type(condition) in (ir.And, ir.Or):
            return ir.map_operands(condition, lambda part: self.shared(part, facts))
        if found := self._slope(condition, facts):
            rises, rest = found
            if (rest + int(not rises)).multiple % self.count == 0:
                return self._at(condition, 0)
        if type(condition) in ir.COMPARISONS and ir.dtype_of(condition.a) in ("int32", "int64"):
            sides = [facts.exact(side) for side in (condition.a, condition.b)]
            if all(side.variables <= {self.lane} for side in sides):
                return ir.binary(type(condition), *(side.expr(ir.dtype_of(condition.a)) for side in sides))
        return condition

    def table(self, node: ir.Expr) -> list[int] | None:
        """An expression's value in each lane, if it depends on nothing else."""
        try:
            return list(np.broadcast_to(ir.tabulate(node, {self.lane: np.arange(self.count)}), self.count).tolist())
        except KeyError:
            return None

    def index(self, node: ir.Expr, facts: ir.Facts) -> ir.Index:
        """An index in which what both arms of a choice share is taken out: `i + 1 if c else i - 1` has the term `i`."""

        def factored(choice: Any) -> Any:
            dtype, is_lazy = ir.dtype_of(choice), ir.op_of(choice) is ir.ops.IF_THEN_ELSE
            if not (is_lazy or type(choice) is ir.Select) or dtype != ir.dtype_of(node):
                return choice
            test = self.shared(choice.args[0] if is_lazy else choice.condition, facts)
            a, b = map(facts.index, ir.intervals.arms(choice))
            both = ir.Index({atom: factor for atom, factor in a.terms.items() if b.terms.get(atom) == factor})
            choose = ir.if_then_else if (a - both).terms or (b - both).terms else ir.select
            return ir.add(both.expr(dtype), choose(test, (a - both).expr(dtype), (b - both).expr(dtype)))

        return facts.index(ir.replace(node, (ir.Call, ir.Select), factored))

    def in_all(self, condition: Any, facts: ir.Facts) -> ir.Expr | None:
        """A condition under which this one holds in every lane."""
        if self.lane not in ir.variables(condition):
            return condition
        if type(condition) is ir.And:
            parts = [self.in_all(part, facts) for part in (condition.a, condition.b)]
            return None if parts[0] is None or parts[1] is None else ir.all_of(parts)
        found = self._slope(condition, facts)
        return self._at(condition, 0 if found[0] else self.count - 1) if found else None

    def _slope(self, condition: Any, facts: ir.Facts) -> tuple[bool, ir.Index] | None:
        """If a comparison's margin moves by one with each lane: whether it rises, and what it starts from."""
        if self.lane not in ir.variables(condition) or (margin := facts.margin(condition)) is None:
            return None
        moving, rest = margin.split([self.lane])
        return next(((sign > 0, rest) for sign in (1, -1) if (moving - facts.index(self.lane) * sign).value == 0), None)

    def _at(self, node: Any, value: int) -> Any:
        """An expression in one lane, with constants folded."""
        if type(node) is ir.Var:
            return ir.const(value, ir.dtype_of(node)) if node.same_as(self.lane) else node
        return ir.map_operands(node, lambda operand: self._at(operand, value))


class Overlaps:
    """Compares the accesses of one loop's body."""

    def __init__(self, lanes: VectorLanes, stmts: list[ir.Stmt], facts: ir.Facts, widths: Widths) -> None:
        self.lanes, self.facts, self.widths, self.storage = lanes, facts, widths, widths.storage
        self.accesses, self.defined = ir.accesses(stmts), set(ir.defined_in(stmts))
        self.unknown = self.defined | changed_by(stmts, lanes, widths)  #: What the body itself defines or changes.
        self._moving = frozenset((lanes.lane, *self.unknown))

    def may_share(self, a: ir.Buffer, b: ir.Buffer) -> bool:
        """Whether two buffers may be the same memory."""
        are_loose = ir.scope_of(a) == ir.scope_of(b) == "global" and any(map(self.widths.may_alias, (a, b)))
        return are_loose or bool(self.storage.of(a).same_as(self.storage.of(b)))

    def may_meet(self, buffer: ir.Buffer, indices: Any, others: Sequence[ir.Access]) -> bool:
        """Whether any lane of these accesses may touch an element that some lane touches at these indices."""
        return any(
            self.may_share(buffer, other.buffer) and not self._is_apart(buffer, indices, other, False)
            for other in others
        )

    def crosses(self, buffer: ir.Buffer, indices: Any, writes: bool) -> bool:
        """Whether the order of the lanes matters to an access."""
        return (self.lanes.ordered or ir.scope_of(buffer) in ir.PRIVATE) and any(
            (writes or other.writes)
            and self.may_share(buffer, other.buffer)
            and not self._is_apart(buffer, indices, other, True)
            for other in self.accesses
        )

    def _is_apart(self, buffer: ir.Buffer, indices: Any, other: ir.Access, across: bool) -> bool:
        is_element = other.extents is None or other.op in ir.ATOMICS
        if not (is_element and other.buffer.same_as(buffer)) or buffer in self.defined:
            return False
        return any(self._differ(*pair, across) for pair in zip(indices, other.starts, strict=True))

    def _differ(self, mine: ir.Expr, theirs: ir.Expr, across: bool) -> bool:
        """Whether two indices are never equal; if `across`, never in two different lanes."""
        (a, here), (b, there) = (self.facts.index(unchecked(each)).split(self._moving) for each in (mine, theirs))
        gap, shifts, lane = there - here, [0], self.facts.index(self.lanes.lane)
        steps = {each.terms.get(atom, 0) for each in (a, b) for atom in lane.terms}
        if across and len(steps) == 1:
            step = steps.pop()
            a, b = a - lane * step, b - lane * step
            shifts = [step * distance * sign for distance in range(1, self.lanes.count) for sign in (1, -1)]
        low, high = gap.low + b.low - a.high, gap.high + b.high - a.low
        # A wide load takes the gaps of a strided one too, so within a lane the stride keeps nothing apart.
        period = math.gcd((gap - gap.const).multiple, a.multiple, b.multiple, 2**32) if across else 1
        return not any(low <= -shift <= high and (gap.const + shift) % period == 0 for shift in shifts)


def changed_by(stmts: list[ir.Stmt], lanes: VectorLanes, widths: Widths) -> set[ir.Buffer]:
    """The buffers that a loop's body writes, their views, and if its lanes are ordered the tensors that may overlap."""
    written = widths.storage.written(stmts)
    changed = written | {view for view, base in widths.storage.bases.items() if base in written}
    stored = [buffer for buffer in written if lanes.ordered and ir.scope_of(buffer) == "global"]
    tensors = {access.buffer for access in ir.accesses(stmts) if access.scope == "global"} if stored else set()
    return changed | {tensor for tensor in tensors if any(map(widths.may_alias, (tensor, *stored)))}


def kept_apart(
    lanes: VectorLanes, stages: list[list[ir.Stmt]], compilation: Compilation
) -> tuple[list[ir.Stmt], list[list[ir.Stmt]]] | None:
    """The stages of a body with an array for each scalar that one leaves to the next, and the arrays' allocations."""
    arrays: dict[ir.Var, ir.Buffer] = {}
    for position, stage in enumerate(stages):
        later = ir.variables([stmt for each in stages[position + 1 :] for stmt in each])
        for name in filter(later.__contains__, ir.defined_in(stage)):
            if ir.dtype_of(name) == "handle" or (ir.is_buffer(name) and ir.scope_of(name) != "var"):
                return None
            arrays[name] = compilation.scratch(f"{name.name}_lanes", [lanes.count], ir.dtype_of(name), "local")

    def value(node: Any) -> Any:
        name = node.source if type(node) is ir.Load else node
        if type(name) is ir.Var and name in arrays and (name is not node or not ir.is_buffer(name)):
            return ir.load(arrays[name], [lanes.lane])
        return ir.map_operands(node, value)

    def statement(stmt: ir.Stmt) -> ir.Body:
        stmt = ir.map_exprs(ir.map_blocks(stmt, statement), value)
        name = stmt.var if type(stmt) is ir.Bind else stmt.buffer if type(stmt) in (ir.Store, ir.AllocBuffer) else None
        if name not in arrays:
            return stmt
        return [] if type(stmt) is ir.AllocBuffer else ir.store(arrays[name], [lanes.lane], stmt.value)

    if arrays:
        stages = [ir.statements(ir.rewrite(stage, statement)) for stage in stages]
    remain = any(not ir.variables(stage).isdisjoint(arrays) for stage in stages)
    return None if remain else ([*map(ir.allocate, arrays.values())], stages)


def unchecked(index: ir.Expr) -> ir.Expr:
    return index.args[0] if ir.op_of(index) is ir.ops.CHECKED else index
