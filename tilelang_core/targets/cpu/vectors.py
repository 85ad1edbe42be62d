"""Which loops LLVM may vectorise.

LLVM 22 can take an index that wraps round, such as `(i + 1) % 32`, for consecutive addresses, and omit the test that
would tell. So a loop is vectorised only if its indices are sums and products of its counter.
"""

from __future__ import annotations

from ... import ir

_LINEAR = (ir.Add, ir.Sub, ir.Mul, ir.Min, ir.Max)


def may_vectorise(loop: ir.For) -> bool:
    accesses = ir.accesses(loop.body)
    # LLVM sees through a store and a load, so what the loop writes may hold anything.
    irregular = {access.buffer for access in accesses if access.writes}
    varying = {loop.loop_var, *irregular}

    def is_regular(node: ir.Expr) -> bool:
        if varying.isdisjoint(ir.variables(node)):
            return True
        if ir.dtype_of(node) not in ("int32", "int64"):
            return False
        if type(node) is ir.Cast:
            return is_regular(node.value)
        if type(node) in _LINEAR:
            return is_regular(node.a) and is_regular(node.b)
        return type(node) is ir.Var and node not in irregular

    for bind in ir.find(loop.body, ir.Bind):
        if not is_regular(bind.value):
            irregular.add(bind.var)
        if not varying.isdisjoint(ir.variables(bind.value)):
            varying.add(bind.var)
    return all(is_regular(index) for access in accesses for index in access.starts)
