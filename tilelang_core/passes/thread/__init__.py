"""Stage 6: writes one thread's program, vectorised, bounds-checked and flat."""

from ... import ir
from ..stage import Pass, Stage
from . import bounds_checks, dead_code, flatten_buffers, lower_to_threads, vectorize

_LOWERED = "one thread's program"
_UNGUARDED = "accesses without bounds checks"
_SHAPED = "accesses with an index for each axis"
_ASSUMED = "assumptions"
_TILE_OPERATIONS = [op.name for op in ir.OPERATIONS if op.kind is ir.Kind.TILE]

STAGE = Stage(
    6,
    "thread",
    [
        Pass(lower_to_threads.lower_to_threads, establishes=_LOWERED),
        Pass(vectorize.vectorize, needs=[_LOWERED, _UNGUARDED], optional=True),
        Pass(bounds_checks.guard_accesses, needs=[_LOWERED, _SHAPED], removes=_UNGUARDED),
        Pass(flatten_buffers.flatten_buffers, needs=[_ASSUMED], removes=_SHAPED),
        Pass(dead_code.tidy, removes=_ASSUMED, optional=True),
    ],
    removes=["parallel loop", "fragment", "shared.layout", "barrier.counts", "reduce_update", *_TILE_OPERATIONS],
    introduces=[op.name for op in ir.OPERATIONS if op.lowered],
)
