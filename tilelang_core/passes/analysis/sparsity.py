"""Reading the metadata of a sparse GEMM: four bits for each group along k, the first group lowest."""

from __future__ import annotations

import dataclasses
import functools

from ... import ir
from ..driver import Compilation
from .gemm import Gemm, GemmOperand


def metadata_bits(metadata: GemmOperand, row: ir.Expr, position: ir.Expr, bits: int) -> ir.Expr:
    """The field at this position of a row that is cut into fields of so many bits, as a uint32."""
    width = ir.dtypes.bits(ir.dtype_of(metadata.region))
    part = min(width, bits)

    def read(number: ir.Expr) -> ir.Expr:
        word = ir.load(metadata.buffer, metadata.element(row, ir.floordiv(number, width // part)))
        if width > part:
            word = ir.binary(ir.RShift, word, ir.cast(ir.mul(ir.floormod(number, width // part), part), word_type))
        return ir.binary(ir.BitwiseAnd, ir.cast(word, "uint32"), 2**part - 1)

    word_type, count = ir.dtype_of(metadata.region), bits // part
    parts = [ir.binary(ir.LShift, read(ir.add(ir.mul(position, count), n)), n * part) for n in range(count)]
    return functools.reduce(functools.partial(ir.binary, ir.BitwiseOr), parts)


def densified(gemm: Gemm, compilation: Compilation) -> tuple[list[ir.Stmt], Gemm]:
    """The statements that write a sparse operand out in shared memory, and the dense GEMM that follows them."""
    assert gemm.metadata
    (m, _, k), dtype = gemm.size, ir.dtype_of(gemm.a.region)
    group = 2 if ir.dtypes.bits(dtype) == 32 else 4
    dense = compilation.scratch(f"{gemm.a.buffer.name}_dense", [m, k], dtype, "shared")
    i, j, code = ir.var("i"), ir.var("j"), ir.var("code", "uint32")
    body = [ir.bind(code, metadata_bits(gemm.metadata, i, j, 4))]
    kept = [ir.var("kept", dtype) for _ in range(group // 2)]
    for n, name in enumerate(kept):
        body.append(ir.bind(name, ir.load(gemm.a.buffer, gemm.a.element(i, ir.add(ir.mul(j, len(kept)), n)))))
    for place in range(group):
        value = ir.const(0, dtype)
        for n, name in enumerate(kept):
            where = ir.binary(ir.BitwiseAnd, ir.binary(ir.RShift, code, 2 * n), 3)
            value = ir.select(ir.eq(where, place * 4 // group), name, value)
        body.append(ir.store(dense, [i, ir.add(ir.mul(j, group), place)], value))
    loop = ir.ParallelLoop((i, j), (m, k // group), body).stmt()
    whole = dataclasses.replace(gemm, a=GemmOperand(ir.whole(dense), True), metadata=None)
    return [ir.allocate(dense, scratch=True), loop], whole
