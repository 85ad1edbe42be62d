"""Turns statements into closures over lanes or, where threads can wait or leave, into steps for paths."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ... import ir
from ...errors import Deadlock, TileError
from ...ir import dtypes, ops
from ..sites import SourceSite
from . import declarations, paths
from .compiler import HANDLERS, Compiler, handles
from .endless import endless_test
from .lanes import Action, Lanes, single, uniform
from .operands import LaneOperand
from .paths import Code, ExecutionPath, Patience, Wait
from .scheduler import LaunchScheduler
from .survey import KernelSurvey, accessed, polls

#: An action never stops short, so its lanes stay together. Code is a list of steps.
Compiled = Action | Code
_ITERATIONS_AT_ONCE = 1 << 16
_WARP_OPERATIONS = (ops.SHUFFLE, ops.VOTE, ops.MATCH, ops.ACTIVE_MASK, ops.WARP_REDUCE)


def _break(path: ExecutionPath) -> None:
    raise AssertionError("the enclosing loop replaces this step with a jump")


def _continue(path: ExecutionPath) -> None:
    raise AssertionError("the enclosing loop replaces this step with a jump")


def _nothing(lanes: Lanes) -> None:
    pass


def as_code(compiled: Compiled) -> Code:
    if isinstance(compiled, list):
        return compiled
    return [] if compiled is _nothing else [lambda path: compiled(path.lanes)]


def as_action(compiled: Compiled, site: SourceSite) -> Action:
    """Run steps to their end on the spot, as the host and the iterations of a parallel loop do."""
    if not isinstance(compiled, list):
        return compiled
    code: Code = [*compiled, ExecutionPath.finish]

    def run(lanes: Lanes) -> None:
        peers: list[ExecutionPath] = []
        ExecutionPath(lanes.with_all_values(), 0, peers)
        paths.run_ready(code, peers)
        while peers:
            polling = [each for each in peers if each.wait is not None and each.wait.polled is not None]
            if not polling:
                raise site.error(TileError, "the simulator cannot wait for a barrier inside a parallel loop")
            for path in polling:
                path.wait = None
            paths.run_ready(code, peers)

    return run


def block(compiler: Compiler, body: Any) -> Compiled:
    parts: list[Compiled] = []
    pending = ir.statements(body)
    for position, stmt in enumerate(pending):
        outer = compiler.location, compiler.prelude
        compiler.location = ir.location(stmt.span) if stmt.span is not None else compiler.location
        compiler.prelude = []
        rest = ir.op_of(stmt) is ops.FROM_ADDRESS
        compiled = _at_address(compiler, stmt, pending[position + 1 :]) if rest else _statement(compiler, stmt)
        parts += [compiler.prelude, compiled] if compiler.prelude else [compiled]
        if compiler.run.watcher is not None:
            parts.append(compiler.run.watcher.after(compiler, stmt) or _nothing)
        compiler.location, compiler.prelude = outer
        if rest:
            break
    parts = [part for part in parts if part is not _nothing]
    if any(isinstance(part, list) for part in parts):
        return [step for part in parts for step in as_code(part)]
    if len(parts) <= 1:
        return parts[0] if parts else _nothing

    def run(lanes: Lanes) -> None:
        for part in parts:
            part(lanes)  # type: ignore[operator]

    return run


def _statement(compiler: Compiler, stmt: Any) -> Compiled:
    kind = type(stmt)
    if kind is ir.Store:
        return _store(compiler, stmt)
    if kind is ir.Bind:
        return compiler.bind(stmt.var, stmt.value)
    if kind is ir.Evaluate:
        return _evaluate(compiler, stmt.value)
    if kind is ir.AllocBuffer:
        return declarations.allocate(compiler, stmt) or _nothing
    if kind is ir.IfThenElse:
        return _branch(compiler, stmt)
    if kind is ir.For:
        loop = ir.ParallelLoop.of(stmt)
        return _parallel(compiler, loop) if loop else _for(compiler, stmt)
    if kind is ir.While:
        return _while(compiler, stmt)
    if kind in (ir.Break, ir.Continue):
        return [_break if kind is ir.Break else _continue]
    if group := ir.ThreadGroup.of(stmt):
        return _group(compiler, group)
    if kernel := ir.Kernel.of(stmt):
        return _kernel(compiler, kernel)
    return block(compiler, ir.blocks_of(stmt))


def _store(compiler: Compiler, stmt: ir.Store) -> Action:
    value = compiler.expression(stmt.value)
    place = LaneOperand(compiler, ir.load(stmt.buffer, list(stmt.indices)), "write")
    asynchronous = compiler.asynchronous and place.scope == "shared"

    def store(lanes: Lanes) -> None:
        values = value(lanes)
        place.write(lanes, values, lanes.take_taint(), lanes.copier() if asynchronous else None)

    return store


def _evaluate(compiler: Compiler, node: Any) -> Compiled:
    op = ir.op_of(node)
    compiled = HANDLERS[op](compiler, node) if op in HANDLERS else compiler.expression(node)
    if compiled is None or isinstance(compiled, list) or (ir.dtype_of(node) == "void" and op is not ops.ATOMIC):
        return _nothing if compiled is None else compiled

    def discard(lanes: Lanes) -> None:
        compiled(lanes)
        lanes.taint = None

    return discard


def _at_address(compiler: Compiler, stmt: ir.Evaluate, rest: list[ir.Stmt]) -> Compiled:
    """A buffer at an address, and the statements that see it. They run once for each address that the lanes have."""
    address, declare = declarations.from_address(compiler, stmt.value)
    body, site = block(compiler, rest), compiler.site("declaration")

    def agree(lanes: Lanes) -> None:
        value = uniform(address(lanes))
        if value.ndim:
            raise site.error(TileError, "the simulator needs one address for all the threads that go on to a barrier")
        declare(lanes, int(value))

    if isinstance(body, list):
        return [*as_code(agree), *body]

    def run(lanes: Lanes) -> None:
        for value, some in lanes.split(address(lanes)):
            declare(some, int(value))
            body(some)

    return run


def _branch(compiler: Compiler, stmt: ir.IfThenElse) -> Compiled:
    condition = compiler.defined(stmt.condition, "decides a branch")
    return _either(condition, block(compiler, stmt.then_case), block(compiler, stmt.else_case), Patience.BRANCH)


def _group(compiler: Compiler, group: ir.ThreadGroup) -> Compiled:
    outer, first, end = compiler.group, group.first, group.first + group.count
    compiler.group = first, group.count
    body = block(compiler, group.body)
    compiler.group = outer
    return _either(lambda lanes: (lanes.threads >= first) & (lanes.threads < end), body, _nothing, Patience.GROUP)


def _either(condition: Callable[[Lanes], Any], then: Compiled, otherwise: Compiled, patience: Patience) -> Compiled:
    if isinstance(then, list) or isinstance(otherwise, list):
        first, second = as_code(then), as_code(otherwise)
        first = [*first, paths.jump(len(second))] if second else first
        code = [paths.skip_unless(condition, len(first)), *first, *second]
        return [*code, paths.join(len(code), patience)]

    def run(lanes: Lanes) -> None:
        mask = condition(lanes)
        taken = np.count_nonzero(mask)
        if taken == mask.size:
            then(lanes)
        elif not taken:
            otherwise(lanes)
        else:
            then(lanes.where(mask))
            if otherwise is not _nothing:
                otherwise(lanes.where(~mask))

    return run


def _for(compiler: Compiler, stmt: ir.For) -> Compiled:
    slot, scalar = compiler.slot(stmt.loop_var), dtypes.to_numpy(ir.dtype_of(stmt.loop_var)).type
    extent, site = compiler.defined(stmt.extent, "decides how often a loop runs"), compiler.site("loop")
    body, steps = block(compiler, stmt.body), _weight(stmt.body)
    if isinstance(body, list):
        limit, one = compiler.slot(), scalar(1)

        def start(lanes: Lanes) -> None:
            lanes.values[slot], lanes.values[limit] = scalar(0), uniform(extent(lanes))

        def advance(path: ExecutionPath) -> None:
            lanes = path.lanes
            lanes.values[slot] = lanes.values[slot] + one
            lanes.count_steps(steps, site)

        return [*as_code(start), *_repeat([], lambda lanes: lanes.values[slot] < lanes.values[limit], body, advance)]

    def run(lanes: Lanes) -> None:
        counts = uniform(extent(lanes))
        for index in range(int(counts.max() if counts.ndim else counts)):
            if counts.ndim and counts.min() <= index:
                lanes, counts = lanes.where(counts > index), counts[counts > index]
            lanes.values[slot] = scalar(index)
            body(lanes)
            lanes.count_steps(steps, site)

    return run


def _while(compiler: Compiler, stmt: ir.While) -> Code:
    condition, site = compiler.defined(stmt.condition, "decides whether a loop goes on"), compiler.site("loop")
    before, compiler.prelude = compiler.prelude, []
    body, steps = as_code(block(compiler, stmt.body)), _weight(stmt.body)
    polling, seen, is_endless = polls(stmt), compiler.slot(), endless_test(compiler, stmt)

    def look(path: ExecutionPath) -> None:
        path.lanes.values[seen] = np.int64(path.lanes.block.run.changes)

    def advance(path: ExecutionPath) -> None:
        lanes = path.lanes
        lanes.count_steps(steps, site)
        if is_endless and is_endless(lanes):
            message = f"this loop never ends in {lanes.names}: nothing in it changes what decides whether it goes on"
            raise site.error(Deadlock, message, "update the loop's condition inside it, or leave it with break")
        if polling and single(lanes.values[seen]) == lanes.block.run.changes:
            path.block(Wait(site, lambda: "in a loop, for memory that nothing changes", lanes.block.run.changes))

    return _repeat([look, *before] if polling else before, condition, body, advance)


def _repeat(before: Code, condition: Callable[[Lanes], Any], body: Code, advance: paths.Step) -> Code:
    """A loop. Lanes that `continue` meet the others at the end of the body, and those that `break` after the loop."""
    ending = [paths.join(len(body), Patience.BRANCH)] if _continue in body else []
    ending += [advance, paths.jump(-len(before) - len(body) - len(ending) - 3)]
    targets: dict[Any, int] = {_continue: len(body), _break: len(body) + len(ending)}
    body = [paths.jump(targets[step] - at - 1) if step in targets else step for at, step in enumerate(body)]
    code = [*before, paths.skip_unless(condition, len(body) + len(ending)), *body, *ending]
    # A path that has jumped back is about to run the first step, and must still count as inside.
    return [*code, paths.join(len(code) + 1, Patience.BRANCH)]


def _weight(body: ir.Stmt) -> int:
    """The steps of one iteration, apart from those that inner loops count."""
    inner = (
        0 if type(stmt) in (ir.For, ir.While) else sum(map(_weight, ir.blocks_of(stmt))) for stmt in ir.statements(body)
    )
    return max(sum(1 + each for each in inner), 1)


def together(compiler: Compiler, action: Action) -> Compiled:
    """Work that a group does once. Which thread does which part is open, so its first thread answers for all of it,
    as if there were a barrier on each side: a race that is still found exists however the work is divided."""
    if compiler.in_parallel_loop or compiler.kernel is None:
        return action
    first, count = compiler.group

    def step(path: ExecutionPath) -> None:
        lanes = path.lanes
        lanes.block.cluster.synchronize(lanes.agents)
        action(lanes)
        lanes.block.cluster.synchronize(lanes.agents)

    return [paths.join(None, Patience.TILE, range(first, first + count)), step]


def _parallel(compiler: Compiler, loop: ir.ParallelLoop) -> Compiled:
    extents, site = declarations.sizes(compiler, loop.extents), compiler.site("loop")
    indices = [(compiler.slot(index), dtypes.to_numpy(ir.dtype_of(index))) for index in loop.indices]
    outer = compiler.in_parallel_loop, compiler.asynchronous
    compiler.in_parallel_loop, compiler.asynchronous = True, loop.options.asynchronous
    body, steps = as_action(block(compiler, loop.body), site), _weight(loop.body)
    compiler.in_parallel_loop, compiler.asynchronous = outer
    in_rounds = _needs_own_threads(loop.body)
    rounds = compiler.run.watcher and compiler.run.watcher.rounds.get(loop.indices[0])

    def run(lanes: Lanes) -> None:
        shape = [max(size, 0) for size in extents(lanes)]
        for threads, numbers in rounds or _batches(math.prod(shape), lanes.count if in_rounds else _ITERATIONS_AT_ONCE):
            batch = lanes.pick(threads % lanes.count, iterations=True)
            batch.agents = np.full(batch.count, lanes.agents[0])
            for (slot, numpy_type), index in zip(indices, np.unravel_index(numbers, shape), strict=True):
                batch.values[slot] = index.astype(numpy_type)
            body(batch)
            lanes.count_steps(steps * -(-batch.count // 1024), site)

    return together(compiler, run)


def _batches(total: int, size: int) -> Iterator[tuple[Any, Any]]:
    """The threads take the iterations in turn."""
    for start in range(0, total, size):
        numbers = np.arange(start, min(start + size, total))
        yield numbers, numbers


def _needs_own_threads(body: ir.Stmt) -> bool:
    """Whether iterations that share a thread must run one after another."""
    private = any(ir.scope_of(buffer) in ("local", "var") for buffer in accessed(body, "w"))
    leaves = ir.find(body, (ir.While, ir.Break, ir.Continue))
    return private or bool(leaves or ir.calls(body, *_WARP_OPERATIONS, ops.THREAD_RETURN))


def _kernel(compiler: Compiler, kernel: ir.Kernel) -> Action:
    grid, site = declarations.sizes(compiler, kernel.grid), compiler.site("launch")
    survey = compiler.kernel = KernelSurvey(kernel, compiler.program)
    compiler.group = 0, kernel.threads
    code = [*as_code(block(compiler, kernel.body)), _end]
    compiler.kernel, compiler.group = None, (0, 1)
    compiler.kernels.append(survey)
    variables = [(compiler.slot(each), dtypes.to_numpy(ir.dtype_of(each))) for each in (*kernel.blocks, kernel.thread)]
    position = len(compiler.kernels)

    def launch(lanes: Lanes) -> None:
        values = {slot: value[0] if value.ndim else value for slot, value in lanes.with_all_values().values.items()}
        read, written, copied, ordinary = (
            {values[slot].storage for slot in map(compiler.slot, buffers) if slot in values} - {None}
            for buffers in (survey.reads, survey.writes, survey.copied, survey.ordinary)
        )
        # What a later launch reads must be complete, and a kernel in a host loop is its own successor.
        later = compiler.kernels[position - compiler.program.repeats :]
        empty = {each for each in survey.writes if getattr(values.get(compiler.slot(each)), "size", None) == 0}
        later = [other for other in later if not other.reads & empty]  # It would take up results, and there are none.
        needed = any(survey.writes & other.reads for other in later)
        started = LaunchScheduler(compiler.run, kernel, survey, grid(lanes), site, code, copied & ordinary & written)
        started.start(variables, values, read, written, needed, len(later))

    return launch


def _end(path: ExecutionPath) -> None:
    path.finish()
    path.lanes.block.retire(path.lanes.threads)


@handles(ops.THREAD_RETURN)
def _thread_return(compiler: Compiler, call: ir.Call) -> Code:
    if compiler.in_parallel_loop:
        raise TileError("the simulator cannot end a thread inside a parallel loop", *compiler.location)
    return [_end]
