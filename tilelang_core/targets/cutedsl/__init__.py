"""NVIDIA GPUs, through CuTe DSL. The cubin takes the same arguments as the CUDA back end's, and the same runtime."""

from __future__ import annotations

from collections.abc import Sequence

from ...hardware.target import Target
from ...passes.driver import Compilation, Pass
from ..backends import Binary, Origin, Source
from ..cuda.toolchain import disassemble
from . import toolchain
from .emitter import CuteEmitter
from .jumps import remove_jumps


class CuteBackend:
    language = "python"

    @property
    def passes(self) -> Sequence[Pass]:
        from ...passes.order import GPU

        return [*GPU, remove_jumps]

    def emit(self, compilation: Compilation) -> Source:
        return CuteEmitter(compilation).source()

    def build(self, text: str, target: Target, flags: Sequence[str] = (), origins: Sequence[Origin] = ()) -> Binary:
        """`flags` are a C compiler's, and mean nothing here."""
        return toolchain.compile_cubin(text, target.arch, origins)

    def version(self) -> str:
        return toolchain.version()

    def disassemble(self, data: bytes) -> str:
        return disassemble(data)


BACKEND = CuteBackend()
