"""Loops. In the IR each counts from 0 by 1; the user's index is derived from that count."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ... import ir
from ...layout.annotations import accepted
from ..program import dropped_layouts, limits
from ..program.builder import CONDITIONAL, Block, Builder, current, in_kernel
from ..program.diagnostics import reject
from ..program.tabled_loops import by_table
from ..values.scalars import Value, binary, choose, constant, convert, index, position, static_int

_SHORT_STEP = 2**16


class Loop:
    """What a `for` statement of a kernel ranges over. `run` opens the loop, yields its indices once, and closes it."""

    allows_break = True

    def run(self) -> Iterator[Any]:
        raise NotImplementedError

    def __enter__(self) -> Any:
        """`with T.serial(n) as i` is the same loop, for a helper that is not a macro."""
        self._running = self.run()
        return next(self._running)

    def __exit__(self, kind: Any, *_: Any) -> None:
        if kind is None:
            next(self._running, None)

    def __iter__(self) -> Iterator[Any]:
        raise reject(
            "a device loop can only follow `for ... in` in the kernel itself or in a macro",
            "decorate this helper with @T.macro or write `with T.serial(n) as i:`, "
            "and do not wrap the loop in zip, enumerate or a comprehension",
        )


def _counter(builder: Builder, block: Block, name: str, extent: Value) -> Value:
    counter = builder.scalar(name, extent.held)
    builder.facts.ranges[counter] = (0, max(0, builder.facts.bounds(extent.expr)[1] - 1))
    block.indices.append(counter)
    return Value(counter)


def _extent(value: Any) -> Value:
    known = constant(value)
    return position(value if known is None else max(known, 0), "the extent of a loop")


class Range(Loop):
    def __init__(self, start: Any, stop: Any, step: Any, kind: ir.ForKind, name: str = "", **annotations: Any) -> None:
        start, stop = (0, start) if stop is None else (start, stop)
        bounds = (start, stop, 1 if step is None else step)
        self.start, self.stop, self.step = (position(bound, "the bound of a loop") for bound in bounds)
        if constant(self.step) == 0:
            raise reject("the step of a loop is zero")
        self.kind, self.name, self.annotations = kind, name, annotations
        self.allows_break = kind != ir.ForKind.VECTORIZED

    def _count(self, builder: Builder, start: Value, step: Value) -> Value:
        known = builder.facts.difference(self.stop.expr, start.expr)
        distance: Any = self.stop - start if known is None else known
        if constant(step) == 1:
            return _extent(distance)
        distance = distance if known is not None else builder.settle("distance", distance)
        low, high = builder.facts.bounds(step.expr)
        if abs(constant(step) or 2**31) <= _SHORT_STEP:
            up, down = (lambda: ceiling(distance, step)), (lambda: (-step - 1 - distance) // -step)
        else:  # Adding a long step to the distance could overflow.
            up, down = (lambda: (distance - 1) // step + 1), (lambda: (distance + 1) // step + 1)
        return _extent(up() if low >= 0 else down() if high < 0 else choose(step > 0, up(), down()))

    def run(self) -> Iterator[Any]:
        builder = current("a loop")
        name = self.name or builder.hint("i")
        stages = self.annotations.get("stages")
        if builder.open_launch is None or (stages and builder.inside("parallel")):
            self.kind, self.annotations = ir.ForKind.SERIAL, {}
        start, step = builder.settle(f"{name}_start", self.start), builder.settle(f"{name}_step", self.step)
        extent = self._count(builder, start, step)
        count = builder.adopt(extent.expr)
        is_plain = constant(start) == 0 and constant(step) == 1
        block = builder.open("loop")
        counter = _counter(builder, block, name if is_plain else f"{name}_count", extent)
        held = "int64" if "int64" in (start.held, self.stop.held) and constant(step) != 1 else counter.held
        at = counter if is_plain else builder.bind(name, start + convert(counter, held) * step)
        builder.facts.negatives.discard(at.expr)  # A loop's bounds have no say in whether its index wraps.
        yield at
        body = builder.close(block)
        if body and constant(extent) != 0:
            builder.append(ir.loop(counter.expr, count, body, self.kind, **self.annotations))


class Grid(Loop):
    allows_break = False

    def __init__(self, extents: tuple[Any, ...]) -> None:
        self.extents = extents

    def run(self) -> Iterator[Any]:
        loops = [serial(extent).run() for extent in self.extents]
        indices = tuple(next(loop) for loop in loops)
        yield indices[0] if len(indices) == 1 else indices
        for loop in reversed(loops):
            next(loop, None)


class Parallel(Loop):
    """Independent iterations, shared among the block's threads. It yields one index for each extent."""

    def __init__(
        self,
        *extents: Any,
        coalesced_width: Any = None,
        loop_layout: Any = None,
        prefer_async: Any = None,
        annotations: dict[str, Any] | None = None,
    ) -> None:
        if not 1 <= len(extents) <= limits.RANK:
            raise reject(f"T.Parallel takes 1 to {limits.RANK} extents, but got {len(extents)}")
        self.extents = [_extent(extent) for extent in extents]
        width = (annotations or {}).get("coalesced_width", coalesced_width)
        self.width = None if width is None else static_int(width, "coalesced_width", 1)
        self.layout = loop_layout
        self.window: tuple[int, ...] | None = None

    def run(self) -> Iterator[Any]:
        builder = in_kernel("T.Parallel")
        extents = [builder.settle("extent", extent) for extent in self.extents]
        counts = tuple(builder.adopt(extent.expr) for extent in extents)
        layout, declined = accepted(self.layout, [constant(n) for n in extents], builder.launch.threads)
        is_outermost = not builder.inside("parallel")
        block = builder.open("parallel")
        names = [builder.hint("ijkl"[axis % 4]) for axis in range(len(extents))]
        indices = [_counter(builder, block, name, extent) for name, extent in zip(names, extents, strict=True)]
        yield indices[0] if len(indices) == 1 else tuple(indices)
        body = builder.close(block)
        if ir.has_jump(body):  # The iterations have no order, so a jump can end only its own.
            body = [ir.loop(ir.var("once"), 1, body)]
        if body and all(constant(extent) != 0 for extent in extents):
            options = ir.LoopOptions(coalesced_width=self.width, layout=layout, window=self.window)
            loop, tabled = ir.ParallelLoop(tuple(block.indices), counts, body, options), None
            if declined and (flat := _over_one_index(builder, loop, self.layout)):
                loop, declined = flat, None
            elif (declined or self.layout is None) and (tabled := _over_a_table(builder, loop, self.layout)):
                loop, declined = tabled, None
            elif declined:
                builder.remark(declined)
            loop = _flatten(builder, loop) if is_outermost else loop
            if self.layout is not None and not is_outermost:
                declined = "the layout of a T.Parallel inside another is ignored"
            if declined or not tabled:
                dropped_layouts.check_loop(builder, loop, self.layout, declined)
            has_barrier = is_outermost and ir.calls(body, ir.ops.SYNC_THREADS)
            builder.append(_one_each(builder, loop) if has_barrier else loop.stmt())


def _split(number: ir.Expr, loop: ir.ParallelLoop) -> list[ir.Stmt]:
    """The indices of a loop of constant extents, from the row-major number of an iteration."""
    sizes = [extent.value for extent in loop.extents]
    places = [ir.floormod(ir.floordiv(number, math.prod(sizes[axis + 1 :])), n) for axis, n in enumerate(sizes)]
    return [ir.bind(name, ir.cast(at, ir.dtype_of(name))) for name, at in zip(loop.indices, places, strict=True)]


def _over_one_index(builder: Builder, loop: ir.ParallelLoop, layout: Any) -> ir.ParallelLoop | None:
    """A loop that can tell its threads apart, if its layout is regular only in the row-major number."""
    sizes = tuple(ir.as_int(extent) for extent in loop.extents)
    if sizes != layout.shape or not dropped_layouts.shows_threads(builder, loop.body):
        return None
    count, number = math.prod(layout.shape), ir.var("number")
    digits, _ = accepted(layout.reshape(count), [count], builder.launch.threads)
    options = loop.options.replace(layout=digits)
    return (
        ir.ParallelLoop((number,), (ir.const(count),), [_split(number, loop), loop.body], options) if digits else None
    )


def _over_a_table(builder: Builder, loop: ir.ParallelLoop, layout: Any) -> ir.ParallelLoop | None:
    """A loop that can tell its threads apart, if its layout, or that of a fragment that it follows, is irregular."""
    irregular, indices = builder.launch.irregular_layouts, list(loop.indices)
    if layout is None and irregular:
        followed = (each.buffer for each in ir.accesses(loop.body) if ir.same(each.starts, indices))
        layout = next((irregular[buffer] for buffer in followed if buffer in irregular), None)
    if layout is None or tuple(map(ir.as_int, loop.extents)) != layout.shape or builder.inside("parallel"):
        return None
    if not (builder.block.active.all() and dropped_layouts.shows_threads(builder, loop.body)):
        return None
    if (found := by_table(layout, builder.launch.threads)) is None:
        return None
    (counters, digits, value), number = found, ir.var("number")
    builder.remark("this loop's layout is irregular, so each thread looks up its iterations, and no access is wide")
    body = ir.if_then(ir.lt(number, math.prod(layout.shape)), [_split(number, loop), loop.body])
    options = loop.options.replace(layout=digits)
    return ir.ParallelLoop(tuple(counters), digits.shape, ir.seq(ir.bind(number, value), body), options)


def _one_each(builder: Builder, loop: ir.ParallelLoop) -> ir.Stmt:
    """A loop with a barrier as plain code for each thread. All its iterations must run at once, one on each."""
    sizes, active = [ir.as_int(extent) or 0 for extent in loop.extents], np.flatnonzero(builder.block.active)
    is_plain = loop.options.layout is None and not ir.calls(loop.body, ir.ops.REDUCE_UPDATE)
    if not is_plain or math.prod(sizes) != len(active) or active[-1] - active[0] >= len(active):
        barrier = next(stmt for stmt in ir.walk(loop.body) if ir.op_of(stmt) is ir.ops.SYNC_THREADS)
        raise reject(
            f"T.sync_threads can be inside T.Parallel only if it has one iteration for each of the {len(active)} "
            "threads, no loop_layout and no reducer",
            "split the loop in two",
            barrier.span,
        )
    return ir.loop(ir.var("once"), 1, [_split(ir.sub(builder.launch.thread, int(active[0])), loop), loop.body])


def _flatten(builder: Builder, loop: ir.ParallelLoop) -> ir.ParallelLoop:
    """Merge the parallel loop that ends this one's body into it, and make any other inner one serial."""
    *before, last = ir.statements(loop.body)
    inner = ir.ParallelLoop.of(last)
    is_pinned = loop.options.layout is not None and dropped_layouts.shows_threads(builder, loop.body)
    if inner and not is_pinned and _can_merge(loop, before, inner):
        options = inner.options.replace(**{"layout": None, **loop.options.given})
        merged = ir.ParallelLoop(
            loop.indices + inner.indices, loop.extents + inner.extents, [before, inner.body], options
        )
        return _flatten(builder, merged)

    def serialise(stmt: ir.Stmt) -> ir.Stmt | None:
        if type(stmt) is not ir.For or stmt.kind != ir.ForKind.PARALLEL:
            return None
        builder.remark("this T.Parallel runs serially, since it is only a part of the T.Parallel around it")
        return ir.loop(stmt.loop_var, stmt.extent, ir.rewrite(stmt.body, serialise))

    return ir.ParallelLoop(loop.indices, loop.extents, ir.rewrite(loop.body, serialise), loop.options)


def _can_merge(loop: ir.ParallelLoop, before: list[ir.Stmt], inner: ir.ParallelLoop) -> bool:
    if not all(type(stmt) is ir.Bind and ir.is_pure(stmt.value) for stmt in before):
        return False
    written = {store.buffer for store in ir.find(inner.body, ir.Store)}
    written.update(region.source for region in ir.find(inner.body, ir.Region))
    own = {*loop.indices, *(stmt.var for stmt in before)}
    return written.isdisjoint(ir.variables(before)) and own.isdisjoint(ir.variables(list(inner.extents)))


def serial(start: Any, stop: Any = None, step: Any = None, *, annotations: Any = None) -> Loop:
    """A device loop over `range(start, stop, step)`."""
    return Range(start, stop, step, ir.ForKind.SERIAL)


def unroll(
    start: Any,
    stop: Any = None,
    step: Any = None,
    *,
    explicit: bool = False,
    unroll_factor: Any = None,
    annotations: Any = None,
) -> Loop:
    """A serial loop that the device compiler is asked to unroll, wholly or by a factor."""
    if explicit and unroll_factor is not None:
        raise reject("T.unroll got both explicit=True and an unroll_factor", "keep one of them")
    factor = None if unroll_factor is None else static_int(unroll_factor, "unroll_factor", 0)
    if factor in (0, 1):
        return Range(start, stop, step, ir.ForKind.SERIAL, rolled=True)
    return Range(start, stop, step, ir.ForKind.UNROLLED, unroll_factor=factor)


def vectorized(start: Any, stop: Any = None, *, annotations: Any = None) -> Loop:
    """A loop that each thread does with vector instructions where it can."""
    launch = current("T.vectorized").open_launch
    is_asynchronous = launch and launch.state.get("async_scope", [False])[-1]
    annotations = {"asynchronous": True} if is_asynchronous else {}
    return Range(start, stop, None, ir.ForKind.VECTORIZED, **annotations)


def Pipelined(
    start: Any,
    stop: Any = None,
    num_stages: Any = 0,
    order: Any = None,
    stage: Any = None,
    sync: Any = None,
    group: Any = None,
    annotations: Any = None,
) -> Loop:
    """A serial loop whose copies into shared memory may run up to `num_stages` iterations ahead."""
    stages = static_int(0 if num_stages is None else num_stages, "num_stages", 0)
    if order or stage or sync or group:
        current("T.Pipelined").remark("the schedule comes from the loop's dependences, not from order, stage or group")
        stages = stages or max(static_int(entry, "a stage") for entry in stage or [0]) + 1
    return Range(start, stop, None, ir.ForKind.SERIAL, stages=stages or None)


def grid(*extents: Any) -> Loop:
    """Nested serial loops."""
    return Grid(extents)


def ceiling(a: Any, b: Any) -> Any:
    return (a + (b - 1)) // b


def least(a: Any, b: Any) -> Any:
    return binary(ir.Min, a, b) if isinstance(a, Value) or isinstance(b, Value) else min(a, b)


def in_strips(number: Any, rows: Any, columns: Any, width: Any) -> tuple[Any, Any]:
    """The row and column of a tile, when strips of `width` columns are each numbered row by row."""
    strip, within = number // (rows * width), number % (rows * width)
    is_even = constant(columns) is not None and constant(width) is not None and columns % width == 0
    own = width if is_even else least(width, columns - strip * width)
    return within // own, strip * width + within % own


class Persistent(Loop):
    """The tiles of a `domain` that worker `index` of `wave_size` visits, in strips along the last axis."""

    def __init__(
        self, domain: Any, wave_size: Any, index: Any, group_size: Any = 8, num_stages: Any = 0, annotations: Any = None
    ) -> None:
        self.domain = list(domain) if isinstance(domain, list | tuple) else [domain]
        self.workers, self.worker, self.width = wave_size, index, static_int(group_size, "group_size", 1)
        self.stages = static_int(num_stages, "num_stages", 0) or None

    def run(self) -> Iterator[Any]:
        builder = in_kernel("T.Persistent")
        names = [builder.hint("tile") for _ in self.domain]
        *outer, columns = [builder.settle("tiles", size) if isinstance(size, Value) else size for size in self.domain]
        rows, worker = math.prod(outer), builder.settle("worker", index(self.worker))
        waves = ceiling(rows * columns - worker, self.workers)
        for wave in Range(waves, None, None, ir.ForKind.SERIAL, "wave", stages=self.stages).run():
            row, column = in_strips(builder.bind("tile", wave * self.workers + worker), rows, columns, self.width)
            place = [column]
            for axis in reversed(range(len(outer))):
                place.insert(0, row % outer[axis] if axis else row)
                row = row // outer[axis]
            bound = tuple(builder.bind(name, value) for name, value in zip(names, place, strict=True))
            yield bound[0] if len(bound) == 1 else bound


@contextmanager
def _expanded(loop: Loop) -> Iterator[tuple[Value, ...]]:
    builder = current()
    hints, builder.hints = builder.hints, ()
    for indices in loop.run():
        yield indices if isinstance(indices, tuple) else (indices,)
    builder.hints = hints


def parallel(*extents: Any, loop_layout: Any = None, window: tuple[int, ...] | None = None) -> Any:
    """A parallel loop as a `with` block, for operations that expand into loops. So are the next three."""
    loop = Parallel(*extents, loop_layout=loop_layout)
    loop.window = window
    return _expanded(loop)


def lanes(count: Any) -> Any:
    return _expanded(Range(count, None, None, ir.ForKind.VECTORIZED, "lane"))


def unrolled(count: Any) -> Any:
    return _expanded(Range(count, None, None, ir.ForKind.UNROLLED))


def nested(*extents: Any) -> Any:
    return _expanded(Grid(extents))


def emit_jump(word: str) -> None:
    """A device "break", "continue" or "return"."""
    builder = in_kernel(f"`{word}` in a device loop")
    if word == "return":
        if builder.inside("parallel"):
            raise reject("a thread cannot return from inside T.Parallel", "put the rest of the body under an `if`")
        builder.append(ir.ops.THREAD_RETURN.stmt())
    else:
        kernel = builder.stack[builder.stack.index(builder.launch.root) :]
        loops = [block.kind for block in kernel if block.kind in ("loop", "parallel")]
        if not loops:
            raise reject(f"`{word}` is not inside a loop")
        if word == "break" and loops[-1] == "parallel":
            builder.remark("the iterations of T.Parallel have no order, so this ends only the one that reaches it")
        builder.append((ir.Break if word == "break" else ir.Continue)(ir.current_span.get()))
    builder.block.has_jumped = builder.block.kind in CONDITIONAL
