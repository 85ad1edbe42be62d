"""Cache hints: a large tensor of which a launch reads each element about once should not push other data out.

move(a, A[i :+ 8])   ->   move(a, A[i :+ 8], streams=True)
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from ... import ir
from ...ir import ops
from ..analysis.vector_widths import constant_tensors
from ..driver import Compilation, kernel_pass

_TYPICAL_SIZE = 2**15  # Stands for every run-time size.
_LEAST_BYTES = 2**22  # A smaller tensor may as well stay in the cache.
_MOST_READS = 1.5  # For each element. Threads in the padding of a tile are counted too.


@kernel_pass
def stream_loads(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Marks the wide loads of tensors that are read only once, so that caches let them go first."""
    typical, storage = ir.Facts(), ir.Storage(kernel.body)
    deciding = ir.variables([*map(ir.expr, kernel.grid), *(loop.extent for loop in ir.find(kernel.body, ir.For))])
    for size in compilation.sizes:
        typical.define(size, ir.Index.of(_TYPICAL_SIZE))

    def count(*nodes: Any) -> float:
        values = [typical.index(ir.expr(node)).value for node in nodes]
        return math.prod(math.inf if value is None else max(value, 1) for value in values)

    def reads(stmt: ir.Stmt) -> dict[ir.Buffer, float]:
        """The most elements of each tensor that a thread loads."""
        inner, total = [*map(reads, ir.blocks_of(stmt))], defaultdict[ir.Buffer, float](float)
        times = count(stmt.extent) if type(stmt) is ir.For else math.inf if type(stmt) is ir.While else 1
        for buffer in {buffer for each in inner for buffer in each}:
            counts = [each.get(buffer, 0) for each in inner]
            total[buffer] = times * (max(counts) if type(stmt) is ir.IfThenElse else sum(counts))
        for access in ir.accesses(ir.own_exprs(stmt)):
            total[storage.of(access.buffer)] += count(*access.extents or ()) if access.scope == "global" else 0
        return {buffer: elements for buffer, elements in total.items() if elements}

    def is_read_once(tensor: ir.Buffer, elements: float) -> bool:
        sizes, loaded = ir.variables(ir.shape_of(tensor)), elements * count(kernel.threads, *kernel.grid)
        # A size that sets no amount of work says nothing, as that of a table from which rows are gathered.
        is_large = not sizes.isdisjoint(deciding) if sizes else ir.bytes_of(tensor) >= _LEAST_BYTES
        return is_large and loaded < _MOST_READS * count(*ir.shape_of(tensor)) < math.inf

    def visit(stmt: ir.Stmt) -> ir.Body:
        is_marked = ir.op_of(stmt) is ops.MOVE and storage.of(ir.args(stmt)[1].source) in streamed
        return ops.MOVE.stmt(*ir.args(stmt), streams=True) if is_marked else None

    moved = constant_tensors(kernel, compilation) & storage.read(ir.calls(kernel.body, ops.MOVE))
    counts = reads(kernel.body) if moved else {}
    streamed = {tensor for tensor in moved if is_read_once(tensor, counts[tensor])}
    return ir.rewrite(kernel.body, visit) if streamed else kernel.body
