"""Whether the copy engine can do a copy, and in which boxes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .. import ir
from ..layout.algebra import OFFSET, Layout
from ..layout.shared import row_major, swizzled
from . import regions
from .driver import Compilation

_MOST_BOX, _MOST_BOXES, _MOST_AXES = 256, 64, 5


@dataclass(frozen=True)
class Transfer:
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


def plan(stmt: ir.Stmt, layouts: dict[ir.Buffer, Layout], facts: ir.Facts, compilation: Compilation) -> Transfer | str:
    """How TMA does a copy between global and shared memory, or why it cannot."""
    source, target = ir.args(stmt)[:2]
    tensor, tile = (source, target) if ir.scope_of(source.source) == "global" else (target, source)
    buffer, dtype, explicit = (
        tensor.source,
        ir.dtype_of(tile),
        ir.op_of(stmt) is ir.ops.TMA_COPY and not ir.attrs(stmt).get("automatic"),
    )
    bits, sizes = ir.dtypes.bits(dtype), regions.static_extents(tile)
    if not compilation.has("tma") or (
        not explicit and (ir.attrs(stmt).get("disable_tma") or compilation.configs.get("tl.disable_tma_lower"))
    ):
        return "TMA is absent or turned off"
    if (ir.scope_of(buffer), ir.scope_of(tile.source)) != ("global", "shared") or tile.source not in layouts:
        return "it is not between a tensor and a shared tile"
    if ir.dtype_of(tensor) != dtype or bits < 8:
        return "it converts its elements" if bits >= 8 else "its elements are narrower than a byte"
    if not compilation.is_mappable(buffer):
        return f"`{buffer.name}` is not known to start on a multiple of 16 bytes"
    if (
        sizes is None
        or regions.static_extents(tensor) is None
        or not regions.long_axes(tile)
        or buffer.name in compilation.safe_values
    ):
        return "its size varies, or it has a safe value"
    unit, strides = 128 // bits, [facts.exact(stride) for stride in ir.strides_of(buffer)]
    spread = [axis for axis, size in enumerate(ir.shape_of(buffer)[:-1]) if ir.as_int(size) != 1]
    if strides[-1].value != 1 or any(strides[axis].multiple % unit for axis in spread):
        return f"the rows of `{buffer.name}` are not a multiple of 16 bytes apart"
    outer, inner = regions.long_axes(tensor), regions.long_axes(tile)
    if (
        outer[-1] != len(strides) - 1
        or inner[-1] != len(sizes) - 1
        or sizes[-1] % unit
        or facts.exact(ir.starts(tensor)[-1]).multiple % unit
    ):
        return "its rows do not start and end on multiples of 16 bytes"
    if tensor is target and not explicit and not all(facts.nonnegative(facts.exact(at)) for at in ir.starts(tensor)):
        return "it may start at a negative index, which only a load can"
    layout, shape = layouts[tile.source], ir.static_shape(tile.source)
    starts = [facts.exact(start) for start in ir.starts(tile)]
    for start, size, limit in zip(starts, sizes, shape, strict=True):
        if (
            not explicit
            and start.terms
            and ir.as_int(regions.inside(tile.source, ir.starts(tile), facts, sizes)) != 1
            or start.low + size > limit
        ):
            return f"it may run past the end of `{tile.source.name}`"
    offset = ir.Index.of(layout.unswizzled().position(OFFSET, starts))
    width = 16 * layout.swizzle.ways if layout.swizzle else 0
    matrix = shape[-2:] if len(inner) > 1 or width else shape[-1:]
    usual = swizzled(matrix, bits, width) if width and matrix[-1] * bits % (8 * width) == 0 else row_major(matrix)
    trailing = [
        digit._replace(dim=digit.dim - len(shape) + len(matrix))
        for digit in layout.digits
        if digit.dim >= len(shape) - len(matrix)
    ]
    if Layout.of(matrix, trailing, layout.swizzle) != usual:
        return f"the layout of `{tile.source.name}` is not one that TMA writes"
    if len(inner) == 1 and not width and offset.multiple % unit == 0:
        checked = ir.starts(tensor)[-1:] if explicit else ir.starts(tensor)
        along = ir.buffer("row", ir.shape_of(buffer)[-len(checked) :], dtype, "global")
        if ir.as_int(regions.inside(along, checked, facts, ir.extents(tensor)[-len(checked) :])) == 1:
            return Transfer(tensor, tile, None)
    across = width * 8 // bits if width else _largest_part(sizes[-1], unit if sizes[-1] <= _MOST_BOX else 8 * unit)
    stacks = len(inner) > 1 and inner[-2] == len(shape) - 2 and (width or across == shape[-1])
    rows = _largest_part(sizes[-2], 1) if stacks else 1
    box = (*[1] * (len(inner) - 2), *([rows] if len(inner) > 1 else []), across)
    if (
        not across
        or sizes[-1] % across
        or (width and (starts[-1].multiple % across or starts[-2].multiple % 8 or rows % 8))
    ):
        return f"the slice of `{tile.source.name}` does not line up with its swizzle"
    steps = [
        layout.unswizzled().position(OFFSET, [part if each == axis else 0 for each in range(len(shape))])
        for axis, part in zip(inner, box, strict=True)
        if part < sizes[axis]
    ]
    if (
        math.gcd(offset.multiple, *steps) % (8 * unit)
        or math.prod(sizes) > _MOST_BOXES * math.prod(box)
        or len(spread) >= _MOST_AXES
    ):
        return "it would take too many boxes, or ones that do not start on multiples of 128 bytes"
    return Transfer(tensor, tile, box, width)


def _largest_part(size: int, unit: int) -> int:
    return max((part for part in range(unit, _MOST_BOX + 1, unit) if size % part == 0), default=0)
