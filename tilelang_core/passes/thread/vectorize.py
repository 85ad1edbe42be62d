"""Vectorization of memory accesses, in vector loops and innermost serial ones.

    for e in T.vectorized(4):     ->   move(a[0:4], A[i : i + 4]); for e in T.unroll(4): b[e] = a[e] * 2
        B[i + e] = A[i + e] * 2        move(B[i : i + 4], b[0:4])

Arithmetic stays scalar. Loads of neighbouring elements move ahead of the loop into registers, and stores move behind
it, each as accesses of up to 16 bytes.
"""

from __future__ import annotations

import math
from typing import Any

from ... import ir
from ...hardware.copies import ThreadCopies
from ...ir import ops
from ..analysis.ordering import synchronizations
from ..analysis.vector_widths import Widths
from ..building.inlining import inline_indices
from ..driver import Compilation, kernel_pass
from .lowering.context import unrolled
from .vector_dependences import Overlaps, VectorLanes, changed_by, kept_apart, unchecked
from .vector_loop import VectorLoop

_MOST_SPLITS = 3  # Branches that one vector loop is copied for.
_SHORT = 32  # The longest serial loop that becomes one vector loop.
_MOST_HELD = 128  # Elements that such a loop may keep in registers.
_STRIP = 16  # Any other goes through this many iterations at a time.


@kernel_pass
def vectorize(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Merges each thread's accesses of neighbouring elements into wide ones, and its conversions into pairs."""
    vectorizer = _Vectorizer(kernel, compilation)
    body = ir.rewrite_knowing(kernel.body, facts, vectorizer.visit)
    for store in ir.find(body, ir.Store):
        if ir.scope_of(store.buffer) not in ir.PRIVATE and ir.dtypes.bits(ir.dtype_of(store.buffer)) == 4:
            compilation.warn(
                f"each 4-bit element of `{store.buffer.name}` is stored by two atomic operations, since another thread "
                "may have the rest of its byte; store neighbouring elements in one loop, from an even index",
                store.span,
            )
    return body


class _Vectorizer:
    def __init__(self, kernel: ir.Kernel, compilation: Compilation) -> None:
        self.widths, self.compilation = Widths(kernel, compilation), compilation

    def visit(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        if type(stmt) is not ir.For:
            return None if ir.blocks_of(stmt) and ir.find(stmt, ir.For) else stmt
        if stmt.kind != ir.ForKind.VECTORIZED:
            return self.serial(stmt, facts) or (None if ir.find(stmt.body, ir.For) else stmt)
        count, is_written = ir.as_int(stmt.extent), not ir.attrs(stmt).independent
        if (obstacle := _obstacle(stmt)) or count is None:
            body = ir.rewrite_knowing(stmt.body, facts.inside(stmt), self.visit)
            result = ir.loop(
                stmt.loop_var, stmt.extent, body, ir.ForKind.SERIAL if count is None else ir.ForKind.UNROLLED
            )
        else:
            copier = ThreadCopies.of(self.compilation.target) if ir.attrs(stmt).asynchronous else None
            lane = stmt.loop_var
            body = ir.substitute(stmt.body, {lane: ir.const(0, ir.dtype_of(lane))}) if count == 1 else stmt.body
            result = self.loop(VectorLanes(lane, count, is_written, copier), body, facts.inside(stmt))
        if is_written and count != 1 and _has_runs(stmt.body, stmt.loop_var) and not _is_widened(result):
            reason = obstacle or "its accesses are not known to be adjacent, aligned and independent of each other"
            self.compilation.warn(f"this loop is not vectorized: {reason}")
        return result

    def serial(self, loop: ir.For, facts: ir.Facts) -> ir.Body:
        """An innermost serial loop as vector loops, if that widens any of its accesses."""
        count, lane = ir.as_int(loop.extent) or 0, loop.loop_var
        if not 1 < count < 2**31 or ir.attrs(loop).rolled or ir.dtype_of(lane) not in ("int32", "int64"):
            return None
        if ir.find(loop.body, (ir.For, ir.While, ir.AttrStmt)) or not ir.is_pure(loop.body) or ir.has_jump(loop.body):
            return None
        body = inline_indices(loop.body, {lane})
        found = [access for access in ir.accesses(body) if access.scope not in ir.PRIVATE]
        tensors = {access.buffer for access in found if access.scope == "global"}
        may_overlap = len(tensors) > 1 and any(map(self.widths.may_alias, tensors))
        if may_overlap and any(access.writes and access.buffer in tensors for access in found):
            return None
        runs = sum(_steps(access.starts[-1], lane) for access in found if access.starts)
        if not runs:
            return None
        if count <= _SHORT and count * runs <= _MOST_HELD:
            result = ir.seq(self.loop(VectorLanes(lane, count, True, None), body, facts.inside(loop)))
        elif (length := math.gcd(count, _STRIP)) == 1 or ir.attrs(loop).unroll_factor:
            return None
        else:
            (outer, strip), (inner, step) = facts.counter("strip", count // length), facts.counter(lane.name, length)
            body = ir.substitute(body, {lane: (strip * length + step).expr(ir.dtype_of(lane))})
            body = self.loop(VectorLanes(inner, length, True, None), body, facts)
            result = ir.loop(outer, count // length, body, ir.ForKind.UNROLLED if count <= 2 * _SHORT else loop.kind)
        return result if _is_widened(result) else None

    def loop(self, lanes: VectorLanes, body: ir.Body, facts: ir.Facts, splits: int = 0) -> ir.Body:
        """Move the names, branches and loops that all lanes share out of the vector loop, then widen the rest."""
        stmts = ir.statements(body)
        written, inner = changed_by(stmts, lanes, self.widths), {lanes.lane, *ir.defined_in(stmts)}

        def is_fixed(node: Any) -> bool:
            return inner.isdisjoint(ir.variables(node)) and ir.is_pure(node) and not ir.variables(node) & written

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
        if lanes.copier and len(rest) > 1 and self.are_separate_fills(lanes, rest, facts):
            return [names, *(self.loop(lanes, stmt, facts, splits) for stmt in rest)]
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
                if copies and not _is_widened(then):
                    continue
                if test is condition:
                    otherwise = self.loop(lanes, [before, stmt.else_case, after], facts, splits + copies)
                else:
                    otherwise = unrolled(lanes.lane, lanes.count, rest)
                return [names, ir.if_then(test, then, self.compilation.clone(otherwise))]
        with ir.at(rest[0].span):
            loops = (at for at, stmt in enumerate(rest) if type(stmt) is ir.For and is_fixed(stmt.extent))
            at = next((at for at in loops if not copies or _has_runs(rest[at], lanes.lane)), None)
            staged = None if at is None else self.around(lanes, rest, at, facts, splits)
            return [names, staged or VectorLoop(lanes, rest, facts, self.widths).lower()]

    def are_separate_fills(self, lanes: VectorLanes, stmts: list[ir.Stmt], facts: ir.Facts) -> bool:
        """Whether each statement writes only its own part of shared memory, so that it can be a copy by itself."""
        overlaps = Overlaps(lanes, stmts, facts, self.widths)
        return (
            ir.is_pure(stmts)
            and not overlaps.defined
            and all(
                each.scope == "shared"
                and not overlaps.may_meet(each.buffer, each.starts, ir.accesses(stmts[:at] + stmts[at + 1 :]))
                for at, stmt in enumerate(stmts)
                for each in ir.accesses(stmt)
                if each.writes
            )
        )

    def around(self, lanes: VectorLanes, stmts: list[ir.Stmt], at: int, facts: ir.Facts, splits: int) -> ir.Body:
        """All lanes do what precedes an inner loop, then each of its iterations, then the rest; None if they cannot."""
        found = kept_apart(lanes, [stmts[:at], [stmts[at]], stmts[at + 1 :]], self.compilation)
        if found is None or ir.has_jump(stmts[at].body):
            return None
        arrays, (before, (loop,), after) = found
        inside = facts.inside(loop)
        overlaps = Overlaps(lanes, [*before, loop, *after], inside, self.widths)
        own = {stmt.buffer for stmt in ir.find([*before, loop, *after], ir.AllocBuffer)}
        writes = (each for each in overlaps.accesses if each.writes and each.buffer not in own)
        if any(overlaps.crosses(access.buffer, access.starts, True) for access in writes):
            return None
        return [
            arrays,
            self.loop(lanes, before, facts, splits),
            ir.map_blocks(loop, lambda block: self.loop(lanes, block, inside, splits)),
            self.loop(lanes, after, facts, splits),
        ]


def _obstacle(loop: ir.For) -> str | None:
    """Why no access can leave a vector loop."""
    if ir.as_int(loop.extent) is None:
        return "its length is known only at run time"
    if any(inner.kind == ir.ForKind.VECTORIZED for inner in ir.find(loop.body, ir.For)):
        return "it holds another vector loop"
    if ir.has_jump(loop.body):
        return "an iteration may end early"
    is_ordered = any(ir.any_attr(call, "order") not in (None, "relaxed") for call in ir.find(loop.body, ir.Call))
    if is_ordered or synchronizations(loop.body):
        return "no access may pass the barrier, fence or ordered atomic in it"
    return None


def _is_widened(body: ir.Body) -> bool:
    return bool(ir.calls(ir.statements(body), ops.MOVE, ops.CONVERT_PAIR, ops.ATOMIC_VECTOR))


def _has_memory(body: ir.Stmt) -> bool:
    return any(access.scope in ("global", "shared") for access in ir.accesses(body))


def _has_runs(body: ir.Stmt, lane: ir.Var) -> bool:
    return any(each.scope not in ir.PRIVATE and lane in ir.variables(each.starts[-1:]) for each in ir.accesses(body))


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
