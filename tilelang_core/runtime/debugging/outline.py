"""The launches of a program, and the statements in them that write tiles, with the loops around each."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ... import ir
from ...hardware.target import Target
from ...ir import ops
from ...passes import driver, order
from . import names

ON_CHIP = ("fragment", "shared")


@dataclass(frozen=True)
class TileInfo:
    """Something that can be watched."""

    name: str
    scope: str  #: "fragment", "shared", "local", or "global" for a tensor that the launch stores to.
    shape: tuple[int | str, ...]
    dtype: str
    launch: int


@dataclass(frozen=True, eq=False)
class LoopLevel:
    counter: ir.Var
    named: dict[str, ir.Var]  #: Its variables, by the user's names.


@dataclass(eq=False)
class LaunchOutline:
    number: int
    kernel: ir.Kernel
    axes: list[str]  #: The names of the block's indices, as many as the user's grid has.
    has_others: bool
    sites: list[WriteSite] = field(default_factory=list)


@dataclass(eq=False)
class WriteSite:
    """One of the user's statements, and one buffer that it writes."""

    outline: Outline
    launch: LaunchOutline
    stmts: list[ir.Stmt]  #: What the statement was traced to. The tile is complete after the last.
    buffer: ir.Buffer  #: The owner of the memory.
    view: ir.Buffer | None
    around: tuple[ir.Stmt, ...]  #: The loops, branches and groups of threads, outermost first.

    @functools.cached_property
    def name(self) -> str:
        return self.outline.names[self.buffer if self.view is None else self.view]

    @functools.cached_property
    def key(self) -> str | int:
        """What stands for the buffer in another version of the program: its name, or a parameter's position."""
        return {param: at for at, param in enumerate(self.outline.func.params)}.get(self.buffer, self.name)

    @functools.cached_property
    def scope(self) -> str:
        return ir.scope_of(self.buffer)

    @functools.cached_property
    def stores(self) -> list[ir.Stmt]:
        """The innermost statements that write the buffer."""
        return [stmt for stmt in ir.walk(self.stmts) if self.buffer in self.outline.written_by(stmt)]

    @functools.cached_property
    def place(self) -> tuple[str | None, int | None]:
        """Of the last store. One that a pass made into a reduction is merged at its loop's line."""
        updates = [each for each in self.outline.with_definitions(self.stores) if ir.op_of(each) is ops.REDUCE_UPDATE]
        own = [each for each in updates if each in set(ir.walk(self.stmts))]
        return ir.location((own or self.stores)[-1].span)

    @functools.cached_property
    def lines(self) -> tuple[int, ...]:
        places = {ir.location(stmt.span) for stmt in ir.walk(self.stmts)}
        return tuple(sorted(lineno for filename, lineno in places if filename == self.place[0] and lineno))

    @functools.cached_property
    def threads(self) -> range:
        groups = [group for stmt in self.around if (group := ir.ThreadGroup.of(stmt))]
        first, count = (groups[-1].first, groups[-1].count) if groups else (0, self.launch.kernel.threads)
        return range(first, first + count)

    @functools.cached_property
    def levels(self) -> list[LoopLevel]:
        levels, taken = [], set(self.launch.axes)
        for loop in (stmt for stmt in self.around if type(stmt) in (ir.For, ir.While)):
            counter, named = _loop_variables(loop)
            levels.append(LoopLevel(counter, {var.name if name in taken else name: var for name, var in named.items()}))
            taken |= levels[-1].named.keys()
        return levels

    @functools.cached_property
    def index_names(self) -> list[str]:
        return [*self.launch.axes, *(name for level in self.levels for name in level.named)]

    @functools.cached_property
    def parts(self) -> list[Any]:
        """The statements, and all that gives the scalars in them their values."""
        return self.outline.with_definitions(self.stmts)

    @functools.cached_property
    def reads(self) -> set[ir.Buffer]:
        """The tiles and tensors whose values it uses."""
        accesses = (each for each in ir.accesses(self.parts) if each.reads and not _starts_anew(each))
        return {self.outline.storage.of(each.buffer) for each in accesses} & self.outline.names.keys()


class Outline:
    def __init__(self, traced: ir.PrimFunc, target: Target) -> None:
        # These passes say what the program means where its threads differ, and schedule nothing.
        settled = driver.run_passes(traced, order.UNTIL_RACES_RESOLVED, driver.Compilation(target)).trace[-1].func
        self.func = ir.with_body(settled, ir.rewrite(settled.body, _counted))
        self.storage = ir.Storage(self.func.body)
        #: The buffers that the user declared, and their names.
        self.names = _user_buffers(traced, self.func)
        self.launches: list[LaunchOutline] = []
        self._definitions: dict[ir.Var, list[Any]] = defaultdict(list)
        self._define(self.func.body, [])
        self._visit(self.func.body, (), None, set())

    def tiles(self) -> list[TileInfo]:
        found = []
        for site in (site for launch in self.launches for site in launch.sites):
            buffer = site.buffer if site.view is None else site.view
            shape = tuple(ir.show(n) if (size := ir.as_int(n)) is None else size for n in ir.shape_of(buffer))
            found.append(TileInfo(site.name, site.scope, shape, ir.dtype_of(buffer), site.launch.number))
        return list(dict.fromkeys(found))

    def written_by(self, stmt: ir.Stmt) -> list[ir.Buffer]:
        """What a statement writes itself, apart from those inside it."""
        accesses = ir.accesses(ir.own_exprs(stmt) if ir.blocks_of(stmt) else stmt)
        is_fence = ir.kind_of(stmt) is ir.Kind.SYNC
        return [self.storage.of(each.buffer) for each in accesses if each.writes and not is_fence]

    def with_definitions(self, nodes: list[Any]) -> list[Any]:
        parts, seen = list(nodes), set(ir.defined_in(nodes))
        for part in parts:
            for name in dict.fromkeys(ir.find(part, ir.Var)):
                if name not in seen:
                    seen.add(name)
                    parts += self._definitions.get(self.storage.of(name), ())
        return parts

    def _define(self, body: ir.Body, tests: list[ir.Expr]) -> None:
        """Finds what sets each scalar, and each buffer that the compiler made."""
        for stmt in ir.statements(body):
            if type(stmt) is ir.Bind:
                self._definitions[stmt.var].append(stmt.value)
            for buffer in self.written_by(stmt):
                if buffer not in self.names:
                    self._definitions[buffer] += [stmt, *tests]
            self._define(ir.blocks_of(stmt), [*tests, *ir.own_exprs(stmt)])

    def _visit(self, body: ir.Body, around: tuple[ir.Stmt, ...], launch: LaunchOutline | None, done: set[Any]) -> None:
        """`done` are the buffers whose stores a statement around these stands for."""
        stmts = ir.statements(body)
        for position, stmt in enumerate(stmts):
            if kernel := ir.Kernel.of(stmt):
                has_others = len(ir.kernels(self.func)) > 1
                self.launches.append(LaunchOutline(len(self.launches), kernel, _axes(kernel), has_others))
                self._visit(kernel.body, around, self.launches[-1], done)
                continue
            whole = [buffer for buffer in self._whole_writes(stmt) if buffer not in done] if launch else []
            if not ir.is_collective(stmt):
                self._visit_inside(stmt, around, launch, done | set(whole))
            for buffer in whole:
                if launch and not self._is_continued(stmts, position, buffer):
                    views = [view for view, base in self.storage.bases.items() if base == buffer and view in self.names]
                    for view in (None, *views) if ir.scope_of(buffer) in ON_CHIP else (None,):
                        launch.sites.append(WriteSite(self, launch, _so_far(stmts, position), buffer, view, around))

    def _visit_inside(self, stmt: ir.Stmt, around: tuple[ir.Stmt, ...], *rest: Any) -> None:
        for child in ir.blocks_of(stmt):
            self._visit(child, (*around, stmt), *rest)

    def _whole_writes(self, stmt: ir.Stmt) -> list[ir.Buffer]:
        """The user's buffers for which this statement counts as one write."""
        if not ir.blocks_of(stmt):
            return [buffer for buffer in dict.fromkeys(self.written_by(stmt)) if buffer in self.names]
        inside, own = list(ir.walk(stmt)), set(ir.defined_in(stmt))
        written = dict.fromkeys(buffer for each in inside for buffer in self.written_by(each))
        buffers = [buffer for buffer in written if buffer in self.names and buffer not in own]
        if ir.is_collective(stmt):
            return buffers
        if type(stmt) is not ir.For or any(ir.kind_of(each) is ir.Kind.SYNC for each in inside):
            return []
        if all(ir.location(each.span) == ir.location(stmt.span) for each in inside) and not names.loop_names(stmt.span):
            return buffers  # An operation that was traced to a loop.
        return [] if ir.shared_work(stmt) else [each for each in buffers if self._only_fills(stmt, inside, each)]

    def _only_fills(self, loop: ir.For, inside: list[ir.Stmt], buffer: ir.Buffer) -> bool:
        """Whether each thread's loop moves over the elements of a buffer, which nothing else in it looks at."""
        for stmt in inside:
            own = ir.own_exprs(stmt) if ir.blocks_of(stmt) else stmt
            if buffer not in self.written_by(stmt) and buffer in self.storage.read(own):
                return False
        stores = [each for each in ir.accesses(loop) if each.writes and self.storage.of(each.buffer) == buffer]
        moves = (loop.loop_var in ir.variables(self.with_definitions(each.starts)) for each in stores)
        return ir.scope_of(buffer) == "local" or all(moves)

    def _is_continued(self, stmts: list[ir.Stmt], position: int, buffer: ir.Buffer) -> bool:
        """Whether the same statement of the user's goes on to write the buffer. One that Python repeats does not."""
        stmt = stmts[position]
        for later in stmts[position + 1 :]:
            if ir.location(later.span) != ir.location(stmt.span):
                break
            if buffer in self._whole_writes(later):
                return type(stmt) is ir.Store or (type(later), ir.op_of(later)) != (type(stmt), ir.op_of(stmt))
        return False


def _so_far(stmts: list[ir.Stmt], position: int) -> list[ir.Stmt]:
    """A statement, and those before it that came from the same line."""
    first = position
    while first and ir.location(stmts[first - 1].span) == ir.location(stmts[position].span):
        first -= 1
    return [stmt for stmt in stmts[first : position + 1] if type(stmt) is not ir.AllocBuffer]


def _starts_anew(access: ir.Access) -> bool:
    """Whether an operation that may add to its destination does not."""
    if not access.writes:
        return False
    if access.op in ops.TILE_GEMMS:
        return ir.as_int(ir.args(access.call)[3]) == 0
    return access.op is ops.REDUCE and bool(ir.attrs(access.call).clear)


def _declared(func: ir.PrimFunc) -> Iterator[ir.Buffer]:
    return (name for name in ir.defined_in(func.body) if ir.is_buffer(name))


def _user_buffers(traced: ir.PrimFunc, settled: ir.PrimFunc) -> dict[ir.Buffer, str]:
    """Without the buffers that an operation makes for itself. A pass may have copied one, under a longer name."""
    lines: dict[ir.Buffer, set[Any]] = defaultdict(set)
    for stmt in ir.walk(traced.body):
        for name in () if ir.blocks_of(stmt) else ir.variables(stmt):
            lines[name].add(ir.location(stmt.span))
    written: dict[Any, dict[str, str]] = defaultdict(dict)
    for buffer in _declared(traced):
        name, place = names.assigned(buffer), ir.location(buffer.span)
        if ir.scope_of(buffer) not in ("var", "barrier") and (name or lines[buffer] - {place}):
            written[place][buffer.name] = name or buffer.name
    found = {param: param.name for param in settled.params if ir.is_buffer(param)}
    for buffer in _declared(settled):
        here = written[ir.location(buffer.span)]
        if original := names.among(buffer.name, here):
            found[buffer] = here[original]
    return found


def _axes(kernel: ir.Kernel) -> list[str]:
    written = names.block_names(kernel.span)
    given = [names.among(block.name, written) for block in kernel.blocks]
    rank = max((axis + 1 for axis in range(3) if given[axis] or ir.as_int(kernel.grid[axis]) != 1), default=1)
    return [name or block.name for name, block in zip(given[:rank], kernel.blocks, strict=False)]


def _counted(stmt: ir.Stmt) -> ir.Body:
    """A `while` loop that starts each iteration by binding its number, and the integer variables that it tests."""
    if type(stmt) is not ir.While:
        return stmt if ir.is_collective(stmt) else None
    tested = dict.fromkeys(load.source for load in ir.find(stmt.condition, ir.Load))
    kept = [each for each in tested if ir.scope_of(each) == "var" and ir.dtypes.is_integer(ir.dtype_of(each))]
    with ir.at(stmt.span):
        count, number = ir.buffer("iterations", [1], "int32", "var"), ir.var("iteration")
        heading = [ir.bind(number, ir.load(count, [0]))]
        for each in kept:
            heading.append(ir.bind(ir.var(names.assigned(each) or each.name, ir.dtype_of(each)), ir.load(each, [0])))
        body = [heading, ir.store(count, [0], ir.add(number, 1)), ir.rewrite(stmt.body, _counted)]
        return [ir.allocate(count), ir.store(count, [0], 0), ir.while_loop(stmt.condition, body)]


def _loop_variables(loop: ir.Stmt) -> tuple[ir.Var, dict[str, ir.Var]]:
    """Every loop counts from 0. Where the user's variables do not, its first statements derive them."""
    derived = []
    for stmt in ir.statements(loop.body):
        if type(stmt) is not ir.Bind or ir.location(stmt.span) != ir.location(loop.span):
            break
        derived.append(stmt.var)
    if type(loop) is ir.While:
        return derived[0], {each.name: each for each in derived[1:] or derived}
    written, candidates = names.loop_names(loop.span), [loop.loop_var, *derived]
    named = {name: each for each in candidates if (name := names.among(each.name, written))}
    if not written and ir.as_int(loop.extent) != 1:  # The source is gone, or has changed.
        named = {each.name: each for each in derived or candidates}
    return loop.loop_var, named
