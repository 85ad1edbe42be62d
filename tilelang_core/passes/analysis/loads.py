"""Which loads may run ahead of the code that uses them, and the part of the program that must run with them.

A shared tile is a stream if every use of it follows a load that replaces it, in the same block. Nothing flows from
one load's contents to the next, so each can have a stage of its own.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ... import ir
from ...ir import ops
from ...layout.algebra import Layout
from ..building import allocations, regions
from ..driver import Compilation
from ..records import PipelineRecord
from .divergence import Divergence
from .tile_loads import loaded_region, loaded_tile

_STAGE_ALIGNMENT = 128  # In bytes, so that every stage suits a bulk copy and meets the banks as the first does.
_WORTH_A_WARNING = 4096  # The bytes of a tile whose narrow loads cost much.


@dataclass
class Filling:
    """One filling of a stream: its loads, then its readers, as positions in a block."""

    buffer: ir.Buffer
    block: ir.Stmt
    around: tuple[ir.Stmt, ...]  #: The compound statements that enclose the block, outermost first.
    facts: ir.Facts
    loads: list[int]
    readers: list[int]

    def statements(self, positions: Iterable[int]) -> list[ir.Stmt]:
        stmts = ir.statements(self.block)
        return [stmts[position] for position in positions]

    @property
    def copies(self) -> list[ir.Stmt]:
        return self.statements(self.loads)

    @property
    def loop(self) -> ir.Stmt | None:
        """The nearest pipelined loop around it."""
        return next((stmt for stmt in reversed(self.around) if stages_of(stmt)), None)


Streams = dict[ir.Buffer, list[Filling]]
Declined = tuple[Filling, str]  #: A load that cannot run ahead, and why.


def stages_of(stmt: ir.Stmt | None) -> int:
    return ir.attrs(stmt).stages if type(stmt) is ir.For else 0


def pipelined(body: ir.Body) -> list[ir.For]:
    return [loop for loop in ir.find(body, ir.For) if stages_of(loop)]


def loading_loop(body: ir.Body) -> ir.For | None:
    """The first pipelined loop that loads a shared tile."""
    loading = (loop for loop in pipelined(body) if any(loaded_tile(each) is not None for each in ir.walk(loop)))
    return next(loading, None)


def first_call(body: ir.Body, effects: ir.Effect) -> str | None:
    """The first call that may have one of these effects, as a remark names it."""
    for stmt in ir.walk(body) if ir.calls_that_may(body, effects) else ():
        calls = ir.calls_that_may(stmt, effects)
        if calls and not ir.calls_that_may(ir.blocks_of(stmt), effects) and (op := ir.op_of(calls[0])):
            return f"`{op.name}` at line {ir.location(stmt.span)[1]}"
    return None


def find_streams(kernel: ir.Kernel, body: ir.Stmt, facts: ir.Facts) -> tuple[Streams, list[Declined]]:
    """The shared tiles that are streams, each with the places where it is filled; and the loads of other tiles."""
    fillings: Streams = defaultdict(list)
    covered: Counter[ir.Buffer] = Counter()
    rewritten: set[ir.Buffer] = set()  # Written within a filling, perhaps by another whose reads then count twice.

    def search(block: ir.Stmt, around: tuple[ir.Stmt, ...], here: ir.Facts) -> None:
        current: dict[ir.Buffer, Filling] = {}
        for position, stmt in enumerate(ir.statements(block)):
            tile = loaded_tile(stmt)
            if tile is not None and (tile not in current or current[tile].readers):
                current[tile] = Filling(tile, block, around, here, [], [])
                fillings[tile].append(current[tile])
            for access in ir.accesses(stmt) if current else ():
                filling = current.get(access.buffer)
                if filling and (access.buffer.same_as(tile) or not access.writes):
                    covered[access.buffer] += 1
                    positions = filling.loads if access.writes else filling.readers
                    if position not in positions:
                        positions.append(position)
                elif filling:
                    rewritten.add(access.buffer)
            if tile is None and not ir.is_collective(stmt):
                for child in ir.blocks_of(stmt):
                    search(child, (*around, stmt), here.inside(stmt))
            here = here.after(stmt)

    search(body, (), facts)
    total, storage = Counter(access.buffer for access in ir.accesses(body)), ir.Storage(body)

    def why_not(buffer: ir.Buffer, found: list[Filling]) -> str | None:
        copies = [stmt for filling in found for stmt in filling.copies]
        if storage.is_viewed(buffer):
            return "a view shares its memory"
        if buffer in storage.by_address(body):
            return "an instruction goes by its addresses"
        if any(ir.attrs(loop).layout and Divergence.of(kernel).shows_in(loop) for loop in ir.find(copies, ir.For)):
            return "what it loads depends on which thread runs an iteration"
        if buffer in rewritten or covered[buffer] != total[buffer]:
            return (
                "something else writes it, or reads what an earlier iteration or another branch loaded; "
                "load all of it in every iteration, with zeros where there is nothing to load"
            )
        if len(found) > 1 and not all(regions.is_whole(loaded_region(stmt)) for stmt in copies):
            return "it is loaded in several places, and not whole in each"
        if any(_overlap(*pair) for filling in found for pair in itertools.combinations(filling.copies, 2)):
            return "two of its loads write the same elements"
        if not all(filling.readers for filling in found):
            return "nothing reads what one of its loads brings"
        if any(ir.has_jump(each.statements(range(each.loads[0], each.readers[-1] + 1))) for each in found):
            return "a break, continue or return lies between its load and its last reader"
        return None

    reasons = {buffer: why for buffer, found in fillings.items() if (why := why_not(buffer, found))}
    streams = {buffer: found for buffer, found in fillings.items() if buffer not in reasons}
    return streams, [(filling, why) for buffer, why in reasons.items() for filling in fillings[buffer]]


def _overlap(first: ir.Stmt, second: ir.Stmt) -> bool:
    """Whether two loads of a tile have an element in common. Once they run ahead, either may land last."""
    a, b = (
        [range(at.value, at.value + size.value) for at, size in _axes(loaded_region(each))] for each in (first, second)
    )
    return all(x.start < y.stop and y.start < x.stop for x, y in zip(a, b, strict=True))


def _axes(region: ir.Region) -> Iterable[tuple[ir.Expr, ir.Expr]]:
    return zip(ir.starts(region), ir.extents(region), strict=True)


def remark_declined(declined: Iterable[Declined], compilation: Compilation) -> None:
    """Only in a loop of several stages does the program ask for its loads to run ahead."""
    for filling, why in declined:
        if stages_of(filling.loop) > 1:
            compilation.warn(f"`{filling.buffer.name}` is not loaded ahead: {why}", filling.copies[0].span)


def narrow_copies(fillings: Iterable[Filling]) -> dict[ir.Stmt, int]:
    """The pipelined copies of large tiles from rows that do not all start on 16 bytes, with the bytes between rows."""
    large = (each for each in fillings if each.loop is not None and ir.bytes_of(each.buffer) >= _WORTH_A_WARNING)
    found = {}
    for copy in (copy for each in large for copy in each.copies if ir.op_of(copy) is ops.COPY):
        region = ir.args(copy)[0]
        strides, bits = [*map(ir.as_int, ir.strides_of(region.source))], ir.dtypes.bits(ir.dtype_of(region))
        *across, along = regions.long_axes(region) or [-1]
        pitch = strides[across[-1]] if across and strides[along] == 1 and bits >= 8 else None
        if pitch and pitch * bits // 8 % 16:
            found[copy] = pitch * bits // 8
    return found


def warn_of_narrow(fillings: Iterable[Filling], compilation: Compilation) -> None:
    for copy, pitch in narrow_copies(fillings).items():
        tensor, width = ir.args(copy)[0].source, math.gcd(pitch, 16)
        compilation.warn(
            f"the rows of `{tensor.name}` are {pitch} bytes apart, so this load moves only "
            f"{width} of a possible 16 bytes at a time{', and not in the background' * (width < 4)}; "
            f"pad them to a multiple of {128 // ir.dtypes.bits(ir.dtype_of(tensor))} elements",
            copy.span,
        )


def overwritten_by(written: set[ir.Buffer], compilation: Compilation) -> Callable[[ir.Buffer], bool]:
    """A test of whether writing these buffers may change another. A tensor at an address may lie in any other."""
    anywhere = {call.args[0] for call in ir.calls(compilation.func.body, ops.FROM_ADDRESS)}
    tensors = {each for each in written if ir.scope_of(each) == "global"}
    reach_all = bool(tensors & anywhere or (tensors and compilation.variant.aliased))

    def may_change(buffer: ir.Buffer) -> bool:
        is_reached = ir.scope_of(buffer) == "global" and (reach_all or (bool(tensors) and buffer in anywhere))
        return buffer in written or is_reached

    return may_change


class Slicer:
    """Finds the statements of a region that some of its statements depend on, to run them elsewhere or earlier.

    `is_stable` says whether a variable or buffer that the region does not compute has its value there too.
    """

    def __init__(self, region: ir.Stmt, storage: ir.Storage, is_stable: Callable[[ir.Var], bool]) -> None:
        self.region, self.storage, self.is_stable = region, storage, is_stable
        self.parents: dict[ir.Stmt, ir.Stmt | None] = {}
        self.sources: dict[ir.Var, list[ir.Stmt]] = defaultdict(list)
        self.jumps: dict[ir.Stmt | None, list[ir.Stmt]] = defaultdict(list)
        self._index(region, None, None)

    def _index(self, block: ir.Stmt, parent: ir.Stmt | None, loop: ir.Stmt | None) -> None:
        for stmt in ir.statements(block):
            self.parents[stmt] = parent
            if type(stmt) in (ir.Break, ir.Continue):
                self.jumps[loop].append(stmt)
            elif ir.op_of(stmt) is ops.THREAD_RETURN:
                self.jumps[None].append(stmt)
            children = [] if ir.is_collective(stmt) else ir.blocks_of(stmt)
            if not children:
                for name in self._provided_by(stmt):
                    self.sources[name].append(stmt)
            for child in children:
                self._index(child, stmt, stmt if type(stmt) in (ir.For, ir.While) else loop)

    def _provided_by(self, stmt: ir.Stmt) -> list[ir.Var]:
        """The names that a slice can get only by running this statement too."""
        defined = [] if ir.is_collective(stmt) else ir.defined_in(stmt)
        names = [name for name in defined if not ir.is_buffer(name) or ir.scope_of(name) in (*ir.PRIVATE, "global")]
        return names + [buffer for buffer in self.storage.written(stmt) if ir.scope_of(buffer) in ir.PRIVATE]

    def _can_run_alone(self, stmt: ir.Stmt, own: list[ir.Stmt]) -> bool:
        """Whether one thread can run a statement's `own` part early without anything else noticing."""
        if ir.is_collective(stmt) or type(stmt) is ir.AttrStmt:
            return False
        for call in ir.find(own, ir.Call):
            if ir.kind_of(call) in (ir.Kind.THREAD, ir.Kind.SYNC) and ir.op_of(call) is not ops.THREAD_RETURN:
                return False
        return all(ir.scope_of(buffer) in ir.PRIVATE for buffer in self.storage.written(own))

    def needed(self, loads: list[ir.Stmt]) -> set[ir.Stmt] | str:
        """The loads and all they depend on, or why they cannot move."""
        kept: set[ir.Stmt] = set()
        pending = [*loads, *self.jumps[None]]
        while pending:
            stmt = pending.pop()
            if stmt is None or stmt in kept:
                continue
            kept.add(stmt)
            is_load, line = stmt in loads, ir.location(stmt.span)[1]
            own = [stmt] if is_load or not ir.blocks_of(stmt) else ir.own_exprs(stmt)
            if not is_load and not self._can_run_alone(stmt, own):
                return f"it depends on line {line}, which cannot run ahead"
            pending += [self.parents[stmt], *self.jumps.get(stmt, ())]
            names = ir.variables(own) - (self.storage.written(stmt) if is_load else set())
            for name in sorted(names, key=lambda each: each.name):
                if not self.is_stable(name):
                    return f"it depends on `{name.name}` at line {line}, which is not known ahead"
                pending += self.sources.get(name, [])
        return kept

    def project(self, kept: set[ir.Stmt], replaced: Mapping[ir.Stmt, ir.Body]) -> ir.Stmt:
        """The region with only these statements, and the assumptions about them, on which their lowering may rely."""
        dropped = {name for name, sources in self.sources.items() if sources[0] not in kept}
        facts = [stmt for stmt in self.parents if ir.op_of(stmt) is ops.ASSUME and ir.is_arithmetic(ir.args(stmt))]
        kept = kept | {stmt for stmt in facts if not ir.variables(stmt) & dropped}
        return ir.rewrite(self.region, lambda stmt: replaced.get(stmt, None if stmt in kept else []))


def versioned(buffer: ir.Buffer, layout: Layout, stages: int, produced: bool = False) -> ir.Stmt:
    """The allocation of a stream with a stage axis in front. Its pipeline orders its accesses itself."""
    size, alignment = allocations.footprint(buffer, layout)
    stage_bytes = allocations.round_up(size, max(alignment, _STAGE_ALIGNMENT))
    stacked = layout.stacked(stages, stage_bytes * 8 // ir.dtypes.bits(ir.dtype_of(buffer)))
    with ir.at(buffer.span):
        ring = ir.buffer(buffer.name, stacked.shape, ir.dtype_of(buffer), "shared")
        return ir.allocate(ring, layout=stacked, stages=stages, managed=True, produced=produced)


def at_stage(root: ir.Stmt, stages: Mapping[ir.Buffer, tuple[ir.Buffer, ir.Expr]]) -> ir.Stmt:
    """With each access of a stream going to this stage of its versioned buffer."""

    def access(node: ir.Expr) -> ir.Expr:
        buffer = node.buffer if type(node) is ir.Store else node.source
        if buffer not in stages:
            return node
        ring, stage = stages[buffer]
        if type(node) is ir.Store:
            return ir.Store(ring, node.value, [stage, *node.indices], node.span)
        if type(node) is ir.Load:
            return ir.load(ring, [stage, *node.indices])
        return ir.region(ring, [stage, *ir.starts(node)], [1, *ir.extents(node)])

    def axis(call: ir.Call) -> ir.Expr:
        op, options = ir.op_of(call), ir.attrs(call)
        if op in (ops.REDUCE, ops.SCAN) and call.args[0].source in stages:
            return op(*call.args, **options.replace(dim=options.dim + 1).given)
        return call

    return ir.replace(ir.replace(root, ir.Call, axis), (ir.Load, ir.Store, ir.Region), access)


def describe_loop(loop: ir.For, kind: str, roles: list[Any], buffers: list[Any]) -> PipelineRecord:
    """An entry of `Compilation.pipelines`."""
    line, iterations = ir.location(loop.span)[1], ir.as_int(loop.extent)
    return {"lineno": line, "kind": kind, "iterations": iterations, "roles": roles, "buffers": buffers}


def describe(filling: Filling, stages: int, full: ir.Buffer | None, empty: ir.Buffer | None) -> dict[str, object]:
    """A stream as `Compilation.pipelines` lists it."""
    lines = [ir.location(stmt.span)[1] for stmt in filling.statements([filling.loads[0], *filling.readers])]
    names = [None if barrier is None else str(barrier.name) for barrier in (full, empty)]
    return {
        "name": str(filling.buffer.name),
        "stages": stages,
        "bytes": ir.bytes_of(filling.buffer),
        "lineno": lines[0],
        "full": names[0],
        "empty": names[1],
        "readers": lines[1:],
    }
