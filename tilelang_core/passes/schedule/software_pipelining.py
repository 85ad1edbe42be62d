"""Software pipelines, in which the threads that compute also load: iteration k starts the loads of a later one."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from ... import ir
from ...ir import ops
from ...layout.algebra import Layout
from ..analysis import loads, tma
from ..building import allocations
from ..driver import Compilation, kernel_pass

_BY_HAND = (
    ops.MBARRIER_WAIT,
    ops.NAMED_BARRIER,
    ops.CP_ASYNC_WAIT,
    ops.CP_ASYNC_COMMIT,
    ops.SYNC_GRID,
    ops.SYNC_CLUSTER,
    ops.ATOMIC_LOAD,
)


@kernel_pass
def pipeline_loops(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """Starts the loads of each remaining pipelined loop early, by TMA, cp.async or through registers."""
    body = ir.seq(kernel.body)
    pipelined = [loop for loop in ir.find(body, ir.For) if loads.stages_of(loop)]
    if not pipelined:
        return body
    streams = {} if "consumers" in kernel.options else loads.find_streams(body, facts)
    pipeliner = _Pipeliner(body, streams, compilation)
    body = ir.rewrite_knowing(body, facts, pipeliner.visit)
    for loop in pipelined:
        line = ir.location(loop.span)[1]
        if not any(entry["lineno"] == line for entry in compilation.pipelines):
            compilation.pipelines.append(loads.describe_loop(loop, "serial", [], []))
            if loads.stages_of(loop) > 1:
                compilation.remark(
                    "this loop runs serially: it has no load of a shared tile that can run ahead", loop.span
                )
    return [pipeliner.barriers, body]


def _can_run_ahead(loop: ir.For) -> bool:
    """Whether a loop is an innermost pipeline, with a known number of iterations and no waits of its own."""
    if loads.stages_of(loop) < 2 or any(loads.stages_of(inner) > 1 for inner in ir.find(loop.body, ir.For)):
        return False
    return ir.is_pure(loop.extent) and not ir.has_jump(loop.body) and not ir.calls(loop, *_BY_HAND)


class _Pipeliner:
    """Decides which streams of a kernel are loaded ahead, and rewrites their loops and allocations."""

    def __init__(self, body: ir.Stmt, streams: dict[ir.Buffer, list[loads.Site]], compilation: Compilation) -> None:
        self.compilation, self.storage = compilation, ir.Storage(body)
        self.layouts: dict[ir.Buffer, Layout] = allocations.layouts(body, "shared")
        self.in_registers = not compilation.has("cp_async")
        self.sites: dict[ir.Stmt, list[loads.Site]] = defaultdict(list)
        self.slicers: dict[ir.Stmt, loads.Slicer] = {}
        self.versions: dict[ir.Buffer, ir.Stmt] = {}
        self.barriers: list[ir.Stmt] = []
        for buffer, sites in streams.items():
            if len({site.loop for site in sites}) == len(sites) and all(map(self.can_lead, sites)):
                for site in sites:
                    self.sites[site.loop].append(site)
                if not self.in_registers:
                    stages = max(loads.stages_of(site.loop) for site in sites)
                    self.versions[buffer] = loads.versioned(buffer, self.layouts[buffer], stages, compilation)

    def can_lead(self, site: loads.Site) -> bool:
        """Whether these loads can run iterations ahead of their readers."""
        loop = site.loop
        if loop is None or not _can_run_ahead(loop):
            return False
        if any(type(stmt) is not ir.IfThenElse for stmt in site.around[site.around.index(loop) + 1 :]):
            return False
        if loop not in self.slicers:
            self.slicers[loop] = self.slicer(loop)
        copies = site.statements(site.loads)
        needed = self.slicers[loop].needed(copies)
        if isinstance(needed, str):
            self.compilation.remark(f"`{site.buffer.name}` is not loaded ahead: {needed}", copies[0].span)
        return not isinstance(needed, str)

    def slicer(self, loop: ir.For) -> loads.Slicer:
        written, own = self.storage.written(loop), set(ir.defined_in(loop))
        aliased = self.compilation.variant.aliased and any(ir.scope_of(buffer) == "global" for buffer in written)

        def is_stable(name: ir.Var) -> bool:
            if not ir.is_buffer(name):
                return True
            scope = ir.scope_of(name)
            if scope == "var" or (scope == "local" and name in own):  # The loads get copies of their own.
                return True
            return self.storage.of(name) not in written and not (aliased and scope == "global")

        return loads.Slicer(loop.body, self.storage, is_stable)

    def visit(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        if type(stmt) is ir.AllocBuffer:
            return self.versions.get(stmt.buffer)
        if not loads.stages_of(stmt):
            return None
        if stmt not in self.sites:
            body = ir.rewrite_knowing(stmt.body, facts.inside(stmt), self.visit)
            return ir.loop(stmt.loop_var, stmt.extent, body, stages=loads.stages_of(stmt), rolled=True)
        return (_RegisterLoop if self.in_registers else _StagedLoop)(stmt, self, facts).lower()


class _Loop:
    """What both kinds of pipeline need: the slice of a loop that loads, and a way to run it for another iteration."""

    def __init__(self, loop: ir.For, owner: _Pipeliner, facts: ir.Facts) -> None:
        self.loop, self.owner, self.facts, self.compilation = loop, owner, facts, owner.compilation
        self.sites, self.slicer = owner.sites[loop], owner.slicers[loop]
        self.loads = {stmt: site for site in self.sites for stmt in site.statements(site.loads)}
        kept = self.slicer.needed(list(self.loads))
        assert not isinstance(kept, str)
        self.kept, self.count, self.setup = kept, loop.extent, []
        if not ir.is_arithmetic(loop.extent):
            self.count = ir.var("iterations", ir.dtype_of(loop.extent))
            self.setup.append(ir.bind(self.count, loop.extent))
        # A variable that the loop advances gets a twin, which the loads advance ahead of it.
        changed = owner.storage.written([stmt for stmt in kept if not ir.blocks_of(stmt)]) - set(ir.defined_in(loop))
        self.twins = {}
        for old in sorted(changed, key=lambda old: old.name):
            if ir.scope_of(old) == "var":
                twin = self.twins[old] = self.compilation.scratch(f"{old.name}_ahead", [1], ir.dtype_of(old), "var")
                self.setup += [ir.allocate(twin), ir.store(twin, [0], ir.load(old, [0]))]

    def ahead(self, iteration: ir.Expr, replaced: dict[ir.Stmt, ir.Body], then: ir.Body = None) -> ir.Body:
        """The loads of an iteration, if the loop has that many."""
        # The loads of a loop of one iteration were planned for the index 0, and may suit no other.
        is_single = self.facts.exact(self.count).high <= 1
        values = {**self.twins, self.loop.loop_var: ir.const(0, ir.dtype_of(iteration)) if is_single else iteration}
        sliced = self.compilation.clone(self.slicer.project(self.kept, replaced), values)
        return ir.if_then(self.facts.decide(ir.lt(iteration, self.count)), [sliced, then])

    def report(self, kind: str, stages: int, full: ir.Buffer | None = None) -> None:
        roles = [{"name": "all", "first": self.facts.group[0], "count": self.facts.group[1]}]
        buffers = [loads.describe(site, stages, full, None) for site in self.sites]
        self.compilation.pipelines.append(loads.describe_loop(self.loop, kind, roles, buffers))


class _RegisterLoop(_Loop):
    """Without asynchronous copies the next tile waits in registers, and one shared tile is enough."""

    def lower(self) -> ir.Body:
        fetch, deliver = {}, {}
        for stmt, site in self.loads.items():
            fetch[stmt], deliver[stmt] = self.halves(stmt, site.buffer)
        k, stmts = self.loop.loop_var, ir.statements(self.loop.body)
        end = max(count for count, stmt in enumerate(stmts, 1) if not self.loads.keys().isdisjoint(ir.walk(stmt)))
        body = [ir.rewrite(stmts[:end], deliver.get), self.ahead(ir.add(k, 1), fetch), stmts[end:]]
        self.report("registers", 1)
        return [self.setup, self.ahead(ir.const(0, ir.dtype_of(k)), fetch), ir.loop(k, self.count, body, rolled=True)]

    def halves(self, load: ir.Stmt, tile: ir.Buffer) -> tuple[ir.Stmt, ir.Stmt]:
        """A load as its way into a new fragment, and the copy from there to the tile."""
        is_copy = ir.op_of(load) is ops.COPY
        target = ir.args(load)[1] if is_copy else ir.whole(tile)
        held = self.compilation.scratch(f"{tile.name}_next", ir.extents(target), ir.dtype_of(target), "fragment")
        self.setup.append(ir.allocate(held))
        with ir.at(load.span):
            fetch = ops.COPY.stmt(ir.args(load)[0], ir.whole(held)) if is_copy else ir.substitute(load, {tile: held})
            return fetch, ops.COPY.stmt(ir.whole(held), target)


class _StagedLoop(_Loop):
    """Each stream has a ring of stages, which TMA fills where it can and cp.async elsewhere."""

    def __init__(self, loop: ir.For, owner: _Pipeliner, facts: ir.Facts) -> None:
        super().__init__(loop, owner, facts)
        self.stages = loads.stages_of(loop)
        self.bulk = {stmt for stmt, site in self.loads.items() if self.goes_by_tma(stmt, site)}
        self.has_cp_async = len(self.bulk) < len(self.loads)
        self.full = self.done = None
        if self.bulk:  # Phases go on from one run of the loop to the next, so its iterations are counted across runs.
            name = self.sites[0].buffer.name
            full = self.full = self.compilation.scratch(f"{name}_full", [self.stages], "uint64", "barrier")
            done = self.done = self.compilation.scratch(f"{name}_count", [1], "uint32", "var")
            owner.barriers += [ir.allocate(full, counts=[1] * self.stages), ir.allocate(done), ir.store(done, [0], 0)]

    def goes_by_tma(self, load: ir.Stmt, site: loads.Site) -> bool:
        transfer: tma.Transfer | str = "it gathers its elements"
        if ir.op_of(load) is ops.COPY:
            transfer = tma.plan(load, self.owner.layouts, site.facts, self.compilation)
        if isinstance(transfer, str) and self.compilation.has("tma"):
            self.compilation.remark(f"threads load `{site.buffer.name}`, not TMA: {transfer}", load.span)
        return isinstance(transfer, tma.Transfer)

    def lower(self) -> ir.Body:
        k, stages = self.loop.loop_var, self.stages
        early, stage = ir.var("early", ir.dtype_of(k)), ir.var("stage")
        phase = ir.cast(ir.floormod(ir.floordiv(self.filling(k), stages), 2), "int32")
        lead = stages - 1 if self.has_cp_async else stages
        refill = [ops.SYNC_THREADS.stmt(), self.start(ir.add(k, lead))]
        if self.has_cp_async and not ir.calls(self.loop, ops.GEMM):
            # Bound by memory, so a second barrier is a fair price for one more stage in flight.
            top, bottom = [refill, ops.CP_ASYNC_WAIT.stmt(pending=stages - 1), ops.SYNC_THREADS.stmt()], None
        elif self.has_cp_async:  # The barrier says that this stage has landed for all, and that the one before is free.
            top, bottom = [ops.CP_ASYNC_WAIT.stmt(pending=stages - 2), refill], None
        else:  # TMA needs no barrier to land, so a stage is refilled once it is free: a release, for `place_waits`.
            names = [site.buffer.name for site in self.sites]
            top, bottom = None, ir.loop(ir.var("once"), 1, refill, ir.ForKind.UNROLLED, frees=names, depth=stages)
        body = [
            ir.bind(stage, self.stage_of(k)),
            top,
            ops.MBARRIER_WAIT.stmt(ir.region(self.full, [stage]), phase) if self.bulk else None,
            self.at_stage(ir.rewrite(self.loop.body, lambda stmt: [] if stmt in self.loads else None), stage),
            bottom,
        ]
        repeated = any(
            type(stmt) in (ir.For, ir.While) and not stmt.same_as(self.loop) for stmt in self.sites[0].around
        )
        self.report("tma" if self.bulk else "cp.async", stages, self.full)
        return [
            self.setup,
            ops.SYNC_THREADS.stmt() if repeated or len(self.owner.sites) > 1 else None,  # Stages may still be in use.
            ir.loop(early, lead, self.start(early), ir.ForKind.UNROLLED),
            ir.loop(k, self.count, body, rolled=True),
            ir.store(self.done, [0], self.filling(ir.maximum(self.count, 0))) if self.bulk else None,
        ]

    def filling(self, iteration: ir.Expr) -> ir.Expr:
        """How many fillings of the ring come before this iteration's."""
        number = ir.cast(iteration, "uint32")
        return ir.add(ir.load(self.done, [0]), number) if self.bulk else number

    def stage_of(self, iteration: ir.Expr) -> ir.Expr:
        return ir.cast(ir.floormod(self.filling(iteration), self.stages), "int32")

    def at_stage(self, stmt: ir.Stmt, stage: ir.Var) -> ir.Stmt:
        rings = self.owner.versions
        return loads.at_stage(stmt, {site.buffer: (rings[site.buffer].buffer, stage) for site in self.sites})

    def start(self, iteration: ir.Expr) -> ir.Body:
        """Issue the loads of an iteration. A group is committed even if it is empty, since waits count groups."""
        stage = ir.var("next_stage")
        replaced = {stmt: self.at_stage(self.asynchronous(stmt, stage), stage) for stmt in self.loads}
        arrive = None
        if self.bulk:
            signal = ops.MBARRIER_ARRIVE.stmt(ir.region(self.full, [stage]))
            arrive = ir.ThreadGroup(self.facts.group[0], 1, signal).stmt()
        return [
            ir.bind(stage, self.stage_of(iteration)),
            self.ahead(iteration, replaced, arrive),
            ops.CP_ASYNC_COMMIT.stmt() if self.has_cp_async else None,
        ]

    def asynchronous(self, load: ir.Stmt, stage: ir.Var) -> ir.Stmt:
        with ir.at(load.span):
            if load in self.bulk:
                return ops.TMA_COPY.stmt(*ir.args(load), ir.region(self.full, [stage]), automatic=True)
            if gather := ir.ParallelLoop.of(load):
                return dataclasses.replace(gather, options={**gather.options, "asynchronous": True}).stmt()
            return ops.COPY.stmt(*ir.args(load), **ir.attrs(load), asynchronous=True)
