"""Serialization: one thread does a whole block's work. That is the same program unless it can tell its threads apart.

T.copy(A, S); T.sync_threads(); T.copy(S, B)   ->   T.copy(A, S); T.copy(S, B)
"""

from __future__ import annotations

from typing import Any

from ... import ir
from ...errors import TileError
from ...ir import Effect, ops
from ...passes.analysis.divergence import Divergence
from ...passes.building.roundings import without_roundings
from ...passes.driver import Compilation, kernel_pass

#: With one thread and nothing asynchronous, these have nothing to wait for; nor has any operation that `_ORDERS`.
_NO_EFFECT = {
    ops.SYNC_THREADS, ops.SYNC_WARP, ops.FENCE, ops.SET_MAX_REGISTERS, ops.DEPENDENT_LAUNCH, ops.ANNOTATE_LAYOUT,
    ops.FINALIZE_REDUCER,
}  # fmt: skip
_ORDERS = (
    Effect.COMMITS_COPIES | Effect.AWAITS_COPIES | Effect.FENCES_GEMMS | Effect.COMMITS_GEMMS | Effect.AWAITS_GEMMS
)
_SUPPORTED = _NO_EFFECT | {
    *ops.MATH.values(), ops.IF_THEN_ELSE, ops.REINTERPRET, ops.WARP_SIZE, ops.VIEW, ops.FROM_ADDRESS, ops.ASSUME,
    ops.REMARK, ops.COPY, ops.FILL, ops.GEMM, ops.REDUCE, ops.SCAN, ops.REDUCE_UPDATE, ops.ATOMIC, ops.ATOMIC_LOAD,
    ops.ATOMIC_STORE, ops.DEVICE_ASSERT, ops.THREAD_RETURN, ops.IEEE,
}  # fmt: skip
_ATOMIC = (ops.ATOMIC, ops.COPY, ops.FILL)  #: When they have a combiner.


class NeedsThreads(TileError):
    """The kernel depends on its threads being many. The runtime runs it in the simulator instead."""


def _decline(reason: str, stmt: ir.Stmt) -> NeedsThreads:
    message = f"This kernel runs in the simulator, which is much slower than the cpu target, because {reason}."
    return NeedsThreads(message, *ir.location(stmt.span))


@kernel_pass
def use_one_thread(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Checks that one thread can do each block's work, and drops the barriers."""
    _refuse_external_code(kernel.body)
    if kernel.threads == 1:
        body = ir.substitute(kernel.body, {kernel.thread: ir.const(0, ir.dtype_of(kernel.thread))})
    else:
        body = _without_thread_index(kernel)
        _left_by_other_iterations(body, set(), False)
    _check_operations(body, kernel.threads == 1)

    def simplify(stmt: ir.Stmt) -> Any:
        if ir.op_of(stmt) is ops.REMARK:
            compilation.remark(ir.attrs(stmt).message)
            return []
        return [] if ir.op_of(stmt) in _NO_EFFECT or ir.does(stmt, _ORDERS) else None

    def lanes(call: ir.Call) -> ir.Expr:
        return ir.const(compilation.target.warp_size, ir.dtype_of(call)) if ir.op_of(call) is ops.WARP_SIZE else call

    return without_roundings(ir.replace(ir.rewrite(body, simplify), ir.Call, lanes), "the cpu target")


def shows_its_layouts(kernel: ir.Kernel) -> bool:
    """Whether a kernel says which thread runs an iteration of T.Parallel, and can tell if another one does."""
    loops = [loop for stmt in ir.walk(kernel.body) if (loop := ir.ParallelLoop.of(stmt))]
    pinned = [call.args[0] for call in ir.calls(kernel.body, ops.ANNOTATE_LAYOUT)]
    if not any(loop.options.layout for loop in loops) and "fragment" not in map(ir.scope_of, pinned):
        return False
    divergence = Divergence.of(kernel)
    return any(divergence.shows_in(loop.body, loop.indices) for loop in loops)


def _refuse_external_code(body: ir.Stmt) -> None:
    if not ir.calls(body, ops.CALL_EXTERN):
        return
    for stmt in ir.walk(body):
        for call in ir.calls(ir.own_exprs(stmt), ops.CALL_EXTERN):
            message = f"The cpu target cannot call the C function `{ir.attrs(call).function}`."
            raise ir.error(message, "Run this kernel on a GPU, or write the function as a T.macro.", stmt.span)


def _without_thread_index(kernel: ir.Kernel) -> ir.Stmt:
    """The body without the values that come from the thread index, provided that nothing uses them."""
    derived = {kernel.thread}
    if kernel.thread not in ir.variables(kernel.body):
        return kernel.body

    def visit(stmt: ir.Stmt) -> Any:
        if not derived & ir.variables(ir.own_exprs(stmt)):
            return None
        if type(stmt) is ir.Bind and not ir.find(stmt.value, ir.Call):
            derived.add(stmt.var)
            return []
        raise _decline("it uses the thread index", stmt)

    return ir.rewrite(kernel.body, visit)


def _check_operations(stmt: ir.Stmt, once: bool, in_while: bool = False) -> None:
    """`once` says that one thread runs the statement, not all of them."""
    if ir.ThreadGroup.of(stmt):
        raise _decline("it gives groups of threads their own code", stmt)
    in_while = in_while or type(stmt) is ir.While
    for call in ir.find(ir.own_exprs(stmt), ir.Call):
        op = ir.op_of(call)
        assert op is not None
        if op not in _SUPPORTED and not ir.does(call, _ORDERS):
            raise _decline(f"`{op.name}` needs the threads of a GPU", stmt)
        if op is ops.ATOMIC_LOAD and in_while:
            raise _decline("it may wait for another block", stmt)
        if not once and op in _ATOMIC and ir.attrs(call).combiner and not ir.is_collective(stmt):
            raise _decline("every thread does this atomic, as it is outside T.Parallel", stmt)
    parallel = type(stmt) is ir.For and stmt.kind == ir.ForKind.PARALLEL
    if parallel and ir.calls(stmt.body, ops.THREAD_RETURN):
        raise _decline("threads return from inside T.Parallel", stmt)
    for inner in ir.blocks_of(stmt):
        _check_operations(inner, once or parallel, in_while)


def _private_accesses(stmt: ir.Stmt) -> tuple[set[ir.Var], set[ir.Var]]:
    """The thread-private buffers that a statement itself reads and writes."""
    own = ir.accesses(stmt if type(stmt) is ir.Store else ir.own_exprs(stmt))
    private = [access for access in own if access.scope in ir.PRIVATE]
    return {each.buffer for each in private if each.reads}, {each.buffer for each in private if each.writes}


def _left_by_other_iterations(stmt: ir.Stmt, left: set[ir.Var], parallel: bool) -> set[ir.Var]:
    """Decline a read of what an iteration of T.Parallel left in private storage: each thread would see its own.

    `left` has the buffers that may hold such a value before the statement. Gives those that may hold one after it.
    """
    if type(stmt) is ir.SeqStmt:
        for inner in stmt.seq:
            left = _left_by_other_iterations(inner, left, parallel)
        return left
    if type(stmt) is ir.AllocBuffer:
        return left - {stmt.buffer}
    read, written = _private_accesses(stmt)
    for name in sorted(buffer.name for buffer in read & left):
        raise _decline(f"each thread carries its own `{name}` out of an iteration of T.Parallel", stmt)
    blocks = ir.blocks_of(stmt)
    if not blocks:
        return left - written
    if type(stmt) is ir.IfThenElse:
        arms = [_left_by_other_iterations(arm, left, parallel) for arm in blocks]
        return arms[0] | (arms[1] if len(arms) == 2 else left)
    if not parallel and (loop := ir.ParallelLoop.of(stmt)):
        left = left.union(*(_private_accesses(inner)[1] for inner in ir.walk(loop.body)))
        _left_by_other_iterations(loop.body, left, True)
        return left
    after = _left_by_other_iterations(stmt.body, left, parallel)
    if after - left:  # The next iteration starts with more.
        _left_by_other_iterations(stmt.body, left | after, parallel)
        for name in sorted(buffer.name for buffer in read & after if type(stmt) is ir.While):
            raise _decline(f"each thread carries its own `{name}` out of an iteration of T.Parallel", stmt)
    return after if type(stmt) is ir.For and ir.as_int(stmt.extent) else left | after
