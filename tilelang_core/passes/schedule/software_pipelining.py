"""Software pipelining, in which the threads that compute also load: iteration k starts the loads of a later one.

    for k: load(k); use(k)      becomes      start load(0), load(1);  for k: wait(k); start load(k + 2); use(k)

Each load takes the best way that applies: a bulk copy, the threads' own asynchronous copies, or, on a device with
neither, a wait in registers. What none of them suits stays in its place. In a loop of one stage, each tile is refilled
as soon as its last reader has finished.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ... import ir
from ...hardware.copies import BulkCopies, ThreadCopies
from ...ir import Effect, ops
from ...layout.algebra import Layout
from ..analysis import loads, tile_loads
from ..building import allocations
from ..building.coalescing import coalesced
from ..driver import Compilation, kernel_pass

#: For what a load may then read.
_WAITS = Effect.WAITS_FOR_GROUP | Effect.WAITS_FOR_BLOCKS | Effect.CLUSTER_BARRIER | Effect.ORDERS_LAUNCHES
_COUNTS_COPIES = Effect.COMMITS_COPIES | Effect.AWAITS_COPIES  # The pipeline's groups would upset the count.


@kernel_pass
def pipeline_loops(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """Starts the loads of each remaining pipelined loop early, by asynchronous copies or through registers."""
    body = ir.seq(kernel.body)
    if not (pipelined := loads.pipelined(body)):
        return body
    streams, declined = ({}, []) if kernel.options.consumers else loads.find_streams(kernel, body, facts)
    if not compilation.variant.aliased and (merged := _with_inner_loops(streams, body)):
        body = ir.rewrite(body, merged.get)
        streams, declined = loads.find_streams(kernel, body, facts)
        pipelined = loads.pipelined(body)
    pipeliner = _Pipeliner(body, compilation)
    for fillings in streams.values():
        declined += pipeliner.take(fillings)
        loads.warn_of_narrow(fillings, compilation)
    loads.remark_declined([(each, why) for each, why in declined if not _why_serial(each.loop)], compilation)
    body = ir.rewrite_knowing(body, facts, pipeliner.visit)
    for loop in pipelined:
        line = ir.location(loop.span)[1]
        if not any(entry["lineno"] == line for entry in compilation.pipelines):
            compilation.pipelines.append(loads.describe_loop(loop, "serial", [], []))
            if loads.stages_of(loop) > 1:
                why = _why_serial(loop) if any(loop.same_as(each.loop) for each, _ in declined) else None
                cost = ", so each iteration waits for memory" * bool(why or _tiles_from_tensors(loop))
                compilation.warn(f"this loop runs serially{cost}: {why or _why_no_loads(loop, declined)}", loop.span)
    return [pipeliner.barriers, body]


def loaded_ahead(kernel: ir.Kernel, body: ir.Stmt, facts: ir.Facts, compilation: Compilation) -> list[loads.Filling]:
    """What the pipelines of this body would load ahead. Nothing, if any load would be late or narrow."""
    streams, declined = loads.find_streams(kernel, body, facts)
    pipeliner = _Pipeliner(body, compilation)
    declined += [each for fillings in streams.values() for each in pipeliner.take(fillings)]
    taken = [each for fillings in pipeliner.loops.values() for each in fillings]
    return [] if any(each.loop is not None for each, _ in declined) or loads.narrow_copies(taken) else taken


def _with_inner_loops(streams: loads.Streams, body: ir.Stmt) -> dict[ir.Stmt, ir.Stmt]:
    """Each pipelined loop whose tiles are all loaded and used in one inner loop, and the two as one."""
    by_loop: dict[ir.Stmt, list[loads.Filling]] = defaultdict(list)
    for filling in (each for fillings in streams.values() for each in fillings if loads.stages_of(each.loop) > 1):
        by_loop[filling.loop].append(filling)
    merged = {}
    for loop, fillings in by_loop.items():
        inner, *others = {next(iter(each.around[each.around.index(loop) + 1 :]), None) for each in fillings}
        if not others and type(inner) is ir.For and not _why_serial(loop):
            merged[loop] = coalesced(loop, inner, fillings[0].facts, ir.Storage(body))
    return {loop: both for loop, both in merged.items() if both is not None}


def _tiles_from_tensors(loop: ir.For) -> list[ir.Buffer]:
    """The shared tiles that a loop fills straight from global memory, in any way."""
    moves = (ir.accesses(stmt) for stmt in ir.walk(loop.body) if not ir.blocks_of(stmt))
    moves = (found for found in moves if any(each.scope == "global" and each.reads for each in found))
    return [each.buffer for found in moves for each in found if each.scope == "shared" and each.writes]


def _why_no_loads(loop: ir.For, declined: list[loads.Declined]) -> str:
    """Why a loop that could load ahead has nothing to load, and what to write instead."""
    if call := loads.first_call(loop, Effect.STARTS_BULK_COPY | Effect.STARTS_COPY):
        return f"it starts its own copies, with {call}; give their tiles and barriers a stage axis, or use T.copy"
    explained = {each.buffer for each, _ in declined}
    for tile in (each for each in _tiles_from_tensors(loop) if each not in explained):
        return (
            f"which elements of `{tile.name}` it loads may vary, or other work is mixed in; "
            "load all of it in every iteration, with zeros where there is nothing to load"
        )
    advice = "" if explained else "; copy its inputs to shared tiles first"
    return f"it has no load of a shared tile that can run ahead{advice}"


def _why_serial(loop: ir.For | None) -> str | None:
    """Only an innermost pipeline runs ahead, with a known number of iterations and no waits of its own."""
    if loop is None:
        return "it is in no loop of several stages"
    if any(loads.stages_of(inner) >= min(loads.stages_of(loop), 2) for inner in loads.pipelined(loop.body)):
        return "it holds another pipelined loop, and only the innermost loads ahead"
    if call := loads.first_call(loop, _WAITS | _COUNTS_COPIES):
        return f"no load may move ahead of {call}"
    if ir.has_jump(loop.body):
        return "its iterations are not known ahead; work out its bound first, in place of a break, continue or return"
    return None if ir.is_pure(loop.extent) else "its bound has an effect; compute it before the loop"


class _Pipeliner:
    """Decides which streams of a kernel are loaded ahead, and rewrites their loops and allocations."""

    def __init__(self, body: ir.Stmt, compilation: Compilation) -> None:
        self.compilation, self.storage = compilation, ir.Storage(body)
        self.layouts: dict[ir.Buffer, Layout] = allocations.layouts(body, "shared")
        self.copies = ThreadCopies.of(compilation.target)
        self.loops: dict[ir.Stmt, list[loads.Filling]] = defaultdict(list)
        self.slicers: dict[ir.Stmt, loads.Slicer] = {}
        self.versions: dict[ir.Buffer, ir.Stmt] = {}
        self.barriers: list[ir.Stmt] = []

    def take(self, fillings: list[loads.Filling]) -> list[loads.Declined]:
        """Has a stream loaded ahead in all its loops, or says why it is in none."""
        for filling in fillings:
            if why := self.why_late(filling, fillings):
                elsewhere = f"it is also loaded at line {ir.location(filling.copies[0].span)[1]}, where {why}"
                return [(each, why if each.loop is filling.loop else elsewhere) for each in fillings]
        for filling in fillings:
            self.loops[filling.loop].append(filling)
        if self.copies and loads.stages_of(fillings[0].loop) > 1:
            buffer, stages = fillings[0].buffer, max(loads.stages_of(filling.loop) for filling in fillings)
            self.versions[buffer] = loads.versioned(buffer, self.layouts[buffer], stages)
        return []

    def why_late(self, filling: loads.Filling, fillings: list[loads.Filling]) -> str | None:
        """Why these loads cannot run iterations ahead of their readers."""
        loop = filling.loop
        if (why := _why_serial(loop)) or loop is None:
            return why
        if min(loads.stages_of(each.loop) for each in fillings) == 1 and not self.can_refill(loop, filling, fillings):
            return "it is in no loop of several stages"
        if sum(loop.same_as(each.loop) for each in fillings) > 1:
            return "it is loaded twice in one iteration; give each load a tile of its own"
        if any(type(stmt) is not ir.IfThenElse for stmt in filling.around[filling.around.index(loop) + 1 :]):
            return "its load is inside another loop or a group of threads; move it directly into the pipelined loop"
        if loop not in self.slicers:
            self.slicers[loop] = self.slicer(loop)
        needed = self.slicers[loop].needed(filling.copies)
        return needed if isinstance(needed, str) else None

    def can_refill(self, loop: ir.For, filling: loads.Filling, fillings: list[loads.Filling]) -> bool:
        """Whether a tile with one stage can be loaded for the next iteration while this one goes on."""
        if not self.copies or any(loads.stages_of(stmt) > 1 for each in fillings for stmt in each.around):
            return False
        if not filling.around[-1].same_as(loop) or filling.buffer in ir.defined_in(loop) or ir.as_int(loop.extent) == 1:
            return False
        return all(map(tile_loads.only_moves, filling.copies))

    def slicer(self, loop: ir.For) -> loads.Slicer:
        written, own = self.storage.written(loop), set(ir.defined_in(loop))
        may_change = loads.overwritten_by(written, self.compilation)

        def is_stable(name: ir.Var) -> bool:
            if not ir.is_buffer(name):
                return True
            scope = ir.scope_of(name)
            if scope == "var" or (scope == "local" and name in own):  # The loads get copies of their own.
                return True
            return not may_change(self.storage.of(name))

        return loads.Slicer(loop.body, self.storage, is_stable)

    def visit(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        if type(stmt) is ir.AllocBuffer:
            return self.versions.get(stmt.buffer)
        if not loads.stages_of(stmt):
            return None
        if stmt not in self.loops:
            body = ir.rewrite_knowing(stmt.body, facts.inside(stmt), self.visit)
            return ir.loop(stmt.loop_var, stmt.extent, body, stages=loads.stages_of(stmt), rolled=True)
        if not self.copies:
            return _RegisterLoop(stmt, self, facts).lower()
        if loads.stages_of(stmt) == 1:
            return _refilled(stmt, self, facts, self.copies)
        return _StagedLoop(stmt, self, facts, self.copies).lower()


class _PipelinedLoop:
    """What every kind of pipeline needs: the slice of a loop that loads, and a way to run it for another iteration."""

    def __init__(self, loop: ir.For, owner: _Pipeliner, facts: ir.Facts, only: Sequence[loads.Filling] = ()) -> None:
        self.loop, self.owner, self.facts, self.compilation = loop, owner, facts, owner.compilation
        self.fillings, self.slicer = only or owner.loops[loop], owner.slicers[loop]
        self.loads = {stmt: filling for filling in self.fillings for stmt in filling.copies}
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
        buffers = [loads.describe(filling, stages, full, None) for filling in self.fillings]
        self.compilation.pipelines.append(loads.describe_loop(self.loop, kind, roles, buffers))


def _refilled(loop: ir.For, owner: _Pipeliner, facts: ir.Facts, copies: ThreadCopies) -> ir.Body:
    """A loop of one stage. Tiles with the same last reader make a group of copies, and barriers are placed later."""
    fillings, stmts, k = owner.loops[loop], ir.statements(loop.body), loop.loop_var
    ends = sorted({filling.readers[-1] for filling in fillings})
    groups = [
        _PipelinedLoop(loop, owner, facts, [each for each in fillings if each.readers[-1] == end]) for end in ends
    ]

    def start(group: _PipelinedLoop, iteration: ir.Expr) -> ir.Body:
        return [
            group.ahead(iteration, {load: tile_loads.by_threads(load) for load in group.loads}),
            copies.commit.stmt(),
        ]

    body: list[ir.Body] = []
    for position, stmt in enumerate(stmts):
        starts = [at for at, group in enumerate(groups) if min(each.readers[0] for each in group.fillings) == position]
        with ir.at(stmt.span):
            if starts:  # The later groups of the last iteration, and the earlier ones of this, may stay in flight.
                body.append(copies.wait(len(groups) - 1 - starts[-1] + sum(end < position for end in ends)))
            body.append(None if any(stmt in group.loads for group in groups) else stmt)
            body += [start(group, ir.add(k, 1)) for group, end in zip(groups, ends, strict=True) if end == position]
    _PipelinedLoop(loop, owner, facts).report(copies.name.lower(), 1)
    first = [[group.setup, start(group, ir.const(0, ir.dtype_of(k)))] for group in groups]
    return [first, ir.loop(k, groups[0].count, body, rolled=True)]


class _RegisterLoop(_PipelinedLoop):
    """Without asynchronous copies the next tile waits in registers, and one shared tile is enough."""

    def lower(self) -> ir.Body:
        fetch, deliver = {}, {}
        for stmt, filling in self.loads.items():
            fetch[stmt], deliver[stmt] = self.halves(stmt, filling.buffer)
        k, stmts = self.loop.loop_var, ir.statements(self.loop.body)
        end = max(count for count, stmt in enumerate(stmts, 1) if not self.loads.keys().isdisjoint(ir.walk(stmt)))
        body = [ir.rewrite(stmts[:end], deliver.get), self.ahead(ir.add(k, 1), fetch), stmts[end:]]
        self.report("registers", 1)
        if (stages := loads.stages_of(self.loop)) > 2:
            self.compilation.remark(
                f"{self.compilation.target} has no asynchronous copies, so in place of {stages} stages "
                "only the next tile is loaded ahead, into registers"
            )
        return [self.setup, self.ahead(ir.const(0, ir.dtype_of(k)), fetch), ir.loop(k, self.count, body, rolled=True)]

    def halves(self, load: ir.Stmt, tile: ir.Buffer) -> tuple[ir.Stmt, ir.Stmt]:
        """A load as its way into a new fragment, and the copy from there to the tile."""
        target = tile_loads.loaded_region(load)
        held = self.compilation.scratch(f"{tile.name}_next", ir.extents(target), ir.dtype_of(target), "fragment")
        self.setup.append(ir.allocate(held))
        with ir.at(load.span):
            if ir.op_of(load) is ops.COPY:
                fetch = ops.COPY.stmt(ir.args(load)[0], ir.whole(held))
            else:
                fetch = tile_loads.as_gather(load, ir.whole(held)).stmt()
            return fetch, ops.COPY.stmt(ir.whole(held), target)


class _StagedLoop(_PipelinedLoop):
    """Each stream has a ring of stages, which bulk copies fill where they can and the threads' own copies elsewhere."""

    def __init__(self, loop: ir.For, owner: _Pipeliner, facts: ir.Facts, copies: ThreadCopies) -> None:
        super().__init__(loop, owner, facts)
        self.stages, self.copies, self.engine = loads.stages_of(loop), copies, BulkCopies.of(self.compilation.target)
        self.bulk = {stmt for stmt, filling in self.loads.items() if self.goes_in_bulk(stmt, filling)}
        self.by_threads = len(self.bulk) < len(self.loads)
        self.full = self.done = None
        if self.bulk:  # Phases go on from one run of the loop to the next, so its iterations are counted across runs.
            name = self.fillings[0].buffer.name
            full = self.full = self.compilation.scratch(f"{name}_full", [self.stages], "uint64", "barrier")
            done = self.done = self.compilation.scratch(f"{name}_count", [1], "uint32", "var")
            owner.barriers += [ir.allocate(full, counts=[1] * self.stages), ir.allocate(done), ir.store(done, [0], 0)]

    def goes_in_bulk(self, load: ir.Stmt, filling: loads.Filling) -> bool:
        if not self.engine:
            return False
        if why := self.engine.refusal(load, self.owner.layouts, filling.facts, self.compilation):
            self.compilation.remark(f"threads load `{filling.buffer.name}`, not {self.engine.name}: {why}", load.span)
        return not why

    def lower(self) -> ir.Body:
        k, stages = self.loop.loop_var, self.stages
        early, stage = ir.var("early", ir.dtype_of(k)), ir.var("stage")
        phase = ir.cast(ir.floormod(ir.floordiv(self.number(k), stages), 2), "int32")
        lead = stages - 1 if self.by_threads else stages
        refill = [ops.SYNC_THREADS.stmt(), self.start(ir.add(k, lead))]
        if self.by_threads and not ir.calls(self.loop, ops.GEMM):
            # Bound by memory, so a second barrier is a fair price for one more stage in flight.
            top, bottom = [refill, self.copies.wait(stages - 1), ops.SYNC_THREADS.stmt()], None
        elif self.by_threads:  # The barrier says that this stage has landed for all, and that the one before is free.
            top, bottom = [self.copies.wait(stages - 2), refill], None
        else:  # A bulk copy lands without a barrier, so a stage is refilled once free: a release, for `place_waits`.
            names = [filling.buffer.name for filling in self.fillings]
            top, bottom = None, ir.loop(ir.var("once"), 1, refill, ir.ForKind.UNROLLED, frees=names, depth=stages)
        body = [
            ir.bind(stage, self.stage_of(k)),
            top,
            ops.MBARRIER_WAIT.stmt(ir.region(self.full, [stage]), phase) if self.bulk else None,
            self.at_stage(ir.rewrite(self.loop.body, lambda stmt: [] if stmt in self.loads else None), stage),
            bottom,
        ]
        repeated = any(
            type(stmt) in (ir.For, ir.While) and not stmt.same_as(self.loop) for stmt in self.fillings[0].around
        )
        self.report((self.engine if self.engine and self.bulk else self.copies).name.lower(), stages, self.full)
        return [
            self.setup,
            ops.SYNC_THREADS.stmt() if repeated or len(self.owner.loops) > 1 else None,  # Stages may still be in use.
            ir.loop(early, lead, self.start(early), ir.ForKind.UNROLLED),
            ir.loop(k, self.count, body, rolled=True),
            ir.store(self.done, [0], self.number(ir.maximum(self.count, 0))) if self.bulk else None,
        ]

    def number(self, iteration: ir.Expr) -> ir.Expr:
        """How many fillings of the ring come before this iteration's."""
        within = ir.cast(iteration, "uint32")
        return ir.add(ir.load(self.done, [0]), within) if self.bulk else within

    def stage_of(self, iteration: ir.Expr) -> ir.Expr:
        return ir.cast(ir.floormod(self.number(iteration), self.stages), "int32")

    def at_stage(self, stmt: ir.Stmt, stage: ir.Var) -> ir.Stmt:
        rings = {each.buffer: (self.owner.versions[each.buffer].buffer, stage) for each in self.fillings}
        return loads.at_stage(stmt, rings)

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
            self.copies.commit.stmt() if self.by_threads else None,
        ]

    def asynchronous(self, load: ir.Stmt, stage: ir.Var) -> ir.Stmt:
        if self.engine and load in self.bulk:
            return self.engine.start(load, ir.region(self.full, [stage]), self.loads[load].facts)
        return tile_loads.by_threads(load)
