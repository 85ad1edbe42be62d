"""Producer and consumers: one added thread issues a kernel's TMA loads, as far ahead as the stages allow.

The producer runs the slice of the program that the loads depend on. Each ring of stages has two arrays of mbarriers:
`full` completes when a stage's bytes have landed, and `empty` when every consumer warp has finished with it. Both
sides count the fillings, so loads under conditions, in nested loops or in several loops need nothing more.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from dataclasses import dataclass

from ... import ir
from ...ir import ops
from ..analysis import budgets, loads, tma
from ..analysis.gemm import Gemm
from ..building import allocations
from ..driver import Compilation, kernel_pass

_BY_HAND = (
    ops.NAMED_BARRIER,
    ops.SYNC_COUNT,
    ops.SYNC_GRID,
    ops.SYNC_CLUSTER,
    ops.SET_MAX_REGISTERS,
    ops.TMA_COPY,
    ops.CP_ASYNC_WAIT,
    ops.DEPENDENT_LAUNCH,
    ops.THREAD_RETURN,
)
_WORTH_PIPELINING = 4096  # Bytes of a load that TMA cannot do, from which cp.async for all is the better plan.
_REGISTER_FILE = 65536
MOST_REGISTERS = 232  # What a consumer may plan to use, of the 240 that it can be given.


@dataclass
class Plan:
    """The streams that the producer loads, and the statements that it must run to do so."""

    streams: dict[ir.Buffer, list[loads.Site]]
    slicer: loads.Slicer
    kept: set[ir.Stmt]

    def stages(self, buffer: ir.Buffer) -> int:
        return max(loads.stages_of(site.loop) or 1 for site in self.streams[buffer])

    @property
    def bytes(self) -> int:
        return sum(self.stages(buffer) * ir.bytes_of(buffer) for buffer in self.streams)


def _may_specialize(kernel: ir.Kernel, compilation: Compilation) -> bool:
    if not compilation.has("tma") or compilation.configs.get("tl.disable_warp_specialized"):
        return False
    has_room = kernel.threads % 32 == 0 and kernel.threads + 128 <= 1024
    by_hand = ir.calls(kernel.body, *_BY_HAND) or allocations.declared(kernel.body, "barrier")
    return has_room and not by_hand and not compilation.variant.aliased and _has_pipeline(kernel.body)


def _has_pipeline(body: ir.Body) -> bool:
    return any(map(loads.stages_of, ir.find(body, ir.For)))


def plan(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> Plan | None:
    """The streams that a producer would load, or None if this kernel is not to have one."""
    if not _may_specialize(kernel, compilation):
        return None
    body, storage = ir.seq(kernel.body), ir.Storage(kernel.body)
    written, layouts = storage.written(body), allocations.layouts(body, "shared")

    def is_stable(name: ir.Var) -> bool:
        if not ir.is_buffer(name):
            return not name.same_as(kernel.thread)
        return ir.scope_of(name) in ir.PRIVATE or (ir.scope_of(name) == "global" and storage.of(name) not in written)

    slicer = loads.Slicer(body, storage, is_stable)
    result = Plan({}, slicer, set())
    for buffer, sites in loads.find_streams(body, facts).items():
        pipelined = any(site.loop is not None for site in sites)
        feeds_pipeline = all(_has_pipeline(ir.statements(site.block)[site.readers[0] :]) for site in sites)
        if not pipelined and not feeds_pipeline:
            continue
        found = [(stmt, site) for site in sites for stmt in site.statements(site.loads)]
        possible = all(
            ir.op_of(stmt) and isinstance(tma.plan(stmt, layouts, site.facts, compilation), tma.Transfer)
            for stmt, site in found
        )
        needed = slicer.needed([stmt for stmt, _ in found]) if possible else ""
        if not isinstance(needed, str):
            result.streams[buffer] = sites
            result.kept |= needed
        elif ir.bytes_of(buffer) >= _WORTH_PIPELINING and any(loads.stages_of(site.loop) > 1 for site in sites):
            if needed:
                compilation.remark(f"no producer warp can load `{buffer.name}`: {needed}", found[0][0].span)
            return None
    useful = any(site.loop is not None for sites in result.streams.values() for site in sites)
    fits = useful and result.bytes <= compilation.target.shared_bytes
    return result if fits and _can_afford_producer(kernel, result, compilation) else None


def registers_needed(kernel: ir.Kernel, threads: int) -> int:
    """A rough count for each thread: its share of the fragments, and some to work with."""
    fragments = sum(ir.bytes_of(buffer) for buffer in allocations.declared(kernel.body, "fragment"))
    return budgets.WORKING_REGISTERS + fragments // (4 * threads)


def is_budgeted_for_two(kernel: ir.Kernel, chosen: Plan, compilation: Compilation) -> bool:
    """Whether a lone warp group's registers are rationed, so that a second block computes while the first waits."""
    two_fit = 2 * chosen.bytes + 4096 < compilation.target.shared_bytes
    two_fit &= kernel.options.get("consumer_registers", 0) + kernel.options.get("producer_registers", 24) <= 256
    two_fit &= kernel.options.get("producer_registers", 24) < 128 and _registers_of_one_wgmma(kernel) <= 128
    return kernel.threads == 128 and 128 < registers_needed(kernel, 128) <= MOST_REGISTERS and two_fit


def _wgmmas(kernel: ir.Kernel) -> list[Gemm]:
    return [each for each in map(Gemm.of, ir.calls(kernel.body, ops.GEMM)) if each and each.in_background]


def _registers_of_one_wgmma(kernel: ir.Kernel) -> int:
    """What a thread must be launched with for the widest instructions; 0 if the kernel has no WGMMA."""
    bits = [
        min(each.size[1] // each.options["warps"][1], 256) * ir.dtypes.bits(ir.dtype_of(each.c.buffer))
        for each in _wgmmas(kernel)
    ]
    return budgets.WORKING_REGISTERS + max(bits) // 64 if bits else 0


@dataclass
class _Ring:
    """Streams that are filled and released together."""

    buffers: list[ir.Buffer]
    stages: int
    full: ir.Buffer
    empty: ir.Buffer | None  #: None if it is filled only once.
    blocks: int  #: How many blocks of the cluster each filling goes to.


@dataclass
class _Budget:
    threads: int  #: Of the producer.
    blocks: int | None  #: On one multiprocessor, if that is to be promised.
    consumer: int | None = None  #: The registers of each thread, if they move from the producer to the consumers.
    producer: int | None = None


def _budget(kernel: ir.Kernel, chosen: Plan, compilation: Compilation) -> _Budget:
    """One more warp, unless consumers would run short of registers. Only a whole warp group can give its own up."""
    threads, options = kernel.threads, kernel.options
    needed, blocks = registers_needed(kernel, threads), options.get("min_blocks")
    one_warp = _Budget(32, blocks)
    if not compilation.has("setmaxnreg") or threads % 128 or options.get("keep_registers"):
        return one_warp
    if not blocks and is_budgeted_for_two(kernel, chosen, compilation):
        blocks = 2
    resident = blocks or 1
    at_launch = budgets.launch_registers(threads + 128, resident)
    is_roomy = threads == 256 and resident == 1 and needed < 200 and options.get("consumer_registers", 0) <= 232
    producer = options.get("producer_registers") or (40 if is_roomy else 24)
    left = (at_launch * (threads + 128) - producer * 128) // threads // 8 * 8
    consumer = options.get("consumer_registers") or min(240, left)
    untraded = budgets.launch_registers(threads + 32, resident)
    if producer > at_launch and "producer_registers" in options:
        message = f"the producer cannot keep {producer} registers, since each thread starts with {at_launch}"
        raise ir.error(message, f"ask for {at_launch} or fewer", budgets.hint_line(kernel, "producer_registers"))
    if consumer > max(left, untraded):
        raise ir.error(
            f"{threads} threads cannot have {consumer} registers each beside a producer that keeps {producer}",
            f"ask for {max(left, untraded)} or fewer",
            budgets.hint_line(kernel, "consumer_registers"),
        )
    warps = allocations.round_up((threads // 32 + 1) * resident, 4)
    if needed + 40 <= _REGISTER_FILE // (32 * warps) or not producer <= at_launch < consumer <= left:
        return one_warp
    return _Budget(128, blocks, consumer, producer)


def _can_afford_producer(kernel: ir.Kernel, chosen: Plan, compilation: Compilation) -> bool:
    """Whether the blocks that the program asks for stay resident beside producers, and keep the registers they need."""
    budget, blocks = _budget(kernel, chosen, compilation), kernel.options.get("min_blocks", 1)
    threads, widest = kernel.threads + budget.threads, _registers_of_one_wgmma(kernel)
    at_launch, alone = (budgets.launch_registers(each, blocks) for each in (threads, kernel.threads))
    held = max((budgets.registers_to_hold(each, kernel.threads) for each in _wgmmas(kernel)), default=0)
    is_enough = (budget.consumer or at_launch) >= held
    if blocks > 1:
        is_enough &= (budget.consumer or at_launch) >= min(registers_needed(kernel, kernel.threads), alone)
        is_enough &= not widest or at_launch >= min(max(widest, budgets.LEAST_FOR_WGMMA), alone)
        is_enough &= blocks <= budgets.most_blocks(threads, compilation.target)
    if not is_enough:
        resident = f"{blocks} blocks" if blocks > 1 else "this block"
        message = f"a multiprocessor has no room for producer warps beside {resident}, so the kernel's own threads load"
        compilation.remark(message, budgets.hint_line(kernel, "min_blocks"))
    return is_enough


@kernel_pass
def specialize_warps(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Kernel:
    """Moves the loads of pipelined loops to a producer warp, which feeds the others through TMA and mbarriers."""
    chosen = plan(kernel, facts, compilation)
    return kernel if chosen is None else _Specializer(kernel, chosen, compilation).run()


class _Specializer:
    def __init__(self, kernel: ir.Kernel, chosen: Plan, compilation: Compilation) -> None:
        self.kernel, self.plan, self.compilation = kernel, chosen, compilation
        self.layouts = allocations.layouts(kernel.body, "shared")
        self.declarations: list[ir.Stmt] = []
        self.counters: list[ir.Body] = []
        self.producer: dict[ir.Stmt, ir.Body] = {}
        self.before: dict[ir.Stmt, list[ir.Body]] = defaultdict(list)
        self.after: dict[ir.Stmt, list[ir.Body]] = defaultdict(list)
        self.reads: dict[ir.Stmt, dict[ir.Buffer, tuple[ir.Buffer, ir.Expr]]] = defaultdict(dict)
        self.described: dict[ir.Stmt, list[dict[str, object]]] = defaultdict(list)

    def run(self) -> ir.Kernel:
        for buffers in self.filled_together():
            self.add(self.ring(buffers))
        kernel, budget = self.kernel, _budget(self.kernel, self.plan, self.compilation)
        grow = shrink = None
        if budget.consumer and budget.producer:
            grow = ops.SET_MAX_REGISTERS.stmt(count=budget.consumer, increase=True)
            shrink = ops.SET_MAX_REGISTERS.stmt(count=budget.producer, increase=False)
        loading = self.compilation.clone([self.counters, self.plan.slicer.project(self.plan.kept, self.producer)])
        with ir.at(next(iter(self.described)).span):
            loader = ir.ThreadGroup(kernel.threads, 1, loading).stmt()
            producer = ir.ThreadGroup(kernel.threads, budget.threads, [shrink, loader])
            consumer = ir.ThreadGroup(0, kernel.threads, [grow, self.counters, ir.rewrite(kernel.body, self.consume)])
            # No block may exit while its partner can still signal it.
            farewell = ops.SYNC_CLUSTER.stmt(relaxed=True) if kernel.options.get("multicast") else None
            body = [self.declarations, producer.stmt(), consumer.stmt(), farewell]
        self.report(budget.threads)
        options = {**kernel.options, "consumers": kernel.threads, "min_blocks": budget.blocks}
        return dataclasses.replace(kernel, threads=kernel.threads + budget.threads, body=body, options=options)

    def filled_together(self) -> list[list[ir.Buffer]]:
        """Streams with the same first and last readers gain nothing from barriers of their own."""
        together = defaultdict(list)
        for buffer, sites in self.plan.streams.items():
            readers = tuple((site.block, site.readers[0], site.readers[-1]) for site in sites)
            together[readers, self.plan.stages(buffer)].append(buffer)
        return list(together.values())

    def is_multicast(self, buffer: ir.Buffer) -> bool:
        site = self.plan.streams[buffer][0]
        return any(ir.attrs(stmt).get("multicast") for stmt in site.statements(site.loads))

    def report(self, producers: int) -> None:
        roles = [
            {"name": "producer", "first": self.kernel.threads, "count": producers},
            {"name": "consumer", "first": 0, "count": self.kernel.threads},
        ]
        for loop, buffers in self.described.items():
            self.compilation.pipelines.append(loads.describe_loop(loop, "specialized", roles, buffers))
            names = ", ".join(f"`{each['name']}`" for each in buffers)
            self.compilation.remark(
                f"a producer warp loads {names} by TMA, up to {loads.stages_of(loop)} stages ahead", loop.span
            )

    def ring(self, buffers: list[ir.Buffer]) -> _Ring:
        sites, stages = self.plan.streams[buffers[0]], self.plan.stages(buffers[0])
        blocks = math.prod(self.kernel.options["cluster"]) if any(map(self.is_multicast, buffers)) else 1
        refilled = len(sites) > 1 or any(type(stmt) in (ir.For, ir.While) for stmt in sites[0].around)

        def barrier(role: str, arrivals: int) -> ir.Buffer:
            with ir.at(sites[0].statements(sites[0].loads)[0].span):
                made = self.compilation.scratch(f"{buffers[0].name}_{role}", [stages], "uint64", "barrier")
                self.declarations.append(ir.allocate(made, counts=[arrivals] * stages))
            return made

        full = barrier("full", 1)
        empty = barrier("empty", self.kernel.threads // 32 * blocks) if refilled else None
        return _Ring(buffers, stages, full, empty, blocks)

    def add(self, ring: _Ring) -> None:
        versions = {}
        for buffer in ring.buffers:
            allocation = loads.versioned(buffer, self.layouts[buffer], ring.stages, self.compilation, produced=True)
            self.declarations.append(allocation)
            versions[buffer] = allocation.buffer
        counter = self.compilation.scratch(f"{ring.buffers[0].name}_count", [1], "uint32", "var")
        self.counters.append([ir.allocate(counter), ir.store(counter, [0], 0)])
        for sites in zip(*(self.plan.streams[buffer] for buffer in ring.buffers), strict=True):
            self.connect(ring, sites, versions, counter)
            if (loop := sites[0].loop) is not None:
                self.described[loop] += [loads.describe(site, ring.stages, ring.full, ring.empty) for site in sites]

    def connect(
        self, ring: _Ring, sites: tuple[loads.Site, ...], versions: dict[ir.Buffer, ir.Buffer], counter: ir.Buffer
    ) -> None:
        """Both sides of one filling."""
        copies = sites[0].statements(sorted(position for site in sites for position in site.loads))
        first_reader, last_reader = sites[0].statements([sites[0].readers[0], sites[0].readers[-1]])
        stage, phase = ir.var(f"{ring.buffers[0].name}_stage"), ir.var(f"{ring.buffers[0].name}_phase")
        count, staged = ir.load(counter, [0]), {buffer: (version, stage) for buffer, version in versions.items()}
        full, empty = (None if barrier is None else ir.region(barrier, [stage]) for barrier in (ring.full, ring.empty))
        with ir.at(copies[0].span):
            advance = [
                ir.bind(stage, ir.cast(ir.floormod(count, ring.stages), "int32")),
                ir.bind(phase, ir.cast(ir.floormod(ir.floordiv(count, ring.stages), 2), "int32")),
                ir.store(counter, [0], ir.add(count, 1)),
            ]
            size = sum(
                math.prod(each.value for each in ir.extents(target)) * ir.dtypes.bits(ir.dtype_of(target)) // 8
                for target in (ir.args(copy)[1] for copy in copies)
            )
            free = None if empty is None else ops.MBARRIER_WAIT.stmt(empty, ir.sub(1, phase))
            start = [advance, free, ops.MBARRIER_EXPECT.stmt(full, size, arrive=True)]
        for copy in copies:
            with ir.at(copy.span):
                issue = ops.TMA_COPY.stmt(
                    *ir.args(copy), full, expected=True, automatic=True, multicast=ir.attrs(copy).get("multicast")
                )
            self.producer[copy] = [start if copy is copies[0] else None, loads.at_stage(issue, staged)]
        self.before[copies[0]].append(advance)
        with ir.at(first_reader.span):
            self.before[first_reader].append(ops.MBARRIER_WAIT.stmt(full, phase))
        readers = [stmt for site in sites for stmt in site.statements(site.readers)]
        for reader in readers:
            self.reads[reader].update(staged)
        if empty is not None:
            self.release(ring, empty, readers, last_reader, sites)

    def release(
        self, ring: _Ring, empty: ir.Region, readers: list[ir.Stmt], last: ir.Stmt, sites: tuple[loads.Site, ...]
    ) -> None:
        """One lane speaks for its warp, to each block that fills the ring. A finished WGMMA is the whole warp's.

        The lanes' own reads need a proxy fence first. Releasing as late as costs nothing lets one fence serve several.
        """
        reads = [access for access in ir.accesses(readers) if access.buffer in ring.buffers]
        frees, lane = list(ring.buffers), ir.floormod(self.kernel.thread, 32)
        with ir.at(last.span):
            if any(
                access.op is not ops.GEMM or ir.attrs(access.call).get("instruction") != "wgmma" for access in reads
            ):
                self.after[last].append(ops.SYNC_WARP.stmt(-1))
                if slower := self.held_longer(ring, sites):
                    frees, (last,) = [*frees, slower.buffer], slower.statements(slower.readers[-1:])
            block, names = [lane] if ring.blocks > 1 else [], [buffer.name for buffer in frees]
            arrive = ops.MBARRIER_ARRIVE.stmt(empty, *block, frees=names, depth=ring.stages)
            self.after[last].append(ir.if_then(ir.lt(lane, ring.blocks), arrive))

    def held_longer(self, ring: _Ring, sites: tuple[loads.Site, ...]) -> loads.Site | None:
        """A stream that the producer waits for before it comes to this ring, and that is released later."""
        first, last = min(site.loads[0] for site in sites), sites[0].readers[-1]
        earlier = [
            site
            for buffer, (site, *others) in self.plan.streams.items()
            if not others and site.block.same_as(sites[0].block) and self.plan.stages(buffer) == ring.stages
            if site.loads[0] < first and site.readers[-1] > last
        ]
        is_filled_once = len(self.plan.streams[ring.buffers[0]]) == 1
        return max(earlier, key=lambda site: site.readers[-1], default=None) if is_filled_once else None

    def consume(self, stmt: ir.Stmt) -> ir.Body:
        """A statement as the consumers run it: without loads, and with the waits and releases of its stages."""
        if type(stmt) is ir.AllocBuffer and stmt.buffer in self.plan.streams:
            return []
        inner = None if stmt in self.producer else ir.map_blocks(stmt, lambda child: ir.rewrite(child, self.consume))
        if stmt in self.reads:
            inner = loads.at_stage(inner, self.reads[stmt])
        return [self.before.get(stmt), inner, self.after.get(stmt)]
