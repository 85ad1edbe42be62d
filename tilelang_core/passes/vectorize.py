"""Wide memory accesses for vector loops and short serial ones.

Arithmetic stays scalar. Loads of neighbouring elements move ahead of the loop into registers, and stores move behind
it, each as accesses of up to 16 bytes.
"""

from __future__ import annotations

from typing import Any

from .. import ir
from ..ir import ops
from .driver import Compilation, kernel_pass
from .lanes import Lanes, Overlaps, unchecked
from .lowering.context import unrolled
from .normalize_loops import inline_indices
from .vector_loop import VectorLoop
from .widths import Widths

_MOST_SPLITS = 3  # Branches that one vector loop is copied for.
_SHORT = 32  # The longest serial loop that gets wide accesses.


@kernel_pass
def vectorize(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Merges each thread's accesses of neighbouring elements into wide ones, and its conversions into pairs."""
    vectorizer = _Vectorizer(kernel, compilation)
    return ir.rewrite_knowing(kernel.body, facts, vectorizer.visit)


class _Vectorizer:
    def __init__(self, kernel: ir.Kernel, compilation: Compilation) -> None:
        self.storage, self.compilation = ir.Storage(kernel.body), compilation
        self.widths = Widths(self.storage, compilation)
        unguarded = compilation.configs.get("tl.disable_safe_memory_legalize") or compilation.variant.aliased
        #: The tensors of which it is harmless to load elements that the program does not.
        self.constant = set() if unguarded else set(compilation.func.params) - self.storage.written(kernel.body)
        #: The lines of the program's own vector loops. The others come from parallel loops.
        self.by_hand = {ir.location(loop.span) for loop in _vector_loops(compilation.trace[0].func.body)}

    def visit(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        if type(stmt) is not ir.For:
            return None
        if stmt.kind != ir.ForKind.VECTORIZED:
            return self.serial(stmt, facts)
        count = ir.as_int(stmt.extent)
        if count is None or _vector_loops(stmt.body) or ir.has_jump(stmt.body) or _orders_memory(stmt.body):
            body = ir.rewrite_knowing(stmt.body, facts.inside(stmt), self.visit)
            return ir.loop(
                stmt.loop_var, stmt.extent, body, ir.ForKind.SERIAL if count is None else ir.ForKind.UNROLLED
            )
        asynchronous = bool(ir.attrs(stmt).get("asynchronous")) and self.compilation.has("cp_async")
        lanes = Lanes(stmt.loop_var, count, ir.location(stmt.span) in self.by_hand, asynchronous)
        return self.loop(lanes, stmt.body, facts.inside(stmt))

    def serial(self, loop: ir.For, facts: ir.Facts) -> ir.Body:
        """A short serial loop as a vector loop, if that widens any of its accesses."""
        count, lane = ir.as_int(loop.extent) or 0, loop.loop_var
        longest = 2 * _SHORT if type(loop.body) is ir.Store else _SHORT
        if not 1 < count <= longest or ir.attrs(loop).get("rolled"):
            return None
        if ir.find(loop.body, (ir.For, ir.While, ir.AttrStmt)) or not ir.is_pure(loop.body) or ir.has_jump(loop.body):
            return None
        body = inline_indices(loop.body, {lane})
        found = [access for access in ir.accesses(body) if access.scope not in ir.PRIVATE]
        tensors = {access.buffer for access in found if access.scope == "global"}
        may_overlap = len(tensors) > 1 and any(map(self.widths.may_alias, tensors))
        if may_overlap and any(access.writes and access.buffer in tensors for access in found):
            return None
        if not any(_steps(access.starts[-1], lane) for access in found if access.starts):
            return None
        result = ir.seq(self.loop(Lanes(lane, count, True, False), body, facts.inside(loop)))
        return result if ir.calls(result, ops.MOVE, ops.CONVERT_PAIR) else None

    def loop(self, lanes: Lanes, body: ir.Body, facts: ir.Facts, splits: int = 0) -> ir.Body:
        """Move the names, branches and loops that all lanes share out of the vector loop, then widen the rest."""
        stmts = ir.statements(body)
        written, inner = self.storage.written(stmts), {lanes.lane, *ir.defined_in(stmts)}

        def is_fixed(node: Any) -> bool:
            return inner.isdisjoint(ir.variables(node)) and ir.is_pure(node) and not self.storage.read(node) & written

        names, rest = [], []
        for stmt in stmts:
            if (inputs := _declared_from(stmt)) and is_fixed(inputs):
                names.append(stmt)
                inner.difference_update(ir.defined_in(stmt))
                facts = facts.after(stmt)
            else:
                rest.append(stmt)
        if not rest:
            return names
        copies = int(len(rest) > 1)
        for position, stmt in enumerate(rest):
            if type(stmt) is not ir.IfThenElse or (copies and (splits >= _MOST_SPLITS or not _has_memory(stmt))):
                continue
            with ir.at(stmt.span):
                condition = lanes.shared(stmt.condition, facts)
                test = condition if is_fixed(condition) else lanes.in_all(condition, facts)
                if test is None or not is_fixed(test) or not (test is condition or _has_memory(stmt)):
                    continue
                before, after = rest[:position], rest[position + 1 :]
                then = self.loop(lanes, [before, stmt.then_case, after], facts.given(test), splits + copies)
                if test is condition:
                    otherwise = self.loop(lanes, [before, stmt.else_case, after], facts, splits + copies)
                else:
                    otherwise = unrolled(lanes.lane, lanes.count, rest)
                return [names, ir.if_then(test, then, self.compilation.clone(otherwise))]
        first = rest[0]
        with ir.at(first.span):
            if not copies and type(first) is ir.For and is_fixed(first.extent) and self.can_enter(lanes, first, facts):
                return [names, ir.map_blocks(first, lambda block: self.loop(lanes, block, facts.inside(first), splits))]
            return [names, VectorLoop(lanes, rest, facts, self.widths, self.constant).lower()]

    def can_enter(self, lanes: Lanes, loop: ir.For, facts: ir.Facts) -> bool:
        """Whether the lanes can go through each iteration of an inner loop together."""
        overlaps = Overlaps(lanes, [loop], facts.inside(loop), self.widths)
        return not ir.has_jump(loop.body) and all(
            lanes.lane in ir.variables(access.starts) and not overlaps.crosses(access.buffer, access.starts, True)
            for access in overlaps.accesses
            if access.writes
        )


def _vector_loops(body: ir.Stmt) -> list[ir.For]:
    return [loop for loop in ir.find(body, ir.For) if loop.kind == ir.ForKind.VECTORIZED]


def _has_memory(body: ir.Stmt) -> bool:
    return any(access.scope in ("global", "shared") for access in ir.accesses(body))


def _orders_memory(body: ir.Stmt) -> bool:
    """Whether there is a barrier, fence or ordered atomic, which no access may pass."""
    return any(
        ir.kind_of(call) is ir.Kind.SYNC or ir.attrs(call).get("order", "relaxed") != "relaxed"
        for call in ir.find(body, ir.Call)
    )


def _declared_from(stmt: ir.Stmt) -> list[ir.Expr]:
    """What a statement uses, if all it does is name a value or some memory."""
    if ir.op_of(stmt) in (ops.VIEW, ops.FROM_ADDRESS):
        buffer, start = ir.args(stmt)
        return [start, *ir.shape_of(buffer), *buffer.ty.strides]
    return [stmt.value] if type(stmt) is ir.Bind else []


def _steps(index: ir.Expr, lane: ir.Var) -> bool:
    """Whether an index has the lane, or twice it, as one of its terms."""
    index = unchecked(index)
    if type(index) is ir.Add:
        return _steps(index.a, lane) or _steps(index.b, lane)
    if type(index) is ir.Sub or (type(index) is ir.Mul and ir.as_int(index.b) == 2):
        return _steps(index.a, lane)
    return _steps(index.value, lane) if type(index) is ir.Cast else bool(index.same_as(lane))
