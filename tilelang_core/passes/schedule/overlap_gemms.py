"""Keeps the tensor cores busy while threads work between two GEMMs, as in attention's softmax.

A loop of the form  head (first GEMM); middle; tail (last GEMM)  becomes

    head(0); middle(0)
    for k in 1..n:  head(k); tail(k - 1); middle(k)
    tail(n - 1)

so that the tail's GEMM runs under the next middle, up to the first statement that needs it. What only prepares the
tail's accumulator, such as a rescaling, goes with the tail and runs under the head. Two warp groups fall out of step by
themselves; making them alternate with named barriers measured slower.
"""

from __future__ import annotations

from ... import ir
from ...ir import ops
from ..analysis import loads
from ..analysis.gemm import Gemm
from ..driver import Compilation, kernel_pass
from .place_waits import is_automatic, released_by, remember
from .warp_specialization import MOST_REGISTERS, registers_needed


@kernel_pass
def overlap_products(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Moves a loop's last GEMM into the next iteration, where it runs under the work between the GEMMs."""
    threads = kernel.options.get("consumers")
    has_registers = threads and threads <= 256 and registers_needed(kernel, threads) <= MOST_REGISTERS
    if not has_registers or compilation.configs.get("tile.disable_overlap"):
        return kernel.body
    storage = ir.Storage(kernel.body)

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        parts = _split(stmt, storage) if loads.stages_of(stmt) > 1 else None
        return None if parts is None else _rotated(stmt, *parts, here, storage, compilation)

    return ir.rewrite_knowing(kernel.body, facts, visit)


def _split(loop: ir.For, storage: ir.Storage) -> tuple[list[ir.Stmt], list[ir.Stmt], list[ir.Stmt]] | None:
    """Head, middle and tail, if the tail may change places with the next head."""
    stmts = ir.statements(loop.body)
    gemms = [position for position, stmt in enumerate(stmts) if is_automatic(stmt)]
    if len(gemms) != 2 or len(ir.calls(loop, ops.GEMM)) != 2:
        return None
    if ir.has_jump(stmts) or not ir.is_arithmetic(loop.extent):
        return None
    end, start = gemms[0] + 1, gemms[1]
    while released_by(stmts[end]):
        end += 1
    head, middle, tail = stmts[:end], stmts[end:start], stmts[start:]
    if not _can_be_late(tail):
        return None
    own = {name for name in ir.defined_in(stmts) if ir.is_buffer(name)}
    if own & storage.touched(tail) or _clash(head, tail, storage):
        return None
    result = storage.written(tail[0])
    while middle and ir.op_of(middle[-1]) is ops.MBARRIER_WAIT:
        tail.insert(0, middle.pop())
    for position, stmt in reversed(list(enumerate(middle))):
        in_registers = all(ir.scope_of(each) == "fragment" for each in storage.touched(stmt))
        prepares = in_registers and storage.written(stmt) == result and not own & storage.touched(stmt)
        if prepares and not _synchronizes(stmt) and not _clash([stmt], [*middle[position + 1 :], *head], storage):
            tail.insert(0, middle.pop(position))
    return (head, middle, tail) if middle else None


def _clash(a: list[ir.Stmt], b: list[ir.Stmt], storage: ir.Storage) -> bool:
    """Whether one writes what the other touches."""
    return bool(storage.written(a) & storage.touched(b) or storage.written(b) & storage.touched(a))


def _synchronizes(stmt: ir.Stmt) -> bool:
    return any(ir.kind_of(call) is ir.Kind.SYNC for call in ir.find(stmt, ir.Call))


def _can_be_late(tail: list[ir.Stmt]) -> bool:
    """Whether a tail is a GEMM from registers, and then only releases of rings that have a stage to spare."""
    gemm = Gemm.of(tail[0])
    from_registers = gemm is not None and ir.scope_of(gemm.a.buffer) == "fragment"
    return from_registers and all(released_by(stmt).get("depth", 1) != 1 for stmt in tail[1:])


def _rotated(
    loop: ir.For,
    head: list[ir.Stmt],
    middle: list[ir.Stmt],
    tail: list[ir.Stmt],
    facts: ir.Facts,
    storage: ir.Storage,
    compilation: Compilation,
) -> ir.Body:
    k, count = loop.loop_var, loop.extent
    saved, declarations, stores = remember(ir.variables(tail) & {k, *ir.defined_in([*head, *middle])}, compilation)
    late = ir.statements(ir.substitute(ir.seq(tail), saved))
    first = compilation.clone([head, middle, stores], {k: ir.const(0, ir.dtype_of(k))})
    step = ir.var(f"{k.name}_before", ir.dtype_of(k))
    steady = [ir.bind(k, ir.add(step, 1)), head, _interleaved(middle, late, storage), stores]
    compilation.remark(
        "this loop's second GEMM is issued in the next iteration, to run under the work between the GEMMs"
    )
    body = [declarations, first, ir.loop(step, ir.sub(count, 1), steady, rolled=True), compilation.clone(late)]
    return ir.if_then(facts.decide(ir.lt(0, count)), body)


def _interleaved(middle: list[ir.Stmt], late: list[ir.Stmt], storage: ir.Storage) -> ir.Body:
    """The tail and then the middle. The tail's releases go before the first statement that needs its GEMM done.

    ptxas hoists a WGMMA wait to the top of its basic block, which would undo the overlap. So the tail's mbarrier wait
    is repeated ahead of the releases: it passes at once, and ends a block.
    """
    waits = [stmt for stmt in late if ir.op_of(stmt) is ops.MBARRIER_WAIT]
    gemms = list(filter(is_automatic, late))
    may_release = (at for at, stmt in enumerate(middle) if _synchronizes(stmt) or _clash([stmt], gemms, storage))
    first = next(may_release, len(middle))
    end = late.index(gemms[-1]) + 1
    return [late[:end], middle[:first], waits[-1:], late[end:], middle[first:]]
