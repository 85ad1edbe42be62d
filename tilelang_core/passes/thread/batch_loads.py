"""Loop fission that starts the loads of several iterations together, so that a thread waits for memory once.

    for k in T.unroll(4):                 ->   for k in T.unroll(4):
        if p[k] >= 0: y += X[p[k]] / d             if p[k] >= 0: X_early[k] = X[p[k]]
                                               for k in T.unroll(4):
                                                   if p[k] >= 0: y += X_early[k] / d

Device compilers move no load above a branch, and a division holds one. Each load keeps the conditions that it had.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ... import ir
from ...ir import ops
from ..analysis.vector_widths import constant_tensors
from ..driver import Compilation, kernel_pass

_MOST_BITS = 32 * 32  # Of the registers that hold a batch.
_MOST_BUSY = 96 * 4  # The bytes of arrays that a loop may already work on.
_LONGEST_SERIAL = 8  # Iterations in the batch of a loop that was not unrolled.
_BRANCHING = ("divide", "sqrt", "pow", "sin", "cos", "tan", "log1p")
_PASSABLE = (ops.MOVE, ops.CONVERT_PAIR, ops.SHUFFLE, ops.ASSUME)


@kernel_pass
def batch_loads(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Starts the loads of several iterations before the branches and the arithmetic of the first."""
    storage, constant = ir.Storage(kernel.body), constant_tensors(kernel, compilation)
    room = _MOST_BITS // (2 if kernel.threads > 512 else 1)

    def visit(stmt: ir.Stmt) -> ir.Body:
        if not storage.read(stmt) & constant:
            return stmt
        if type(stmt) is not ir.For or not _is_candidate(stmt):
            return None
        count, bits = stmt.extent.value, _Fission(stmt, constant, storage, ir.buffer).bits
        most = 2 * (ir.attrs(stmt).unroll_factor or 0) or _LONGEST_SERIAL
        longest = min(count if stmt.kind == ir.ForKind.UNROLLED else most, bits and room // bits)
        length = max((each for each in range(2, longest + 1) if count % each == 0), default=0)
        if not length:
            return None
        outer = ir.var("batch", ir.dtype_of(stmt.loop_var))
        counter = ir.add(ir.mul(outer, length), stmt.loop_var) if length < count else stmt.loop_var
        inner = ir.loop(stmt.loop_var, length, ir.substitute(stmt.body, {stmt.loop_var: counter}), ir.ForKind.UNROLLED)
        fission = _Fission(inner, constant, storage, compilation.scratch)
        batch = [fission.arrays, compilation.clone(fission.early), fission.late]
        return ir.loop(outer, count // length, batch, stmt.kind) if length < count else batch

    return ir.rewrite(kernel.body, visit)


def _is_candidate(loop: ir.For) -> bool:
    """Whether a loop has a branch to get loads past, nothing that orders them, and registers to spare."""
    if (ir.as_int(loop.extent) or 0) < 2 or ir.attrs(loop).rolled or ir.has_jump(loop.body):
        return False
    calls = ir.find(loop.body, ir.Call)
    if not all(ir.kind_of(call) is ir.Kind.PURE or ir.op_of(call) in _PASSABLE for call in calls):
        return False
    arrays = {access.buffer for access in ir.accesses(loop.body) if access.scope == "local"}
    if sum(map(ir.bytes_of, arrays)) > _MOST_BUSY:
        return False
    divides = any(ir.dtypes.is_float(ir.dtype_of(node)) for node in ir.find(loop.body, ir.Div))
    functions = ir.calls(loop.body, *(ops.MATH[name] for name in _BRANCHING))
    arms = (ir.blocks_of(each) for each in ir.find(loop.body, ir.IfThenElse))
    branches = any(len(ir.accesses(each)) > 2 for each in arms)  # A branch around one copy becomes a predicate.
    branches |= any(map(_is_costly_mask, calls))
    return divides or branches or not all(ir.attrs(call).fast for call in functions)


def _is_costly_mask(node: ir.Expr) -> bool:
    """Whether this is a load or a constant, chosen by several tests with divisions. It is then a branch."""
    if ir.op_of(node) is not ops.IF_THEN_ELSE:
        return False
    test, load, otherwise = node.args
    divides = type(test) is ir.And and bool(ir.slow_divisions(test))
    return divides and type(load) is ir.Load and ir.scope_of(load.source) == "global" and not ir.variables(otherwise)


class _Fission:
    """A loop as its `early` part, which only loads into `arrays`, and its `late` part. `make` makes a buffer."""

    def __init__(
        self, loop: ir.For, constant: set[ir.Buffer], storage: ir.Storage, make: Callable[..., ir.Buffer]
    ) -> None:
        self.constant, self.storage, self.make = constant, storage, make
        written = storage.written(loop.body)
        touched = {access.buffer for access in ir.accesses(loop.body)}
        tensors = {buffer for buffer in touched if ir.scope_of(buffer) == "global"}
        #: What the early part cannot use, because the loop may change it or defines it from something that it changes.
        self.late_only = {buffer for buffer in touched if storage.of(buffer) in written}
        self.late_only |= {buffer for buffer in tensors if storage.of(buffer) not in constant}
        self.late_only |= set(filter(ir.is_buffer, ir.defined_in(loop.body)))
        self.arrays: list[ir.Stmt] = []
        self.bits = 0  #: Of the registers that each iteration's loads take.
        self.early, self.late = self.loop(loop, [])

    def loop(self, loop: ir.For, loops: list[ir.For]) -> tuple[ir.Stmt, ir.Stmt]:
        parts = self.block(loop.body, [*loops, loop])
        early, late = (ir.loop(loop.loop_var, loop.extent, part, ir.ForKind.UNROLLED) for part in parts)
        return early, late

    def is_early(self, node: Any) -> bool:
        return ir.is_pure(node) and self.late_only.isdisjoint(ir.variables(node))

    def block(self, body: ir.Body, loops: list[ir.For]) -> tuple[ir.Body, ir.Body]:
        early, late = [], []
        for stmt in ir.statements(body):
            with ir.at(stmt.span):
                first, second = self.statement(stmt, loops)
            early.append(first)
            late.append(second)
        return early, late

    def statement(self, stmt: ir.Stmt, loops: list[ir.For]) -> tuple[ir.Body, ir.Body]:
        if ir.op_of(stmt) is ops.MOVE and self.can_start(source := ir.args(stmt)[1]):
            length = ir.extents(source)[-1].value
            array, first = self.registers(source.source, length, loops)
            held = ir.region(array, [first], [length])
            return ops.MOVE.stmt(held, source), ops.MOVE.stmt(ir.args(stmt)[0], held)
        if type(stmt) is ir.For and stmt.kind == ir.ForKind.UNROLLED and (ir.as_int(stmt.extent) or 0) > 0:
            return self.loop(stmt, loops)
        if ir.blocks_of(stmt) and type(stmt) is not ir.IfThenElse:
            return None, stmt
        loads: list[ir.Stmt] = []
        stmt = ir.map_exprs(stmt, lambda node: self.value(node, ir.expr(True), loops, loads))
        if type(stmt) is ir.IfThenElse and self.is_early(stmt.condition):
            before, then = self.bits, self.block(stmt.then_case, loops)
            # The other arm's loads would take registers of their own, and it is usually the edge of a tensor.
            otherwise = (None, stmt.else_case) if self.bits > before else self.block(stmt.else_case, loops)
            arms = zip(then, otherwise, strict=True)
            first, second = (ir.if_then(stmt.condition, *arm) for arm in arms)
            return [loads, first], second
        is_name = type(stmt) is ir.Bind
        if (is_name and self.is_early(stmt.value)) or (
            ir.op_of(stmt) is ops.ASSUME and self.is_early(ir.args(stmt)[0])
        ):
            return [loads, stmt], stmt
        self.late_only.update([stmt.var] if is_name else [])
        return loads, stmt

    def value(self, node: Any, condition: ir.Expr, loops: list[ir.For], loads: list[ir.Stmt]) -> Any:
        """An expression that is evaluated under `condition`, with registers for the loads that go into `loads`."""
        if _is_costly_mask(node) and self.is_early(node):  # So that its tests are made once.
            return self.started(node, node.args[1].source, condition, loops, loads)
        if ir.op_of(node) is ops.IF_THEN_ELSE:
            test, *arms = self.value(node.args[0], condition, loops, loads), *list(node.args)[1:]
            if self.is_early(test):
                conditions = (ir.all_of([condition, each]) for each in (test, ir.negate(test)))
                arms = [self.value(arm, each, loops, loads) for arm, each in zip(arms, conditions, strict=True)]
            return ir.if_then_else(test, *arms)
        if type(node) in (ir.And, ir.Or):
            return ir.binary(type(node), self.value(node.a, condition, loops, loads), node.b)
        node = ir.map_operands(node, lambda operand: self.value(operand, condition, loops, loads))
        if type(node) is not ir.Load or not self.can_start(node):
            return node
        return self.started(node, node.source, condition, loops, loads)

    def started(
        self, node: ir.Expr, tensor: ir.Buffer, condition: ir.Expr, loops: list[ir.For], loads: list[ir.Stmt]
    ) -> ir.Expr:
        """The register for a value from a tensor, whose load goes into `loads`."""
        array, place = self.registers(tensor, 1, loops)
        loads.append(ir.if_then(condition, ir.store(array, [place], node)))
        return ir.load(array, [place])

    def can_start(self, access: ir.Load | ir.Region) -> bool:
        return self.storage.of(access.source) in self.constant and self.is_early(access)

    def registers(self, tensor: ir.Buffer, length: int, loops: list[ir.For]) -> tuple[ir.Buffer, ir.Expr]:
        """An array with a run for each iteration of these loops, and where this iteration's starts."""
        dtype, counts, place = ir.dtype_of(tensor), [loop.extent.value for loop in loops], ir.expr(0)
        self.bits += math.prod(counts[1:]) * max(32, length * ir.dtypes.bits(dtype))
        for loop, count in zip(loops, counts, strict=True):
            place = ir.add(ir.mul(place, count), ir.cast(loop.loop_var, "int32"))
        array = self.make(f"{tensor.name}_early", [math.prod(counts) * length], dtype, "local")
        self.arrays.append(ir.allocate(array))
        return array, ir.mul(place, length)
