"""Wide memory accesses for the loops whose iterations are independent.

Arithmetic stays scalar. Loads of neighbouring elements move ahead of the loop into registers, and stores move behind
it, each as accesses of up to 16 bytes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from .. import ir
from ..ir import ops
from .driver import Compilation, kernel_pass
from .lowering.context import unrolled

_PAIRED = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_SUMMED = ("float32", "float16", "bfloat16")


@kernel_pass
def vectorize(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Merges each thread's accesses of neighbouring elements into wide ones, and its conversions into pairs."""
    vectorizer = _Vectorizer(ir.Storage(kernel.body), compilation)
    return ir.rewrite_knowing(kernel.body, facts, vectorizer.visit)


@dataclass(frozen=True)
class _Run:
    """The neighbouring elements that one access touches as the loop goes by."""

    buffer: ir.Buffer
    leading: list[ir.Expr]
    first: ir.Index
    dtype: str  #: Of the last index.
    place: ir.Index  #: The position within the run, by iteration.
    length: int
    width: int  #: The most elements that are aligned to go at once.

    def part(self, offset: ir.Index, width: int) -> ir.Region:
        starts = [*self.leading, (self.first + offset).expr(self.dtype)]
        return ir.region(self.buffer, starts, [*[1] * len(self.leading), width])


class _Vectorizer:
    def __init__(self, storage: ir.Storage, compilation: Compilation) -> None:
        self.storage, self.compilation = storage, compilation

    def visit(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        if type(stmt) is not ir.For or not (stmt.kind == ir.ForKind.VECTORIZED or self.is_plain_copy(stmt)):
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

    def is_plain_copy(self, loop: ir.For) -> bool:
        """A short serial loop that moves a run between registers and memory is as good as a vector loop."""
        store = loop.body
        if type(store) is not ir.Store or not 1 < (ir.as_int(loop.extent) or 0) <= 64:
            return False
        value = store.value.value if type(store.value) is ir.Cast else store.value
        if type(value) is not ir.Load or self.storage.of(value.source).same_as(self.storage.of(store.buffer)):
            return False
        scopes = {ir.scope_of(store.buffer), ir.scope_of(value.source)}
        return len(scopes) == 2 and "var" not in scopes and loop.loop_var in ir.variables(store.indices[-1])

    def loop(self, lane: ir.Var, count: int, body: ir.Stmt, facts: ir.Facts, asynchronous: bool) -> ir.Body:
        """Move the names, branches and loops that all lanes share out of the vector loop, then widen the rest."""
        stmts = ir.statements(body)
        if not stmts:
            return []
        first, written = stmts[0], self.storage.written(body)

        def is_fixed(node: Any) -> bool:
            return lane not in ir.variables(node) and ir.is_pure(node) and not self.storage.read(node) & written

        def again(inner: ir.Body, here: ir.Facts) -> ir.Body:
            return self.loop(lane, count, ir.seq(inner), here, asynchronous)

        with ir.at(first.span):
            if type(first) is ir.Bind and is_fixed(first.value):
                return [first, again(stmts[1:], facts.after(first))]
            if len(stmts) == 1 and type(first) is ir.IfThenElse:
                condition = self.for_all_lanes(first.condition, lane, count, facts)
                if is_fixed(condition):
                    then = again(first.then_case, facts.given(condition))
                    return ir.if_then(condition, then, again(first.else_case, facts))
                ends = self.at_both_ends(condition, lane, count, facts)
                if ends is not None and is_fixed(ends) and self.has_memory(body):
                    then = again(first.then_case, facts.given(ends))
                    return ir.if_then(ends, then, self.compilation.clone(unrolled(lane, count, body)))
            if len(stmts) == 1 and type(first) is ir.For and is_fixed(first.extent) and not ir.has_jump(first.body):
                stores = [access for access in ir.accesses(body) if access.writes]
                if all(lane in ir.variables(access.starts) for access in stores):
                    return ir.map_blocks(first, lambda inner: again(inner, facts.inside(first)))
            return _Loop(lane, count, facts, self).lower(stmts, asynchronous)

    def has_memory(self, body: ir.Stmt) -> bool:
        return any(access.scope in ("global", "shared") for access in ir.accesses(body))

    def for_all_lanes(self, condition: Any, lane: ir.Var, count: int, facts: ir.Facts) -> ir.Expr:
        """The condition with each comparison that no run straddles taken at the first lane."""
        if type(condition) in (ir.And, ir.Or):
            return ir.map_operands(condition, lambda part: self.for_all_lanes(part, lane, count, facts))
        if lane in ir.variables(condition) and (margin := facts.margin(condition)) is not None:
            moving, rest = margin.split([lane])
            rising, falling = (moving - facts.index(lane)).value == 0, (moving + facts.index(lane)).value == 0
            if (rising and rest.multiple % count == 0) or (falling and (rest + 1).multiple % count == 0):
                return _at(condition, lane, 0)
        return condition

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
                return _at(condition, lane, end)
        return None


def _at(node: Any, lane: ir.Var, value: int) -> Any:
    """An expression in one lane, folded."""
    if type(node) is ir.Var:
        return ir.const(value, ir.dtype_of(lane)) if node.same_as(lane) else node
    return ir.map_operands(node, lambda operand: _at(operand, lane, value))


class _Loop:
    """One vector loop, as wide loads, then its scalar body, then wide stores."""

    def __init__(self, lane: ir.Var, count: int, facts: ir.Facts, vectorizer: _Vectorizer) -> None:
        self.lane, self.count, self.facts, self.vectorizer = lane, count, facts, vectorizer
        self.storage, self.compilation = vectorizer.storage, vectorizer.compilation
        self.unknown: set[ir.Var] = set()  #: What the body itself defines or changes.
        self.before: list[ir.Body] = []
        self.after: list[ir.Body] = []
        self.changed: set[ir.Buffer] = set()  #: What the statements so far have written.
        self.loaded: list[tuple[ir.Load, ir.Expr]] = []

    def lower(self, stmts: list[ir.Stmt], asynchronous: bool) -> ir.Body:
        written = self.storage.written(stmts)
        views = [view for view, base in self.storage.bases.items() if base in written]
        self.unknown = {*ir.defined_in(stmts), *written, *views}
        if len(stmts) == 1 and (direct := self.direct(stmts[0], asynchronous)) is not None:
            return direct
        body = []
        for position, stmt in enumerate(stmts):
            with ir.at(stmt.span):
                if not ir.blocks_of(stmt):
                    stmt = ir.map_exprs(stmt, lambda node: self.hoist(node, ir.expr(True)))
                self.changed |= self.storage.written(stmt)
                body.append(self.sink(stmt, stmts[position + 1 :]))
        return [self.before, self.paired(ir.seq(body)), self.after]

    def run(self, buffer: ir.Buffer, indices: Any) -> _Run | None:
        """The run that an access makes, if it is adjacent and aligned enough for a wide one."""
        facts, lane = self.facts, self.facts.index(self.lane)
        indices = [index.args[0] if ir.op_of(index) is ops.CHECKED else index for index in indices]
        known_ahead = not ir.variables(indices) & self.unknown and ir.is_pure(indices)
        *leading, last = indices
        if not known_ahead or ir.dtype_of(last) not in ("int32", "int64") or not self.compilation.is_aligned(buffer):
            return None
        leading = [facts.simplify(index) for index in leading]
        moving, first = facts.index(last).split([self.lane])
        # Several lanes may take each element, as when they unpack it.
        repeats = (times for times in (1, 2, 4, 8) if self.count % times == 0 and (moving - lane // times).value == 0)
        repeat = next(repeats, None)
        if repeat is None or not moving.terms or self.lane in ir.variables(leading):
            return None
        strides = [facts.exact(stride) for stride in ir.strides_of(buffer)]
        if strides[-1].value != 1:
            return None
        rows = [(facts.index(index) * stride).multiple for index, stride in zip(leading, strides, strict=False)]
        length, bits = self.count // repeat, ir.dtypes.bits(ir.dtype_of(buffer))
        width = math.gcd(128 // bits, length, first.multiple, *rows)
        return _Run(buffer, leading, first, ir.dtype_of(last), moving, length, width) if width > 1 else None

    def moves(self, target: _Run, source: _Run, op: ir.Op = ops.MOVE, *more: Any, width: int = 0) -> ir.Stmt:
        width = width or min(target.width, source.width)
        parts = target.length // width
        name, part = self.facts.counter("part", parts)
        return unrolled(name, parts, op.stmt(target.part(part * width, width), source.part(part * width, width), *more))

    def registers(self, like: _Run) -> _Run:
        held = self.compilation.scratch(f"{like.buffer.name}_run", [like.length], ir.dtype_of(like.buffer), "local")
        self.before.append(ir.allocate(held))
        return _Run(held, [], ir.Index.of(0), "int32", like.place, like.length, like.width)

    def direct(self, stmt: ir.Stmt, asynchronous: bool) -> ir.Body:
        """A plain copy needs no registers of its own."""
        if type(stmt) is not ir.Store or type(stmt.value) is not ir.Load:
            return None
        if self.storage.of(stmt.value.source).same_as(self.storage.of(stmt.buffer)):
            return None
        target, source = self.run(stmt.buffer, stmt.indices), self.run(stmt.value.source, stmt.value.indices)
        if target is None or source is None or not target.length == source.length == self.count:
            return None
        scopes = ir.scope_of(source.buffer), ir.scope_of(target.buffer)
        if asynchronous and scopes == ("global", "shared") and source.buffer.name not in self.compilation.safe_values:
            width = math.gcd(target.width, source.width, self.facts.exact(ir.shape_of(source.buffer)[-1]).multiple)
            if width * ir.dtypes.bits(ir.dtype_of(source.buffer)) >= 32:
                return self.moves(target, source, ops.CP_ASYNC, True, width=width)
        return self.moves(target, source) if scopes.count("local") == 1 else None

    def hoist(self, node: Any, condition: ir.Expr) -> Any:
        """An expression, evaluated under `condition`, whose loads of runs come from registers."""
        if ir.op_of(node) is ops.IF_THEN_ELSE:
            test, a, b = node.args
            test = self.vectorizer.for_all_lanes(test, self.lane, self.count, self.facts)
            if ir.variables(test) & {self.lane, *self.unknown} or not ir.is_pure(test):
                return ir.if_then_else(self.hoist(test, condition), a, b)
            a = self.hoist(a, ir.all_of([condition, test]))
            b = self.hoist(b, ir.all_of([condition, ir.negate(test)]))
            return ir.if_then_else(test, a, b)
        if type(node) in (ir.And, ir.Or):
            return ir.binary(type(node), self.hoist(node.a, condition), node.b)
        if type(node) is ir.Load and (value := self.loaded_ahead(node, condition)) is not None:
            return value
        return ir.map_operands(node, lambda operand: self.hoist(operand, condition))

    def loaded_ahead(self, load: ir.Load, condition: ir.Expr) -> ir.Expr | None:
        """The register that a wide load before the loop puts this element in, if there can be one."""
        if ir.scope_of(load.source) in ir.PRIVATE or self.storage.of(load.source) in self.changed:
            return None
        for earlier, value in self.loaded:
            if ir.same(earlier, load):
                return value
        run = self.run(load.source, load.indices)
        if run is None:
            return None
        held = self.registers(run)
        self.before.append(ir.if_then(condition, self.moves(held, run)))
        value = ir.load(held.buffer, [run.place.expr()])
        if ir.as_int(condition) == 1:
            self.loaded.append((load, value))
        return value

    def sink(self, stmt: ir.Stmt, later: list[ir.Stmt]) -> ir.Stmt:
        """A store or atomic sum of a run, as a store to registers and a wide access after the loop."""
        if self.is_wide_sum(stmt):
            element, value = ir.args(stmt)
            op, buffer, indices = ops.ATOMIC_VECTOR, element.source, ir.starts(element)
        elif type(stmt) is ir.Store and ir.scope_of(stmt.buffer) not in ir.PRIVATE:
            op, buffer, indices, value = ops.MOVE, stmt.buffer, stmt.indices, stmt.value
        else:
            return stmt
        run = self.run(buffer, indices)
        if run is None or run.length != self.count or self.storage.of(buffer) in self.storage.touched(later):
            return stmt
        held = self.registers(run)
        self.after.append(self.moves(run, held, op))
        return ir.store(held.buffer, [run.place.expr()], value)

    def is_wide_sum(self, stmt: ir.Stmt) -> bool:
        """Whether a statement is an atomic of which the device can do several at once."""
        if ir.op_of(stmt) is not ops.ATOMIC or not self.compilation.has("vector_atomics"):
            return False
        options, buffer = ir.attrs(stmt), ir.args(stmt)[0].source
        is_relaxed_sum = options["combiner"] == "sum" and options.get("order", "relaxed") == "relaxed"
        return is_relaxed_sum and ir.scope_of(buffer) == "global" and ir.dtype_of(buffer) in _SUMMED

    def paired(self, body: ir.Stmt) -> ir.Stmt:
        """The scalar loop; two lanes at a time if all it does is narrow float32 values into registers."""
        run = self.run(body.buffer, body.indices) if _narrows_into_registers(body) else None
        if run is None or run.length != self.count:
            return ir.loop(self.lane, self.count, body, ir.ForKind.UNROLLED)
        name, pair = self.facts.counter("pair", self.count // 2)
        lanes = [(pair * 2 + half).expr(ir.dtype_of(self.lane)) for half in (0, 1)]
        halves = [ir.substitute(body.value.value, {self.lane: lane}) for lane in lanes]
        return unrolled(name, self.count // 2, ops.CONVERT_PAIR.stmt(run.part(pair * 2, 2), *halves))


def _narrows_into_registers(stmt: ir.Stmt) -> bool:
    if type(stmt) is not ir.Store or ir.scope_of(stmt.buffer) != "local" or type(stmt.value) is not ir.Cast:
        return False
    cast = stmt.value
    narrows = ir.dtype_of(cast) in _PAIRED and ir.dtype_of(cast.value) == "float32"
    return narrows and ir.is_pure(cast) and stmt.buffer not in ir.variables(cast)
