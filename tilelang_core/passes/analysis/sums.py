"""Whether a kernel is a sum over the iterations of one loop, so that several blocks can each take some of them."""

from __future__ import annotations

from dataclasses import dataclass

from ... import ir
from ...ir import ops
from ..building import regions
from . import loads
from .gemm import Gemm

_EXACT_ENOUGH = ("float32", "int32")  # Narrower sums would be rounded once more for each part.


@dataclass
class Summation:
    """A kernel's statements around its loop of GEMMs, which hands nothing on but what it adds to its `sums`."""

    before: list[ir.Stmt]
    loop: ir.For
    after: list[ir.Stmt]
    sums: list[ir.Buffer]

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = ir.static_shape(self.sums[0])
        return rows, columns


def find(kernel: ir.Kernel, storage: ir.Storage, facts: ir.Facts) -> Summation | str:
    """The kernel as a sum, or why it is none. `storage` must know the host's views too."""
    stmts = ir.statements(kernel.body)
    places = [at for at, stmt in enumerate(stmts) if ir.calls(stmt, ops.GEMM)]
    if len(places) != 1 or not loads.stages_of(loop := stmts[places[0]]):
        return "its GEMMs are not all in one pipelined loop at the top of the kernel"
    before, after = stmts[: places[0]], stmts[places[0] + 1 :]
    if stmt := next(filter(_is_more_than_arithmetic, ir.walk(stmts)), None):
        return f"line {ir.location(stmt.span)[1]} does more than compute on whole tiles"
    results = {buffer for buffer in storage.written(stmts) if ir.scope_of(buffer) == "global"}
    if early := results & storage.touched([before, loop]):
        return f"`{min(each.name for each in early)}` is written by the kernel, and used before the loop has ended"
    inner = set(ir.defined_in(loop))
    written = dict.fromkeys(each.buffer for each in ir.accesses(loop) if each.writes and each.buffer not in inner)
    sums = [buffer for buffer in written if buffer in storage.read(after) or not _is_replaced(buffer, before, loop)]
    for buffer in sums:
        if not _is_only_added_to(buffer, sums, loop, facts.inside(loop)):
            return f"`{buffer.name}` is handed on by the loop, and is not a plain sum"
        if ir.dtype_of(buffer) not in _EXACT_ENOUGH:
            return f"`{buffer.name}` is summed in {ir.dtype_of(buffer)}"
    if len(shapes := {tuple(ir.static_shape(buffer)) for buffer in sums}) != 1 or len(min(shapes)) != 2:
        return "its sums are not matrices of one shape"
    return Summation(before, loop, after, sums)


def _is_more_than_arithmetic(stmt: ir.Stmt) -> bool:
    for call in ir.find(ir.own_exprs(stmt), ir.Call):
        op = ir.op_of(call)
        if op is ops.FROM_ADDRESS or (op is ops.VIEW and ir.scope_of(call.args[0]) != "global"):
            return True
        if (op in (ops.COPY, ops.FILL) and ir.attrs(call).combiner) or ir.any_attr(call, "asynchronous"):
            return True
        if ir.kind_of(call) in (ir.Kind.THREAD, ir.Kind.SYNC):
            return True
    return type(stmt) in (ir.While, ir.AttrStmt, ir.Break, ir.Continue)


def _elementwise_store(stmt: ir.Stmt, buffer: ir.Buffer) -> ir.Store | None:
    """The store of a parallel loop that does nothing but give each element of a buffer a value."""
    if not (loop := ir.ParallelLoop.of(stmt)) or not ir.statements(loop.body):
        return None
    *binds, store = ir.statements(loop.body)
    is_alone = type(store) is ir.Store and all(type(each) is ir.Bind for each in binds)
    return store if is_alone and store.buffer.same_as(buffer) and regions.stores_whole(loop, store) else None


def _uses(buffer: ir.Buffer, root: ir.Body) -> int:
    return sum(access.buffer.same_as(buffer) for access in ir.accesses(root))


def ends_cleared(buffer: ir.Buffer, stmts: list[ir.Stmt]) -> bool:
    """Whether the last statement that uses a buffer sets all of it to zero."""
    last = next((stmt for stmt in reversed(stmts) if _uses(buffer, stmt)), None)
    if ir.op_of(last) is not ops.FILL:
        return False
    region, value = ir.args(last)
    return regions.is_whole(region) and type(value) in (ir.IntImm, ir.FloatImm) and value.value == 0


def _is_replaced(buffer: ir.Buffer, before: list[ir.Stmt], loop: ir.For) -> bool:
    """Whether each iteration finds a buffer cleared, or overwrites all of it before it reads any."""
    if ends_cleared(buffer, before) and ends_cleared(buffer, ir.statements(loop.body)):
        return True
    first = next(stmt for stmt in ir.statements(loop.body) if _uses(buffer, stmt))
    if _uses(buffer, first) > 1:
        return False
    if gemm := Gemm.of(first):
        target = gemm.c.region if ir.as_int(gemm.accumulate) == 0 else None
    elif ir.op_of(first) in (ops.COPY, ops.FILL):
        target = ir.args(first)[ir.op_of(first) is ops.COPY]
    else:
        return _elementwise_store(first, buffer) is not None
    return target is not None and target.source.same_as(buffer) and regions.is_whole(target)


def restarts(gemm: Gemm, loop: ir.For, facts: ir.Facts) -> bool:
    """Whether a GEMM overwrites its result in the loop's first iteration, and adds to it in all the others."""
    k, accumulate = loop.loop_var, gemm.accumulate
    first, later = (facts.decide(ir.substitute(accumulate, {k: value})) for value in (ir.const(0), ir.add(k, 1)))
    return ir.variables(accumulate) == {k} and (ir.as_int(first), ir.as_int(later)) == (0, 1)


def _is_only_added_to(buffer: ir.Buffer, sums: list[ir.Buffer], loop: ir.For, facts: ir.Facts) -> bool:
    def adds(stmt: ir.Stmt, is_first: bool) -> bool:
        uses = sum(_uses(each, stmt) for each in sums)
        if gemm := Gemm.of(stmt):
            is_whole = uses == 1 and gemm.c.buffer.same_as(buffer) and regions.is_whole(gemm.c.region)
            return is_whole and (ir.as_int(gemm.accumulate) == 1 or (is_first and restarts(gemm, loop, facts)))
        store = _elementwise_store(stmt, buffer)
        if store is None or uses != 2 or type(store.value) is not ir.Add:
            return False
        return any(ir.same(term, ir.load(buffer, store.indices)) for term in (store.value.a, store.value.b))

    users = [stmt for stmt in ir.statements(loop.body) if _uses(buffer, stmt)]
    return ir.scope_of(buffer) == "fragment" and all(adds(stmt, stmt is users[0]) for stmt in users)
