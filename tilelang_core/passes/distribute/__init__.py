"""Stage 4: turns tile operations into parallel loops, and gives their elements to threads."""

from ..stage import Pass, Stage
from . import (
    align_rows,
    expand_copies,
    expand_gemms,
    expand_reductions,
    layout_inference,
    merge_loops,
    normalize_loops,
    resolve_views,
    share_strided_loops,
)

_OPERANDS = "the copies that load the operands of GEMMs"
_PARTIALS = "the copies and fills that reductions and scans become"
_LOOPS = "every copy and fill as a parallel loop"
_CONSTANT = "parallel loops with constant extents and written-out indices"
_DIRECT = "fragments that no view hides"

STAGE = Stage(
    4,
    "distribute",
    [
        Pass(expand_gemms.expand_products, establishes=_OPERANDS),
        Pass(expand_reductions.expand_reductions, establishes=_PARTIALS),
        Pass(expand_copies.expand_copies, needs=[_OPERANDS, _PARTIALS], establishes=_LOOPS),
        Pass(share_strided_loops.share_strided_loops, optional=True),
        Pass(normalize_loops.normalize_loops, needs=[_LOOPS], establishes=_CONSTANT),
        Pass(resolve_views.resolve_views, needs=[_CONSTANT], establishes=_DIRECT),
        Pass(merge_loops.merge_loops, needs=[_DIRECT], optional=True),
        Pass(align_rows.align_rows, needs=[_DIRECT], optional=True),
        Pass(layout_inference.infer_layouts, needs=[_DIRECT]),
    ],
    removes=["copy", "fill", "reduce"],
    introduces=["parallel loop.name", "parallel loop.exchanges", "finalize_reducer.across"],
    completes=["parallel loop.layout", "fragment.layout"],
)
