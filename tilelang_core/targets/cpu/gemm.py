"""The GEMM of two on-chip tiles, a few rows of two vectors at a time, with those sums held in registers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ...ir import dtypes
from .builder import SSA, Function, llvm_type
from .host import vector_registers


class Matrix(NamedTuple):
    """A tile in memory. Strides are in elements."""

    pointer: str
    row_stride: int
    column_stride: int = 1


def multiply(
    out: Function, a: Matrix, b: Matrix, c: Matrix, shape: tuple[int, int, int], dtype: str, accumulate: str
) -> None:
    """c = a @ b, plus c if `accumulate`, of this `shape` (m, n, k). The rows of `b` and `c` are contiguous."""
    m, n, k = shape
    count, width = vector_registers()
    # Each row of sums takes two registers; the row of b takes two more, and the element of a one.
    rows, columns = min(8, (count - 3) // 2), 2 * width // dtypes.bits(dtype)
    for column, wide in _pieces(out, "gemm_n", n, columns):
        for row, high in _pieces(out, "gemm_m", m, rows):
            left = a._replace(pointer=_address(out, a, dtype, row, 0))
            right = b._replace(pointer=_address(out, b, dtype, 0, column))
            sums = c._replace(pointer=_address(out, c, dtype, row, column))
            _multiply_in_registers(out, left, right, sums, (high, wide, k), dtype, accumulate)


def _pieces(out: Function, name: str, total: int, size: int) -> Iterator[tuple[str, int]]:
    """The start and size of each piece: a loop over the whole ones, then the remainder."""
    if total >= size:
        with out.loop(name, SSA(str(total // size), "int64")) as loop:
            yield out.let(f"mul nsw {loop.counter.typed}, {size}"), size
    if total % size:
        yield str(total - total % size), total % size


def _address(out: Function, matrix: Matrix, dtype: str, row: str | int, column: str | int) -> str:
    pointer = matrix.pointer
    for index, stride in ((row, matrix.row_stride), (column, matrix.column_stride)):
        if str(index) != "0":
            pointer = out.let(f"getelementptr inbounds [{stride} x {llvm_type(dtype)}], ptr {pointer}, i64 {index}")
    return pointer


def _multiply_in_registers(
    out: Function, a: Matrix, b: Matrix, c: Matrix, shape: tuple[int, int, int], dtype: str, accumulate: str
) -> None:
    m, n, k = shape
    scalar = llvm_type(dtype)
    vector = f"<{n} x {scalar}>"
    targets = [_address(out, c, dtype, row, 0) for row in range(m)]
    sums, updated = ([f"%{out.name('sum')}" for _ in targets] for _ in range(2))
    phis = []
    for target, held, new in zip(targets, sums, updated, strict=True):
        old = out.let(f"load {vector}, ptr {target}, align 1")
        first = out.let(f"select i1 {accumulate}, {vector} {old}, {vector} zeroinitializer")
        phis.append(f"{held} = phi {vector} [{first}, %{{before}}], [{new}, %{{next}}]")
    with out.loop("gemm_k", SSA(str(k), "int64"), tuple(phis)) as loop:
        right = out.let(f"load {vector}, ptr {_address(out, b, dtype, loop.counter.text, 0)}, align 1")
        column = a._replace(pointer=_address(out, a, dtype, 0, loop.counter.text))
        for row, (held, new) in enumerate(zip(sums, updated, strict=True)):
            left = out.let(f"load <1 x {scalar}>, ptr {_address(out, column, dtype, row, 0)}, align 1")
            left = out.let(f"shufflevector <1 x {scalar}> {left}, <1 x {scalar}> poison, <{n} x i32> zeroinitializer")
            if dtypes.is_float(dtype):
                operands = ", ".join(f"{vector} {each}" for each in (left, right, held))
                out.do(f"{new} = call {vector} @llvm.fmuladd.v{n}f{dtypes.bits(dtype)}({operands})")
            else:
                out.do(f"{new} = add {vector} {held}, {out.let(f'mul {vector} {left}, {right}')}")
    for target, held in zip(targets, sums, strict=True):
        out.do(f"store {vector} {held}, ptr {target}, align 1")
