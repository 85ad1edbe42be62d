"""Wait placement for asynchronous GEMMs: each wait goes just before the first statement that needs the GEMM done.

    gemm(A, B, C); other work; read C    becomes    start gemm(A, B, C); other work; wait; read C

The release of a pipeline stage waits with the GEMM that reads the stage. In a loop where nothing else needs them,
the GEMMs stay in flight into the next iteration, and their stages are released there.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from ... import ir
from ...ir import Effect, ops
from ..analysis.gemm import asynchronous_family, automatic_gemm, released_by
from ..analysis.ordering import synchronizations
from ..driver import Compilation, kernel_pass

#: A GEMM may stay in flight across an operation that orders threads, if that has no effects but these.
_HARMLESS = Effect.WAITS_FOR_GROUP | Effect.COMMITS_COPIES | Effect.AWAITS_COPIES | Effect.FENCES | Effect.WARP_BARRIER
_HARMLESS |= Effect.AWAITS_BULK_COPIES


@dataclass
class _InFlight:
    """A GEMM that has started, and the releases that must wait for it."""

    result: ir.Buffer
    operands: set[ir.Buffer]
    releases: list[ir.Stmt] = field(default_factory=list)

    @property
    def buffers(self) -> list[ir.Buffer]:
        return [self.result, *sorted(self.operands, key=lambda buffer: buffer.name)]


def _starves(releases: list[ir.Stmt], spare: int) -> bool:
    """Whether holding these releases back would leave some ring fewer than `spare` stages."""
    held = Counter((tuple(each.frees), each.depth) for each in map(released_by, releases))
    return any(count + spare > stages for (_, stages), count in held.items())


def _computes_tile(stmt: ir.Stmt) -> bool:
    tiles = (access.buffer for access in ir.accesses(stmt) if access.scope == "fragment")
    return ir.is_collective(stmt) and any(len(ir.shape_of(tile)) > 1 for tile in tiles)


@kernel_pass
def place_waits(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """Lets each asynchronous GEMM run until its result or its operands are needed."""
    family = asynchronous_family(compilation.target)
    if family is None:
        return kernel.body
    body = _name_own_operands(_name_waited(kernel.body, family.wait))
    if not ir.calls(body, ops.GEMM):
        return body
    return _Scheduler(ir.Storage(body), family.wait, compilation).finished(body, facts)


def _name_own_operands(body: ir.Stmt) -> ir.Stmt:
    """Tell the program's waits and fences what its own instructions use, as far as that is in reach of each."""
    instructions = (call for call in ir.calls_that_may(body, Effect.STARTS_GEMM) if ir.op_of(call) is not ops.GEMM)
    started = [call for call in instructions if ir.does(call, Effect.STARTS_GEMM)]
    if not started:
        return body
    storage = ir.Storage(body)
    regions = [each for call in started for each in call.args if type(each) is ir.Region]
    used = {storage.of(region.source) for region in regions}

    def block(stmts: ir.Stmt, outer: list[ir.Buffer]) -> ir.Stmt:
        visible = list(outer)

        def visit(stmt: ir.Stmt) -> ir.Body:
            op, waits = ir.op_of(stmt), ir.does(stmt, Effect.AWAITS_GEMMS)
            if type(stmt) is ir.AllocBuffer and stmt.buffer in used:
                visible.append(stmt.buffer)
            if op and (waits or (ir.does(stmt, Effect.FENCES_GEMMS) and not ir.args(stmt))):
                named = [ir.whole(buffer) for buffer in visible if waits or ir.scope_of(buffer) == "local"]
                return op.stmt(*ir.args(stmt), *named, **ir.attrs(stmt).given)
            return ir.map_blocks(stmt, lambda child: block(child, visible))

        return ir.rewrite(stmts, visit)

    return block(body, [])


def _name_waited(body: ir.Stmt, wait: ir.Op) -> ir.Stmt:
    """Tell each of the program's own waits which GEMMs it may finish: all but the latest `pending`."""
    started = [call for call in ir.calls(body, ops.GEMM) if ir.attrs(call).asynchronous]
    if not started:
        return body
    visible = _visible_throughout(body)
    used = dict.fromkeys(access.buffer for access in ir.accesses(started) if access.buffer in visible)
    recent: list[ir.Stmt] = []

    def visit(stmt: ir.Stmt) -> ir.Body:
        if ir.ThreadGroup.of(stmt) and ir.calls(stmt, ops.GEMM):
            return ir.map_blocks(stmt, lambda block: _name_waited(block, wait))
        if ir.op_of(stmt) is ops.GEMM:
            recent.append(stmt)
        if ir.op_of(stmt) is not wait:
            return None
        pending = ir.attrs(stmt).pending
        latest = ir.accesses(recent[-pending:] if pending else [])
        running = {access.buffer for access in latest if access.scope == "fragment"}
        done = [buffer for buffer in used if buffer not in running]
        return wait.stmt(*map(ir.whole, done), pending=pending)

    return ir.rewrite(body, visit)


def _visible_throughout(body: ir.Stmt) -> set[ir.Var]:
    """The names from outside a block, and what it declares at its top level, except a copy made for one GEMM."""
    declared = [stmt for stmt in ir.statements(body) if type(stmt) is ir.AllocBuffer]
    outer = ir.variables(body) - set(ir.defined_in(body))
    return outer | {stmt.buffer for stmt in declared if not ir.attrs(stmt).operand_copy}


class _Scheduler:
    def __init__(self, storage: ir.Storage, wait_op: ir.Op, compilation: Compilation) -> None:
        self.storage, self.wait_op, self.compilation = storage, wait_op, compilation
        self.has_worked = False  #: The threads have computed a tile under a GEMM, and have not waited since.

    def finished(self, body: ir.Body, facts: ir.Facts) -> ir.Body:
        """A block that leaves nothing in flight."""
        flying: list[_InFlight] = []
        stmts = self.block(body, facts, flying)
        return [stmts, self.wait(flying, len(flying))]

    def block(self, body: ir.Body, facts: ir.Facts, flying: list[_InFlight]) -> ir.Stmt:
        return ir.rewrite_knowing(body, facts, lambda stmt, here: self.statement(stmt, here, flying))

    def statement(self, stmt: ir.Stmt, facts: ir.Facts, flying: list[_InFlight]) -> ir.Body:
        if (release := released_by(stmt)) is not None:
            readers = [group for group in flying if any(buffer.name in release.frees for buffer in group.operands)]
            if not readers:
                return stmt
            readers[-1].releases.append(stmt)
            return []
        if gemm := automatic_gemm(stmt):
            wait = self.wait(flying, self.needed(stmt, flying, gemm.c.buffer))
            flying.append(_InFlight(gemm.c.buffer, {each.buffer for each in gemm.operands}))
            return [wait, gemm.stmt(asynchronous=True)]
        if not any(map(automatic_gemm, ir.walk(stmt))):
            wait = self.wait(flying, self.needed(stmt, flying))
            is_branch = ir.does(stmt, Effect.WAITS_FOR_GROUP) or ir.ThreadGroup.of(stmt)
            self.has_worked = bool(flying) and not is_branch and (self.has_worked or _computes_tile(stmt))
            return [wait, stmt]
        wait = self.wait(flying, len(flying))
        if type(stmt) is ir.For and (carried := self.carried(stmt, facts)) is not None:
            return [wait, carried]
        return [wait, ir.descend(stmt, facts, self.finished)]

    def needed(self, stmt: ir.Stmt, flying: list[_InFlight], accumulator: ir.Buffer | None = None) -> int:
        """How many of the oldest GEMMs must finish before a statement."""
        if not flying:
            return 0
        if ir.has_jump(stmt) or any(ir.may(call, ~_HARMLESS) for call in synchronizations(stmt)):
            return len(flying)
        touched, written = self.storage.touched(stmt) - {accumulator}, self.storage.written(stmt)
        blocking = [
            count for count, group in enumerate(flying, 1) if group.result in touched or group.operands & written
        ]
        count = max(blocking, default=0)
        if ir.calls_that_may(stmt, Effect.WAITS_FOR_GROUP):  # The load that it waits for may need a stage held back.
            while _starves([release for group in flying[count:] for release in group.releases], spare=1):
                count += 1
        return count

    def wait(self, flying: list[_InFlight], count: int) -> ir.Body:
        """Finish the oldest `count` GEMMs, taking them off `flying`, and release their stages."""
        if not count:
            return []
        done, flying[:] = flying[:count], flying[count:]
        busy = {buffer for group in flying for buffer in group.buffers if ir.scope_of(buffer) == "fragment"}
        used = dict.fromkeys(buffer for group in done for buffer in group.buffers if buffer not in busy)
        wait = self.wait_op.stmt(*map(ir.whole, used), pending=len(flying), after_work=self.has_worked)
        self.has_worked = False
        return [wait, [group.releases for group in done]]

    def carried(self, loop: ir.For, facts: ir.Facts) -> ir.Body:
        """The loop with its GEMMs left in flight into the next iteration, or None if something needs them."""
        flying: list[_InFlight] = []
        body = self.block(loop.body, facts.inside(loop), flying)
        releases, self.has_worked = [stmt for group in flying for stmt in group.releases], False
        if ir.calls(ir.statements(body), self.wait_op) or not releases or _starves(releases * 2, spare=0):
            return None
        inner = set(ir.defined_in(loop.body))
        for stmt in ir.statements(loop.body):
            gemm = automatic_gemm(stmt)
            accumulator = gemm.c.buffer if gemm else None
            if released_by(stmt) is None and self.needed(stmt, flying, accumulator):
                return None
        if any(buffer in inner for group in flying for buffer in group.buffers):
            return None
        used = ir.variables(releases) - set(ir.defined_in(releases))
        saved, declarations, stores = remember(used & inner, self.compilation)

        def releases_before(iteration: ir.Expr) -> ir.Stmt:
            return ir.substitute(ir.seq(releases), {**saved, loop.loop_var: ir.sub(iteration, 1)})

        count, counted = loop.extent, None
        if not ir.is_pure(count) or self.storage.read(count) & self.storage.written(loop):  # It is used again after it.
            count = ir.var("iterations", ir.dtype_of(count))
            counted = ir.bind(count, loop.extent)
        late, last = releases_before(loop.loop_var), releases_before(count)
        step = [body, self.wait_op.stmt(pending=len(flying)), ir.if_then(ir.lt(0, loop.loop_var), late), stores]
        for group in flying:
            group.releases = []
        ran = facts.decide(ir.lt(0, count))
        return [
            declarations,
            counted,
            ir.loop(loop.loop_var, count, step, loop.kind, **ir.attrs(loop).given),
            self.wait(flying, len(flying)),
            ir.if_then(ran, last),
        ]


def remember(names: set[ir.Var], compilation: Compilation) -> tuple[dict[ir.Var, ir.Expr], ir.Body, ir.Body]:
    """Variables that carry values into the next iteration: their loads by name, their declarations, and the stores."""
    cells = {
        name: compilation.scratch(f"last_{name.name}", [1], ir.dtype_of(name), "var")
        for name in sorted(names, key=lambda name: name.name)
    }
    declarations = [[ir.allocate(cell), ir.store(cell, [0], 0)] for cell in cells.values()]
    values = {name: ir.load(cell, [0]) for name, cell in cells.items()}
    return values, declarations, [ir.store(cell, [0], name) for name, cell in cells.items()]
