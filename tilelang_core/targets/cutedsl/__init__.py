"""NVIDIA GPUs, through CuTe DSL. The cubin takes the same arguments as the CUDA back end's, and the same runtime."""

from ...passes.stage import Pass
from ..backends import Backend
from ..cuda.toolchain import disassemble
from .emitter import CuteEmitter
from .jumps import remove_jumps
from .toolchain import compile_cubin, version

BACKEND = Backend(CuteEmitter.emit, compile_cubin, version, disassemble, [Pass(remove_jumps)])
