"""Layouts for tensor memory: of its tiles, of the fragments that move them, and of its GEMMs' shared operands.

    copy(C_tmem, C_shared)    becomes    tmem_copy(C_tmem, held); copy(held, C_shared)

A whole fragment that can have the layout needs no `held`.
"""

from __future__ import annotations

from collections import Counter

from ... import ir
from ...hardware.tensor_memory import TensorMemory
from ...ir import Effect, ops
from ...layout.algebra import Layout
from ...layout.shared import row_major
from ..analysis import loads
from ..analysis.fragment_owners import owners
from ..analysis.tensor_memory import is_paired
from ..building import allocations
from ..driver import Compilation, kernel_pass

_STARTED = (ops.TMEM_GEMM, ops.TMEM_SCALES)


@kernel_pass
def lay_out_tensor_memory(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Lays out the tiles in tensor memory, the fragments that copy them, and the operands of their GEMMs."""
    family = TensorMemory.of(compilation.target)
    if family is None or not (allocations.declared(kernel.body, "tmem") or ir.calls(kernel.body, ops.TMEM_COMMIT)):
        return kernel.body
    _check_kernel(kernel)
    placer = _TensorMemoryPins(kernel, family, compilation)
    body = ir.rewrite_knowing(_with_plain_waits(kernel.body), facts, placer.visit)
    return allocations.with_layouts(body, placer.layouts)


def _check_kernel(kernel: ir.Kernel) -> None:
    paired = is_paired(kernel.body)
    for stmt in ir.walk(kernel.body):
        if ir.does(stmt, Effect.EXITS):
            message = "no thread may return early from a kernel that has tensor memory, which is freed at its end"
            raise ir.error(message, "put the rest of the kernel under an `if`", stmt.span)
        if ir.op_of(stmt) in _STARTED and ir.attrs(stmt).pair != paired:
            message = "this works on one block's tensor memory, and other lines of the kernel on two blocks'"
            raise ir.error(message, "pass use_2cta=True to all of them, or to none", stmt.span)
        if ir.any_attr(stmt, "pair") and (kernel.options.cluster or (1,))[0] % 2:
            raise ir.error("this needs a pair of blocks", "launch with T.ClusterKernel(..., cluster_dims=2)", stmt.span)
    if kernel.threads < 32:
        raise ir.error("it takes a whole warp to allocate tensor memory", "launch at least 128 threads")


def _with_plain_waits(body: ir.Stmt) -> ir.Stmt:
    """In a pipelined loop, a GEMM that is at once waited for becomes a synchronous one, so that loads can run ahead.

    That takes a barrier of one arrival which has no other use. The barrier goes.
    """
    uses, barriers = Counter(ir.find(body, ir.Var)), allocations.declared(body, "barrier")
    changes: dict[ir.Stmt, ir.Body] = {}
    for loop in (each for each in loads.pipelined(body) if loads.stages_of(each) > 1):
        stmts = ir.statements(loop.body)
        for gemm, commit, wait in zip(stmts, stmts[1:], stmts[2:], strict=False):
            if tuple(map(ir.op_of, (gemm, commit, wait))) != (ops.TMEM_GEMM, ops.TMEM_COMMIT, ops.MBARRIER_WAIT):
                continue
            barrier, options = ir.args(commit)[0].source, ir.attrs(gemm)
            is_private = uses[barrier] == 3 and barrier.same_as(ir.args(wait)[0].source)
            if is_private and tuple(barriers[barrier].counts or ()) == (1,) and not options.pair:
                with ir.at(gemm.span):
                    changes[gemm] = ops.TMEM_GEMM.stmt(*ir.args(gemm), **options.replace(asynchronous=False).given)
                changes[commit] = changes[wait] = []
                changes |= {each: [] for each in ir.find(body, ir.AllocBuffer) if each.buffer.same_as(barrier)}
    return ir.rewrite(body, changes.get) if changes else body


class _TensorMemoryPins:
    def __init__(self, kernel: ir.Kernel, family: TensorMemory, compilation: Compilation) -> None:
        self.family, self.compilation, body = family, compilation, kernel.body
        self.storage, self.owners = ir.Storage(body), owners(body, (0, kernel.threads))
        self.layouts = allocations.layouts(body, "fragment", "shared")
        self.reduced = self.storage.written(ir.calls(body, ops.REDUCE, ops.REDUCE_UPDATE, ops.SCAN))
        addressed = {call.args[0].source for call in ir.calls(body, ops.ADDRESS_OF)} - set(self.layouts)
        for tile in allocations.declared(body, "shared"):
            if self.storage.is_viewed(tile) or tile in addressed:
                self.layouts.setdefault(tile, row_major(ir.static_shape(tile)))
        barriers = allocations.declared(body, "barrier").items() if is_paired(body) else ()
        self.pair_barriers = {barrier for barrier, notes in barriers if notes.clustered}
        accumulators = {call.args[2].source for call in ir.calls(body, ops.TMEM_GEMM)}
        for tile in allocations.declared(body, "tmem"):
            with ir.at(tile.span):
                self.pin(tile, family.tile_layout(tile, tile in accumulators), "the tensor cores keep a row in a lane")

    def pin(self, buffer: ir.Buffer, layout: Layout, reason: str) -> None:
        if buffer not in self.layouts:
            self.layouts[buffer] = layout
            self.compilation.record(buffer, layout, reason)

    def visit(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        op, own = ir.op_of(stmt), stmt if not ir.blocks_of(stmt) else ir.own_exprs(stmt)
        found = [access for access in ir.accesses(own) if access.scope == "tmem"]
        is_plain = op in (ops.COPY, ops.FILL) and ir.is_collective(stmt) and not ir.attrs(stmt).combiner
        for access in found:
            if access.op is None or access.op is not op or not (is_plain or op in _STARTED):
                raise ir.error(
                    f"`{access.buffer.name}` is in tensor memory, which only GEMMs, T.copy and T.fill can reach, "
                    "and only where whole warp groups run them",
                    "copy it to a fragment, and work on that",
                )
        if op in _STARTED:
            for operand in ir.args(stmt):
                if type(operand) is ir.Region and operand.source in self.storage.bases:
                    raise ir.error(f"`{operand.source.name}` is a view", "give the tensor cores a tile of their own")
            for tile, layout in self.family.operand_layouts(stmt, self.layouts, facts, self.compilation).items():
                self.pin(tile, layout, f"{self.family.name} reads it")
        elif op is ops.BULK_COPY and ir.args(stmt)[-1].source in self.pair_barriers:
            if ir.attrs(stmt).cluster_mask:
                raise ir.error("a multicast cannot complete on the barrier of a pair of blocks", "use T.alloc_barrier")
            return op.stmt(*ir.args(stmt), **ir.attrs(stmt).given, pair=True)
        elif found:
            return self.transfer(stmt, facts)
        return None

    def transfer(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        """A copy or a fill, by way of a fragment."""
        if ir.op_of(stmt) is ops.FILL:
            target, value = ir.args(stmt)
            held = self.scratch(target, facts)
            return [ir.allocate(held.source), ops.FILL.stmt(held, value), ops.TMEM_COPY.stmt(held, target)]
        source, target = ir.args(stmt)
        loads_it = ir.scope_of(source.source) == "tmem"
        tile, other = (source, target) if loads_it else (target, source)
        if self.takes_layout(other, tile, facts):
            return ops.TMEM_COPY.stmt(source, target)
        held = self.scratch(tile, facts)
        if loads_it:
            rest = ops.COPY.stmt(held, target)
            return [ir.allocate(held.source), ops.TMEM_COPY.stmt(source, held), self.visit(rest, facts) or rest]
        return [ir.allocate(held.source), ops.COPY.stmt(source, held), ops.TMEM_COPY.stmt(held, target)]

    def takes_layout(self, region: ir.Region, tile: ir.Region, facts: ir.Facts) -> bool:
        buffer, layout = region.source, self.family.fragment_layout(tile, facts)
        if facts.group not in self.owners.get(buffer, ()) or self.storage.is_viewed(buffer) or buffer in self.reduced:
            return False
        if (ir.dtype_of(buffer), ir.static_shape(buffer)) != (ir.dtype_of(tile), layout.shape):
            return False
        if any(ir.as_int(start) != 0 for start in ir.starts(region)):
            return False
        self.pin(buffer, layout, f"each warp reaches only its own lanes of `{tile.source.name}`")
        return self.layouts[buffer] == layout

    def scratch(self, tile: ir.Region, facts: ir.Facts) -> ir.Region:
        layout = self.family.fragment_layout(tile, facts)
        held = self.compilation.scratch(f"{tile.source.name}_held", layout.shape, ir.dtype_of(tile), "fragment")
        self.pin(held, layout, f"each warp reaches only its own lanes of `{tile.source.name}`")
        return ir.whole(held)
