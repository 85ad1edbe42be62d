"""AMD GPUs, through HIP and clang."""

from ..backends import Backend
from .dialect import HipEmitter
from .toolchain import compile_hsaco, disassemble, version

BACKEND = Backend(HipEmitter.emit, compile_hsaco, version, disassemble)
