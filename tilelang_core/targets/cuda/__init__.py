"""NVIDIA GPUs, through CUDA C++ and NVRTC."""

from ..backends import Backend
from .dialect import CudaEmitter
from .toolchain import compile_cubin, disassemble, version

BACKEND = Backend(CudaEmitter.emit, compile_cubin, version, disassemble)
