"""A loop in which threads stride over a tensor becomes a parallel loop, so that each can take neighbouring elements.

    for i in T.serial(tx, n, 256):   ->   for turns in T.serial(T.ceildiv(n, 2048)):
        B[i] = A[i]                           for turn, t in T.Parallel(8, 256):
                                                  if (i := turns * 2048 + turn * 256 + t) < n: B[i] = A[i]

A block still does the same iterations with the same values. Only the thread that does each changes.
"""

from __future__ import annotations

from ... import ir
from ...ir import Effect
from ..analysis.divergence import Divergence
from ..analysis.vector_widths import constant_tensors
from ..building.inlining import inline_indices
from ..driver import Compilation, kernel_pass

_TURNS = 8  # That are shared out at a time.
_MOST_NAMES = 16  # In a value that is written out.


@kernel_pass
def share_strided_loops(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Deals out the iterations of a grid-stride loop anew, so that its accesses can be wide."""
    communicates = ir.calls_that_may(kernel.body, Effect.ATOMIC | Effect.EXTERNAL | Effect.EXITS)
    if kernel.thread not in ir.variables(kernel.body) or communicates:
        return kernel.body
    divergence, storage = Divergence.of(kernel), ir.Storage(compilation.func.body)
    constant, values, repeated = constant_tensors(kernel, compilation), dict[ir.Var, ir.Expr](), set[ir.Var]()

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        if type(stmt) is ir.Bind and ir.is_arithmetic(stmt.value) and divergence.varies(stmt.value):
            value = ir.substitute(stmt.value, values)
            values.update({stmt.var: value} if len(ir.find(value, ir.Var)) <= _MOST_NAMES else {})
        if ir.is_collective(stmt) or type(stmt) not in (ir.For, ir.While, ir.IfThenElse):
            return stmt
        if type(stmt) is ir.For and is_plain(loop := ir.substitute(stmt, values)):
            body = inline_indices(loop.body, {kernel.thread, loop.loop_var})
            if owns_its_elements(body, loop.loop_var, here.inside(loop)):
                return _shared(loop, body, kernel, here) or stmt
        repeated.update(ir.defined_in(stmt) if type(stmt) is not ir.IfThenElse else ())
        return stmt if divergence.splits(stmt) else None

    def is_plain(loop: ir.For) -> bool:
        """Whether a loop has nothing of a thread's own but its number, and alone touches the tensors that it writes."""
        if ir.find(loop.body, (ir.For, ir.While, ir.AttrStmt)) or not ir.is_pure(loop) or ir.has_jump(loop.body):
            return False
        own, written = {kernel.thread, *ir.defined_in(loop)}, storage.written(loop)
        inside, everywhere = (
            sum(storage.of(each.buffer) in written for each in ir.accesses(root)) for root in (loop, kernel.body)
        )
        is_alone = inside == everywhere and storage.read(loop) - written - own <= constant
        return bool(constant) and is_alone and not divergence.varies(list(ir.variables(loop) - own))

    def owns_its_elements(body: ir.Stmt, counter: ir.Var, here: ir.Facts) -> bool:
        """Whether each thread and turn has its own element of the outputs, and the same one whenever the loop runs."""
        found, defined = ir.accesses(body), {*ir.defined_in(body)}
        writes = [access for access in found if access.writes and access.buffer not in defined]
        for write in writes:
            others = (each for each in found if storage.of(each.buffer).same_as(storage.of(write.buffer)))
            if write.scope != "global" or not all(
                ir.same([each.buffer, *each.starts], [write.buffer, *write.starts]) for each in others
            ):
                return False
            moving, rest = here.index(write.starts[-1]).split([counter, kernel.thread])
            turns, stride = moving - here.thread, (moving - here.thread).multiple
            is_strided = stride >= kernel.threads and (turns - here.index(counter) * stride).value == 0
            is_fixed = ir.variables(write.starts[:-1]).isdisjoint({counter, kernel.thread, *defined})
            if not (is_strided and is_fixed and rest.variables.isdisjoint(defined | repeated)):
                return False
            if any(map(ir.is_buffer, rest.variables)):
                return False
        return bool(writes)

    return ir.rewrite_knowing(kernel.body, facts, visit)


def _shared(loop: ir.For, body: ir.Stmt, kernel: ir.Kernel, facts: ir.Facts) -> ir.Stmt | None:
    """None unless the first thread is known to take the most turns."""
    extent, dtype = facts.exact(loop.extent), ir.dtype_of(loop.loop_var)
    length = max(1, int(min(_TURNS, extent.high)))
    outer, turn, thread = ir.var("turns", dtype), ir.var("turn"), ir.var("t")
    uneven, rest = extent.split([kernel.thread])
    margin = extent - 1 - facts.index(loop.loop_var)
    if uneven.terms:
        (atom, factor), *others = uneven.terms.items()
        if others or factor != 1 or atom.kind is not ir.FloorDiv:
            return None
        dividend, divisor = atom.operands
        if kernel.thread in (dividend + facts.thread).variables:
            return None
        margin = dividend + (rest - 1 - facts.index(loop.loop_var)) * divisor.const
    counter = ir.add(ir.mul(outer, length), ir.cast(turn, dtype))
    guarded = ir.if_then(ir.le(ir.const(0, "int64"), margin.expr("int64")), body)
    guarded = ir.substitute(guarded, {loop.loop_var: counter, kernel.thread: thread})
    most = ir.substitute(extent.expr(dtype), {kernel.thread: ir.expr(0)})
    inner = ir.ParallelLoop((turn, thread), (length, kernel.threads), guarded).stmt()
    return ir.loop(outer, facts.simplify(ir.ceildiv(most, length)), inner)
