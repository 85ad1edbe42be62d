"""The passes for GPUs, in order. One that needs hardware which the target lacks leaves the program as it is."""

import functools

from .. import ir
from .distribute.expand_copies import expand_copies
from .distribute.expand_gemms import expand_products
from .distribute.expand_reductions import expand_reductions
from .distribute.layout_inference import infer_layouts
from .distribute.normalize_loops import normalize_loops
from .distribute.resolve_views import resolve_views
from .driver import Compilation, Pass
from .memory.insert_barriers import insert_barriers
from .memory.shared_allocation import plan_shared
from .normalize.bind_target import bind_target
from .normalize.divergent_work import settle_threads
from .normalize.name_atomics import name_atomics, name_operands
from .normalize.place_fragments import place_fragments
from .normalize.privatization import separate_copies
from .normalize.reconvergence import rejoin_threads
from .normalize.reduction_recognition import settle_updates
from .normalize.sink_views import sink_views
from .normalize.widen_indices import widen_indices
from .schedule.fold_clears import fold_clears
from .schedule.loop_invariant_operands import hold_operands
from .schedule.overlap_gemms import overlap_products
from .schedule.place_waits import place_waits
from .schedule.rasterization import schedule_blocks
from .schedule.skip_masks import skip_masks
from .schedule.software_pipelining import pipeline_loops
from .schedule.stage_outputs import forward_outputs, stage_outputs
from .schedule.warp_specialization import specialize_warps
from .select.instruction_selection import choose_instructions
from .select.settle_bulk_copies import settle_bulk_copies
from .select.shared_layouts import lay_out_shared
from .thread.bounds_checks import guard_accesses
from .thread.dead_code import tidy
from .thread.flatten_buffers import flatten_buffers
from .thread.lower_to_threads import lower_to_threads
from .thread.vectorize import vectorize

#: The passes that settle what a program means where its threads would otherwise race or leave work undone.
MEANING: list[Pass] = [
    bind_target,
    sink_views,
    name_atomics,
    rejoin_threads,
    settle_threads,
    settle_updates,
    separate_copies,
]
#: Those of them after which the program may compute something else than it seemed to as traced.
SETTLING = [run.__name__ for run in (rejoin_threads, settle_threads, settle_updates, separate_copies)]

#: The passes that only make a kernel faster, by name. The option `tile.disable_passes` switches any of them off.
OPTIONAL: list[str] = []


def _optional(run: Pass) -> Pass:
    @functools.wraps(run)
    def unless_disabled(func: ir.PrimFunc, compilation: Compilation) -> ir.PrimFunc:
        return func if run.__name__ in compilation.configs.get("tile.disable_passes", ()) else run(func, compilation)

    OPTIONAL.append(run.__name__)
    return unless_disabled


GPU: list[Pass] = [
    *MEANING,
    # What the device offers.
    name_operands,
    widen_indices,
    place_fragments,
    choose_instructions,
    lay_out_shared,
    settle_bulk_copies,
    # When things happen.
    _optional(skip_masks),
    _optional(fold_clears),
    _optional(hold_operands),
    _optional(forward_outputs),
    _optional(schedule_blocks),
    _optional(specialize_warps),
    _optional(pipeline_loops),
    _optional(stage_outputs),
    _optional(overlap_products),
    place_waits,
    # Everything else as parallel loops, so that one inference and one vectoriser serve all.
    expand_products,
    expand_reductions,
    expand_copies,
    normalize_loops,
    resolve_views,
    infer_layouts,
    # Memory, and the barriers that follow from where things lie.
    plan_shared,
    insert_barriers,
    # One thread's program.
    lower_to_threads,
    _optional(vectorize),
    guard_accesses,
    flatten_buffers,
    _optional(tidy),
]
