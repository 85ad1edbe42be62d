"""Whether TMA can do a copy, and in which boxes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ... import ir
from ...layout.algebra import OFFSET, Layout
from ...layout.shared import row_major, swizzled
from ...passes.building import regions
from ...passes.driver import Compilation

_MOST_BOX, _MOST_BOXES, _MOST_AXES = 256, 64, 5
LONGEST_AXIS = 2**31 - 2**16  #: Coordinates have 32 bits, and a box may start past the end.


@dataclass(frozen=True)
class Transfer:
    """A copy between a tensor and a shared tile as the engine does it."""

    tensor: ir.Region
    tile: ir.Region
    #: For each long axis of the regions, how much of it one instruction moves; None for one contiguous run.
    box: tuple[int, ...] | None
    swizzle: int = 0

    @property
    def shape(self) -> list[int]:
        return [extent.value for extent in regions.tile_shape(self.tile)]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * ir.dtypes.bits(ir.dtype_of(self.tile)) // 8


def is_explicit(stmt: ir.Stmt) -> bool:
    """Whether it is the program's own T.tma_copy."""
    return ir.op_of(stmt) is ir.ops.BULK_COPY and not ir.attrs(stmt).automatic


def plan(
    stmt: ir.Stmt, layouts: Mapping[ir.Buffer, Layout], facts: ir.Facts, compilation: Compilation
) -> Transfer | str:
    """How TMA does a copy between global and shared memory, or why it cannot."""
    source, target = ir.args(stmt)[:2]
    is_load = ir.scope_of(source.source) == "global"
    tensor, tile = (source, target) if is_load else (target, source)
    if (ir.scope_of(tensor.source), ir.scope_of(tile.source)) != ("global", "shared") or tile.source not in layouts:
        return "it is not between a tensor and a shared tile"
    if refusal := _operand_refusal(tensor, tile, compilation):
        return refusal
    copy = _StaticCopy(tensor, tile, layouts[tile.source], facts, is_explicit(stmt))
    return copy.row_refusal() or copy.bounds_refusal(is_load) or copy.layout_refusal() or copy.one_run() or copy.boxes()


def _operand_refusal(tensor: ir.Region, tile: ir.Region, compilation: Compilation) -> str | None:
    buffer, dtype = tensor.source, ir.dtype_of(tile)
    if ir.dtypes.bits(dtype) < 8:
        return "its elements are narrower than a byte"
    if ir.dtype_of(tensor) != dtype:
        return "it converts its elements"
    if not compilation.is_mappable(buffer):
        return f"`{buffer.name}` is not known to start on a multiple of 16 bytes"
    sizes = [ir.as_int(size) for size in ir.shape_of(buffer)]
    if any(compilation.variant.wide if size is None else size > LONGEST_AXIS for size in sizes):
        return f"an axis of `{buffer.name}` may be too long for 32-bit coordinates"
    varies = not (regions.is_static(tile) and regions.is_static(tensor))
    if varies or not regions.long_axes(tile) or buffer.name in compilation.safe_values:
        return "its size varies, or it has a safe value"
    return None


class _StaticCopy:
    """A copy of constant size, held against the engine's rules."""

    def __init__(self, tensor: ir.Region, tile: ir.Region, layout: Layout, facts: ir.Facts, explicit: bool) -> None:
        self.tensor, self.tile, self.layout, self.facts, self.explicit = tensor, tile, layout, facts, explicit
        self.bits = ir.dtypes.bits(ir.dtype_of(tile))
        self.unit = 128 // self.bits  #: The elements in 16 bytes.
        self.swizzle = 16 * layout.swizzle.ways if layout.swizzle else 0  #: In bytes.
        self.shape, self.axes = ir.static_shape(tile.source), regions.long_axes(tile)
        self.starts = [facts.exact(start) for start in ir.starts(tile)]
        self.sizes = [extent.value for extent in ir.extents(tile)]
        self.offset = ir.Index.of(layout.unswizzled().position(OFFSET, self.starts))
        #: The axes before the tensor's last whose strides matter.
        self.strided = [axis for axis, size in enumerate(ir.shape_of(tensor.source)[:-1]) if ir.as_int(size) != 1]

    def row_refusal(self) -> str | None:
        buffer = self.tensor.source
        strides = [self.facts.exact(stride) for stride in ir.strides_of(buffer)]
        if strides[-1].value != 1 or any(strides[axis].multiple % self.unit for axis in self.strided):
            return f"the rows of `{buffer.name}` are not a multiple of 16 bytes apart"
        along_rows = regions.long_axes(self.tensor)[-1] == len(strides) - 1 and self.axes[-1] == len(self.shape) - 1
        start = self.facts.exact(ir.starts(self.tensor)[-1])
        if not along_rows or self.sizes[-1] % self.unit or start.multiple % self.unit:
            return "its rows do not start and end on multiples of 16 bytes"
        return None

    def bounds_refusal(self, is_load: bool) -> str | None:
        """The program answers for the run-time indices of an explicit copy. Others must be proved safe."""
        facts, tile = self.facts, self.tile
        past_end = any(at.low + size > end for at, size, end in zip(self.starts, self.sizes, self.shape, strict=True))
        if not self.explicit:
            if not is_load and not all(facts.nonnegative(facts.exact(at)) for at in ir.starts(self.tensor)):
                return "it may start at a negative index, which only a load can"
            if any(start.terms for start in self.starts):
                past_end |= ir.as_int(regions.inside(tile.source, ir.starts(tile), facts, self.sizes)) != 1
        return f"it may run past the end of `{tile.source.name}`" if past_end else None

    def layout_refusal(self) -> str | None:
        """The tile's last matrix, or its last row if that is all that moves, must lie as the engine writes it."""
        matrix = self.shape[-2:] if len(self.axes) > 1 or self.swizzle else self.shape[-1:]
        in_panels = self.swizzle and matrix[-1] * self.bits % (8 * self.swizzle) == 0
        written = swizzled(matrix, self.bits, self.swizzle) if in_panels else row_major(matrix)
        leading = len(self.shape) - len(matrix)
        digits = [digit._replace(dim=digit.dim - leading) for digit in self.layout.digits if digit.dim >= leading]
        if Layout.of(matrix, digits, self.layout.swizzle) != written:
            return f"the layout of `{self.tile.source.name}` is not one that TMA writes"
        return None

    def one_run(self) -> Transfer | None:
        """A single row needs no tensor map, but then nothing fills in what lies outside the tensor."""
        if len(self.axes) > 1 or self.swizzle or self.offset.multiple % self.unit:
            return None
        tensor = self.tensor
        checked = slice(-1, None) if self.explicit else slice(None)
        along = ir.buffer("row", ir.shape_of(tensor.source)[checked], ir.dtype_of(tensor), "global")
        inside = regions.inside(along, ir.starts(tensor)[checked], self.facts, ir.extents(tensor)[checked])
        return Transfer(tensor, self.tile, None) if ir.as_int(inside) == 1 else None

    def boxes(self) -> Transfer | str:
        rows, across = self.largest_box()
        lines_up = across and self.sizes[-1] % across == 0
        if lines_up and self.swizzle:
            lines_up = self.starts[-1].multiple % across == 0 and self.starts[-2].multiple % 8 == 0 and rows % 8 == 0
        if not lines_up:
            return f"the slice of `{self.tile.source.name}` does not line up with its swizzle"
        box = (*[1] * len(self.axes), rows, across)[-len(self.axes) :]
        steps = [self.step(axis, part) for axis, part in zip(self.axes, box, strict=True) if part < self.sizes[axis]]
        if len({*self.strided, *regions.long_axes(self.tensor)}) > _MOST_AXES:
            return f"`{self.tensor.source.name}` has more than {_MOST_AXES} axes"
        too_many = math.prod(self.sizes) > _MOST_BOXES * math.prod(box)
        if too_many or math.gcd(self.offset.multiple, *steps) % (8 * self.unit):
            return "it would take too many boxes, or ones that do not start on multiples of 128 bytes"
        return Transfer(self.tensor, self.tile, box, self.swizzle)

    def largest_box(self) -> tuple[int, int]:
        """Its rows and columns. The engine writes a box densely, so several rows need a whole panel or tile's width."""
        if self.swizzle:
            across = self.swizzle * 8 // self.bits
        else:
            across = _largest_part(self.sizes[-1], self.unit if self.sizes[-1] <= _MOST_BOX else 8 * self.unit)
        has_rows = len(self.axes) > 1 and self.axes[-2] == len(self.shape) - 2
        is_dense = self.swizzle or across == self.shape[-1]
        return _largest_part(self.sizes[-2], 1) if has_rows and is_dense else 1, across

    def step(self, axis: int, distance: int) -> int:
        """How far apart in the tile's memory two elements are that lie this far apart along an axis."""
        index = [distance if each == axis else 0 for each in range(len(self.shape))]
        return self.layout.unswizzled().position(OFFSET, index)


def _largest_part(size: int, unit: int) -> int:
    return max((part for part in range(unit, _MOST_BOX + 1, unit) if size % part == 0), default=0)
