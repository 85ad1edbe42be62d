"""Constructors for nodes. Operators fold constants exactly, and statements take the current span."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from .. import scalars as dtypes
from ..errors import TileError
from . import nodes as n
from .memo import by_node
from .nodes import Buffer, Expr, Span, Stmt, Var, as_int, dtype_of
from .numeric import apply_binary
from .options import AllocationOptions, FunctionOptions, LoopOptions

Value = Any  #: An expression, or a Python number that takes the dtype its place asks for.

current_span: ContextVar[Span | None] = ContextVar("current_span", default=None)


@functools.lru_cache(maxsize=4096)
def span(filename: str, lineno: int) -> Span:
    return Span(tvm.ir.SourceName(filename), lineno, lineno, 0, 0)


@contextmanager
def at(where: Span | None) -> Iterator[None]:
    """Give this span to the statements and errors made inside."""
    token = current_span.set(where if where is not None else current_span.get())
    try:
        yield
    finally:
        current_span.reset(token)


def error(message: str, fix: str | None = None, where: Span | None = None) -> TileError:
    """An error at `where`, or at the current span."""
    return TileError(message, *n.location(where if where is not None else current_span.get()), fix=fix)


def _is_node(value: Any) -> bool:
    """Much faster than `isinstance`, since TVM's classes are abstract base classes."""
    return hasattr(value, "__chandle__")


# Expressions


def var(name: str, dtype: str = "int32") -> Var:
    return Var(name, dtype)


def const(value: Any, dtype: str = "int32") -> Expr:
    """A constant, rounded or wrapped to `dtype`."""
    if dtypes.is_float(dtype):
        rounded = float(dtypes.convert(float(value), dtype))
        if rounded < 0 and dtype.endswith("fnuz"):  # TVM takes these types for unsigned.
            return n.Cast(dtype, n.FloatImm("float32", rounded))
        return n.FloatImm(dtype, rounded)
    if dtype == "bool":
        return n.IntImm(dtype, int(bool(value)))
    value = int(value)
    return n.IntImm(dtype, value if 0 <= value < 8 else dtypes.wrap(value, dtype))


def expr(value: Value, dtype: str | None = None) -> Expr:
    """An expression as it is; a Python number as a constant, by default bool, int32 (int64 if need be) or float32."""
    if _is_node(value):
        return value
    if dtype is None:
        if isinstance(value, bool | np.bool_):
            dtype = "bool"
        elif isinstance(value, float | np.floating):
            dtype = "float32"
        else:
            dtype = "int32" if -(2**31) <= value < 2**31 else "int64"
    return const(value, dtype)


def cast(value: Value, dtype: str) -> Expr:
    value = expr(value)
    source = dtype_of(value)
    if source == dtype:
        return value
    if type(value) is n.IntImm:
        return const(value.value, dtype)
    if type(value) is n.FloatImm:
        return const(dtypes.convert(dtypes.convert(value.value, source), dtype).item(), dtype)
    return n.Cast(dtype, value)


_LEFT_NEUTRAL = {(n.Add, 0), (n.Or, 0), (n.Mul, 1), (n.And, 1)}
_RIGHT_NEUTRAL = _LEFT_NEUTRAL | {
    (n.Sub, 0), (n.BitwiseOr, 0), (n.BitwiseXor, 0), (n.LShift, 0), (n.RShift, 0), (n.Div, 1), (n.FloorDiv, 1),
}  # fmt: skip
_SHORT_CIRCUITS = {(n.And, 0), (n.Or, 1)}


def binary(kind: type, a: Value, b: Value) -> Expr:
    """`kind(a, b)`. Of two integer types the wider wins; other operands must already agree."""
    a = expr(a, dtype_of(b) if _is_node(b) and dtype_of(b) != "int32" else None)
    b = expr(b, dtype_of(a) if dtype_of(a) != "int32" else None)
    dtype, other = dtype_of(a), dtype_of(b)
    if dtype != other:
        dtype = max(dtype, other, key=lambda name: (dtypes.bits(name), dtypes.is_unsigned(name)))
        a, b = cast(a, dtype), cast(b, dtype)
    constants = (n.IntImm, n.FloatImm)
    if type(a) in constants and type(b) in constants:
        numpy_type = dtypes.to_numpy(dtype)
        value = apply_binary(kind, np.asarray(a.value, numpy_type), np.asarray(b.value, numpy_type))
        return const(value.item(), value.dtype.name)
    # Identities hold for integers only: x * 0 is not 0 for a NaN.
    if (kind, as_int(b)) in _RIGHT_NEUTRAL:
        return a
    if (kind, as_int(a)) in _LEFT_NEUTRAL:
        return b
    if (kind, as_int(a)) in _SHORT_CIRCUITS:
        return a
    return kind(a, b)


add = functools.partial(binary, n.Add)
sub = functools.partial(binary, n.Sub)
mul = functools.partial(binary, n.Mul)
floordiv = functools.partial(binary, n.FloorDiv)
floormod = functools.partial(binary, n.FloorMod)
minimum = functools.partial(binary, n.Min)
maximum = functools.partial(binary, n.Max)
eq = functools.partial(binary, n.EQ)
ne = functools.partial(binary, n.NE)
lt = functools.partial(binary, n.LT)
le = functools.partial(binary, n.LE)

#: The operator behind each way of combining values, in reductions, scans and atomics.
COMBINERS = {
    "sum": n.Add, "max": n.Max, "min": n.Min, "bitand": n.BitwiseAnd, "bitor": n.BitwiseOr, "bitxor": n.BitwiseXor,
}  # fmt: skip


def ceildiv(a: Value, b: Value) -> Expr:
    return floordiv(add(a, sub(b, 1)), b)


def all_of(conditions: Iterable[Value]) -> Expr:
    return functools.reduce(functools.partial(binary, n.And), conditions, expr(True))


def negate(condition: Expr) -> Expr:
    known = as_int(condition)
    return n.Not(condition) if known is None else expr(not known)


def select(condition: Expr, a: Expr, b: Expr) -> Expr:
    known = as_int(condition)
    if known is None:
        return n.Select(condition, a, b)
    return a if known else b


# Buffers


def buffer(name: str, shape: Sequence[Value], dtype: str, scope: str, strides: Sequence[Value] = ()) -> Buffer:
    """A buffer, row-major unless it has element `strides`. It remembers the current span."""
    shape, strides = [expr(size) for size in shape], [expr(stride) for stride in strides]
    return tirx.decl_buffer(shape, dtype, name, strides=strides, scope=scope, span=current_span.get(), layout=None)


def strides_of(source: Buffer) -> list[Expr]:
    """The element stride of each axis."""
    if given := list(source.ty.strides):
        return given
    strides = [expr(1)]
    for size in reversed(n.shape_of(source)[1:]):
        count, stride = as_int(size), as_int(strides[0])
        # A constant product is made in Python, so that it becomes int64 rather than wrap.
        strides.insert(0, mul(strides[0], size) if count is None or stride is None else expr(count * stride))
    return strides[: len(source.ty.shape)]


def load(source: Buffer, indices: Sequence[Value]) -> Expr:
    return tirx.BufferLoad(source, [expr(index) for index in indices])


def region(source: Buffer, starts: Sequence[Value], extents: Sequence[Value] | None = None) -> n.Region:
    """A box of a buffer; without `extents`, one element."""
    axes = []
    for start, extent in zip(starts, extents if extents is not None else [1] * len(starts), strict=True):
        start, extent = expr(start), expr(extent)
        dtype = "int64" if "int64" in (dtype_of(start), dtype_of(extent)) else "int32"
        axes.append(tvm.ir.Range.from_min_extent(cast(start, dtype), cast(extent, dtype)))
    return tirx.BufferRegion(source, axes)


def whole(source: Buffer) -> n.Region:
    shape = n.shape_of(source)
    return region(source, [0] * len(shape), shape)


# Statements. Wherever one is taken, a nested list of them or None will do.

Body = Any


@by_node
def statements(body: Body) -> list[Stmt]:
    """The statements of a block as a flat list."""
    if body is None:
        return []
    if type(body) is n.SeqStmt:
        return list(body.seq)
    if _is_node(body):
        return [] if type(body) is n.Evaluate and type(body.value) is n.IntImm else [body]
    return [stmt for part in body for stmt in statements(part)]


def seq(*body: Body) -> Stmt:
    if len(body) == 1 and type(body[0]) is n.SeqStmt:  # The same node, so that what is remembered of it still serves.
        return body[0]
    flat = statements(body)
    if not flat:
        return evaluate(const(0))
    return flat[0] if len(flat) == 1 else n.SeqStmt(flat, flat[0].span)


def evaluate(value: Expr) -> Stmt:
    return n.Evaluate(value, current_span.get())


def store(target: Buffer, indices: Sequence[Value], value: Value) -> Stmt:
    """A store, cast to the buffer's dtype."""
    dtype = dtype_of(target)
    return n.Store(target, cast(expr(value, dtype), dtype), [expr(index) for index in indices], current_span.get())


def bind(name: Var, value: Expr) -> Stmt:
    return n.Bind(name, value, current_span.get())


def allocate(target: Buffer, **options: Any) -> Stmt:
    """Declare a buffer, uninitialised, with `AllocationOptions`."""
    return n.AllocBuffer(target, AllocationOptions(**options).stored(), current_span.get())


def if_then(condition: Value, then: Body, otherwise: Body = None) -> Stmt:
    known = as_int(condition)
    if known is not None:
        return seq(then if known else otherwise)
    return n.IfThenElse(condition, seq(then), seq(otherwise) if statements(otherwise) else None, current_span.get())


def loop(index: Var, extent: Value, body: Body, kind: n.ForKind = n.ForKind.SERIAL, **options: Any) -> Stmt:
    """`for index in range(extent)`, with `LoopOptions`."""
    dtype = dtype_of(index)
    first, count = const(0, dtype), cast(extent, dtype)
    return n.For(index, first, count, kind, seq(body), None, LoopOptions(**options).stored(), None, current_span.get())


def while_loop(condition: Expr, body: Body) -> Stmt:
    return n.While(condition, seq(body), current_span.get())


def function(params: Sequence[Var], body: Body, **options: Any) -> n.PrimFunc:
    """A program with `FunctionOptions`: host statements (`Bind`, `assume`, global allocations, views) and kernels.

    Parameters are global buffers and scalars. The variables in their shapes and strides are its run-time sizes.
    """
    held = tvm.ir.DictAttrs(FunctionOptions(**options).stored())
    return n.PrimFunc(list(params), seq(body), None, held, current_span.get())


def with_body(func: n.PrimFunc, body: Body, **options: Any) -> n.PrimFunc:
    if not options and _is_node(body) and body.same_as(func.body):
        return func
    with at(func.span):
        return function(func.params, body, **{**FunctionOptions.from_stored(func.attrs).given, **options})
