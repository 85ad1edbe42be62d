"""The operations on whole tiles of tensor memory, which lie row-major here. Each finishes at once."""

from __future__ import annotations

from typing import Any

import numpy as np

from .... import ir
from ....ir import dtypes, ops
from ...engine.arrays import Array
from ...engine.compiler import Compiler, handles
from ...engine.declarations import allocates
from ...engine.lanes import Action, Lanes, worst
from ...engine.machine import ThreadBlock
from ...engine.statements import Compiled
from ...memory.storage import CellStorage
from ..matrices import gemm_taint, multiply
from ..mbarriers import BarrierOperand
from ..tiles import Tile, shared_out
from .memory import WARP, commit, pair_of
from .mma import scale_values


def _storages(block: ThreadBlock) -> dict[str, CellStorage]:
    return {}


def _in_block(array: Array, block: ThreadBlock) -> Array:
    """A block's tiles are made on first use, which may be by the other block of its pair."""
    if array.storage.scope == "shared":
        return array.moved_to(block.arena)
    storages = block.state(_storages)
    if array.name not in storages:
        storages[array.name] = CellStorage.undefined("tmem", array.size * array.bits // 8, array.bits)
    return array.moved_to(storages[array.name])


@allocates("tmem")
def _allocate(compiler: Compiler, stmt: ir.AllocBuffer) -> Action:
    tile, slot, nowhere = stmt.buffer, compiler.slot(stmt.buffer), CellStorage.undefined("tmem", 0, 8)
    form = Array(tile.name, ir.dtype_of(tile), ir.static_shape(tile), nowhere)
    return lambda lanes: lanes.values.update({slot: _in_block(form, lanes.block)})


def _read(lanes: Lanes, tile: Tile, block: ThreadBlock, transpose: bool = False) -> tuple[Any, Any]:
    """A matrix, and its taint in full."""
    index = tile.locate(lanes)[0]
    values, taint = _in_block(tile.array(lanes), block).read(lanes, tile.site, index)
    parts = (each.reshape(index.shape[-2:]) for each in (values, np.zeros_like(index) if taint is None else taint))
    values, taint = (each.T if transpose else each for each in parts)
    return values, taint


def _write(lanes: Lanes, tile: Tile, block: ThreadBlock, values: Any, taint: Any) -> None:
    array, index = _in_block(tile.array(lanes), block), tile.locate(lanes)[0]
    array.write(lanes, tile.site, index, values.reshape(index.shape).view(array.numpy_type), taint.reshape(index.shape))


@handles(ops.TMEM_COPY)
def _copy(compiler: Compiler, call: ir.Call) -> Compiled:
    source, target = Tile(compiler, call.args[0], "read"), Tile(compiler, call.args[1], "write")
    return shared_out(compiler, [source, target], lambda lanes: target.write(lanes, *source.read(lanes)))


@handles(ops.TMEM_SCALES)
def _copy_scales(compiler: Compiler, call: ir.Call) -> Compiled:
    source, target = Tile(compiler, call.args[0], "copy"), Tile(compiler, call.args[1], "copy")

    def copy(lanes: Lanes) -> None:
        for block in pair_of(lanes, ir.attrs(call).pair, source.site):
            rows = (each.reshape(-1, WARP, 4).swapaxes(0, 1).reshape(WARP, -1) for each in _read(lanes, source, block))
            _write(lanes, target, block, *(np.tile(each, (4, 1)) for each in rows))

    return shared_out(compiler, [source, target], copy)


@handles(ops.TMEM_COMMIT)
def _commit(compiler: Compiler, call: ir.Call) -> Compiled:
    operand, paired = BarrierOperand(compiler, call.args[0], "arrival"), ir.attrs(call).pair
    return shared_out(compiler, [], lambda lanes: commit(lanes, operand, pair_of(lanes, paired, operand.site)))


@handles(ops.TMEM_GEMM)
def _gemm(compiler: Compiler, call: ir.Call) -> Compiled:
    options, (a, b, c, accumulate, *rest) = ir.attrs(call), call.args
    a, b, c, *scales = (Tile(compiler, region, "product") for region in (a, b, c, *rest[:2]))
    accumulates = compiler.integer(accumulate, "decides whether a product accumulates")
    start = compiler.integer(rest[2] if rest else ir.const(0), "chooses scales")

    def scaled(lanes: Lanes, block: ThreadBlock, side: int, values: Any, taint: Any) -> tuple[Any, Any]:
        """A word holds four scales of a row. The words for each further four follow those of all the rows."""
        (row, k), covered = np.indices(values.shape), options.granularity[side]
        words, unset = _read(lanes, scales[side], block)
        at = row % WARP, k // (4 * covered) * 4 * -(-len(values) // 128) + row // WARP
        codes = words.view(np.uint32)[at] >> 8 * ((start(lanes) + k) // covered % 4) & 255
        return values.astype(np.float64) * scale_values(codes, covered != 16), worst(taint, unset[at])

    def gemm(lanes: Lanes) -> None:
        blocks = pair_of(lanes, options.pair, c.site)
        halves = [_read(lanes, b, block, not options.transpose_b) for block in blocks]
        for block in blocks:
            sides = [_read(lanes, a, block, options.transpose_a), tuple(map(np.concatenate, zip(*halves, strict=True)))]
            sides = [scaled(lanes, block, side, *each) for side, each in enumerate(sides)] if scales else sides
            (left, left_taint), (right, right_taint) = sides
            old, old_taint = _read(lanes, c, block) if accumulates(lanes) else (None, None)
            values = multiply(left, right.T, old, c.dtype, tf32=dtypes.bits(a.dtype) == 32)
            _write(lanes, c, block, values, gemm_taint(left_taint, right_taint.T, old_taint, values.shape))

    return shared_out(compiler, [a, b, c], gemm)
