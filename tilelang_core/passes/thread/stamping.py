"""Instrumentation for the profiler: a stamp after each stretch adds the cycles since the last one to its counter.

Before:  mbarrier_wait(full); gemm...
After:   mbarrier_wait(full); now = clock; held += now - then if tx % 32 == 3 else 0; then = now; gemm...; now = clock

The first warp of each warp group and of each role is a lane, and has a row of counters in global memory for its block.
Thread n of the warp holds the cycles of stamp n in a register, so a stamp has no branch and touches no memory, and adds
them to the row at the end. Where a warp may split, as a producer's does, its first thread adds to the row at each stamp
instead. That takes about 100 cycles. In an innermost loop of background GEMMs, where each instruction counts, a stamp
may have a register of its own, and is then one addition. A counter has 32 bits, which last a block over a second.
The host adds them up.

In the few blocks that are followed, each iteration of a loop stores what is held and starts a new row. The stamps of
one row run in the order of the text, so those rows are a timeline.

This is not in the list of passes. It takes a finished program, whose schedule it therefore cannot change.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ... import ir
from ...ir import Effect, ops
from ..analysis.divergence import Divergence
from ..driver import Compilation
from .stretches import Stretch, is_role, stretches
from .waits import Place

#: The first columns of a row. The times are in nanoseconds, and wrap.
MULTIPROCESSOR, START, END, HEADER = range(4)
#: The blocks that are followed, and the rows that each lane has there. The last row sums all that came after it.
FOLLOWED, DEPTH = 3, 4096


@dataclass(frozen=True)
class StampSite:
    """What one counter times."""

    place: Place
    activity: str  #: What it does, or what it waits for.
    is_wait: bool
    awaited: tuple[Place, ...]  #: The lines that started what it waits for.
    others: tuple[Place, ...]  #: The other lines that are timed with it.
    loops: tuple[Place, ...]  #: Those around it and in it, outermost first.
    uneven_loop: Place | None  #: The innermost of those whose length may differ between blocks.


@dataclass(frozen=True)
class StampLane:
    thread: int  #: The one that counts.
    threads: int  #: Those that it stands for, from itself on.
    role: str


@dataclass
class StampTable:
    """The counters of one kernel. It takes their tensor, and the numbers of the blocks to follow, as new parameters."""

    tensor: str
    followed: list[str]
    lanes: list[StampLane]
    sites: list[StampSite] = field(default_factory=list)

    @property
    def width(self) -> int:
        return HEADER + len(self.sites)

    def size(self, blocks: int) -> int:
        """The timelines come first, as [followed, lane, row, column], and then [block, lane, column]."""
        return (FOLLOWED * DEPTH + blocks) * len(self.lanes) * self.width


def stamp(
    compilation: Compilation, blocks: Sequence[int], left_out: Sequence[Collection[int]] | None, spare: int
) -> tuple[ir.PrimFunc, list[StampTable]]:
    """Makes each kernel time its own waits and work. `blocks` is the size of each grid.

    With `left_out` the build is lean: it keeps no timelines, and those sites of each kernel get no stamp, so that they
    are timed with the next. The stamps of a loop may take `spare` registers.
    """
    func, params = compilation.func, list(compilation.func.params)
    tables: list[StampTable] = []

    def visit(stmt: ir.Stmt) -> ir.Stmt | None:
        if (kernel := ir.Kernel.of(stmt)) is None:
            return None
        names = [compilation.fresh(stem) for stem in ("counters", *["followed_block"] * FOLLOWED)]
        table = StampTable(names[0], names[1:], _lanes(kernel, compilation.target.warp_group))
        skipped = None if left_out is None else left_out[len(tables)]
        stamper = _Stamper(kernel, table, compilation.target.warp_size, skipped, spare)
        body = stamper.body()
        counters = ir.buffer(table.tensor, [table.size(blocks[len(tables)])], "uint32", "global")
        params.extend([counters, *stamper.followed])
        tables.append(table)
        return replace(kernel, body=ir.substitute(body, {stamper.counters: counters})).stmt()

    body = ir.rewrite(func.body, visit)
    with ir.at(func.span):
        return ir.function(params, body, **ir.attrs(func).given), tables


def _lanes(kernel: ir.Kernel, warp_group: int) -> list[StampLane]:
    roles = [group for stmt in ir.walk(kernel.body) if is_role(stmt) and (group := ir.ThreadGroup.of(stmt))]
    roles = [each for each in roles if each.count < kernel.threads]
    firsts = sorted({*range(0, kernel.threads, warp_group), *(each.first for each in roles)})

    def role_of(thread: int) -> str:
        if kernel.options.consumers is not None:
            return "consumers" if thread < kernel.options.consumers else "producer"
        own = [each for each in roles if each.first <= thread < each.first + each.count]
        if not own:
            return "threads"
        widest = max(own, key=lambda each: each.count)
        loads = ir.calls_that_may([each.body for each in own], Effect.STARTS_BULK_COPY | Effect.STARTS_COPY)
        is_producer = loads and not ir.calls_that_may([each.body for each in own], Effect.STARTS_GEMM)
        span = f"{widest.first} to {widest.first + widest.count - 1}" if widest.count > 1 else widest.first
        return f"{'producer ' if is_producer else ''}thread{'s' * (widest.count > 1)} {span}"

    return [StampLane(a, b - a, role_of(a)) for a, b in zip(firsts, [*firsts[1:], kernel.threads], strict=True)]


def _uneven_loops(kernel: ir.Kernel) -> set[ir.Stmt]:
    """The loops whose length depends on the block or on what it loads."""
    varying = set(kernel.blocks)
    found = set()
    for stmt in ir.walk(kernel.body):
        exprs = ir.own_exprs(stmt)
        varies = any(each.scope == "global" for each in ir.accesses(exprs)) or bool(ir.variables(exprs) & varying)
        if varies and type(stmt) in (ir.Bind, ir.Store):
            varying.add(stmt.var if type(stmt) is ir.Bind else stmt.buffer)
        elif varies and type(stmt) in (ir.For, ir.While):
            found.add(stmt)
    return found


@dataclass
class _Held:
    """The registers in which a warp holds the cycles of the stamps from `first` on, one stamp to a thread."""

    first: int
    registers: list[ir.Buffer] = field(default_factory=list)


class _Stamper:
    def __init__(
        self, kernel: ir.Kernel, table: StampTable, warp_size: int, left_out: Collection[int] | None, spare: int
    ) -> None:
        self.kernel, self.table, self.warp_size, self.left_out = kernel, table, warp_size, left_out
        self.uneven, self.divergence = _uneven_loops(kernel), Divergence.of(kernel)
        self.counters = ir.buffer(table.tensor, [1], "uint32", "global")
        self.followed = [ir.var(name) for name in table.followed]
        self.is_first, self.is_lane = ir.var("is_first", "bool"), ir.var("is_lane", "bool")
        self.last_row, self.width, self.own_stamp = ir.var("last_row"), ir.var("row_width"), ir.var("own_stamp")
        self.row, self.then = ir.buffer("row", [1], "int32", "var"), ir.buffer("then", [1], "uint32", "var")
        self.split: set[int] = set()  #: The warps that may be split at a stamp.
        self.held: _Held | None = None
        self.spare = spare
        self.own: dict[int, ir.Buffer] | None = None  #: In a loop whose stamps have registers: those, by their numbers.

    def body(self) -> ir.Stmt:
        found, threads = stretches(ir.seq(self.kernel.body)), range(self.kernel.threads)
        self.find_splits(found, threads)
        with ir.at(self.kernel.span):
            rest = self.group(found, threads, (), ends=not (found and is_role(found[-1].body[-1])))
            return ir.substitute(ir.seq(self.start(), rest), {self.width: ir.const(self.table.width)})

    def warps(self, threads: range) -> set[int]:
        return set(range(threads[0] // self.warp_size, threads[-1] // self.warp_size + 1))

    def find_splits(self, found: list[Stretch], threads: range) -> None:
        if threads.start % self.warp_size or threads.stop % self.warp_size:
            self.split |= self.warps(threads)
        for each in (each for each in found if each.inner):
            if self.divergence.splits(each.body[0]):
                self.split |= self.warps(threads)
            for block in each.inner:
                self.find_splits(block, _threads_of(each.body[0]) or threads)

    def start(self) -> ir.Body:
        kernel, lanes, width = self.kernel, self.table.lanes, self.table.width
        (x, y, z), (columns, rows, _) = kernel.blocks, (ir.cast(size, "int32") for size in kernel.grid)
        block, lane, thread, row = ir.var("block"), ir.var("lane"), kernel.thread, ir.load(self.row, [0])
        either, warp = functools.partial(ir.binary, ir.Or), ir.floordiv(thread, self.warp_size)
        number = functools.reduce(
            ir.add, (ir.cast(ir.le(each.thread, thread), "int32") for each in lanes[1:]), ir.const(0)
        )
        timeline = ir.const(-1)
        for position, followed in enumerate(self.followed):
            timeline = ir.select(ir.eq(block, followed), ir.const(position), timeline)
        is_followed = ir.le(0, slot := ir.var("timeline"))
        in_timeline = ir.mul(ir.add(ir.mul(slot, len(lanes)), lane), DEPTH)
        in_sums = ir.add(ir.mul(ir.add(block, FOLLOWED * DEPTH), len(lanes)), lane)
        header = [self.note(MULTIPROCESSOR, ops.MULTIPROCESSOR(dtype="int32")), self.note(START, _nanoseconds())]
        return [
            ir.bind(block, ir.cast(ir.add(ir.mul(ir.add(ir.mul(z, rows), y), columns), x), "int32")),
            ir.bind(slot, timeline),
            ir.bind(lane, number),
            ir.bind(self.is_first, functools.reduce(either, (ir.eq(thread, each.thread) for each in lanes))),
            ir.bind(
                self.is_lane, functools.reduce(either, (ir.eq(warp, each.thread // self.warp_size) for each in lanes))
            ),
            ir.bind(self.own_stamp, ir.floormod(thread, self.warp_size)),
            ir.allocate(self.row),
            ir.store(self.row, [0], ir.mul(ir.select(is_followed, in_timeline, in_sums), width)),
            ir.bind(
                self.last_row, ir.select(ir.all_of([is_followed, self.is_lane]), ir.add(row, (DEPTH - 1) * width), row)
            ),
            ir.if_then(self.is_first, header),
            ir.allocate(self.then),
            ir.store(self.then, [0], _cycles()),
        ]

    def column(self, number: ir.Value) -> list[ir.Expr]:
        """In 64 bits, a constant column becomes part of the instruction."""
        return [ir.add(ir.cast(ir.load(self.row, [0]), "int64"), number)]

    def note(self, column: int, value: ir.Expr) -> ir.Stmt:
        return ir.store(self.counters, self.column(column), value)

    def group(self, found: list[Stretch], threads: range, loops: tuple[ir.Stmt, ...], ends: bool) -> ir.Body:
        """The code of a kernel or of a group of threads, which holds its cycles in registers if it can."""
        leaves_early = any(ir.has_jump(each.body) for each in found)
        if self.held is not None or leaves_early or self.warps(threads) & self.split:
            body = self.block(found, loops, ends)
        else:
            held = self.held = _Held(len(self.table.sites))
            body = [self.block(found, loops, ends)]
            for register, column in self.registers(held.first):
                cycles = ir.load(register, [0])
                counts = ir.all_of([self.is_lane, ir.ne(cycles, 0)])
                body.append(ops.TALLY.stmt(ir.region(self.counters, column), cycles, counts))
            body, self.held = [[[ir.allocate(each), ir.store(each, [0], 0)] for each in held.registers], body], None
        return [body, ir.if_then(self.is_first, self.note(END, _nanoseconds())) if ends else None]

    def registers(self, first: int) -> Iterator[tuple[ir.Buffer, list[ir.Expr]]]:
        """Those that hold the stamps from `first` to the latest, each with this thread's place in the row."""
        if self.held is not None:
            for number, register in enumerate(self.held.registers):
                start = self.held.first + number * self.warp_size
                if first < start + self.warp_size:
                    yield register, self.column(ir.add(self.own_stamp, HEADER + start))

    def end_row(self, first: int, starts_next: bool) -> ir.Body:
        """In a timeline that has room, it moves the cycles of the stamps from `first` on from registers to the row."""
        if self.left_out is not None:
            return None
        row, body = ir.load(self.row, [0]), self.hand_in()
        for register, column in self.registers(first):
            cycles = ir.load(register, [0])
            body += [ir.if_then(ir.ne(cycles, 0), ir.store(self.counters, column, cycles)), ir.store(register, [0], 0)]
        body += [ir.store(self.row, [0], ir.add(row, self.width))] * starts_next
        return ir.if_then(ir.lt(row, self.last_row), body) if body else None

    def block(self, found: list[Stretch], loops: tuple[ir.Stmt, ...], ends: bool = False) -> ir.Body:
        """Light statements at the end are timed with whatever comes next, unless nothing does."""
        body: list[ir.Body] = []
        for each in found:
            body.append(self.compound(each, loops) if each.inner else each.body)
            if each.is_timed or (ends and each is found[-1]):
                body.append(self.stamp(each, (*loops, *each.loops)))
        return body

    def compound(self, stretch: Stretch, loops: tuple[ir.Stmt, ...]) -> ir.Body:
        (stmt,), blocks, first = stretch.body, iter(stretch.inner), len(self.table.sites)
        if threads := _threads_of(stmt):
            ends = is_role(stmt) and not loops
            return ir.map_blocks(stmt, lambda _: self.group(next(blocks), threads, loops, ends))
        if type(stmt) is ir.IfThenElse:
            return ir.map_blocks(stmt, lambda _: self.block(next(blocks), loops))
        with ir.at(stmt.span):
            before, is_tight = self.end_row(0, starts_next=False), self.held and _is_tight(stretch)
            self.own = {} if is_tight else self.own
            body = self.block(next(blocks), (*loops, stmt))
            iteration = [self.end_row(first, starts_next=True), body]
            loop = ir.map_blocks(stmt, lambda _: iteration)
            if not is_tight:
                return [before, loop]
            own, after, self.own = self.own or {}, self.hand_in(), None
            return [before, [[ir.allocate(each), ir.store(each, [0], 0)] for each in own.values()], loop, after]

    def hand_in(self) -> list[ir.Body]:
        """Moves the cycles in the stamps' own registers to the threads that hold them."""
        own = (self.own or {}).items()
        return [[self.hold(number, ir.load(each, [0])), ir.store(each, [0], 0)] for number, each in own]

    def hold(self, number: int, cycles: ir.Expr) -> ir.Stmt:
        assert self.held is not None
        position, thread = divmod(number - self.held.first, self.warp_size)
        while position >= len(self.held.registers):
            self.held.registers.append(ir.buffer("held", [1], "uint32", "var"))
        return ops.TALLY.stmt(ir.region(self.held.registers[position], [0]), cycles, ir.eq(self.own_stamp, thread))

    def stamp(self, stretch: Stretch, loops: tuple[ir.Stmt, ...]) -> ir.Body:
        now, number = ir.var("now", "uint32"), len(self.table.sites)
        self.table.sites.append(self.site(stretch, loops))
        if number in (self.left_out or ()):
            return None
        cycles = ir.sub(now, ir.load(self.then, [0]))
        with ir.at(stretch.body[-1].span):
            if self.held is None:
                count = ops.TALLY.stmt(ir.region(self.counters, self.column(HEADER + number)), cycles, self.is_first)
            elif self.own is not None and len(self.own) < self.spare:
                own = self.own[number] = ir.buffer("spent", [1], "uint32", "var")
                count = ir.store(own, [0], ir.add(ir.load(own, [0]), cycles))
            else:
                count = self.hold(number, cycles)
            return [ir.bind(now, _cycles()), count, ir.store(self.then, [0], now)]

    def site(self, stretch: Stretch, loops: tuple[ir.Stmt, ...]) -> StampSite:
        place, awaited = stretch.place, stretch.awaited
        around = tuple(
            ir.location(each.span) for each in loops if type(each) is ir.While or each.kind == ir.ForKind.SERIAL
        )
        uneven = next((ir.location(each.span) for each in reversed(loops) if each in self.uneven), None)
        others = tuple(each for each in sorted(stretch.notable_places, key=lambda each: each[1] or 0) if each != place)
        if awaited is None:
            is_load = stretch.activity == "load"
            return StampSite(place, stretch.activity, is_load, (place,) * is_load, others, around, uneven)
        if place in self.headings and awaited.places and awaited.what in ("product", "store"):
            place = awaited.places[-1]
        return StampSite(place, awaited.what, True, awaited.places, (), around, uneven)

    @functools.cached_property
    def headings(self) -> set[Place]:
        """A wait at one of these lines is the schedule's, and uses no result. It is charged to what it waits for."""
        copies = Effect.STARTS_COPY | Effect.STARTS_BULK_COPY
        found = (
            each
            for each in ir.walk(self.kernel.body)
            if ir.does(each, copies) or (type(each) is ir.For and each.kind == ir.ForKind.SERIAL)
        )
        return {ir.location(each.span) for each in (self.kernel, *found)}


def _is_tight(loop: Stretch) -> bool:
    """Whether a loop starts background GEMMs, and has no other loop with stamps."""
    return _only_branches(loop) and bool(ir.calls_that_may(loop.body, Effect.STARTS_GEMM))


def _only_branches(stretch: Stretch) -> bool:
    inner = (each for block in stretch.inner for each in block if each.inner)
    return all(type(each.body[0]) is ir.IfThenElse and _only_branches(each) for each in inner)


def _threads_of(stmt: ir.Stmt) -> range | None:
    group = ir.ThreadGroup.of(stmt)
    return range(group.first, group.first + group.count) if group else None


def _cycles() -> ir.Expr:
    return ops.READ_CLOCK(dtype="uint32", unit="cycles")


def _nanoseconds() -> ir.Expr:
    return ops.READ_CLOCK(dtype="uint32", unit="nanoseconds")
