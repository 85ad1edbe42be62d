"""AMD GPUs, through HIP and clang."""

from __future__ import annotations

from collections.abc import Sequence

from ...hardware.target import Target
from ...passes.driver import Compilation, Pass
from ..backends import Binary, Origin, Source
from . import toolchain
from .dialect import HipEmitter


class HipBackend:
    language = "hip"

    @property
    def passes(self) -> Sequence[Pass]:
        from ...passes.order import GPU

        return GPU

    def emit(self, compilation: Compilation) -> Source:
        return HipEmitter(compilation).source()

    def build(self, text: str, target: Target, flags: Sequence[str] = (), origins: Sequence[Origin] = ()) -> Binary:
        return toolchain.compile_hsaco(text, target.arch, flags, origins)

    def version(self) -> str:
        return toolchain.version()

    def disassemble(self, data: bytes) -> str:
        return toolchain.disassemble(data)


BACKEND = HipBackend()
