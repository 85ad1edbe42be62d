"""Printing, assertions, and the one thing that cannot be simulated: the user's own C."""

from __future__ import annotations

import itertools
import sys
from typing import Any

import numpy as np

from ... import ir
from ...errors import TileError
from ...ir import dtypes, ops
from ..engine.compiler import Compiler, handles
from ..engine.lanes import Action, Lanes


def _text(value: Any) -> str:
    return f"{float(value):g}" if dtypes.is_float(value.dtype.name) else str(value)


@handles(ops.PRINT)
def _print(compiler: Compiler, call: ir.Call) -> Action:
    pieces, operands = ir.attrs(call).pieces, [compiler.expression(operand) for operand in call.args]

    def show(lanes: Lanes) -> None:
        columns = [lanes.spread(operand(lanes)) for operand in operands]
        lanes.taint = None
        for lane in range(lanes.count):
            parts = itertools.zip_longest(pieces, (_text(column[lane]) for column in columns), fillvalue="")
            sys.stdout.write("".join(itertools.chain(*parts)) + "\n")

    return show


@handles(ops.DEVICE_ASSERT)
def _device_assert(compiler: Compiler, call: ir.Call) -> Action:
    condition, site = compiler.defined(call.args[0], "is asserted"), compiler.site("assertion")
    message = ir.attrs(call).message or f"`{ir.show(call.args[0])}` does not hold"

    def check(lanes: Lanes) -> None:
        holds = condition(lanes)
        if np.count_nonzero(holds) < holds.size:
            who = lanes.name(int(holds.argmin()))
            raise site.error(TileError, f"device assertion failed in {who}: {message}")

    return check


@handles(ops.CALL_EXTERN, ops.ADDRESS_OF)
def _external(compiler: Compiler, call: ir.Call) -> Action:
    what = "take an address for C code"
    if ir.op_of(call) is ops.CALL_EXTERN:
        what = f"call the C function {ir.attrs(call).function}"
    raise TileError(f"the simulator cannot {what}", *compiler.location, "run this kernel on a GPU")
