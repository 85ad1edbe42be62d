"""The cpu target: one thread for each block, tile operations as loops, and TVM's LLVM. It needs no C compiler."""

from ...passes.distribute.expand_copies import expand_copies
from ...passes.normalize.name_atomics import name_atomics, name_operands
from ...passes.normalize.widen_indices import widen_indices
from ...passes.thread.bounds_checks import guard_accesses
from ..backends import Backend
from . import emitter, host
from .host import host_target
from .loader import HostModule
from .pack_gemm import pack_gemm_operands
from .reductions import expand_reductions
from .single_thread import NeedsThreads, use_one_thread

__all__ = ["BACKEND", "HostModule", "NeedsThreads", "host_target"]

_PASSES = (
    use_one_thread,
    name_atomics,
    name_operands,
    widen_indices,
    expand_reductions,
    pack_gemm_operands,
    expand_copies,
    guard_accesses,
)
BACKEND = Backend(emitter.emit, host.build, host.version, host.assembly, _PASSES, takes_gpu_passes=False)
