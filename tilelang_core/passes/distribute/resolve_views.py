"""Alias elimination. A fragment has no addresses, so a view of one is only another way to index it.

g = T.reshape(f, (512,)); g[i] = 0   ->   f[i // 64, i % 64] = 0
"""

from __future__ import annotations

import math
from typing import Any

from ... import ir
from ...ir import ops
from ..driver import Compilation, kernel_pass


@kernel_pass
def resolve_views(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Rewrites each access through a view of a fragment as an access of the fragment itself."""
    bases = {view: base for view, base in ir.Storage(kernel.body).bases.items() if ir.scope_of(base) == "fragment"}
    if not bases:
        return kernel.body

    def place(view: ir.Buffer, indices: Any, here: ir.Facts) -> list[ir.Expr]:
        old, new = ir.static_shape(view), ir.static_shape(bases[view])
        offset = ir.Index.of(sum(here.exact(index) * math.prod(old[axis + 1 :]) for axis, index in enumerate(indices)))
        steps = [offset // math.prod(new[axis + 1 :]) for axis in range(len(new))]
        return [(step % new[axis] if axis else step).expr() for axis, step in enumerate(steps)]

    def retyped(value: ir.Expr, dtype: str) -> ir.Expr:
        return value if ir.dtype_of(value) == dtype else ops.REINTERPRET(value, dtype=dtype)

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        def access(node: Any) -> Any:
            if node.source not in bases:
                return node
            if type(node) is ir.Region:
                return ir.region(bases[node.source], place(node.source, ir.starts(node), here))
            return retyped(ir.load(bases[node.source], place(node.source, node.indices, here)), ir.dtype_of(node))

        if ir.op_of(stmt) is ops.VIEW and ir.args(stmt)[0] in bases:
            return []
        stmt = ir.map_exprs(stmt, lambda node: ir.replace(node, (ir.Load, ir.Region), access))
        if type(stmt) is ir.Store and (base := bases.get(stmt.buffer)) is not None:
            return ir.store(base, place(stmt.buffer, stmt.indices, here), retyped(stmt.value, ir.dtype_of(base)))
        return ir.descend(stmt, here, lambda child, inner: ir.rewrite_knowing(child, inner, visit))

    return ir.rewrite_knowing(kernel.body, facts, visit)
