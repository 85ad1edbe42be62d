"""The cpu target: one thread for each block, tile operations as loops, and TVM's LLVM. It needs no C compiler."""

from ...passes.distribute.expand_copies import expand_copies
from ...passes.normalize.name_atomics import name_atomics, name_operands
from ...passes.normalize.widen_indices import widen_indices
from ...passes.stage import Pass, Stage
from ...passes.thread.bounds_checks import guard_accesses
from ..backends import Backend
from . import emitter, host
from .host import host_target
from .loader import HostModule
from .pack_gemm import expand_sparse_operands, pack_gemm_operands
from .reductions import expand_reductions
from .single_thread import NeedsThreads, use_one_thread

__all__ = ["BACKEND", "HostModule", "host_target"]

_DENSE = "GEMMs without metadata"
_SERIAL = "the program of one thread"
_NAMED = "tile operations whose scalar operands have no effects, and read no result"
_PACKED = "the copies that pack the operands of GEMMs"
_LOOPS = "every copy and fill as a loop"

STAGE = Stage(
    1,
    "cpu",
    [
        Pass(expand_sparse_operands, establishes=_DENSE),
        Pass(use_one_thread, needs=[_DENSE], establishes=_SERIAL),
        Pass(name_atomics, needs=[_SERIAL]),
        Pass(name_operands, needs=[_SERIAL], establishes=_NAMED),
        Pass(widen_indices, needs=[_NAMED]),
        Pass(expand_reductions, needs=[_NAMED]),
        Pass(pack_gemm_operands, needs=[_NAMED], establishes=_PACKED),
        Pass(expand_copies, needs=[_PACKED], establishes=_LOOPS),
        Pass(guard_accesses, needs=[_LOOPS]),
    ],
    removes=["copy", "fill", "reduce", "scan", "remark", "annotate_layout", "warp_size"],
)
BACKEND = Backend(
    emitter.emit,
    host.build,
    host.version,
    host.assembly,
    STAGE.passes,
    takes_gpu_passes=False,
    declines=(NeedsThreads,),
)
