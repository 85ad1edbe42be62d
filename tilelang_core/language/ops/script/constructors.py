"""Functions that build one statement or value, in place of Python's own syntax."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from typing import Any

from .... import ir
from ... import dtypes
from ...program.builder import current
from ...program.diagnostics import check_keywords, describe, reject
from ...values.buffers import Address, Buffer, access_ptr
from ...values.scalars import Value, binary, call, constant, elementwise, scalar, static_int, truth, unify
from ...values.vectors import Vector, is_vector
from ..allocation import BUFFER_HINTS, alloc_buffer, is_row_major, make_tensor, view
from ..arithmetic import truncdiv, truncmod
from ..bits import reinterpret
from ..external.calls import device_assert

_LANGUAGE = __name__.removesuffix(".ops.script.constructors")


def _key(indices: Any) -> Any:
    return tuple(indices) if isinstance(indices, list | tuple) else indices


def _unconditional(what: str, predicate: Any) -> None:
    if predicate is not None:
        raise reject(f"{what} cannot take a predicate", "put it under `if` or T.If")


def buffer_store(buffer: Any, value: Any, indices: Any, predicate: Any = None) -> None:
    """`buffer[indices] = value`."""
    _unconditional("T.buffer_store", predicate)
    buffer[_key(indices)] = value


def BufferLoad(buffer: Any, indices: Any, predicate: Any = None) -> Any:
    """`buffer[indices]`."""
    _unconditional("T.BufferLoad", predicate)
    return buffer[_key(indices)]


def bind(value: Any, type_annotation: Any = None) -> Value:
    """The value as it is now, computed once."""
    builder = current("T.bind")
    return builder.bind(builder.hint("value"), scalar(value if type_annotation is None else type_annotation(value)))


def Let(expr: Any, where: Mapping[Any, Any]) -> Value:
    """An expression with values in place of some of its variables."""
    values = {scalar(name).expr: ir.cast(scalar(value).expr, scalar(name).held) for name, value in where.items()}
    return Value(ir.substitute(scalar(expr).expr, values))


def Assert(condition: Any, message: Any, error_kind: str = "RuntimeError") -> None:
    """`assert condition, message`, on the device or at the launch."""
    builder = current("T.Assert")
    if builder.open_launch:
        device_assert(condition, message)
    else:
        builder.emit(ir.ops.ASSUME.stmt(truth(condition).expr, message=str(message)))


def Div(a: Any, b: Any) -> Any:
    """The quotient as in C, which rounds integers towards zero."""
    is_float = any(ir.dtypes.is_float(scalar(each).held) for each in (a, b))
    return binary(ir.Div, a, b) if is_float else truncdiv(a, b)


Mod = truncmod


def decl_buffer(
    shape: Any, dtype: Any = "float32", data: Any = None, strides: Any = None, scope: str = "global", **hints: Any
) -> Buffer:
    """A buffer over `data`, or a new one."""
    check_keywords("decl_buffer", hints, ("shape", "dtype", "data", "strides", "scope", *BUFFER_HINTS))
    if data is None and strides:
        raise reject("a new buffer cannot have strides", "allocate it without them, and use T.view")
    return alloc_buffer(shape, dtype, scope) if data is None else make_tensor(data, shape, dtype, strides or None)


def type_annotation(dtype: Any) -> dtypes.dtype:
    """The type of the elements at an address, for `T.tvm_access_ptr`."""
    return dtypes.dtype(dtype)


def tvm_access_ptr(ptype: Any, data: Any, offset: Any, extent: Any, rw_mask: Any) -> Address:
    """The address of `extent` elements of the type `ptype`, `offset` of them into a buffer's `data`."""
    if not isinstance(data, Buffer) or not is_row_major(data):
        raise reject(f"T.tvm_access_ptr needs the `.data` of a contiguous buffer, but got {describe(data)}")
    kind = dtypes.dtype(ptype)
    typed = data if (kind.held, kind.lanes) == (data.dtype.held, data.dtype.lanes) else view(data, dtype=kind)
    corner = typed.whole().at([0] * len(typed.whole().long_axes()))
    return access_ptr(corner, constant(rw_mask) or rw_mask, offset=offset * kind.lanes, extent=extent * kind.lanes)


def _lanes(value: Any) -> list[Value]:
    vector = value.as_vector() if is_vector(value) else Vector.of([scalar(value)])
    return [scalar(vector.lane(at)) for at in range(vector.count)]


def _joined(lanes: list[Value]) -> Any:
    return lanes[0] if len(lanes) == 1 else Vector.of(lanes)


def Shuffle(vectors: Any, indices: Any) -> Any:
    """Some lanes of these vectors, which are numbered one after another."""
    lanes = [lane for vector in vectors for lane in _lanes(vector)]
    return _joined([lanes[static_int(at, "a lane of T.Shuffle", 0)] for at in indices])


def vectorcombine(dtype: Any, vec1: Any, vec2: Any) -> Any:
    return _joined(_lanes(vec1) + _lanes(vec2))


def vectorlow(dtype: Any, vec: Any) -> Any:
    lanes = _lanes(vec)
    return _joined(lanes[: len(lanes) // 2])


def vectorhigh(dtype: Any, vec: Any) -> Any:
    lanes = _lanes(vec)
    return _joined(lanes[len(lanes) // 2 :])


def isnullptr(x: Any) -> Any:
    """Whether a `T.ptr` is null, as it is when the call passes None."""
    return scalar(x) == 0


def handle_add_byte_offset(handle: Any, offset: Any) -> Any:
    """A `T.ptr`, so many bytes further on."""
    return scalar(handle) + offset


def _with_nan(name: str, a: Any, b: Any) -> Any:
    def apply(*operands: Any) -> Value:
        held = unify(*operands)
        return call(ir.ops.MATH[name], *held, dtype=held[0].held)

    return elementwise(apply, a, b)


#: The operations that can be called by name, but are not functions of the language.
_NAMELESS = {
    "max_nan": functools.partial(_with_nan, "max_nan"),
    "min_nan": functools.partial(_with_nan, "min_nan"),
    "pack_b16": lambda low, high: reinterpret(Vector.of([scalar(low), scalar(high)]), "uint32"),
}
_TAKE_THE_DTYPE = ("reinterpret", "call_extern", "call_pure_extern", "vectorlow", "vectorhigh", "vectorcombine")


def call_intrin(dtype: Any, func_name: Any, *args: Any, annotations: Any = None) -> Any:
    """Call an operation by its name, such as "tirx.exp" or "tl.max_nan"."""
    name = str(getattr(func_name, "name", func_name)).rpartition(".")[2]
    function = _NAMELESS.get(name) or getattr(sys.modules[_LANGUAGE], name, None)
    if not callable(function):
        raise reject(f"T.call_intrin knows no operation {name!r}", "call your own C with T.call_extern")
    result = function(*[dtype] * (name in _TAKE_THE_DTYPE), *args)
    is_number = isinstance(result, Value) and result.held not in ("void", "handle")
    return result.astype(dtype) if is_number and dtype not in ("void", "handle", "") else result
