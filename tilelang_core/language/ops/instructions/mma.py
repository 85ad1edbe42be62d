"""A warp's matrix instructions: `mma.sync`, `ldmatrix` and `stmatrix`."""

from __future__ import annotations

from typing import Any

from .... import ir
from ...program.diagnostics import describe, reject
from ...values.buffers import Element, Region
from ...values.scalars import constant, scalar, static_int
from ..allocation import scratch
from ..bits import reinterpret
from .operands import address_in, by_each_thread, product_types, registers, shape_named

#: By the bits of a factor. Float8 has only the first of its row.
_SHAPES = {
    8: ("m16n8k32", "m16n8k16", "m8n8k16"),
    16: ("m16n8k16", "m16n8k8"),
    32: ("m16n8k8", "m16n8k4"),
    64: ("m8n8k4",),
}


def ptx_mma(
    dtype: Any,
    shape: str,
    A_layout: str,
    B_layout: str,
    A_dtype: Any,
    B_dtype: Any,
    C_dtype: Any,
    multiplicand_a: Any,
    a_index: Any,
    multiplicand_b: Any,
    b_index: Any,
    accumulator: Any,
    c_index: Any,
    saturate: Any = False,
    operator: Any = None,
) -> None:
    """One `mma.sync`: the warp adds A @ B to C. Each operand is a local array, and an offset in its own elements."""
    what = "T.ptx_mma"
    builder, (m, n, k) = by_each_thread(what), shape_named(shape, what)
    a, b, c = product_types(what, A_dtype, B_dtype, C_dtype)
    shapes = _SHAPES[ir.dtypes.bits(a)][: 1 if a.startswith("float8") else None]
    if shape not in shapes:
        raise reject(f"{what} has no shape {shape} for {a}", f"use {' or '.join(shapes)}")
    if (A_layout, B_layout) != ("row", "col"):
        raise reject(f'{what} takes A by "row" and B by "col", not by {describe(A_layout)} and {describe(B_layout)}')
    if constant(saturate) != 0 or operator is not None:
        raise reject(f"{what} can neither saturate nor take a bit operator", "pass saturate=False, and no operator")
    left = registers(multiplicand_a, a_index, a, m * k // 32, f"operand A of {what}")
    right = registers(multiplicand_b, b_index, b, n * k // 32, f"operand B of {what}")
    sums = registers(accumulator, c_index, c, m * n // 32, f"operand C of {what}")
    builder.emit(ir.ops.MMA.stmt(left, right, sums, shape=(m, n, k)))


def _matrices(num: Any, what: str) -> int:
    count = static_int(num, f"the number of matrices of {what}")
    if count not in (1, 2, 4):
        raise reject(f"{what} moves 1, 2 or 4 matrices, not {count}")
    return count


def _row(address: Any, what: str) -> ir.Region:
    """The 16 bytes at a lane's address."""
    start = address_in("shared", address, f"the row of {what}")
    length = 128 // start.buffer.dtype.bits
    if start.buffer.ndim > 1 and ir.static_shape(start.buffer.var)[-1] % length:
        raise reject(
            f"{what} moves rows of 16 bytes, which do not divide the rows of {start.buffer}", "give it a reshaped view"
        )
    return Region(start.buffer, start.indices, []).run(length).place()


def ptx_ldmatrix(trans: Any, num: Any, src_access_ptr: Any, dst_access_ptr: Any) -> None:
    """The warp loads `num` 8x8 matrices of 16-bit elements. Each lane names a row, and gets one word of each."""
    what = "T.ptx_ldmatrix"
    builder, target = by_each_thread(what), address_in("local", dst_access_ptr, f"the target of {what}")
    held = target.held if ir.dtypes.bits(target.held) <= 32 else "uint32"
    words = registers(target, 0, held, _matrices(num, what) * 32 // ir.dtypes.bits(held), f"the target of {what}")
    transpose = bool(static_int(trans, f"`trans` of {what}"))
    builder.emit(ir.ops.LDMATRIX.stmt(words, _row(src_access_ptr, what), transpose=transpose))


def ptx_stmatrix(trans: Any, num: Any, dst_access_ptr: Any, *values: Any) -> None:
    """The reverse of `T.ptx_ldmatrix`, from one 32-bit value for each matrix. The shape "m8n8" may follow them."""
    what = "T.ptx_stmatrix"
    builder, count = by_each_thread(what), _matrices(num, what)
    if values and isinstance(values[-1], str):
        if values[-1] != "m8n8":
            raise reject(f'{what} has only the shape "m8n8", not {describe(values[-1])}')
        values = values[:-1]
    if len(values) != count or any(ir.dtypes.bits(scalar(value).held) != 32 for value in values):
        raise reject(f"{what} takes one value of 32 bits for each of its {count} matrices")
    words = scratch("words", [count], "uint32", "local")
    for at, value in enumerate(values):
        Element(words, [scalar(at)]).store(reinterpret(value, "uint32"))
    transpose = bool(static_int(trans, f"`trans` of {what}"))
    builder.emit(ir.ops.STMATRIX.stmt(_row(dst_access_ptr, what), words.whole().place(), transpose=transpose))
