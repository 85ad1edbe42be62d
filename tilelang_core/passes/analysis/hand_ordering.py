"""Whether a kernel orders its own work."""

from __future__ import annotations

from ... import ir
from ...ir import ops
from ..building import allocations
from ..driver import Compilation


def synchronizes_by_hand(kernel: ir.Kernel, compilation: Compilation) -> bool:
    """Whether the program orders its own groups of threads, so that the text's order says little about time."""
    barriers = allocations.declared(kernel.body, "barrier")
    own = any(buffer.name not in compilation.own_buffers for buffer in barriers)
    return own or bool(ir.calls(kernel.body, ops.NAMED_BARRIER))
