"""Stage 2: selects the instructions for GEMMs and copies, and the layouts that they need."""

from ..stage import Pass, Stage
from . import instruction_selection, settle_bulk_copies, shared_layouts

_PINNED = "the layouts that the GEMMs pin"
_LAID_OUT = "a layout for every shared tile"

STAGE = Stage(
    2,
    "select",
    [
        Pass(instruction_selection.choose_instructions, establishes=_PINNED),
        Pass(shared_layouts.lay_out_shared, needs=[_PINNED], establishes=_LAID_OUT),
        Pass(settle_bulk_copies.settle_bulk_copies, needs=[_LAID_OUT]),
    ],
    introduces=["gemm.instruction", "gemm.warps", "gemm.types", "gemm.background"],
    completes=["gemm.instruction", "gemm.warps", "shared.layout"],
)
