"""Software pipelines, in which the threads that compute also load: iteration k starts the loads of a later one."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from .. import ir
from ..ir import ops
from ..layout.algebra import Layout
from . import allocations, loads, tma
from .driver import Compilation, kernel_pass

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
    """Starts the loads of each remaining pipelined loop some iterations early, by TMA, cp.async or through registers."""
    body = ir.seq(kernel.body)
    pipelined = [loop for loop in ir.find(body, ir.For) if loads.stages_of(loop)]
    if not pipelined:
        return body
    pipeliner = _Pipeliner(
        body, facts, compilation, {} if "consumers" in kernel.options else loads.find_streams(body, facts)
    )
    body = ir.rewrite_knowing(body, facts, pipeliner.visit)
    for loop in pipelined:
        line = ir.location(loop.span)[1]
        if not any(entry["lineno"] == line for entry in compilation.pipelines):
            compilation.pipelines.append({"lineno": line, "kind": "serial", "roles": [], "buffers": []})
            if loads.stages_of(loop) > 1:
                compilation.remark(
                    "this loop runs serially: it has no load of a shared tile that can run ahead", loop.span
                )
    return [pipeliner.barriers, body]


class _Pipeliner:
    def __init__(
        self, body: ir.Stmt, facts: ir.Facts, compilation: Compilation, streams: dict[ir.Buffer, list[loads.Site]]
    ) -> None:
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
        loop = site.loop
        if (
            loop is None
            or loads.stages_of(loop) < 2
            or ir.has_jump(loop.body)
            or ir.calls(loop, *_BY_HAND)
            or not ir.is_pure(loop.extent)
        ):
            return False
        between = site.around[site.around.index(loop) + 1 :]
        if any(type(stmt) is not ir.IfThenElse for stmt in between) or any(
            loads.stages_of(inner) > 1 for inner in ir.find(loop.body, ir.For)
        ):
            return False
        if loop not in self.slicers:
            written, own = self.storage.written(loop), set(ir.defined_in(loop))
            aliased = self.compilation.variant.aliased and any(ir.scope_of(buffer) == "global" for buffer in written)

            def is_stable(name: ir.Var) -> bool:
                if (
                    not ir.is_buffer(name)
                    or ir.scope_of(name) == "var"
                    or (ir.scope_of(name) == "local" and name in own)
                ):
                    return True
                return self.storage.of(name) not in written and not (aliased and ir.scope_of(name) == "global")

            self.slicers[loop] = loads.Slicer(loop.body, self.storage, is_stable)
        needed = self.slicers[loop].needed(site.statements(site.loads))
        if isinstance(needed, str):
            self.compilation.remark(
                f"`{site.buffer.name}` is not loaded ahead: {needed}", site.statements(site.loads)[0].span
            )
        return not isinstance(needed, str)

    def visit(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        if type(stmt) is ir.AllocBuffer:
            return self.versions.get(stmt.buffer)
        if not loads.stages_of(stmt):
            return None
        if stmt not in self.sites:
            return ir.loop(
                stmt.loop_var,
                stmt.extent,
                ir.rewrite_knowing(stmt.body, facts.inside(stmt), self.visit),
                stages=loads.stages_of(stmt),
                rolled=True,
            )
        return (
            _Loop(stmt, self, facts).through_registers()
            if self.in_registers
            else _Loop(stmt, self, facts).through_stages()
        )


class _Loop:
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
        self.twins = {
            old: self.compilation.scratch(f"{old.name}_ahead", [1], ir.dtype_of(old), "var")
            for old in sorted(changed, key=lambda old: old.name)
            if ir.scope_of(old) == "var"
        }
        self.setup += [
            ir.seq(ir.allocate(twin), ir.store(twin, [0], ir.load(old, [0]))) for old, twin in self.twins.items()
        ]

    def ahead(self, iteration: ir.Expr, replaced: dict[ir.Stmt, ir.Body], then: ir.Body = None) -> ir.Body:
        """The loads of an iteration, if the loop has that many."""
        sliced = self.compilation.clone(
            self.slicer.project(self.kept, replaced), {**self.twins, self.loop.loop_var: iteration}
        )
        return ir.if_then(self.facts.decide(ir.lt(iteration, self.count)), [sliced, then])

    def report(self, kind: str, stages: int, full: ir.Buffer | None = None) -> None:
        roles = [{"name": "all", "first": self.facts.group[0], "count": self.facts.group[1]}]
        buffers = [loads.describe(site, stages, full, None) for site in self.sites]
        self.compilation.pipelines.append(
            {"lineno": ir.location(self.loop.span)[1], "kind": kind, "roles": roles, "buffers": buffers}
        )

    def through_registers(self) -> ir.Body:
        """Without asynchronous copies the next tile waits in registers, and one shared tile is enough."""
        fetch, deliver = {}, {}
        for stmt, site in self.loads.items():
            target = ir.args(stmt)[1] if ir.op_of(stmt) else ir.whole(site.buffer)
            held = self.compilation.scratch(
                f"{site.buffer.name}_next", ir.extents(target), ir.dtype_of(target), "fragment"
            )
            self.setup.append(ir.allocate(held))
            with ir.at(stmt.span):
                fetch[stmt] = (
                    ops.COPY.stmt(ir.args(stmt)[0], ir.whole(held))
                    if ir.op_of(stmt)
                    else ir.substitute(stmt, {site.buffer: held})
                )
                deliver[stmt] = ops.COPY.stmt(ir.whole(held), target)
        k, stmts = self.loop.loop_var, ir.statements(self.loop.body)
        last = max(
            position for position, stmt in enumerate(stmts) if any(inner in self.loads for inner in ir.walk(stmt))
        )
        body = [ir.rewrite(stmts[: last + 1], deliver.get), self.ahead(ir.add(k, 1), fetch), stmts[last + 1 :]]
        self.report("registers", 1)
        return [self.setup, self.ahead(ir.const(0, ir.dtype_of(k)), fetch), ir.loop(k, self.count, body, rolled=True)]

    def through_stages(self) -> ir.Body:
        owner, compilation, k, stages = self.owner, self.compilation, self.loop.loop_var, loads.stages_of(self.loop)
        bulk = set()
        for stmt, site in self.loads.items():
            transfer = (
                tma.plan(stmt, owner.layouts, site.facts, compilation) if ir.op_of(stmt) else "it gathers its elements"
            )
            if isinstance(transfer, tma.Transfer):
                bulk.add(stmt)
            elif compilation.has("tma"):
                compilation.remark(f"threads load `{site.buffer.name}`, not TMA: {transfer}", stmt.span)
        full, done = None, None
        if bulk:  # Phases go on from one run of the loop to the next, so its iterations are counted across runs.
            full = compilation.scratch(f"{self.sites[0].buffer.name}_full", [stages], "uint64", "barrier")
            done = compilation.scratch(f"{self.sites[0].buffer.name}_count", [1], "uint32", "var")
            owner.barriers += [ir.allocate(full, counts=[1] * stages), ir.allocate(done), ir.store(done, [0], 0)]

        def filling(iteration: ir.Expr) -> ir.Expr:
            number = ir.cast(iteration, "uint32")
            return number if done is None else ir.add(ir.load(done, [0]), number)

        def staged(stage: ir.Var) -> dict[ir.Buffer, tuple[ir.Buffer, ir.Expr]]:
            return {site.buffer: (owner.versions[site.buffer].buffer, stage) for site in self.sites}

        def start(iteration: ir.Expr) -> ir.Body:
            stage, replaced = ir.var("next_stage"), {}
            for stmt in self.loads:
                with ir.at(stmt.span):
                    if stmt in bulk:
                        issue = ops.TMA_COPY.stmt(*ir.args(stmt), ir.region(full, [stage]), automatic=True)
                    elif gather := ir.ParallelLoop.of(stmt):
                        issue = dataclasses.replace(gather, options={**gather.options, "asynchronous": True}).stmt()
                    else:
                        issue = ops.COPY.stmt(*ir.args(stmt), **ir.attrs(stmt), asynchronous=True)
                replaced[stmt] = loads.at_stage(issue, staged(stage))
            arrive = (
                ir.ThreadGroup(self.facts.group[0], 1, ops.MBARRIER_ARRIVE.stmt(ir.region(full, [stage]))).stmt()
                if bulk
                else None
            )
            return [
                ir.bind(stage, ir.cast(ir.floormod(filling(iteration), stages), "int32")),
                self.ahead(iteration, replaced, arrive),
                commit,
            ]

        commit = ops.CP_ASYNC_COMMIT.stmt() if len(bulk) < len(self.loads) else None
        early, stage = ir.var("early", ir.dtype_of(k)), ir.var("stage")
        phase = ir.cast(ir.floormod(ir.floordiv(filling(k), stages), 2), "int32")
        if commit:  # The barrier says that this stage has landed for all, and all have finished with the one before.
            lead, refill = stages - 1, None
            top = [ops.CP_ASYNC_WAIT.stmt(pending=stages - 2), ops.SYNC_THREADS.stmt(), start(ir.add(k, lead))]
        else:  # TMA needs no barrier to land, so a stage is refilled as soon as it is free: a release, for `place_waits`.
            lead, top, names = stages, [], [site.buffer.name for site in self.sites]
            steps = [ops.SYNC_THREADS.stmt(), start(ir.add(k, lead))]
            refill = ir.loop(ir.var("once"), 1, steps, ir.ForKind.UNROLLED, frees=names, depth=stages)
        body = [
            ir.bind(stage, ir.cast(ir.floormod(filling(k), stages), "int32")),
            top,
            ops.MBARRIER_WAIT.stmt(ir.region(full, [stage]), phase) if bulk else None,
            loads.at_stage(ir.rewrite(self.loop.body, lambda stmt: [] if stmt in self.loads else None), staged(stage)),
            refill,
        ]
        reused = (
            any(type(stmt) in (ir.For, ir.While) and not stmt.same_as(self.loop) for stmt in self.sites[0].around)
            or len(owner.sites) > 1
        )
        self.report("tma" if bulk else "cp.async", stages, full)
        return [
            self.setup,
            ops.SYNC_THREADS.stmt() if reused else None,
            ir.loop(early, lead, start(early), ir.ForKind.UNROLLED),
            ir.loop(k, self.count, body, rolled=True),
            None if done is None else ir.store(done, [0], filling(ir.maximum(self.count, 0))),
        ]
