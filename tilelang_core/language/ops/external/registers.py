"""Fragments whose address C code gets. It sees the registers of its own thread, in the order of the fragment's layout.

The compiler numbers registers as it likes, so the call works on an array in that order. The copies to and from the
array stay within each thread, and the device compiler removes them.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .... import ir
from ....layout.annotations import Fragment, accepted
from ...control.loops import parallel
from ...program.builder import in_kernel
from ...program.diagnostics import reject
from ...program.lent_fragments import FIX, LentFragment
from ...values.buffers import Address, Buffer, Region, RegisterAddress, access_ptr
from ...values.scalars import Value, constant, index
from ..allocation import scratch


def _as_accumulator(i: Any, j: Any) -> tuple[Any, Any]:
    """Where a warp group's tensor cores keep each element of 64 rows."""
    return i // 16 * 32 + i % 8 * 4 + j % 8 // 2, j // 8 * 4 + i % 16 // 8 * 2 + j % 2


def _in_turn(shape: tuple[int, ...], threads: int) -> Fragment:
    def place(*at: Any) -> tuple[Any, Any]:
        number = sum(at[axis] * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return number % threads, number // threads

    return Fragment(shape, place)


class RegisterArray:
    """The array that stands for a fragment during one call."""

    def __init__(self, fragment: Buffer) -> None:
        builder, shape = in_kernel("the address of a fragment"), fragment.shape
        if builder.inside("parallel") or fragment.base is not fragment or fragment.dtype.lanes > 1:
            raise reject(f"C code can get `{fragment.name}` only as a whole fragment of scalars, outside T.Parallel")
        threads = int(np.count_nonzero(builder.block.active))
        is_tile = len(shape) == 2 and (threads, shape[0], shape[1] % 8) == (128, 64, 0)
        layout = fragment.layout or (Fragment(shape, _as_accumulator) if is_tile else _in_turn(shape, threads))
        here = int(np.argmax(builder.block.active))
        is_regular = accepted(layout, shape, builder.launch.threads)[0] is not None
        is_here = layout.first_thread() in (0, here) and layout.get_thread_size() - layout.first_thread() == threads
        if not is_regular or not is_here or not layout.numbers_registers:
            raise reject(
                f"C code gets `{fragment.name}`, but no layout gives its registers on these {threads} threads", FIX
            )
        self.fragment, self.layout, self._sizes = fragment, layout, layout.get_output_shape()
        self.array = scratch(f"{fragment.name}_registers", [math.prod(self._sizes)], fragment.dtype, "local")
        is_assumed = fragment.layout is None
        builder.launch.lent.append(
            LentFragment(fragment.var, self.array.var, is_assumed, is_tile, ir.current_span.get())
        )
        self.is_written = False
        with parallel(*shape, loop_layout=layout) as at:
            builder.emit(ir.store(self.array.var, [self._register(at).expr], fragment[at].expr))
            if layout.replicate_size > 1:  # Every thread that holds a copy runs an iteration that writes it.
                fragment[at] = fragment[at]

    def _register(self, at: Any) -> Value:
        parts = self.layout(*at)
        return index(sum(part * math.prod(self._sizes[axis + 1 :]) for axis, part in enumerate(parts)))

    def address(self, region: Region) -> Address:
        access = region.access if isinstance(region, RegisterAddress) else "rw"
        self.is_written |= "w" in access
        starts = [constant(start) for start in region.starts]
        if None in starts:
            raise reject(
                f"an address in the fragment `{self.fragment.name}` needs constant indices", "pass its `.data`"
            )
        return access_ptr(self.array[self._register(starts) if any(starts) else 0 :], access)

    def give_back(self) -> None:
        if self.is_written:
            with parallel(*self.fragment.shape, loop_layout=self.layout) as at:
                self.fragment[at] = self.array[self._register(at)]
