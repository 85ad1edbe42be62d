"""NVIDIA GPUs, through CUDA C++ and NVRTC."""

from ..backends import Backend
from .dialect import CudaEmitter
from .toolchain import compile_cubin, disassemble, version

_EMPTY_KERNEL = 'extern "C" __global__ void warm_up() {}'
BACKEND = Backend(CudaEmitter.emit, compile_cubin, version, disassemble, warm_up=_EMPTY_KERNEL)
