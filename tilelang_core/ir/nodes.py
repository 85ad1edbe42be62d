"""TVM's node classes, and how to read them.

Expressions mean what they do in C, with these rules: both operands of an operator have one dtype, which is also
that of the result; signed integers wrap; `FloorDiv` and `FloorMod` round down while `Div` and `Mod` truncate;
`Min` and `Max` ignore a NaN; `And` and `Or` short-circuit; `Select` may evaluate both arms; a narrow float is
computed in float32 and rounded after each operator.

A buffer is a `Var`. Its scope is one of:

    global     a parameter, or scratch memory allocated outside the kernels
    shared     one per block
    fragment   one per block logically, spread over threads by its layout; gone once loops are lowered to threads
    local      one per thread
    var        a mutable scalar per thread, of shape (1,); the tracer stores its initial value
    barrier    an array of mbarriers in shared memory, of dtype uint64
    tmem       one per block, in tensor memory; only tile operations reach it

`Bind` and `AllocBuffer` hold until the end of their block. Every `For` counts from 0 to `extent`, evaluated once.
Nodes hash and compare by identity; `same` compares by structure.
"""

# ruff: noqa: F401
from __future__ import annotations

import math
from typing import Any, TypeAlias

import tvm_ffi
from tvm.ir import Call, Expr, Span, Var
from tvm.ir import TensorLoad as Load
from tvm.ir import TensorRegion as Region
from tvm.tirx import (
    EQ,
    GE,
    GT,
    LE,
    LT,
    NE,
    Add,
    AllocBuffer,
    And,
    AttrStmt,
    Bind,
    BitwiseAnd,
    BitwiseNot,
    BitwiseOr,
    BitwiseXor,
    Break,
    BufferType,
    Cast,
    Continue,
    Div,
    Evaluate,
    FloatImm,
    FloorDiv,
    FloorMod,
    For,
    ForKind,
    IfThenElse,
    IntImm,
    LShift,
    Max,
    Min,
    Mod,
    Mul,
    Not,
    Or,
    PrimFunc,
    RShift,
    Select,
    SeqStmt,
    Stmt,
    Sub,
    While,
)
from tvm.tirx import BufferStore as Store

from .. import scalars as dtypes
from .memo import by_node

Buffer: TypeAlias = Var
COMPARISONS = (EQ, NE, LT, LE, GT, GE)
#: Binary operators and how they are written.
BINARY = {
    Add: "+", Sub: "-", Mul: "*", Div: "/", Mod: "truncmod", FloorDiv: "//", FloorMod: "%", Min: "min", Max: "max",
    EQ: "==", NE: "!=", LT: "<", LE: "<=", GT: ">", GE: ">=", And: "and", Or: "or",
    BitwiseAnd: "&", BitwiseOr: "|", BitwiseXor: "^", LShift: "<<", RShift: ">>",
}  # fmt: skip


@by_node
def dtype_of(node: Expr) -> str:
    """The dtype of a value, or of the elements of a buffer or region. Addresses are "handle"."""
    ty = (node.source if type(node) is Region else node).ty
    if type(ty) is BufferType:
        ty = ty.dtype
    return str(getattr(ty, "dtype", "handle")) or "void"


def is_buffer(node: Any) -> bool:
    return type(node) is Var and type(node.ty) is BufferType


@by_node
def scope_of(buffer: Buffer) -> str:
    return str(buffer.ty.storage_scope)


@by_node
def shape_of(buffer: Buffer) -> list[Expr]:
    return list(buffer.ty.shape)


@by_node
def static_shape(buffer: Buffer) -> tuple[int, ...]:
    """The shape of an on-chip buffer, which is always constant."""
    return tuple(size.value for size in buffer.ty.shape)


def bytes_of(buffer: Buffer) -> int:
    return (math.prod(static_shape(buffer)) * dtypes.bits(dtype_of(buffer)) + 7) // 8


@by_node
def starts(region: Region) -> list[Expr]:
    return [axis.min for axis in region.region]


@by_node
def extents(region: Region) -> list[Expr]:
    return [axis.extent for axis in region.region]


def as_int(node: Any) -> int | None:
    """The value of an integer or boolean constant, else None."""
    if type(node) is IntImm:
        return int(node.value)
    return node if isinstance(node, int) else None


def same(a: Any, b: Any) -> bool:
    """Whether two nodes, or lists of them, have one structure and name the very same variables and buffers."""
    if type(a) is IntImm:
        return bool(tvm_ffi.structural_equal(a, b))
    # TVM reads a region as defining its buffer, so on its own it equates regions of any two buffers of one type.
    return bool(tvm_ffi.structural_equal(a, b)) and _identities(a) == _identities(b)


def _identities(root: Any) -> list[int]:
    names: list[Var] = []
    tvm_ffi.structural_walk(root, (Var, names.append), order="post")
    return [hash(name) for name in names]


def location(span: Span | None) -> tuple[str | None, int | None]:
    """The file and line of a span."""
    return (str(span.source_name.name), span.line) if span is not None else (None, None)


def plain(value: Any) -> Any:
    """TVM's containers as Python's: maps become dicts and arrays tuples."""
    if isinstance(value, tvm_ffi.Array):
        return tuple(plain(item) for item in value)
    if isinstance(value, tvm_ffi.Map):
        return {str(key): plain(item) for key, item in value.items()}
    return str(value) if isinstance(value, str) else value
