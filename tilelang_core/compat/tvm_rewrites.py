"""TVM's visitors on a traced program. They can read it, and remove calls such as a library's own markers."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .. import ir
from ..language.tracer.functions import PrimFunc
from ..runtime.launch.blame import at_caller

Visitor = Callable[[Any], Any]


def _as_upstreams(node: Any) -> Any:
    """There, a call of C has the function's name as its first argument."""
    if ir.op_of(node) is not ir.ops.CALL_EXTERN:
        return node
    name = importlib.import_module("tvm.ir").StringImm(ir.attrs(node).function)
    call = ir.Call("tirx.call_extern", [name, *ir.args(node)], ret_ty=getattr(node, "value", node).ty)
    return ir.Evaluate(call) if type(node) is ir.Evaluate else call


def post_order_visit(stmt: Any, fvisit: Visitor) -> None:
    for node in ir.find(stmt, (ir.Stmt, ir.Expr)):
        fvisit(_as_upstreams(node))


def ir_transform(
    stmt: ir.Stmt, preorder: Visitor | None, postorder: Visitor | None, only_enable: Sequence[str] | None = None
) -> ir.Stmt:
    removed = set()
    for node in ir.find(stmt, (ir.Stmt, ir.Expr)):
        if only_enable and not any(name.endswith(f".{type(node).__name__}") for name in only_enable):
            continue
        shown = _as_upstreams(node)
        for result in (visit(shown) for visit in (preorder, postorder) if visit is not None):
            if type(node) is ir.Evaluate and type(result) is ir.Evaluate and ir.as_int(result.value) is not None:
                removed.add(node)
            elif result is not None and not result.same_as(shown):
                raise at_caller(
                    f"ir_transform can only remove calls from a program here, and this changes a {type(node).__name__}",
                    fix="write the change in the kernel itself, with a compile-time `if`",
                )
    return ir.rewrite(stmt, lambda each: [] if each in removed else None)


def rebuilt(params: Sequence[Any], body: ir.Stmt, attrs: Mapping[str, Any] | None = None, **_: Any) -> PrimFunc:
    """What `tvm.tirx.PrimFunc(..., buffer_map=...)` gives."""
    with ir.at(ir.statements(body)[0].span):
        return PrimFunc(ir.function(list(params), body, name="main")).with_attrs(attrs or {})
