"""Keeps a kernel from holding the device compiler for minutes, and refuses arrays that no launch could hold."""

from __future__ import annotations

import math
from collections import Counter

from ... import ir
from ...errors import TileError
from ...hardware.target import Target
from ...passes.driver import Compilation

#: Elements of one fragment for each thread. A thread has at most 256 registers, and the rest spill.
FRAGMENT_ELEMENTS = 4096
#: The weight of one thread's program with its loops written out. The device compilers take about a minute over this.
_HEAVIEST_KERNEL = 65536
_HEAVIEST_ON_CPU = 3 * _HEAVIEST_KERNEL
_HEAVIEST_UNROLL = _HEAVIEST_KERNEL // 4
#: An operation weighs 1. The compilers spend far longer on ordering accesses to global memory, most of all wide ones.
_GLOBAL_WEIGHT, _MOVE_WEIGHT = 8, 24
#: A GPU's exact functions are written out at each call. With float64 they weigh twice as much.
_FUNCTION_WEIGHTS = {
    **dict.fromkeys(("sin", "cos", "tan", "fmod"), 64),
    **dict.fromkeys(("pow", "atan2", "asinh", "acosh", "atanh"), 32),
    **dict.fromkeys(("log", "log2", "log10", "log1p", "erf", "asin", "acos", "atan", "sinh", "cosh"), 16),
    **dict.fromkeys(("exp", "exp2", "exp10", "expm1", "tanh", "sqrt"), 4),
}


def _elements(buffer: ir.Buffer) -> int:
    return math.prod(ir.as_int(size) or 1 for size in ir.shape_of(buffer))


def check_traced(func: ir.PrimFunc, target: Target) -> None:
    """What is plain before any pass, so that the refusal need not wait for them."""
    for kernel in ir.kernels(func):
        total = 0
        for stmt in ir.find(kernel.body, ir.AllocBuffer):
            buffer, count = stmt.buffer, _elements(stmt.buffer)
            each = -(-count // kernel.threads)
            total += count * ir.dtypes.bits(ir.dtype_of(buffer)) // 8 if ir.scope_of(buffer) == "local" else 0
            with ir.at(stmt.span):
                if ir.scope_of(buffer) == "fragment" and each > FRAGMENT_ELEMENTS:
                    raise ir.error(
                        f"`{buffer.name}` has {count} elements, {each} for each of {kernel.threads} threads; "
                        f"a fragment may have {FRAGMENT_ELEMENTS} for each thread",
                        fix="loop over smaller tiles, or use more threads",
                    )
                if total > target.private_bytes:
                    raise ir.error(
                        f"with `{buffer.name}`, each thread has {total} bytes of local arrays; "
                        f"{target.arch} allows {target.private_bytes}",
                        fix="use a smaller array, or T.alloc_global",
                    )


def check_for_cpu(func: ir.PrimFunc) -> None:
    """LLVM is not asked to unroll, so only a long Python loop or many macros can make too much code."""
    for kernel in ir.kernels(func):
        weights = Counter[tuple[str | None, int | None]]()
        for stmt in ir.walk(kernel.body):
            weights[ir.location(stmt.span)] += 0 if ir.blocks_of(stmt) else _own_weight(stmt)
        if weights.total() > _HEAVIEST_ON_CPU:
            raise TileError(
                "this kernel has so many statements, most of all from here, that LLVM would take minutes",
                *weights.most_common(1)[0][0],
                fix="use T.serial in place of a loop over a Python list",
            )


def _copies(stmt: ir.Stmt) -> int:
    """How often the device compiler writes out what is inside a statement."""
    if type(stmt) is not ir.For or ir.attrs(stmt).rolled:
        return 1
    extent, factor = ir.as_int(stmt.extent), ir.attrs(stmt).unroll_factor
    if factor:
        return factor if extent is None else min(factor, extent)
    return 1 if stmt.kind == ir.ForKind.SERIAL or extent is None else extent


def _weight(stmt: ir.Stmt, threads: int = 1, is_fast: bool = False) -> int:
    """Of one thread's part of a statement, if so many share its parallel loops. `is_fast` is for fast math."""
    if loop := ir.ParallelLoop.of(stmt):
        share = -(-math.prod(ir.as_int(extent) or 1 for extent in loop.extents) // threads)
        return share * _weight(loop.body, 1, is_fast)
    if ir.blocks_of(stmt) or type(stmt) is ir.SeqStmt:
        return _copies(stmt) * sum(_weight(inner, threads, is_fast) for inner in ir.blocks_of(stmt))
    return _own_weight(stmt) + (0 if is_fast else sum(map(_function_weight, ir.find(stmt, ir.Call))))


def _function_weight(call: ir.Call) -> int:
    op = ir.op_of(call)
    if op is None or op.name not in _FUNCTION_WEIGHTS or ir.attrs(call).fast:
        return 0
    return _FUNCTION_WEIGHTS[op.name] * (2 if ir.dtype_of(call) == "float64" else 1)


def _own_weight(stmt: ir.Stmt) -> int:
    tensors = sum(ir.is_buffer(name) and ir.scope_of(name) == "global" for name in ir.variables(stmt))
    each = _MOVE_WEIGHT if ir.op_of(stmt) is ir.ops.MOVE else _GLOBAL_WEIGHT
    return len(ir.find(stmt, (ir.Load, ir.Store, ir.Call))) + tensors * (each - 1)


def roll_long_loops(func: ir.PrimFunc, compilation: Compilation) -> ir.PrimFunc:
    """`T.unroll` only asks for speed, so a loop that is too long to write out runs as it is."""

    def visit(stmt: ir.Stmt) -> ir.Body:
        if type(stmt) is not ir.For or stmt.kind != ir.ForKind.UNROLLED:
            return None
        if _weight(stmt, threads, is_fast) <= _HEAVIEST_UNROLL:
            return stmt
        body = ir.rewrite(stmt.body, visit)
        if _copies(stmt) * _weight(body, threads, is_fast) <= _HEAVIEST_UNROLL:
            return ir.map_blocks(stmt, lambda _: body)
        compilation.remark("This loop is not unrolled: written out, it would take too long to compile.", stmt.span)
        return ir.loop(stmt.loop_var, stmt.extent, body, ir.ForKind.SERIAL, rolled=True)

    threads = min((kernel.threads for kernel in ir.kernels(func)), default=1)
    is_fast = bool(compilation.configs.get("tl.enable_fast_math"))
    is_asked = any(loop.kind == ir.ForKind.UNROLLED for loop in ir.find(func.body, ir.For))
    return ir.with_body(func, ir.rewrite(func.body, visit)) if is_asked else func


def _heaviest(stmt: ir.Stmt) -> ir.Stmt:
    """The outermost unrolled loop in the part that holds most of a statement's weight."""
    if _copies(stmt) > 1 or not ir.blocks_of(stmt):
        return stmt
    return _heaviest(max(ir.blocks_of(stmt), key=_weight))


def check_lowered(func: ir.PrimFunc) -> None:
    for kernel in ir.kernels(func):
        body = ir.seq(kernel.body)
        if _weight(body) > _HEAVIEST_KERNEL:
            with ir.at(_heaviest(body).span):
                raise ir.error(
                    "each thread has so much to do without a loop, most of all here, "
                    "that the device compiler would take minutes",
                    fix="loop over smaller tiles, or use more threads",
                )
