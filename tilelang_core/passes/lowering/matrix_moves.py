"""Copies between registers and shared memory by `ldmatrix` and `stmatrix`, wherever the layouts allow.

Both move 8x8 matrices of 16-bit elements: a lane holds one word of each, four lanes make a 16-byte row, and each lane
gives the address of one row. The transposed forms read the rows down the lanes instead.
"""

from __future__ import annotations

from ... import ir
from ...ir import ops
from ...layout.algebra import REGISTER, Layout
from .context import Lowering, unrolled


def may_move_matrices(loop: ir.ParallelLoop) -> bool:
    """Whether a loop is one store between fragments and shared memory, so that lanes may access it for each other."""
    if type(loop.body) is not ir.Store:
        return False
    scopes = {access.scope for access in ir.accesses(loop.body)}
    return {"fragment", "shared"} <= scopes


def matrix_move(loop: ir.ParallelLoop, layout: Layout, lowering: Lowering, facts: ir.Facts) -> ir.Body:
    """The lowered loop, or None if it is not such a copy."""
    store = loop.body
    if not may_move_matrices(loop) or facts.group[0] % 32 or facts.group[1] % 32:
        return None
    if any(layout.covered(dim) != size for dim, size in enumerate(layout.shape)):
        return None
    loads = ir.find(store.value, ir.Load)
    shared = [load for load in loads if ir.scope_of(load.source) == "shared"]
    if ir.scope_of(store.buffer) == "fragment" and len(shared) == 1 and not ir.find(store.value, ir.Call):
        op, buffer, indices = ops.LDMATRIX, shared[0].source, list(shared[0].indices)
    elif ir.scope_of(store.buffer) == "shared" and not shared and not layout.replicas and ir.is_pure(store.value):
        op, buffer, indices = ops.STMATRIX, store.buffer, list(store.indices)
    else:
        return None
    bits, dtype = ir.dtypes.bits(ir.dtype_of(buffer)), ir.dtype_of(buffer)
    if (
        not lowering.compilation.has(op.name)
        or bits not in (8, 16, 32)
        or ir.find(indices, ir.Load)
        or lowering.kernel.thread in ir.variables(indices)
    ):
        return None
    per_word, slots = 32 // bits, layout.extent(REGISTER)
    if slots % per_word:
        return None
    count = next(count for count in (4, 2, 1) if slots % (count * per_word) == 0)
    chunk = count * per_word
    outer, group = facts.counter("r", slots // chunk)
    warp, lane = facts.thread // 32, facts.thread % 32

    def offset(thread: ir.Index, slot: ir.Index) -> ir.Index:
        for name, index in zip(loop.indices, layout.index(thread, slot), strict=True):
            facts.define(name, ir.Index.of(index))
        return lowering.position(buffer, [facts.index(index) for index in indices])

    # Name the parts of a lane's number, and see along which of them the elements are neighbours in memory.
    (row, row_index), (word, word_index) = facts.counter("row", 8), facts.counter("word", 4)
    (half, half_index), (_, matrix) = facts.counter("half", per_word), facts.counter("matrix", slots // per_word)
    probe = offset(warp * 32 + row_index * 4 + word_index, matrix * per_word + half_index)

    def is_run(names: list[ir.Var], run: ir.Index) -> bool:
        moving, rest = probe.split(names)
        return (moving - run).value == 0 and rest.multiple % (4 * per_word) == 0

    slot = group * chunk + lane // 8 % count * per_word
    if is_run([word, half], word_index * per_word + half_index):
        transpose, address = False, offset(warp * 32 + lane % 8 * 4, slot)
    elif bits == 16 and is_run([row], row_index):
        transpose, address = True, offset(warp * 32 + lane % 8 // 2, slot + lane % 2)
    else:
        return None
    memory = ir.region(lowering.physical(buffer), [address.expr()], [4 * per_word])
    inner, element = facts.counter("e", chunk)
    offset(facts.thread, group * chunk + element)

    def move(registers: ir.Region) -> ir.Stmt:
        return op.stmt(*((registers, memory) if op is ops.LDMATRIX else (memory, registers)), transpose=transpose)

    other = ir.load(store.buffer, store.indices) if op is ops.LDMATRIX else store.value
    if type(store.value) is ir.Load and ir.scope_of(other.source) == "fragment":
        start = lowering.position(other.source, [facts.index(index) for index in other.indices]) - element
        if inner not in start.variables and start.multiple % per_word == 0:
            return unrolled(
                outer, slots // chunk, move(ir.region(lowering.physical(other.source), [start.expr()], [chunk]))
            )
    held = lowering.compilation.scratch(f"{buffer.name}_words", [chunk], dtype, "local")
    if op is ops.STMATRIX:
        each = ir.store(held, [element.expr()], lowering.value(store.value, facts))
    else:
        value = ir.replace(
            store.value, ir.Load, lambda load: ir.load(held, [element.expr()]) if load.source.same_as(buffer) else load
        )
        each = ir.store(
            *lowering.place(store.buffer, lowering.nested(store.indices, facts), facts), lowering.value(value, facts)
        )
    steps = [ir.loop(inner, chunk, each, ir.ForKind.VECTORIZED), move(ir.whole(held))]
    return unrolled(outer, slots // chunk, [ir.allocate(held), steps if op is ops.STMATRIX else steps[::-1]])
