"""Stage 1: settles what the traced program means on this device."""

from ..stage import Pass, Stage
from . import (
    bind_target,
    divergent_work,
    name_atomics,
    place_fragments,
    privatization,
    reconvergence,
    reduction_recognition,
    sink_views,
    widen_indices,
)

_BOUND = "warp reductions as shuffles, and annotated layouts on their allocations"
_VIEWS = "each view declared in the kernel that uses it"
_NAMED = "indices and conditions without effects"
_CONVERGED = "branches in place of the jumps that only some threads take"
_UNIFORM = "shared work that all the threads of its group reach"
_UPDATES = "parallel loops whose iterations do not race on a fragment"
_SEPARATE = "a fragment for each group that keeps values of its own"
_OPERANDS = "tile operations whose scalar operands read no fragment"

STAGE = Stage(
    1,
    "normalize",
    [
        Pass(bind_target.bind_target, establishes=_BOUND),
        Pass(sink_views.sink_views, establishes=_VIEWS),
        Pass(name_atomics.name_atomics, establishes=_NAMED),
        Pass(reconvergence.rejoin_threads, needs=[_BOUND, _VIEWS, _NAMED], establishes=_CONVERGED),
        Pass(divergent_work.settle_threads, needs=[_CONVERGED], establishes=_UNIFORM),
        Pass(reduction_recognition.settle_updates, needs=[_UNIFORM], establishes=_UPDATES),
        Pass(privatization.separate_copies, needs=[_UPDATES], establishes=_SEPARATE),
        Pass(name_atomics.name_operands, needs=[_SEPARATE], establishes=_OPERANDS),
        Pass(widen_indices.widen_indices, needs=[_OPERANDS]),
        Pass(place_fragments.place_fragments, needs=[_OPERANDS]),
    ],
    removes=["annotate_layout", "remark", "warp_reduce", "warp_size"],
)
