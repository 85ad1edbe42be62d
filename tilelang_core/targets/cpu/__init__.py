"""The cpu target: one thread for each block, tile operations as loops, and TVM's LLVM. It needs no C compiler."""

from __future__ import annotations

from collections.abc import Sequence

from ...hardware.target import Target
from ...passes.distribute.expand_copies import expand_copies
from ...passes.driver import Compilation, Pass
from ...passes.normalize.name_atomics import name_atomics, name_operands
from ...passes.normalize.widen_indices import widen_indices
from ...passes.thread.bounds_checks import guard_accesses
from ..backends import Binary, Origin, Source
from . import emitter, host
from .host import host_target
from .loader import HostModule
from .pack_gemm import pack_gemm_operands
from .reductions import expand_reductions
from .single_thread import NeedsThreads, use_one_thread

__all__ = ["BACKEND", "NeedsThreads", "host_target"]


class CpuBackend:
    language = "llvm"
    passes: Sequence[Pass] = (
        use_one_thread,
        name_atomics,
        name_operands,
        widen_indices,
        expand_reductions,
        pack_gemm_operands,
        expand_copies,
        guard_accesses,
    )

    def emit(self, compilation: Compilation) -> Source:
        return emitter.emit(compilation.func)

    def build(self, text: str, target: Target, flags: Sequence[str] = (), origins: Sequence[Origin] = ()) -> Binary:
        """The binary is the optimised LLVM module. `flags` are for a GPU's compiler, and are ignored."""
        return Binary(host.optimise(text))

    def version(self) -> str:
        return host.version()

    def disassemble(self, data: bytes) -> str:
        return host.assembly(data)

    def load(self, data: bytes) -> HostModule:
        return HostModule(data)


BACKEND = CpuBackend()
