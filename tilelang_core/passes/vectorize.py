"""Wide memory accesses for the loops whose iterations are independent.

Arithmetic stays scalar. Loads of neighbouring elements move ahead of the loop into registers, and stores move behind
it, each as accesses of up to 16 bytes.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from .. import ir
from ..ir import ops
from .driver import Compilation, kernel_pass
from .lowering.context import unrolled
from .vector_loop import VectorLoop, for_all_lanes, in_lane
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
        unchecked = compilation.configs.get("tl.disable_safe_memory_legalize") or compilation.variant.aliased
        #: The tensors of which it is harmless to load elements that the program does not.
        self.constant = set() if unchecked else set(compilation.func.params) - self.storage.written(kernel.body)

    def visit(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        if type(stmt) is not ir.For or not (stmt.kind == ir.ForKind.VECTORIZED or self.is_independent(stmt)):
            return None
        count = ir.as_int(stmt.extent)
        is_outer = any(inner.kind == ir.ForKind.VECTORIZED for inner in ir.find(stmt.body, ir.For))
        if count is None or is_outer or ir.has_jump(stmt.body):
            body = ir.rewrite_knowing(stmt.body, facts.inside(stmt), self.visit)
            return ir.loop(
                stmt.loop_var, stmt.extent, body, ir.ForKind.SERIAL if count is None else ir.ForKind.UNROLLED
            )
        asynchronous = bool(ir.attrs(stmt).get("asynchronous")) and self.compilation.has("cp_async")
        return self.loop(stmt.loop_var, count, stmt.body, facts.inside(stmt), asynchronous)

    def is_independent(self, loop: ir.For) -> bool:
        """A short serial loop is as good as a vector loop if it only reads or only writes what it steps through."""
        count, options = ir.as_int(loop.extent) or 0, ir.attrs(loop)
        longest = 2 * _SHORT if type(loop.body) is ir.Store else _SHORT
        if not 1 < count <= longest or options.get("rolled") or ir.find(loop.body, (ir.For, ir.While, ir.AttrStmt)):
            return False
        found = [access for access in ir.accesses(loop.body) if access.scope not in ir.PRIVATE]
        if not any(_steps(access.starts[-1], loop.loop_var) for access in found if access.starts):
            return False
        uses = Counter(self.storage.of(access.buffer) for access in found)
        overlaps = self.compilation.variant.aliased or any(buffer in self.widths.addresses for buffer in uses)
        if overlaps and sum(access.scope == "global" for access in found) > 1:
            return False
        once = all(uses[self.storage.of(access.buffer)] == 1 for access in found if access.writes)
        return once and ir.is_pure(loop.body) and not ir.has_jump(loop.body)

    def loop(
        self, lane: ir.Var, count: int, body: ir.Stmt, facts: ir.Facts, asynchronous: bool, splits: int = 0
    ) -> ir.Body:
        """Move the names, branches and loops that all lanes share out of the vector loop, then widen the rest."""
        stmts = ir.statements(body)
        if not stmts:
            return []
        first, written, inner = stmts[0], self.storage.written(body), {lane, *ir.defined_in(stmts)}

        def is_fixed(node: Any) -> bool:
            return inner.isdisjoint(ir.variables(node)) and ir.is_pure(node) and not self.storage.read(node) & written

        def again(rest: ir.Body, here: ir.Facts, more: int = 0) -> ir.Body:
            return self.loop(lane, count, ir.seq(rest), here, asynchronous, splits + more)

        for position, stmt in enumerate(stmts):
            before, after = stmts[:position], stmts[position + 1 :]
            with ir.at(stmt.span):
                if type(stmt) is ir.Bind and is_fixed(stmt.value):
                    return [stmt, again([before, after], facts.after(stmt))]
                copies = int(len(stmts) > 1)
                if type(stmt) is not ir.IfThenElse or (
                    copies and (splits >= _MOST_SPLITS or not self.has_memory(stmt))
                ):
                    continue
                condition = for_all_lanes(stmt.condition, lane, count, facts)
                if is_fixed(condition):
                    then = again([before, stmt.then_case, after], facts.given(condition), copies)
                    otherwise = again([before, stmt.else_case, after], facts, copies)
                    return ir.if_then(condition, then, self.compilation.clone(otherwise) if copies else otherwise)
                ends = self.at_both_ends(condition, lane, count, facts)
                if ends is not None and is_fixed(ends) and self.has_memory(body):
                    then = again([before, stmt.then_case, after], facts.given(ends))
                    return ir.if_then(ends, then, self.compilation.clone(unrolled(lane, count, body)))
        with ir.at(first.span):
            if len(stmts) == 1 and type(first) is ir.For and is_fixed(first.extent) and not ir.has_jump(first.body):
                stores = [access for access in ir.accesses(body) if access.writes]
                if all(lane in ir.variables(access.starts) for access in stores):
                    return ir.map_blocks(first, lambda block: again(block, facts.inside(first)))
            return VectorLoop(lane, count, facts, self.widths, self.constant).lower(stmts, asynchronous)

    def has_memory(self, body: ir.Stmt) -> bool:
        return any(access.scope in ("global", "shared") for access in ir.accesses(body))

    def at_both_ends(self, condition: Any, lane: ir.Var, count: int, facts: ir.Facts) -> ir.Expr | None:
        """A condition under which this one holds in every lane."""
        if lane not in ir.variables(condition):
            return condition
        if type(condition) is ir.And:
            parts = [self.at_both_ends(part, lane, count, facts) for part in (condition.a, condition.b)]
            return None if parts[0] is None or parts[1] is None else ir.all_of(parts)
        margin = facts.margin(condition)
        if margin is None:
            return None
        for sign, end in ((1, 0), (-1, count - 1)):
            if (margin.split([lane])[0] - facts.index(lane) * sign).value == 0:
                return in_lane(condition, lane, end)
        return None


def _steps(index: ir.Expr, lane: ir.Var) -> bool:
    """Whether an index has the lane, or twice it, as one of its terms."""
    if ir.op_of(index) is ops.CHECKED:
        return _steps(index.args[0], lane)
    if type(index) is ir.Add:
        return _steps(index.a, lane) or _steps(index.b, lane)
    if type(index) is ir.Mul and ir.as_int(index.b) == 2:
        return _steps(index.a, lane)
    return bool((index.value if type(index) is ir.Cast else index).same_as(lane))
