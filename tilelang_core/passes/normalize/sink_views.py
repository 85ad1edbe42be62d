"""Code sinking of views. Later passes look at one kernel at a time, and must see there which buffers share memory.

V = T.view(A, shape); with T.Kernel(n): use(V)   ->   with T.Kernel(n): V = T.view(A, shape); use(V)
"""

from __future__ import annotations

import dataclasses

from ... import ir
from ..driver import Compilation


def sink_views(func: ir.PrimFunc, compilation: Compilation) -> ir.PrimFunc:
    """Moves views that were made outside the kernels into each kernel that uses them."""
    outside: list[ir.Stmt] = []

    def visit(stmt: ir.Stmt) -> ir.Body:
        if ir.op_of(stmt) is ir.ops.VIEW:
            outside.append(stmt)
            return []
        kernel = ir.Kernel.of(stmt)
        if kernel is None:
            return None
        body = [kernel.body]
        for declaration in reversed(outside):  # A view's own base is declared earlier.
            if ir.args(declaration)[0] in ir.variables(body):
                body.insert(0, declaration)
        return dataclasses.replace(kernel, body=body).stmt()

    return ir.with_body(func, ir.rewrite(func.body, visit))
