"""Software pipelining of a loop's GEMMs: keeps the tensor cores busy during the work between them, as in attention.

The statements are reordered within their dependences. Where that leaves the tensor cores idle, the loop is also
rotated: a statement and all that depends on it run an iteration late, among the statements of the next.

    for k: early(k); late(k)      becomes      early(0)
                                               for k in 1..n: late(k - 1) and early(k), interleaved
                                               late(n - 1)

Two warp groups fall out of step by themselves; making them alternate with named barriers measured slower.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ... import ir
from ..analysis import budgets
from ..analysis.dependences import LoopResources, Task, TaskKind
from ..analysis.gemm import asynchronous_family, automatic_gemm
from ..analysis.ordering import synchronizes_by_hand
from ..building import allocations
from ..driver import Compilation, kernel_pass
from .list_scheduling import ListScheduler, Schedule, is_long, members, predecessors
from .place_waits import remember

_WORTHWHILE = 0.96  # A change must shorten an iteration to this share.
_WORKING_REGISTERS = 24  # Beside the fragments. With too few, ptxas serializes the GEMMs.
_CARRIED_REGISTERS = 12  # A rotated loop needs more, for the stages and addresses of two iterations.
_LEAST_ITERATIONS = 2
_MOST_STATEMENTS = 150
_DECLINED = "this loop's GEMMs do not overlap with the work of the next iteration"


@kernel_pass
def overlap_products(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Reorders and rotates loops, so that their GEMMs run under the work between them."""
    is_off = compilation.configs.get("tile.disable_overlap") or synchronizes_by_hand(kernel, compilation)
    if is_off or not asynchronous_family(compilation.target) or not ir.calls(kernel.body, ir.ops.GEMM):
        return kernel.body

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        stmts = ir.statements(stmt.body) if type(stmt) is ir.For else []
        if not any(map(automatic_gemm, stmts)) or len(stmts) > _MOST_STATEMENTS:
            return None
        if all(automatic_gemm(each) for each in ir.shared_work(stmts)):
            return None
        if ir.has_jump(stmts):
            compilation.remark(f"{_DECLINED}: the loop has a break, continue or return")
            return None
        inner = ir.descend(stmt, here, lambda child, known: ir.rewrite_knowing(child, known, visit))
        return _LoopScheduler(inner, kernel, here, compilation).run()

    return ir.rewrite_knowing(kernel.body, facts, visit)


class _LoopScheduler:
    def __init__(self, loop: ir.For, kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> None:
        self.loop, self.facts, self.compilation = loop, facts, compilation
        resources = self.resources = LoopResources(loop, kernel, facts.group[1], compilation)
        self.tasks = [resources.task(stmt) for stmt in ir.statements(loop.body)]
        inside = resources.storage.touched(loop)
        fragments = [each for each in allocations.declared(kernel.body, "fragment") if each in inside]
        self.fragments = {resources.of([each]): resources.registers(each) for each in fragments}
        held = sum(map(resources.registers, _live_across(loop, kernel, resources.storage) - inside))
        self.registers = min(budgets.most_registers(kernel, compilation.target), 248) - _WORKING_REGISTERS - held

    def run(self) -> ir.Body:
        scheduler = ListScheduler(self.tasks, self.fragments)
        given, taken = scheduler.as_given()
        if given is None:
            return self.loop
        registers = max(self.registers, taken)
        reordered = scheduler.best(registers)
        best = reordered if reordered and reordered.cycles < _WORTHWHILE * given.cycles else given
        obstacle, rotated = self.obstacle(), list[tuple[Schedule, list[Task]]]()
        for late, body in () if obstacle else self.rotations():
            if schedule := ListScheduler(body, self.fragments).best(self.registers - _CARRIED_REGISTERS):
                rotated.append((schedule, late))
        schedule, late = min(rotated, key=lambda pair: pair[0].cycles, default=(best, []))
        if schedule.cycles < _WORTHWHILE * best.cycles:
            return self.rotated(schedule, late)
        if best is not given:
            self.compilation.remark("this loop's statements are reordered, so that its GEMMs run under the other work")
            return ir.map_blocks(self.loop, lambda _: [task.stmt for task in best.tasks])
        self.explain(best, obstacle)
        return self.loop

    def explain(self, given: Schedule, obstacle: str | None) -> None:
        """Says what keeps a loop from a better order, if threads compute between its GEMMs."""
        stmts = [task.stmt for task in self.tasks if is_long(task)]
        gemms = [at for at, stmt in enumerate(stmts) if ir.calls(stmt, ir.ops.GEMM)]
        has_loops = any(ir.calls(inner, ir.ops.GEMM) for inner in ir.find(stmts, ir.For))
        if has_loops or ir.calls(ir.find(stmts, ir.AttrStmt), ir.ops.GEMM) or len(gemms) == gemms[-1] - gemms[0] + 1:
            return
        if obstacle is None and any(task.stages == 1 for task in self.tasks):
            obstacle = "a tile that has only one stage cannot be read an iteration late"
        if obstacle is None:
            for _, body in self.rotations():
                schedule = ListScheduler(body, self.fragments).best(2**16)
                if schedule and schedule.cycles < _WORTHWHILE**2 * given.cycles:
                    obstacle = "its fragments would not fit the registers; try smaller tiles"
                    break
        if obstacle:
            self.compilation.remark(f"{_DECLINED}: {obstacle}")

    def obstacle(self) -> str | None:
        """Why no statement may run an iteration late."""
        if not any(task.kind is TaskKind.WAIT for task in self.tasks):
            return "that needs a T.Pipelined loop of two or more stages, whose tiles a producer warp loads"
        if self.resources.refills:
            return "an iteration loads the same tile twice"
        if self.resources.is_crowded:
            return "its tiles fit shared memory only by taking turns"
        if not ir.is_arithmetic(self.loop.extent):
            return "the loop's extent reads memory; read it into a plain variable first"
        if self.facts.exact(self.loop.extent).high < _LEAST_ITERATIONS:
            return "the loop has only one iteration"
        nested = (task for task in self.tasks if task.kind is TaskKind.OPAQUE and ir.calls(task.stmt, ir.ops.GEMM))
        if task := next(nested, None):
            return f"the GEMM at line {ir.location(task.stmt.span)[1]} is under a condition or in another loop"
        return None

    def rotations(self) -> Iterator[tuple[list[Task], list[Task]]]:
        """Each choice of the tasks that run late, and the body in which they come first."""
        tasks, after = self.tasks, predecessors(self.tasks)
        products = sum((task.kind is TaskKind.PRODUCT) << at for at, task in enumerate(tasks))
        own = ir.defined_in(self.loop.body)
        values = self.resources.of([self.loop.loop_var, *(name for name in own if not ir.is_buffer(name))])
        shift = len(self.resources.bits)

        def earlier(bits: int) -> int:
            """The variables of the iteration before are resources of their own."""
            return bits & ~values | (bits & values) << shift

        for seed in (at for at, task in enumerate(tasks) if is_long(task)):
            late = 1 << seed
            for at in range(seed, len(tasks)):
                late |= bool(after[at] & late) << at
            for at in (at for at, task in enumerate(tasks) if task.kind is TaskKind.WAIT):
                late |= all(late >> each & 1 for each, bits in enumerate(after) if bits >> at & 1) << at
            chosen = [tasks[at] for at in members(late)]
            # A ring of one stage could not be filled for the next iteration until the late release.
            if products & ~late and all(task.kind is not TaskKind.OPAQUE and task.stages != 1 for task in chosen):
                moved = [
                    dataclasses.replace(task, reads=earlier(task.reads), writes=earlier(task.writes)) for task in chosen
                ]
                yield moved, [*moved, *(task for at, task in enumerate(tasks) if not late >> at & 1)]

    def rotated(self, schedule: Schedule, moved: list[Task]) -> ir.Body:
        loop, compilation, late = self.loop, self.compilation, [task.stmt for task in moved]
        k, count = loop.loop_var, loop.extent
        early = [task.stmt for task in self.tasks if task.stmt not in late]
        used = ir.variables(late) | self.resources.storage.touched(late)
        shared = [stmt for stmt in early if any(ir.is_buffer(name) and name in used for name in ir.defined_in(stmt))]
        if any(not ir.variables(stmt).isdisjoint({k, *_bound(early)}) for stmt in shared):
            return loop
        early = [stmt for stmt in early if stmt not in shared]
        formulas: dict[ir.Var, ir.Expr] = {}
        for stmt in early:
            if type(stmt) is ir.Bind and ir.is_arithmetic(stmt.value):
                formulas[stmt.var] = ir.substitute(stmt.value, formulas)
        written_out = ir.variables([ir.substitute(stmt, formulas) for stmt in late])
        saved, declarations, stores = remember(written_out & _bound(early), compilation)
        # A release may be put off past the stores, so it must not read their variables itself.
        before = {name: ir.var(f"{name.name}_before", ir.dtype_of(name)) for name in saved}
        recalled = [ir.bind(before[name], value) for name, value in saved.items()]
        step = ir.var(f"{k.name}_before", ir.dtype_of(k))

        def of_iteration(stmt: ir.Stmt, number: ir.Expr) -> ir.Stmt:
            return ir.substitute(ir.substitute(stmt, formulas), {**before, k: number})

        ordered = [task.stmt for task in schedule.tasks if task.stmt not in shared]
        steady = [of_iteration(stmt, step) if stmt in late else stmt for stmt in ordered]
        body = [
            shared,
            declarations,
            compilation.clone([early, stores], {k: ir.const(0, ir.dtype_of(k))}),
            ir.loop(step, ir.sub(count, 1), [ir.bind(k, ir.add(step, 1)), recalled, steady, stores], rolled=True),
            compilation.clone([recalled, [of_iteration(stmt, ir.sub(count, 1)) for stmt in late]]),
        ]
        lines = sorted({ir.location(task.stmt.span)[1] or 0 for task in moved if is_long(task)})
        compilation.remark(
            f"the work of line{'s' * (len(lines) > 1)} {', '.join(map(str, lines))} is issued in the next iteration, "
            "so that the GEMMs run under the work between them"
        )
        return ir.if_then(self.facts.decide(ir.lt(0, count)), body)


def _bound(stmts: list[ir.Stmt]) -> set[ir.Var]:
    return {stmt.var for stmt in stmts if type(stmt) is ir.Bind}


def _live_across(loop: ir.For, kernel: ir.Kernel, storage: ir.Storage) -> set[ir.Buffer]:
    """The fragments that are used both before a loop and after it."""
    stmts = [stmt for stmt in ir.walk(kernel.body) if type(stmt) is ir.For or not ir.blocks_of(stmt)]
    at = next(at for at, stmt in enumerate(stmts) if type(stmt) is ir.For and stmt.loop_var.same_as(loop.loop_var))
    before, after = ([stmt for stmt in part if not ir.blocks_of(stmt)] for part in (stmts[:at], stmts[at:]))
    return {each for each in storage.touched(before) & storage.read(after) if ir.scope_of(each) == "fragment"}
