"""Stage 5: allocates shared memory, and places the barriers and fences that follow from it."""

from ..stage import Pass, Stage
from . import insert_barriers, shared_allocation, tensor_memory_allocation

_COMPLETE = "all the shared buffers and barriers"
_PLACED = "the offset of every shared buffer, to see which ones overlap"

STAGE = Stage(
    5,
    "memory",
    [
        Pass(tensor_memory_allocation.plan_tensor_memory, establishes=_COMPLETE),
        Pass(shared_allocation.plan_shared, needs=[_COMPLETE], establishes=_PLACED),
        Pass(insert_barriers.insert_barriers, needs=[_PLACED]),
    ],
    introduces=["shared.offset", "barrier.offset", "kernel.shared_bytes"],
    completes=["shared.offset", "barrier.offset"],
)
