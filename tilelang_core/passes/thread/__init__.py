"""Stage 6: writes one thread's program, vectorised, bounds-checked and flat."""

from ... import ir
from ..stage import Pass, Stage
from . import (
    batch_loads,
    bounds_checks,
    dead_code,
    flatten_buffers,
    hoist_loads,
    lower_to_threads,
    promote_arrays,
    vectorize,
)

_LOWERED = "one thread's program"
_UNGUARDED = "accesses without bounds checks"
_SHAPED = "accesses with an index for each axis"
_FLAT = "accesses with one index"
_VECTOR_LOOPS = "vector loops"
_ASSUMED = "assumptions"
_TILE_OPERATIONS = [op.name for op in ir.OPERATIONS if op.kind is ir.Kind.TILE]

STAGE = Stage(
    6,
    "thread",
    [
        Pass(lower_to_threads.lower_to_threads, establishes=_LOWERED),
        Pass(hoist_loads.hoist_loads, needs=[_LOWERED, _VECTOR_LOOPS], optional=True),
        Pass(vectorize.vectorize, needs=[_LOWERED, _UNGUARDED], removes=_VECTOR_LOOPS, optional=True),
        Pass(batch_loads.batch_loads, needs=[_LOWERED, _UNGUARDED], optional=True),
        Pass(bounds_checks.guard_accesses, needs=[_LOWERED, _SHAPED], removes=_UNGUARDED),
        Pass(flatten_buffers.flatten_buffers, needs=[_ASSUMED], establishes=_FLAT, removes=_SHAPED),
        Pass(promote_arrays.promote_arrays, needs=[_FLAT, _ASSUMED], optional=True),
        Pass(dead_code.tidy, removes=_ASSUMED, optional=True),
    ],
    removes=["parallel loop", "fragment", "shared.layout", "barrier.counts", "reduce_update", *_TILE_OPERATIONS],
    introduces=[op.name for op in ir.OPERATIONS if op.lowered],
)
