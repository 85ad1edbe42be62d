"""ldmatrix and stmatrix: copies between registers and shared memory, wherever the layouts allow.

Both move 8x8 matrices of 16-bit elements: a lane holds one word of each, four lanes make a 16-byte row, and each lane
gives the address of one row. The transposed forms read the rows down the lanes instead.
"""

from __future__ import annotations

import math

import numpy as np

from .. import ir
from ..hardware.family import Family
from ..ir import ops
from ..layout.algebra import OFFSET, REGISTER, Layout
from ..passes.analysis.lane_exchanges import may_move_matrices
from ..passes.thread.lowering.context import Lowering, unrolled
from ..targets.cfamily.emitter import CEmitter
from ..targets.cfamily.syntax import Code, call
from ..targets.cuda import ptx
from ..targets.writer import size


class _MatrixMove(Family):
    def element(self, store: ir.Store, loads: list[ir.Load], layout: Layout) -> ir.Load | None:
        """The element of shared memory, if the instruction could make a store's one access of it."""
        raise NotImplementedError

    def lower(self, stmt: ir.Stmt, lowering: Lowering, facts: ir.Facts) -> ir.Body:
        """The program's own instruction needs each 16 bytes of a row in one piece."""
        (row,) = (each for each in ir.args(stmt) if ir.scope_of(each.source) == "shared")
        layout, length = lowering.layout(row.source), ir.extents(row)[-1].value
        offsets = layout.position(OFFSET, list(np.indices(layout.shape))).reshape(-1)
        runs = offsets[: len(offsets) // length * length].reshape(-1, length)
        if (runs != runs[:, :1] // length * length + np.arange(length)).any():
            raise ir.error(
                f"the layout of `{row.source.name}` splits or misaligns the rows of 16 bytes that {self.name} moves",
                "give it a layout that moves them only as wholes, such as make_swizzled_layout",
            )
        return None

    def lower_loop(self, loop: ir.ParallelLoop, layout: Layout, lowering: Lowering, facts: ir.Facts) -> ir.Body:
        whole_warps = facts.group[0] % 32 == 0 and facts.group[1] % 32 == 0
        padded = any(layout.covered(dim) != size for dim, size in enumerate(layout.shape))
        if not whole_warps or padded or not may_move_matrices(loop):
            return None
        loads = [load for load in ir.find(loop.body.value, ir.Load) if ir.scope_of(load.source) == "shared"]
        if (element := self.element(loop.body, loads, layout)) is None:
            return None
        bits, indices = ir.dtypes.bits(ir.dtype_of(element)), list(element.indices)
        if bits not in (8, 16, 32) or layout.extent(REGISTER) * bits % 32:
            return None
        if ir.find(indices, ir.Load) or lowering.kernel.thread in ir.variables(indices):
            return None
        return _Mover(loop, layout, self.spells[0], element, lowering, facts).lower()

    def variant(self, node: ir.Call, count: int) -> tuple[str, str]:
        """The instruction for so many matrices, and the name of its helper."""
        form = f"x{count}{'.trans' if ir.attrs(node).transpose else ''}"
        return f"{self.name}.sync.aligned.m8n8.{form}.shared.b16", f"{self.name}_{form.replace('.', '_')}"


class Ldmatrix(_MatrixMove):
    name = feature = "ldmatrix"
    lowers = spells = (ops.LDMATRIX,)

    def element(self, store: ir.Store, loads: list[ir.Load], layout: Layout) -> ir.Load | None:
        fits = ir.scope_of(store.buffer) == "fragment" and len(loads) == 1 and not ir.find(store.value, ir.Call)
        return loads[0] if fits else None

    def op_ldmatrix(self, node: ir.Call, emitter: CEmitter) -> Code:
        text, name = self.variant(node, count := size(node.args[0]) // 4)
        outputs, words = ptx.registers("to", "uint32", count, "="), "auto to = (uint32_t*)registers;"
        body = ptx.asm(f"{text} {ptx.vector(0, count)}, [%{count}];", outputs, [ptx.shared("row")])
        helper = emitter.define(name, "void", "void* registers, const void* row", words, body)
        return call(helper, *emitter.arguments(node))


class Stmatrix(_MatrixMove):
    name = feature = "stmatrix"
    lowers = spells = (ops.STMATRIX,)

    def element(self, store: ir.Store, loads: list[ir.Load], layout: Layout) -> ir.Load | None:
        fits = ir.scope_of(store.buffer) == "shared" and not loads and not layout.replicas and ir.is_pure(store.value)
        return ir.load(store.buffer, store.indices) if fits else None

    def op_stmatrix(self, node: ir.Call, emitter: CEmitter) -> Code:
        text, name = self.variant(node, count := size(node.args[1]) // 4)
        inputs, words = ptx.registers("from", "uint32", count), "auto from = (const uint32_t*)registers;"
        body = ptx.asm(f"{text} [%0], {ptx.vector(1, count)};", (), [ptx.shared("row"), *inputs])
        helper = emitter.define(name, "void", "void* row, const void* registers", words, body)
        return call(helper, *emitter.arguments(node))


class _Mover:
    """A thread's iterations, its slots, go in chunks of one, two or four words: one instruction each."""

    def __init__(
        self, loop: ir.ParallelLoop, layout: Layout, op: ir.Op, element: ir.Load, lowering: Lowering, facts: ir.Facts
    ) -> None:
        self.loop, self.layout, self.op, self.lowering, self.facts = loop, layout, op, lowering, facts
        self.buffer, self.indices = element.source, list(element.indices)
        self.per_word = 32 // ir.dtypes.bits(ir.dtype_of(element))
        self.words = layout.extent(REGISTER) // self.per_word
        self.matrices = math.gcd(self.words, 4)
        self.chunk = self.matrices * self.per_word

    def lower(self) -> ir.Body:
        facts, rounds = self.facts, self.words // self.matrices
        outer, group = facts.counter("r", rounds)
        row = self.row_address(group * self.chunk)
        if row is None:
            return None
        address, transpose = row
        memory = ir.region(self.lowering.physical(self.buffer), [address.expr()], [4 * self.per_word])
        inner, slot = facts.counter("e", self.chunk)
        self.enter(facts.thread, group * self.chunk + slot)

        def move(registers: ir.Region) -> ir.Stmt:
            operands = (registers, memory) if self.op is ops.LDMATRIX else (memory, registers)
            return self.op.stmt(*operands, transpose=transpose)

        if (registers := self.own_registers(inner, slot)) is not None:
            return unrolled(outer, rounds, move(registers))
        name, dtype = f"{self.buffer.name}_words", ir.dtype_of(self.buffer)
        held = self.lowering.compilation.scratch(name, [self.chunk], dtype, "local")
        steps = [
            ir.loop(inner, self.chunk, self.through(held, slot), ir.ForKind.VECTORIZED, independent=True),
            move(ir.whole(held)),
        ]
        return unrolled(outer, rounds, [ir.allocate(held), steps if self.op is ops.STMATRIX else steps[::-1]])

    def enter(self, thread: ir.Index, slot: ir.Index) -> None:
        """From here on, read the loop's indices as those of this slot of this thread."""
        for name, index in zip(self.loop.indices, self.layout.index(thread, slot), strict=True):
            self.facts.define(name, ir.Index.of(index))

    def offset(self, lane: ir.Index, slot: ir.Index) -> ir.Index:
        """Where in shared memory a lane of this warp has the element for a slot."""
        self.enter(self.facts.thread // 32 * 32 + lane, slot)
        return self.lowering.position(self.buffer, [self.facts.index(index) for index in self.indices])

    def row_address(self, first_slot: ir.Index) -> tuple[ir.Index, bool] | None:
        """The row that this lane names for a chunk, and whether it is transposed. None if rows are not contiguous."""
        facts, per_word, lane = self.facts, self.per_word, self.facts.thread % 32
        # Name the parts of a lane's number, and see along which of them the elements are neighbours in memory.
        (row, row_index), (word, word_index) = facts.counter("row", 8), facts.counter("word", 4)
        (half, half_index), (_, matrix) = facts.counter("half", per_word), facts.counter("matrix", self.words)
        probe = self.offset(row_index * 4 + word_index, matrix * per_word + half_index)

        def is_run(names: list[ir.Var], run: ir.Index) -> bool:
            moving, rest = probe.split(names)
            return (moving - run).value == 0 and rest.multiple % (4 * per_word) == 0

        slot = first_slot + lane // 8 % self.matrices * per_word
        if is_run([word, half], word_index * per_word + half_index):
            return self.offset(lane % 8 * 4, slot), False
        if per_word == 2 and is_run([row], row_index):
            return self.offset(lane % 8 // 2, slot + lane % 2), True
        return None

    def own_registers(self, inner: ir.Var, slot: ir.Index) -> ir.Region | None:
        """The fragment's registers for a chunk, if the loop only copies and they lie in the order of its slots."""
        store = self.loop.body
        other = ir.load(store.buffer, store.indices) if self.op is ops.LDMATRIX else store.value
        if type(store.value) is not ir.Load or ir.scope_of(other.source) != "fragment":
            return None
        start = self.lowering.position(other.source, [self.facts.index(index) for index in other.indices]) - slot
        if inner in start.variables or start.multiple % self.per_word:
            return None
        return ir.region(self.lowering.physical(other.source), [start.expr()], [self.chunk])

    def through(self, held: ir.Buffer, slot: ir.Index) -> ir.Stmt:
        """The loop's store, with a slot of `held` standing in for shared memory."""
        store, lowering, facts = self.loop.body, self.lowering, self.facts
        if self.op is ops.STMATRIX:
            return ir.store(held, [slot.expr()], lowering.value(store.value, facts))
        word = ir.load(held, [slot.expr()])
        value = ir.replace(store.value, ir.Load, lambda load: word if load.source.same_as(self.buffer) else load)
        place = lowering.place(store.buffer, lowering.nested(store.indices, facts), facts)
        return ir.store(*place, lowering.value(value, facts))


LDMATRIX, STMATRIX = Ldmatrix(), Stmatrix()
