"""A block of statements as tasks: what each uses, and roughly how long it takes. Their conflicts are its dependences.

A resource is a buffer or a variable, and a set of them is the bits of an integer. The variable that numbers a
pipeline's stage also stands for that stage: its wait and its release write it, and its readers read it.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ... import ir
from ...hardware.target import Target
from ...ir import Effect, ops
from ...layout.algebra import REGISTER
from ..building import allocations, regions
from ..driver import Compilation
from . import budgets
from .gemm import Gemm, automatic_gemm, released_by

#: Cycles of one multiprocessor. They only have to rank the orders of a loop.
_SHUFFLES, _GLOBAL_LATENCY = 60, 400
_SHARED_BYTES, _GLOBAL_BYTES = 128, 40  # In a cycle.
_SPECIAL = 8  # An exponential or a division, in multiplications.
_UNKNOWN_EXTENT = 8


class TaskKind(enum.Enum):
    WORK = "the threads compute"
    PRODUCT = "it starts a GEMM, which then runs in the background"
    WAIT = "it waits for a stage to be filled"
    RELEASE = "it hands a stage back, once the GEMMs that read it have finished"
    OPAQUE = "nothing may change places with it, and no GEMM stays in flight across it"


@dataclass(frozen=True)
class Task:
    """One statement of a block."""

    stmt: ir.Stmt
    kind: TaskKind
    reads: int
    writes: int
    replaces: int = 0  #: The fragments whose old contents it has no use for.
    cycles: int = 0  #: Of the threads; of the tensor cores for a product; of the stage's load for a wait.
    stages: int = 0  #: Of the ring that it releases.
    ring: int = 0  #: The stage, for a wait or a release.

    def precedes(self, later: Task) -> int:
        """The resources for whose sake a later task must stay after this one."""
        return self.writes & (later.reads | later.writes) | self.reads & later.writes


class LoopResources:
    """Numbers what the statements of one loop use, and describes each as a task."""

    def __init__(self, loop: ir.For, kernel: ir.Kernel, threads: int, compilation: Compilation) -> None:
        self.loop, self.threads, self.target = loop, threads, compilation.target
        self.storage, self.bits = ir.Storage(kernel.body), dict[Any, int]()
        self.layouts = allocations.layouts(kernel.body, "fragment")
        tiles = allocations.declared(allocations.without_unused(kernel.body), "shared")
        self.rings = {tile for tile, notes in tiles.items() if notes.produced}
        self.stage_bytes: dict[ir.Var, dict[ir.Buffer, int]] = {}
        for access in ir.accesses(loop.body):
            if access.buffer in self.rings and type(stage := access.starts[0]) is ir.Var:
                size = ir.bytes_of(access.buffer) // tiles[access.buffer].stages
                self.stage_bytes.setdefault(stage, {})[access.buffer] = size
        waited = Counter(call.args[0].source for call in ir.calls(loop.body, ops.MBARRIER_WAIT))
        #: A second filling of a ring may need the release of the first.
        self.refills = max(waited.values(), default=0) > 1
        staging = sum(ir.bytes_of(tile) for tile, notes in tiles.items() if notes.managed and not notes.stages)
        #: The tiles fit only by sharing memory, so none may live longer than it does now.
        self.is_crowded = budgets.spare_bytes(kernel, self.target, {}) + staging < 0 or any(compilation.economy)
        self.may_alias = compilation.variant.aliased or bool(ir.calls(kernel.body, ops.FROM_ADDRESS))

    def of(self, names: Iterable[Any]) -> int:
        bits = (self.bits.setdefault(name, 1 << len(self.bits)) for name in names)
        return functools.reduce(operator.or_, bits, 0)

    def registers(self, fragment: ir.Buffer) -> int:
        """Of each thread."""
        layout, bits = self.layouts.get(fragment), ir.dtypes.bits(ir.dtype_of(fragment))
        return -(-layout.extent(REGISTER) * bits // 32 if layout else -ir.bytes_of(fragment) // (4 * self.threads))

    def memories(self, buffers: Iterable[ir.Buffer]) -> int:
        def memory(buffer: ir.Buffer) -> Any:
            scope = ir.scope_of(buffer)
            is_one = self.may_alias if scope == "global" else scope == "shared" and self.is_crowded
            return scope if is_one and buffer not in self.rings else buffer

        return self.of(map(memory, buffers))

    def task(self, stmt: ir.Stmt) -> Task:
        reads = self.of(ir.variables(stmt)) | self.memories(self.storage.touched(stmt))
        writes = self.of(ir.defined_in(stmt)) | self.memories(self.storage.written(stmt))
        lanes, order = self.of(["lanes"]), self.of(["order"]) * self.refills
        if ir.op_of(stmt) is ops.MBARRIER_WAIT and (stage := self.stage(stmt)) is not None:
            load = _GLOBAL_LATENCY + sum(self.stage_bytes[stage].values()) // _GLOBAL_BYTES
            return Task(stmt, TaskKind.WAIT, reads, self.of([stage]) | order, cycles=load, ring=self.of([stage]))
        release = released_by(stmt) if type(stmt) is ir.IfThenElse else None
        if release is not None and (stage := self.stage(stmt.then_case)) is not None:
            writes = self.of([stage]) | order
            return Task(stmt, TaskKind.RELEASE, reads | lanes, writes, stages=release.depth, ring=self.of([stage]))
        if ir.op_of(stmt) is ops.SYNC_WARP:
            return Task(stmt, TaskKind.WORK, reads, lanes)
        replaces, cycles = self.of(_replaced(stmt)), self.cycles(stmt)
        if automatic_gemm(stmt):
            return Task(stmt, TaskKind.PRODUCT, reads, writes, replaces, cycles)
        if released_by(stmt) is not None or not all(map(_is_movable, ir.find(stmt, ir.Call))):
            return Task(stmt, TaskKind.OPAQUE, reads, writes, replaces, cycles)
        in_memory = any(access.scope in ("shared", "global") for access in ir.accesses(stmt))
        return Task(stmt, TaskKind.WORK, reads | lanes * in_memory, writes, replaces, cycles)

    def stage(self, stmt: ir.Stmt) -> ir.Var | None:
        (index,) = ir.starts(ir.args(stmt)[0])
        return index if type(index) is ir.Var and index in self.stage_bytes else None

    def cycles(self, stmt: ir.Stmt) -> int:
        if gemm := Gemm.of(stmt):
            return _gemm_cycles(gemm, self.target)
        if loop := ir.ParallelLoop.of(stmt):
            return self.vector_cycles(stmt, loop.extents, _operations(loop.body))
        if is_shared_sum(stmt):  # A bulk copy will do it.
            return 0
        if ir.is_collective(stmt):
            is_fold = ir.op_of(stmt) not in (ops.COPY, ops.FILL)
            return self.vector_cycles(stmt, ir.extents(ir.args(stmt)[0]), 1) + _SHUFFLES * is_fold
        inner = sum(map(self.cycles, ir.statements(ir.blocks_of(stmt))))
        if type(stmt) is ir.IfThenElse:  # Most often a mask that few tiles need.
            return inner // 2
        return inner * (ir.as_int(stmt.extent) or _UNKNOWN_EXTENT) if type(stmt) is ir.For else inner

    def vector_cycles(self, stmt: ir.Stmt, extents: Iterable[ir.Expr], operations: int) -> int:
        elements = math.prod(ir.as_int(extent) or _UNKNOWN_EXTENT for extent in extents)
        cycles = 2 * elements * operations // self.target.float_rate
        for access in ir.accesses(stmt):
            if access.scope in ("shared", "global"):
                size = min(elements, math.prod(ir.as_int(each) or elements for each in ir.shape_of(access.buffer)))
                cycles += size * ir.dtypes.bits(ir.dtype_of(access.buffer)) // (8 * _SHARED_BYTES)
        return cycles


def is_shared_sum(stmt: ir.Stmt) -> bool:
    """Whether a statement adds a shared tile to a tensor, in no particular order."""
    if ir.op_of(stmt) is not ops.COPY or (ir.attrs(stmt).combiner, ir.attrs(stmt).order) != ("sum", "relaxed"):
        return False
    return [ir.scope_of(region.source) for region in ir.args(stmt)] == ["shared", "global"]


def _is_movable(call: ir.Call) -> bool:
    """Whether its operands say all that it does. A GEMM inside another statement is waited for there."""
    if gemm := Gemm.of(call):
        return not gemm.in_background
    if ir.op_of(call) is ops.ATOMIC:
        return not ir.may(call, Effect.PUBLISHES)
    if ir.any_attr(call, "combiner") and ir.op_of(call) in (ops.COPY, ops.FILL):
        return ir.attrs(call).order == "relaxed"
    return ir.kind_of(call) is not ir.Kind.SYNC and not ir.may(call, ~(Effect.VARIES | Effect.CROSS_LANE))


def _replaced(stmt: ir.Stmt) -> list[ir.Buffer]:
    """The buffers that a statement overwrites. It guides estimates only, so one arm of a branch is enough."""
    if gemm := Gemm.of(stmt):
        return [gemm.c.buffer] if ir.as_int(gemm.accumulate) == 0 else []
    if type(stmt) is ir.IfThenElse:
        return [buffer for each in ir.statements(stmt.then_case) for buffer in _replaced(each)]
    found = ir.accesses(stmt)
    read = {access.buffer for access in found if access.reads}
    if loop := ir.ParallelLoop.of(stmt):
        stores = [each for each in ir.statements(loop.body) if type(each) is ir.Store]
        return [store.buffer for store in stores if regions.stores_whole(loop, store) and store.buffer not in read]
    if ir.op_of(stmt) not in (ops.COPY, ops.FILL):
        return []
    return [access.buffer for access in found if access.writes and access.buffer not in read]


def _operations(body: ir.Stmt) -> int:
    """A loop's float arithmetic for each element, in multiplications. Two operations often fuse."""
    nodes = ir.find(body, (ir.Add, ir.Sub, ir.Mul, ir.Div, ir.Min, ir.Max, ir.Cast, ir.Select, ir.Call))
    floats = [node for node in nodes if ir.dtypes.is_float(ir.dtype_of(node)) or type(node) is ir.Call]
    special = sum(type(node) is ir.Div or ir.op_of(node) in ops.MATH.values() for node in floats)
    return max(special * _SPECIAL, (len(floats) + 1) // 2, 1)


def _gemm_cycles(gemm: Gemm, target: Target) -> int:
    """The longer of its arithmetic and its reads of shared memory, where each set of warps reads its own operands."""
    (m, n, k), (down, across), bits = gemm.size, gemm.warps, ir.dtypes.bits(gemm.options.types[0])
    warps = gemm.family(target).warps
    rows = gemm.instruction(target).shape[0] * warps if gemm.in_background else m // down
    elements = n * k * (m // rows) + m * k * across * (ir.scope_of(gemm.a.buffer) == "shared")
    return max(m * n * k * bits // (8 * target.gemm_rate), elements * bits // (8 * _SHARED_BYTES))
