"""Stage 5: allocates shared memory, and places the barriers and fences that follow from it."""

from ..stage import Pass, Stage
from . import insert_barriers, shared_allocation

_PLACED = "the offset of every shared buffer, to see which ones overlap"

STAGE = Stage(
    5,
    "memory",
    [
        Pass(shared_allocation.plan_shared, establishes=_PLACED),
        Pass(insert_barriers.insert_barriers, needs=[_PLACED]),
    ],
    introduces=["shared.offset", "barrier.offset", "kernel.shared_bytes"],
    completes=["shared.offset", "barrier.offset"],
)
