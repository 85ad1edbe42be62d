"""Stage 2: selects the instructions for GEMMs and copies, and the layouts that they need."""

from ..stage import Pass, Stage
from . import (
    instruction_selection,
    narrow_products,
    send_role_stores,
    settle_bulk_copies,
    shared_layouts,
    tensor_memory_layouts,
)

_PINNED = "the layouts that the GEMMs pin"
_ALL_PINNED = "the layouts that tensor memory pins"
_LAID_OUT = "a layout for every shared tile"
_SETTLED = "the waits for the program's own bulk copies in their last form"

STAGE = Stage(
    2,
    "select",
    [
        Pass(narrow_products.narrow_products, optional=True),
        Pass(instruction_selection.choose_instructions, establishes=_PINNED),
        Pass(tensor_memory_layouts.lay_out_tensor_memory, needs=[_PINNED], establishes=_ALL_PINNED),
        Pass(shared_layouts.lay_out_shared, needs=[_PINNED, _ALL_PINNED], establishes=_LAID_OUT),
        Pass(settle_bulk_copies.settle_bulk_copies, needs=[_LAID_OUT], establishes=_SETTLED),
        Pass(send_role_stores.send_role_stores, needs=[_SETTLED], optional=True),
    ],
    introduces=["gemm.instruction", "gemm.warps", "gemm.types", "gemm.background", "tmem_copy"],
    completes=["gemm.instruction", "gemm.warps", "shared.layout", "tmem.layout"],
)
