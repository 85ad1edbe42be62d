"""What a producer warp can load for a kernel, or why there can be none. Persistence depends on the answer too."""

from __future__ import annotations

from dataclasses import dataclass, field

from ... import ir
from ...hardware.copies import BulkCopies
from ...hardware.target import Target
from ...ir import Effect
from ..building import allocations
from ..driver import Compilation
from . import budgets, loads, tile_loads

#: What would go wrong beside added threads, or shows that the program moves its tiles itself.
_OBSTACLES = Effect.COUNTS_THREADS | Effect.EXITS | Effect.STARTS_BULK_COPY | Effect.AWAITS_COPIES | Effect.BY_ADDRESS
_LARGE = 4096  # The bytes of a tile that one warp does not copy in passing.


@dataclass
class ProducerPlan:
    """The streams that the producer loads, and the statements that it must run to do so."""

    family: BulkCopies
    slicer: loads.Slicer
    left: list[loads.Declined]  #: The tiles that the consumers must load themselves.
    streams: loads.Streams = field(default_factory=dict)
    stages: dict[ir.Buffer, int] = field(default_factory=dict)
    kept: set[ir.Stmt] = field(default_factory=set)
    by_threads: dict[ir.Buffer, str] = field(default_factory=dict)  #: What its own threads copy, and why they must.

    @property
    def bytes(self) -> int:
        return sum(stages * ir.bytes_of(buffer) for buffer, stages in self.stages.items())

    @property
    def gathers(self) -> bool:
        """Whether its threads copy so much that they must be a whole warp group."""
        return any(ir.bytes_of(buffer) >= _LARGE for buffer in self.by_threads)

    def budget(self, kernel: ir.Kernel, target: Target) -> budgets.ProducerBudget:
        if not self.gathers:
            return budgets.producer_budget(kernel, self.bytes, self.family, target)
        ample = kernel.with_options(producer_registers=kernel.options.producer_registers or self.family.ample_registers)
        return budgets.producer_budget(ample, self.bytes, self.family, target)._replace(threads=target.warp_group)


def plan(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ProducerPlan | str | None:
    """What a producer would load, or why there can be none. None if one has nothing to do, or is turned off."""
    return None if compilation.configs.get("tl.disable_warp_specialized") else possible(kernel, facts, compilation)


def possible(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ProducerPlan | str | None:
    """The plan even if producers are turned off. The threads that compute then start the same loads."""
    bulk = BulkCopies.of(compilation.target)
    if not bulk or bulk.is_off(compilation) or loads.loading_loop(kernel.body) is None:
        return None
    if compilation.economy.no_producer:
        return "its stages could not share memory with earlier tiles, and the kernel would not fit"
    if reason := _obstacle(kernel, compilation):
        return reason
    body, storage = ir.seq(kernel.body), ir.Storage(kernel.body)
    written, layouts = storage.written(body), allocations.layouts(body, "shared")

    # Each tile of a persistent kernel is a block of its own, which was judged before.
    stmts = [] if kernel.options.persistent else ir.statements(body)
    early = stmts[: max((count for count, stmt in enumerate(stmts, 1) if loads.pipelined(stmt)), default=0)]
    may_change = loads.overwritten_by(storage.written(early), compilation)

    def is_stable(name: ir.Var) -> bool:
        if not ir.is_buffer(name):
            return not name.same_as(kernel.thread)
        owner, scope = storage.of(name), ir.scope_of(name)
        return scope in ir.PRIVATE or (scope == "global" and owner not in written and not may_change(owner))

    streams, others = loads.find_streams(kernel, body, facts)
    found = ProducerPlan(bulk, loads.Slicer(body, storage, is_stable), others)
    for buffer, fillings in streams.items():
        feeds_pipeline = all(loads.pipelined(ir.statements(each.block)[each.readers[0] :]) for each in fillings)
        if all(each.loop is None for each in fillings) and not feeds_pipeline:
            continue
        copies = [(copy, each.facts) for each in fillings for copy in each.copies]
        refusal = next(filter(None, (bulk.refusal(copy, layouts, here, compilation) for copy, here in copies)), None)
        stages, is_large = max(loads.stages_of(each.loop) or 1 for each in fillings), ir.bytes_of(buffer) >= _LARGE
        can_copy = stages > 1 and (not is_large or all(tile_loads.only_moves(copy) for copy, _ in copies))
        needed = refusal if refusal and not can_copy else found.slicer.needed([copy for copy, _ in copies])
        if not isinstance(needed, str):
            found.streams[buffer], found.stages[buffer] = fillings, stages
            found.kept |= needed
            found.by_threads |= {buffer: refusal} if refusal else {}
        elif is_large and stages > 1:
            return _cannot_load(buffer, bulk, needed)
        else:
            found.left += [(each, needed) for each in fillings]
    if found.by_threads and not _copying_pays(kernel, found, compilation.target):
        buffer = max(found.by_threads, key=ir.bytes_of)
        return _cannot_load(buffer, bulk, found.by_threads[buffer])
    if all(each.loop is None for fillings in found.streams.values() for each in fillings):
        return next((_cannot_load(each.buffer, bulk, why) for each, why in found.left if each.loop is not None), None)
    return _shortage(kernel, found, compilation.target) or found


def _copying_pays(kernel: ir.Kernel, found: ProducerPlan, target: Target) -> bool:
    """A producer copies small tiles beside its bulk copies, and large ones if no other block can hide the waits."""
    if not found.gathers:
        streams = (fillings for buffer, fillings in found.streams.items() if buffer not in found.by_threads)
        return any(each.loop is not None for fillings in streams for each in fillings)
    runs_alone = budgets.fills_multiprocessor(kernel, found.bytes, found.family, target)
    has_engine = any(ir.attrs(gemm).background for gemm in ir.calls(kernel.body, ir.ops.GEMM))
    return runs_alone and has_engine and not (kernel.options.consumer_registers or kernel.options.keep_registers)


def _cannot_load(tile: ir.Buffer, bulk: BulkCopies, why: str) -> str:
    return f"it could not load `{tile.name}` by {bulk.name}, since {why}"


def _obstacle(kernel: ir.Kernel, compilation: Compilation) -> str | None:
    target = compilation.target
    most = target.most_threads - target.warp_group
    if kernel.threads % target.warp_size or kernel.threads > most:
        return f"it needs a block of whole warps and at most {most} threads, and this has {kernel.threads}"
    if call := loads.first_call(kernel.body, _OBSTACLES):
        return f"the kernel manages its own threads or copies, with {call}"
    if barriers := allocations.declared(kernel.body, "barrier"):
        return f"the kernel manages its own threads or copies, with the barrier `{next(iter(barriers)).name}`"
    return "in this call, a tensor that the kernel writes overlaps another" if compilation.variant.aliased else None


def _shortage(kernel: ir.Kernel, found: ProducerPlan, target: Target) -> str | None:
    if found.bytes > target.shared_bytes:
        return f"all its stages would take {found.bytes} bytes of shared memory, and a block has {target.shared_bytes}"
    if budgets.can_afford(kernel, found.budget(kernel, target), target):
        return None
    if (blocks := kernel.options.min_blocks or 1) > 1:
        return f"a multiprocessor has no room for it beside the {blocks} blocks of T.annotate_min_blocks_per_sm"
    return "its registers would make an accumulator spill; use a smaller tile"
