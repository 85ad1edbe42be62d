"""Bounds on what the blocks of a call access, found without running them. An index that is loaded could be anything."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ... import ir
from ...ir import ops
from ...simulator.watching import Coordinates
from .outline import LaunchOutline, Outline, WriteSite

Blocks = tuple[range, ...]  #: Every combination of these indices along x, y and z.
_UNKNOWN_COUNT = 2**30


class Footprint(NamedTuple):
    memory: Any  #: Equal for the buffers that share their storage.
    buffer: ir.Buffer
    bounds: tuple[tuple[float, float], ...]  #: The least and the greatest index along each axis.

    def meets(self, other: Footprint) -> bool:
        if self.memory != other.memory or self.buffer != other.buffer:
            return bool(self.memory == other.memory)
        return all(a <= d and c <= b for (a, b), (c, d) in zip(self.bounds, other.bounds, strict=True))


def only(block: Coordinates) -> Blocks:
    return tuple(range(at, at + 1) for at in block)


def each_of(parts: list[Blocks]) -> list[Coordinates]:
    """In the order of a launch."""
    found = {block for part in parts for block in itertools.product(*part[::-1])}
    return [(x, y, z) for z, y, x in sorted(found)]


class Footprints:
    def __init__(self, outline: Outline, arguments: Mapping[str, Any]) -> None:
        self.outline, self.arguments, func = outline, arguments, outline.func
        scalars = (name for name in (*func.params, *ir.symbols(func)) if not ir.is_buffer(name))
        self._numbers = {name: value for name in scalars if isinstance(value := arguments.get(name.name), int | float)}
        #: The grid of each launch, and the facts that hold there. In a loop of launches, the largest grid.
        self.grids: list[Coordinates] = []
        self._facts: list[ir.Facts] = []
        self._repeats: list[int] = []
        facts = ir.Facts()
        for name, value in self._numbers.items():
            if isinstance(value, int):
                facts.define(name, ir.Index({}, int(value)))
        self._enter(func.body, facts, 1)

    def _enter(self, body: ir.Body, facts: ir.Facts, repeats: int) -> None:
        for stmt in ir.statements(body):
            if kernel := ir.Kernel.of(stmt):
                x, y, z = (self._most(size, facts) for size in kernel.grid)
                self.grids.append((x, y, z))
                self._facts.append(facts)
                self._repeats.append(repeats)
            else:
                count = self._most(stmt.extent, facts) if type(stmt) is ir.For else 1
                self._enter(ir.blocks_of(stmt), facts.inside(stmt), repeats * count)
            facts = facts.after(stmt)

    def size(self, node: ir.Expr) -> int:
        """An expression of the run-time sizes."""
        return self._most(node, self._facts[0])

    def _most(self, node: ir.Expr, facts: ir.Facts) -> int:
        try:
            return max(int(ir.tabulate(node, self._numbers)), 0)
        except KeyError:
            return int(min(max(facts.exact(node).high, 0), 2**31))

    def _walk(self, launch: LaunchOutline, blocks: Blocks) -> Iterator[tuple[ir.Stmt, ir.Facts, int]]:
        """Each statement that the blocks may reach, the facts there, and how often the serial loops repeat it."""

        def visit(body: ir.Body, facts: ir.Facts, repeats: int) -> Iterator[tuple[ir.Stmt, ir.Facts, int]]:
            for stmt in ir.statements(body):
                yield stmt, facts, repeats
                inner, count = ir.blocks_of(stmt), 1
                if type(stmt) is ir.IfThenElse and (holds := ir.as_int(facts.decide(stmt.condition))) is not None:
                    inner = inner[:1] if holds else inner[1:]
                elif type(stmt) is ir.For:
                    count = self._most(stmt.extent, facts)
                if inner and count:
                    yield from visit(inner, facts.inside(stmt), repeats * (count if count < _UNKNOWN_COUNT else 1))
                facts = facts.after(stmt)
                is_index = type(stmt) is ir.Bind and ir.dtypes.is_integer(ir.dtype_of(stmt.var))
                if is_index and (value := facts.index(stmt.var)).low == value.high:
                    facts.define(stmt.var, ir.Index({}, int(value.low)))

        facts = self._facts[launch.number].in_kernel(launch.kernel)
        for name, along in zip(launch.kernel.blocks, blocks, strict=True):
            if len(along) == 1:
                facts.define(name, ir.Index({}, along[0]))
            else:
                facts.declare(name, along[0], along[-1])
        return visit(launch.kernel.body, facts, self._repeats[launch.number])

    def counts(self, launch: LaunchOutline, block: Coordinates) -> Callable[[WriteSite], int]:
        """How often a block may make each write. A loop whose length the data decides counts once."""
        repeats = {stmt: count for stmt, _, count in self._walk(launch, only(block))}
        return lambda site: repeats.get(site.stmts[-1], 0)

    def footprint(self, buffer: ir.Buffer, bounds: Any) -> Footprint:
        root = self.outline.storage.of(buffer)
        tensor = self.arguments.get(root.name) if root in set(self.outline.func.params) else None
        return Footprint(
            tensor.untyped_storage().data_ptr() if isinstance(tensor, torch.Tensor) else root.name, buffer, bounds
        )

    def of(self, launch: LaunchOutline, blocks: Blocks, writes: bool) -> set[Footprint]:
        """What the blocks may write of global memory, or else what they may read."""
        found = set()
        for stmt, facts, _ in self._walk(launch, blocks):
            for access in ir.accesses(ir.own_exprs(stmt) if ir.blocks_of(stmt) else stmt):
                is_read = access.reads or bool(access.call is not None and ir.any_attr(access.call, "combiner"))
                if access.scope == "global" and (access.writes if writes else is_read):
                    starts = [facts.exact(start) for start in access.starts]
                    extents = (
                        [facts.exact(each).high for each in access.extents] if access.extents else [1] * len(starts)
                    )
                    bounds = tuple((at.low, at.high + n - 1) for at, n in zip(starts, extents, strict=True))
                    found.add(self.footprint(access.buffer, bounds))
        return found

    def writers(self, launch: LaunchOutline, wanted: set[Footprint]) -> list[Blocks]:
        """The blocks that may write any of this, found by halving the grid."""

        def written(blocks: Blocks) -> set[Footprint]:
            return {each for each in self.of(launch, blocks, True) if any(map(each.meets, wanted))}

        def search(blocks: Blocks, found: set[Footprint], axes: list[int]) -> list[Blocks]:
            axes = [axis for axis in axes if len(blocks[axis]) > 1]
            if not found or not axes:
                return [blocks] if found else []
            axis, middle = axes[0], len(blocks[axes[0]]) // 2
            parts = blocks[axis][:middle], blocks[axis][middle:]
            halves = [(half, written(half)) for half in ((*blocks[:axis], part, *blocks[axis + 1 :]) for part in parts)]
            if all(inside == found for _, inside in halves):  # This axis tells nothing.
                return search(blocks, found, axes[1:])
            return [each for half, inside in halves for each in search(half, inside, axes)]

        grid = tuple(map(range, self.grids[launch.number]))
        return search(grid, written(grid), [2, 1, 0]) if wanted and all(grid) else []

    def needed(self, launch: LaunchOutline, blocks: list[Coordinates]) -> list[list[Coordinates] | None]:
        """For each launch, the blocks that must run for these to read what they would in a whole call. None is all."""
        launches = self.outline.launches
        if max(self._repeats[: launch.number + 1]) > 1:
            return [None] * len(launches)
        chosen: list[list[Coordinates] | None] = [blocks if each is launch else [] for each in launches]
        if ir.calls(self.outline.func.body, ops.FROM_ADDRESS):
            return [None] * launch.number + chosen[launch.number :]
        wanted: set[Footprint] = set()
        parts = [only(block) for block in blocks]
        for number in reversed(range(launch.number)):
            reader = launches[number + 1]
            wanted = wanted.union(*(self.of(reader, part, False) for part in self._with_peers(reader, parts)))
            parts = self.writers(launches[number], wanted)
            chosen[number] = each_of(parts)
        return chosen

    def _with_peers(self, launch: LaunchOutline, parts: list[Blocks]) -> list[Blocks]:
        """One box around some blocks and those that run with them: their clusters, or all that may wait together."""
        kernel, grid = launch.kernel, self.grids[launch.number]
        waits = ir.calls(kernel.body, ops.SYNC_GRID) or ir.calls(ir.find(kernel.body, ir.While), *ir.ATOMICS)
        box = []
        for axis, size in enumerate(grid if waits else kernel.options.cluster or (1, 1, 1)) if parts else ():
            first, last = min(part[axis][0] for part in parts), max(part[axis][-1] for part in parts)
            box.append(range(first // size * size, math.ceil((last + 1) / size) * size))
        return [tuple(box)] if box else []
