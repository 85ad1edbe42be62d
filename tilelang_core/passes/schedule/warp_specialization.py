"""Warp specialization: one added thread starts a kernel's loads as bulk copies, as far ahead as the stages allow.

    for k: load(k); use(k)      becomes      producer:  for k: wait(empty); start load(k), which completes `full`
                                             consumers: for k: wait(full); use(k); arrive(empty)

The producer runs the slice of the program that the loads depend on. Each ring of stages has two arrays of mbarriers:
`full` completes when a stage's bytes have landed, and `empty` when every consumer warp has finished with it. Both
sides count the fillings, so loads under conditions, in nested loops or in several loops need nothing more.

What no bulk copy can load, such as a gather, the producer's threads copy. They are then a warp or a warp group.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from dataclasses import dataclass

from ... import ir
from ...hardware.copies import ThreadCopies
from ...ir import ops
from ..analysis import loads, producers, tile_loads
from ..building import allocations
from ..driver import Compilation, kernel_pass


@dataclass
class _Ring:
    """Streams that are filled and released together."""

    buffers: list[ir.Buffer]
    stages: int
    full: ir.Buffer
    empty: ir.Buffer | None  #: None if it is filled only once.
    blocks: int  #: How many blocks of the cluster each filling goes to.


@kernel_pass
def specialize_warps(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Kernel:
    """Moves the loads of pipelined loops to a producer warp, which feeds the others by bulk copies and mbarriers."""
    plan = producers.plan(kernel, facts, compilation)
    if isinstance(plan, str) and (loop := loads.loading_loop(kernel.body)) is not None:
        compilation.remark(f"no producer warp is added: {plan}", loop.span)
    return _Specializer(kernel, plan, compilation).run() if isinstance(plan, producers.ProducerPlan) else kernel


class _Specializer:
    def __init__(self, kernel: ir.Kernel, plan: producers.ProducerPlan, compilation: Compilation) -> None:
        self.kernel, self.plan, self.compilation = kernel, plan, compilation
        self.lanes = compilation.target.warp_size
        self.loaders = compilation.target.warp_group if plan.gathers else self.lanes if plan.by_threads else 1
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
        kernel = self.kernel
        budget = self.plan.budget(kernel, self.compilation.target)
        grow = shrink = None
        if budget.consumer and budget.producer:
            grow = ops.SET_MAX_REGISTERS.stmt(count=budget.consumer, increase=True)
            shrink = ops.SET_MAX_REGISTERS.stmt(count=budget.producer, increase=False)
        loading = self.compilation.clone([self.counters, self.plan.slicer.project(self.plan.kept, self.producer)])
        with ir.at(next(iter(self.described)).span):
            loader = ir.ThreadGroup(kernel.threads, self.loaders, loading).stmt()
            producer = ir.ThreadGroup(kernel.threads, budget.threads, [shrink, loader])
            consumer = ir.ThreadGroup(0, kernel.threads, [grow, self.counters, ir.rewrite(kernel.body, self.consume)])
            # No block may exit while its partner can still signal it.
            farewell = ops.SYNC_CLUSTER.stmt(relaxed=True) if kernel.options.multicast else None
            body = [self.declarations, producer.stmt(), consumer.stmt(), farewell]
        self.report(budget.threads)
        options = kernel.options.replace(consumers=kernel.threads, min_blocks=budget.blocks)
        return dataclasses.replace(kernel, threads=kernel.threads + budget.threads, body=body, options=options)

    def filled_together(self) -> list[list[ir.Buffer]]:
        """Streams with the same first and last readers gain nothing from barriers of their own."""
        together = defaultdict(list)
        for buffer, fillings in self.plan.streams.items():
            readers = tuple((filling.block, filling.readers[0], filling.readers[-1]) for filling in fillings)
            together[readers, self.plan.stages[buffer]].append(buffer)
        return list(together.values())

    def report(self, count: int) -> None:
        roles = [
            {"name": "producer", "first": self.kernel.threads, "count": count},
            {"name": "consumer", "first": 0, "count": self.kernel.threads},
        ]
        for loop, buffers in self.described.items():
            self.compilation.pipelines.append(loads.describe_loop(loop, "specialized", roles, buffers))
            names = ", ".join(f"`{each['name']}`" for each in buffers)
            way = "" if self.plan.by_threads else f"by {self.plan.family.name}"
            how = f"{way or 'asynchronously'}, up to {loads.stages_of(loop)} stages ahead"
            self.compilation.remark(f"a producer warp loads {names} {how}", loop.span)
        for buffer, why in self.plan.by_threads.items():
            message = f"the producer's threads load `{buffer.name}`, not {self.plan.family.name}: {why}"
            self.compilation.remark(message, self.plan.streams[buffer][0].copies[0].span)
            loads.warn_of_narrow(self.plan.streams[buffer], self.compilation)
        loads.remark_declined(self.plan.left, self.compilation)

    def ring(self, buffers: list[ir.Buffer]) -> _Ring:
        fillings, stages = self.plan.streams[buffers[0]], self.plan.stages[buffers[0]]
        copies = [copy for each in buffers for copy in self.plan.streams[each][0].copies]
        is_shared = any(ir.any_attr(call, "multicast") for call in ir.calls(copies, ops.COPY))
        blocks = math.prod(self.kernel.options.cluster or ()) if is_shared else 1
        refilled = len(fillings) > 1 or any(type(stmt) in (ir.For, ir.While) for stmt in fillings[0].around)

        def barrier(role: str, arrivals: int) -> ir.Buffer:
            with ir.at(fillings[0].copies[0].span):
                made = self.compilation.scratch(f"{buffers[0].name}_{role}", [stages], "uint64", "barrier")
                self.declarations.append(ir.allocate(made, counts=[arrivals] * stages))
            return made

        by_threads = not self.plan.by_threads.keys().isdisjoint(buffers)
        full = barrier("full", 1 + by_threads * (self.loaders + self.loaders // self.lanes))
        empty = barrier("empty", self.kernel.threads // self.lanes * blocks) if refilled else None
        return _Ring(buffers, stages, full, empty, blocks)

    def add(self, ring: _Ring) -> None:
        versions = {}
        for buffer in ring.buffers:
            allocation = loads.versioned(buffer, self.layouts[buffer], ring.stages, produced=True)
            self.declarations.append(allocation)
            versions[buffer] = allocation.buffer
        counter = self.compilation.scratch(f"{ring.buffers[0].name}_count", [1], "uint32", "var")
        self.counters.append([ir.allocate(counter), ir.store(counter, [0], 0)])
        for fillings in zip(*(self.plan.streams[buffer] for buffer in ring.buffers), strict=True):
            self.connect(ring, fillings, versions, counter)
            if (loop := fillings[0].loop) is not None:
                self.described[loop] += [
                    loads.describe(filling, ring.stages, ring.full, ring.empty) for filling in fillings
                ]

    def connect(
        self, ring: _Ring, fillings: tuple[loads.Filling, ...], versions: dict[ir.Buffer, ir.Buffer], counter: ir.Buffer
    ) -> None:
        """Both sides of one filling."""
        copies = fillings[0].statements(sorted(position for filling in fillings for position in filling.loads))
        first_reader, last_reader = fillings[0].statements([fillings[0].readers[0], fillings[0].readers[-1]])
        stage, phase = ir.var(f"{ring.buffers[0].name}_stage"), ir.var(f"{ring.buffers[0].name}_phase")
        count, staged = ir.load(counter, [0]), {buffer: (version, stage) for buffer, version in versions.items()}
        full, empty = (None if barrier is None else ir.region(barrier, [stage]) for barrier in (ring.full, ring.empty))
        with ir.at(copies[0].span):
            advance = [
                ir.bind(stage, ir.cast(ir.floormod(count, ring.stages), "int32")),
                ir.bind(phase, ir.cast(ir.floormod(ir.floordiv(count, ring.stages), 2), "int32")),
                ir.store(counter, [0], ir.add(count, 1)),
            ]
            free = None if empty is None else ops.MBARRIER_WAIT.stmt(empty, ir.sub(1, phase))
            bulk = [copy for copy in copies if tile_loads.loaded_tile(copy) not in self.plan.by_threads]
            expect = ops.MBARRIER_EXPECT.stmt(full, sum(map(tile_loads.loaded_bytes, bulk)), arrive=True)
            start, end = [advance, self.by_first([free, expect])], None
            if len(bulk) < len(
                copies
            ):  # Only threads that `full` waits for may wait for `empty`: others could miss it.
                start, end = [advance, free, self.by_first(expect)], self.arrivals(full)
        for copy, facts in ((copy, filling.facts) for filling in fillings for copy in filling.copies):
            issue = self.plan.family.start(copy, full, facts, True) if copy in bulk else tile_loads.by_threads(copy)
            issue = loads.at_stage(issue, staged)
            self.producer[copy] = [start if copy == copies[0] else None, issue, end if copy == copies[-1] else None]
        self.before[copies[0]].append(advance)
        with ir.at(first_reader.span):
            self.before[first_reader].append(ops.MBARRIER_WAIT.stmt(full, phase))
        readers = [stmt for filling in fillings for stmt in filling.statements(filling.readers)]
        for reader in readers:
            self.reads[reader].update(staged)
        if empty is not None:
            self.release(ring, empty, readers, last_reader, fillings)

    def by_first(self, body: ir.Body) -> ir.Body:
        return ir.ThreadGroup(self.kernel.threads, 1, body).stmt() if self.loaders > 1 else body

    def arrivals(self, full: ir.Region) -> ir.Body:
        """Each thread arrives when its copies land, and each warp for what its lanes had to store themselves."""
        copies = ThreadCopies.of(self.compilation.target)
        assert copies is not None
        is_first = ir.eq(ir.floormod(self.kernel.thread, self.lanes), 0)
        return [copies.arrive.stmt(full), ops.SYNC_WARP.stmt(-1), ir.if_then(is_first, ops.MBARRIER_ARRIVE.stmt(full))]

    def release(
        self, ring: _Ring, empty: ir.Region, readers: list[ir.Stmt], last: ir.Stmt, fillings: tuple[loads.Filling, ...]
    ) -> None:
        """One lane speaks for its warp, to each block that fills the ring. A background GEMM is the whole warp's.

        The lanes' own reads need a proxy fence first. Releasing as late as costs nothing lets one fence serve several.
        """
        reads = [access for access in ir.accesses(readers) if access.buffer in ring.buffers]
        frees, lane = list(ring.buffers), ir.floormod(self.kernel.thread, self.lanes)
        with ir.at(last.span):
            if not all(access.op is ops.GEMM and ir.attrs(access.call).background for access in reads):
                self.after[last].append(ops.SYNC_WARP.stmt(-1))
                if slower := self.held_longer(ring, fillings):
                    frees, (last,) = [*frees, slower.buffer], slower.statements(slower.readers[-1:])
            block, names = [lane] if ring.blocks > 1 else [], [buffer.name for buffer in frees]
            arrive = ops.MBARRIER_ARRIVE.stmt(empty, *block, frees=names, depth=ring.stages)
            self.after[last].append(ir.if_then(ir.lt(lane, ring.blocks), arrive))

    def held_longer(self, ring: _Ring, fillings: tuple[loads.Filling, ...]) -> loads.Filling | None:
        """A stream that the producer waits for before it comes to this ring, and that is released later."""
        first, last = min(filling.loads[0] for filling in fillings), fillings[0].readers[-1]
        earlier = [
            filling
            for buffer, (filling, *others) in self.plan.streams.items()
            if not others and filling.block.same_as(fillings[0].block) and self.plan.stages[buffer] == ring.stages
            if filling.loads[0] < first and filling.readers[-1] > last
        ]
        is_filled_once = len(self.plan.streams[ring.buffers[0]]) == 1
        return max(earlier, key=lambda filling: filling.readers[-1], default=None) if is_filled_once else None

    def consume(self, stmt: ir.Stmt) -> ir.Body:
        """A statement as the consumers run it: without loads, and with the waits and releases of its stages."""
        if type(stmt) is ir.AllocBuffer and stmt.buffer in self.plan.streams:
            return []
        inner = None if stmt in self.producer else ir.map_blocks(stmt, lambda child: ir.rewrite(child, self.consume))
        if stmt in self.reads:
            inner = loads.at_stage(inner, self.reads[stmt])
        return [self.before.get(stmt), inner, self.after.get(stmt)]
