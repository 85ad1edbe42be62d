"""Stage 3: decides when things happen, and in which block and warp."""

from ..stage import Pass, Stage
from . import (
    deepen_pipelines,
    early_reads,
    fold_clears,
    loop_invariant_operands,
    overlap_gemms,
    place_waits,
    rasterization,
    separate_loads,
    skip_masks,
    software_pipelining,
    stage_handshakes,
    stage_outputs,
    stage_sums,
    warp_specialization,
)

_AS_WRITTEN = "pipelined loops as the program wrote them"
_FORWARDED = "the shared tiles that will remain, to judge the room that is left"
_ORDERED = "the loop over a persistent block's tiles"
_ROLES = "to know whether the kernel has a producer"
_PIPELINED = "the stages of every pipeline, and their releases"
_STAGED = "the stores of the results in their last form"
_OVERLAPPED = "the GEMMs in their last order"

STAGE = Stage(
    3,
    "schedule",
    [
        Pass(separate_loads.separate_loads, needs=[_AS_WRITTEN], optional=True),
        Pass(stage_handshakes.stage_handshakes, needs=[_AS_WRITTEN], optional=True),
        Pass(skip_masks.skip_masks, needs=[_AS_WRITTEN], optional=True),
        Pass(fold_clears.fold_clears, needs=[_AS_WRITTEN], optional=True),
        Pass(loop_invariant_operands.hold_operands, needs=[_AS_WRITTEN], optional=True),
        Pass(stage_sums.stage_sums, needs=[_AS_WRITTEN], optional=True),
        Pass(stage_outputs.forward_outputs, establishes=_FORWARDED, optional=True),
        Pass(rasterization.schedule_blocks, needs=[_FORWARDED], establishes=_ORDERED, optional=True),
        Pass(deepen_pipelines.deepen_pipelines, needs=[_ORDERED, _AS_WRITTEN], optional=True),
        Pass(
            warp_specialization.specialize_warps,
            needs=[_ORDERED],
            establishes=_ROLES,
            removes=_AS_WRITTEN,
            optional=True,
        ),
        Pass(deepen_pipelines.pipeline_plain_loops, needs=[_ROLES], optional=True),
        Pass(software_pipelining.pipeline_loops, needs=[_ROLES], establishes=_PIPELINED, optional=True),
        Pass(stage_outputs.stage_outputs, needs=[_PIPELINED], establishes=_STAGED, optional=True),
        Pass(early_reads.read_early, needs=[_PIPELINED], optional=True),
        Pass(overlap_gemms.overlap_products, needs=[_PIPELINED], establishes=_OVERLAPPED, optional=True),
        Pass(stage_sums.send_sums, needs=[_STAGED, _OVERLAPPED], optional=True),
        Pass(place_waits.place_waits, needs=[_STAGED, _OVERLAPPED]),
    ],
    introduces=[
        *("kernel.persistent", "kernel.multicast", "kernel.consumers", "copy.multicast"),
        *("shared.stages", "shared.managed", "shared.produced", "mbarrier_arrive.frees", "serial loop.frees"),
    ],
)
