"""Loads, stores and atomics of one element, of any width."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ...ir import dtypes
from .arithmetic import cast, reinterpret
from .builder import SSA, Function, llvm_type


class Location(NamedTuple):
    pointer: str
    dtype: str
    shift: str | None  #: For a four-bit element, where it lies in its byte.
    contended: bool  #: Other blocks may be using the same memory.

    @property
    def cell(self) -> str:
        """The dtype of the memory around the element."""
        return "uint8" if self.shift or self.dtype == "bool" else self.dtype


def element(out: Function, base: str, offset: str, dtype: str, contended: bool) -> Location:
    """The element at an i64 offset."""
    if dtypes.bits(dtype) == 4:
        odd = out.let(f"trunc i64 {offset} to i1")
        shift = out.let(f"select i1 {odd}, i8 4, i8 0")
        byte = out.let(f"ashr i64 {offset}, 1")
        return Location(out.let(f"getelementptr i8, ptr {base}, i64 {byte}"), dtype, shift, contended)
    unit = "i8" if dtype == "bool" else llvm_type(dtype)
    return Location(out.let(f"getelementptr inbounds {unit}, ptr {base}, i64 {offset}"), dtype, None, contended)


def _unpack(out: Function, at: Location, cell: SSA) -> SSA:
    if at.shift is None:
        return reinterpret(out, cell, at.dtype) if cell.dtype != at.dtype else cell
    return out.value(f"trunc i8 {out.let(f'lshr {cell.typed}, {at.shift}')} to i4", at.dtype)


def _pack(out: Function, at: Location, cell: SSA, value: SSA) -> SSA:
    """`cell` with the element replaced."""
    if at.shift is None:
        return reinterpret(out, value, cell.dtype)
    others = out.let(f"and {cell.typed}, {out.let(f'lshr i8 -16, {at.shift}')}")
    moved = out.let(f"shl i8 {out.let(f'zext {value.typed} to i8')}, {at.shift}")
    return out.value(f"or i8 {others}, {moved}", cell.dtype)


def load(out: Function, at: Location) -> SSA:
    return _unpack(out, at, out.value(f"load {llvm_type(at.cell)}, ptr {at.pointer}, align 1", at.cell))


def store(out: Function, at: Location, value: SSA) -> None:
    if at.shift is None:
        out.do(f"store {cast(out, value, at.cell).typed}, ptr {at.pointer}, align 1")
    else:  # Another block may be writing the other half of the byte.
        update(out, at, lambda _: value)


def load_atomically(out: Function, at: Location) -> SSA:
    width = dtypes.bits(at.cell)
    return _unpack(
        out, at, out.value(f"load atomic i{width}, ptr {at.pointer} seq_cst, align {width // 8}", f"uint{width}")
    )


def update(out: Function, at: Location, change: Callable[[SSA], SSA]) -> SSA:
    """Replace an element by a function of itself, atomically if need be. Gives the old value."""
    width = dtypes.bits(at.cell)
    word, unit = f"uint{width}", f"i{width}"
    if not at.contended:
        cell = out.value(f"load {unit}, ptr {at.pointer}, align 1", word)
        old = _unpack(out, at, cell)
        out.do(f"store {_pack(out, at, cell, change(old)).typed}, ptr {at.pointer}, align 1")
        return old
    attempt, done = out.name("attempt"), out.name("swapped")
    out.jump(attempt)
    out.start(attempt)
    cell = out.value(f"load atomic {unit}, ptr {at.pointer} monotonic, align {width // 8}", word)
    old = _unpack(out, at, cell)
    new = _pack(out, at, cell, change(old))
    outcome = out.let(f"cmpxchg ptr {at.pointer}, {cell.typed}, {new.typed} seq_cst seq_cst")
    out.branch(out.let(f"extractvalue {{{unit}, i1}} {outcome}, 1"), done, attempt)
    out.start(done)
    return old
