"""Software pipelining of two GEMMs: keeps the tensor cores busy during the work between them, as in attention.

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
from ...hardware.target import Target
from ...ir import ops
from ..analysis import budgets, loads
from ..analysis.gemm import Gemm, asynchronous_family
from ..analysis.ordering import synchronizations, synchronizes_by_hand
from ..driver import Compilation, kernel_pass
from .place_waits import automatic_gemm, released_by, remember

_MOST_THREADS = 256  # Two warp groups. More would have too few registers each for two GEMMs in flight.
_Parts = tuple[list[ir.Stmt], list[ir.Stmt], list[ir.Stmt]]


@kernel_pass
def overlap_products(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Moves a loop's last GEMM into the next iteration, where it runs under the work between the GEMMs."""
    family = asynchronous_family(compilation.target)
    if family is None or len(ir.calls(kernel.body, ops.GEMM)) < 2 or compilation.configs.get("tile.disable_overlap"):
        return kernel.body
    storage = ir.Storage(kernel.body)

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        if type(stmt) is not ir.For or not any(map(automatic_gemm, ir.statements(stmt.body))):
            return None
        parts = _shortage(stmt, kernel, compilation.target) or _split(stmt, storage, family.name)
        if not isinstance(parts, str):
            return _rotated(stmt, parts, here, storage, compilation)
        if _works_between_gemms(stmt) and not synchronizes_by_hand(kernel, compilation):
            compilation.remark(f"this loop's GEMMs do not overlap with the work between them: {parts}")
        return None

    return ir.rewrite_knowing(kernel.body, facts, visit)


def _works_between_gemms(loop: ir.For) -> bool:
    """Whether there is anything to gain: threads compute between two GEMMs of a loop, and no inner loop has one."""
    stmts = ir.statements(loop.body)
    gemms = [position for position, stmt in enumerate(stmts) if ir.calls(stmt, ops.GEMM)]
    between = [stmt for stmt in stmts[gemms[0] : gemms[-1]] if not ir.calls(stmt, ops.GEMM)]
    is_innermost = not any(ir.calls(inner, ops.GEMM) for inner in ir.find(stmts, ir.For))
    return is_innermost and any(access.scope == "fragment" for access in ir.accesses(between))


def _shortage(loop: ir.For, kernel: ir.Kernel, target: Target) -> str | None:
    """What the kernel lacks for a GEMM to stay in flight into the loop's next iteration."""
    threads = kernel.options.consumers
    if not threads or loads.stages_of(loop) <= 1:
        return "that needs a T.Pipelined loop of two or more stages, whose tiles a producer warp loads"
    if threads > _MOST_THREADS:
        return f"that needs at most {_MOST_THREADS} threads, and this block has {threads}"
    if (needed := budgets.registers_needed(kernel, threads)) > (most := budgets.most_planned(target)):
        return f"the fragments need about {needed} registers a thread, of {most}; try smaller tiles"
    return None


def _split(loop: ir.For, storage: ir.Storage, family: str) -> _Parts | str:
    """Head, middle and tail, or why the tail may not change places with the next head."""
    stmts = ir.statements(loop.body)
    gemms = [position for position, stmt in enumerate(stmts) if automatic_gemm(stmt)]
    if (count := len(ir.calls(loop, ops.GEMM))) != 2:
        return f"that needs exactly two GEMMs, and the loop has {count}"
    if len(gemms) != 2:
        return f"both must be a T.gemm that uses {family}, and neither may be under a condition"
    if ir.has_jump(stmts):
        return "the loop has a break, continue or return"
    if not ir.is_arithmetic(loop.extent):
        return "the loop's extent reads memory; read it into a plain variable first"
    end, start = gemms[0] + 1, gemms[1]
    while released_by(stmts[end]) is not None:
        end += 1
    head, middle, tail = stmts[:end], stmts[end:start], stmts[start:]
    own = {name for name in ir.defined_in(stmts) if ir.is_buffer(name)}
    if reason := _why_not_late(head, tail, own, storage):
        return reason
    result = storage.written(tail[0])
    while middle and ir.op_of(middle[-1]) is ops.MBARRIER_WAIT:
        tail.insert(0, middle.pop())
    for position, stmt in reversed(list(enumerate(middle))):
        in_registers = all(ir.scope_of(each) == "fragment" for each in storage.touched(stmt))
        prepares = in_registers and storage.written(stmt) == result and not own & storage.touched(stmt)
        if prepares and not synchronizations(stmt) and not _clash([stmt], [*middle[position + 1 :], *head], storage):
            tail.insert(0, middle.pop(position))
    return (head, middle, tail) if middle else "all of that work prepares the second GEMM's accumulator"


def _clash(a: list[ir.Stmt], b: list[ir.Stmt], storage: ir.Storage) -> set[ir.Buffer]:
    """What one writes and the other touches."""
    return storage.written(a) & storage.touched(b) | storage.written(b) & storage.touched(a)


def _why_not_late(head: list[ir.Stmt], tail: list[ir.Stmt], own: set[ir.Buffer], storage: ir.Storage) -> str | None:
    """A tail can be late if it is a GEMM from registers, and then only releases of rings that have a stage to spare."""
    gemm, releases = Gemm.of(tail[0]), [released_by(stmt) for stmt in tail[1:]]
    if gemm is None or ir.scope_of(gemm.a.buffer) != "fragment":
        return "the second GEMM must take its left operand from a fragment"
    if any(release is None for release in releases):
        return "the second GEMM must be the last statement of the loop"
    if any(release.depth == 1 for release in releases):
        return "the second GEMM reads a tile that has only one stage"
    if names := sorted(buffer.name for buffer in own & storage.touched(tail)):
        return f"each iteration makes `{names[0]}` anew; allocate the operands before the loop, in the GEMM's dtypes"
    if names := sorted(buffer.name for buffer in _clash(head, tail, storage)):
        return f"the second GEMM and the statements up to the first both use `{names[0]}`"
    return None


def _rotated(loop: ir.For, parts: _Parts, facts: ir.Facts, storage: ir.Storage, compilation: Compilation) -> ir.Body:
    (head, middle, tail), k, count = parts, loop.loop_var, loop.extent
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

    ptxas hoists the wait for a GEMM to the top of its basic block, which would undo the overlap. So the tail's mbarrier
    wait is repeated ahead of the releases: it passes at once, and ends a block.
    """
    waits = [stmt for stmt in late if ir.op_of(stmt) is ops.MBARRIER_WAIT]
    gemms = list(filter(automatic_gemm, late))
    may_release = (at for at, stmt in enumerate(middle) if synchronizations(stmt) or _clash([stmt], gemms, storage))
    first = next(may_release, len(middle))
    end = late.index(gemms[-1]) + 1
    return [late[:end], middle[:first], waits[-1:], late[end:], middle[first:]]
