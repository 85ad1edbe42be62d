"""How an operation is declared, built and recognised. The operations themselves are in `ops`."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

import tvm

from . import build
from . import nodes as n
from .memo import by_node


class Kind(enum.Enum):
    PURE = "a value that depends only on its operands"
    THREAD = "done by each thread that reaches it, alone or with its warp"
    SYNC = "orders or waits for other threads or asynchronous work"
    TILE = "done once by all the threads of the enclosing group together"
    DECLARATION = "says something about the program and does nothing"


@dataclass(frozen=True, eq=False)
class Op:
    """An operation registered with TVM.

    `operands` names the arguments. A region is marked `:r`, `:w` or `:rw` by what happens to it, `?` marks one that
    may be left out, and `*` one that repeats. Symbolic values are always operands; attributes are constants.
    """

    name: str
    kind: Kind
    operands: tuple[str, ...]
    doc: str

    def __call__(self, *operands: Any, dtype: str = "void", **attributes: Any) -> n.Call:
        """The call as an expression of type `dtype`."""
        held = build.options(attributes) or None
        return n.Call(f"tl.{self.name}", [build.expr(operand) for operand in operands], held, ret_ty=dtype)

    def stmt(self, *operands: Any, **attributes: Any) -> n.Stmt:
        return build.evaluate(self(*operands, **attributes))

    def effect(self, position: int) -> str:
        """What happens to a region at this position: "r", "w", "rw" or nothing."""
        return self.operands[min(position, len(self.operands) - 1)].partition(":")[2]


REGISTRY: dict[str, Op] = {}
_OPAQUE = 3  # TVM's CallEffectKind for a call that it must not move or drop.


def define(name: str, kind: Kind, operands: str, doc: str) -> Op:
    tvm.ir.register_op_attr(f"tl.{name}", "TCallEffectKind", _OPAQUE)
    tvm.ir.register_op_attr(f"tl.{name}", "TScriptPrinterName", name)
    op = REGISTRY[f"tl.{name}"] = Op(name, kind, tuple(operands.split()), doc)
    return op


def op_of(node: Any) -> Op | None:
    """The operation of a call, or of the statement that evaluates one."""
    if type(node) is n.Evaluate:
        node = node.value
    return _called(node) if type(node) is n.Call else None


@by_node
def _called(call: n.Call) -> Op:
    return REGISTRY[call.op.name]


def kind_of(node: Any) -> Kind | None:
    """The kind of a call's operation, or None for any other node."""
    op = op_of(node)
    return op.kind if op else None


@by_node
def args(node: Any) -> list[Any]:
    """The operands of a call, or of the statement that evaluates one."""
    return list((node.value if type(node) is n.Evaluate else node).args)
