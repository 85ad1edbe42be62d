"""Whether tcgen05 can do a GEMM, by which instruction, and how its shared operands must lie."""

from __future__ import annotations

from collections.abc import Mapping

from ... import ir
from ...ir import dtypes
from ...layout.algebra import OFFSET, Digit, Layout, Swizzle
from ...layout.shared import swizzled
from ...passes.analysis.gemm import GemmOperand
from . import tiles
from .descriptors import FORMATS

_FLOAT4, _MOST_COLUMNS = "float4_e2m1fn", 256
_PACKED_KINDS = {(32, 32): "mxf4", (16, 16): "mxf4nvf4"}  # By the elements that a scale of a and of b covers.
_ACCUMULATORS = {"f16": ("float32", "float16"), "f8f6f4": ("float32", "float16"), "i8": ("int32",)}


class TensorMemoryGemm:
    """A `tmem_gemm` as instructions. Making one raises if there are none for it."""

    def __init__(self, stmt: ir.Stmt, facts: ir.Facts) -> None:
        (a, b, self.c, self.accumulate, *self.scales), self.options = ir.args(stmt), ir.attrs(stmt)
        self.a, self.b = GemmOperand(a, not self.options.transpose_a), GemmOperand(b, self.options.transpose_b)
        self.dtypes = tuple(map(ir.dtype_of, (a, b, self.c)))
        self.blocks, self.facts = 1 + self.options.pair, facts
        (self.m, self.n), self.k = tiles.matrix_shape(self.c, facts, 8), self.a.shape[1].value
        self.kind = self._kind()
        #: One block's rows in an instruction, and its depth and columns.
        self.rows, self.depth = tiles.row_unit(self.c.source), 256 // self.room(self.dtypes[0])
        self.columns = self._columns()
        if self.k % self.depth:
            raise ir.error(f"tcgen05 needs K to be a multiple of {self.depth} for {self.dtypes[0]}, not {self.k}")
        if self.rows != tiles.LANES and (self.options.pair or self.scales):
            what = "two blocks" if self.options.pair else "scales"
            raise ir.error(f"a GEMM with {what} needs a multiple of 128 rows in `{self.c.source.name}`")
        if self.scales:
            self._check_scales()

    def room(self, dtype: str) -> int:
        """The bits that an element takes. Beside wider ones, 16 of 4 bits are followed by as many bytes of padding."""
        return 4 if self.kind in _PACKED_KINDS.values() else max(dtypes.bits(dtype), 8)

    def _kind(self) -> str:
        a, b, c = self.dtypes
        if self.scales and a == b == _FLOAT4 and self.options.granularity in _PACKED_KINDS:
            kinds = [_PACKED_KINDS[self.options.granularity]]
        else:
            kinds = ["mxf8f6f4"] if self.scales else ["f16", "tf32", "i8", "f8f6f4"]
        for kind in kinds:
            is_mixed = kind == "f16" and (a != b or (a, c) == ("bfloat16", "float16"))
            if {a, b} <= FORMATS[kind].keys() and c in _ACCUMULATORS.get(kind, ("float32",)) and not is_mixed:
                return kind
        raise ir.error(
            f"tcgen05 cannot add {a} times {b}{', with scales,' * bool(self.scales)} into {c}",
            "scale float8 or float4 operands into float32" if self.scales else "use one dtype, and add into float32",
        )

    def _columns(self) -> int:
        is_wide = self.rows == tiles.LANES or self.kind == "i8" or not (self.b.depth_last or self.depth < 32)
        unit = 32 if self.options.pair else 16 if is_wide else 8
        if self.n % unit or (self.options.pair and self.n > _MOST_COLUMNS):
            most = f", up to {_MOST_COLUMNS}" * self.options.pair
            raise ir.error(f"tcgen05 needs N to be a multiple of {unit}{most} for this GEMM, not {self.n}")
        if self.n <= _MOST_COLUMNS:
            return self.n
        if self.scales and self.n % tiles.LANES:
            raise ir.error(f"with scales, an N above {_MOST_COLUMNS} must be a multiple of 128, not {self.n}")
        step = tiles.LANES if self.scales else unit if self.b.depth_last else self.n & -self.n
        return max(size for size in range(unit, _MOST_COLUMNS + 1, unit) if self.n % size == 0 == size % min(step, 128))

    def scale_columns(self, side: int) -> int:
        """The columns that hold one word of scales for every row of a (0), or every column of b (1)."""
        return 4 * -(-(self.m, self.n)[side] // tiles.LANES)

    def _check_scales(self) -> None:
        *regions, start = self.scales
        if self.facts.index(start).multiple % self.depth:
            fix = "compute it as the iteration times the tile's K"
            raise ir.error(f"k_start must be known to be a multiple of {self.depth}", fix)
        for side, (region, covered) in enumerate(zip(regions, self.options.granularity, strict=True)):
            if self.kind == "mxf8f6f4" and covered % self.depth:
                fix = "use 16 only for both of two float4 operands"
                raise ir.error(f"a scale must cover a multiple of 32 elements here, not {covered}", fix)
            needed = self.scale_columns(side) * -(-self.k // (4 * covered))
            if tiles.per_word(region.source) > 1 or tiles.row_unit(region.source) != tiles.LANES:
                needed = 0
            if not 0 < needed <= tiles.matrix_shape(region, self.facts, 4)[1]:
                raise ir.error(
                    f"`{region.source.name}` cannot hold the scales of this GEMM",
                    f"allocate it as T.alloc_tmem((128, {needed or self.scale_columns(side)}), T.uint32)",
                )

    def operand_layouts(self, layouts: Mapping[ir.Buffer, Layout]) -> dict[ir.Buffer, Layout]:
        chosen: dict[ir.Buffer, Layout] = {}
        for operand, rows in ((self.a, self.rows), (self.b, self.columns // self.blocks)):
            if ir.scope_of(operand.buffer) == "tmem":
                self._check_resident(layouts[operand.buffer])
            else:
                chosen[operand.buffer] = self._shared_layout(operand, rows, {**layouts, **chosen}.get(operand.buffer))
        return chosen

    def _check_resident(self, layout: Layout) -> None:
        tile = self.a.buffer
        if not self.a.depth_last or tiles.row_unit(tile) != self.rows or tiles.is_spread(tile, layout):
            raise ir.error(
                f"`{tile.name}` is in tensor memory, so it must be (M, K), have as many rows in a lane's group as the "
                "result, and be no 16-bit accumulator",
                "copy it to a shared tile",
            )
        tiles.matrix_shape(self.a.region, self.facts, self.depth)

    def _shared_layout(self, operand: GemmOperand, rows: int, settled: Layout | None) -> Layout:
        """The widest swizzle that the tile and this slice of it line up with."""
        name, dtype, shape = operand.buffer.name, ir.dtype_of(operand.buffer), ir.static_shape(operand.buffer)
        if not operand.depth_last and dtypes.bits(dtype) not in (8, 16):
            message = f"tcgen05 needs {dtype} operands to have K as their last axis, and `{name}` does not"
            raise ir.error(message, "store A as (M, K), and B as (N, K) with transpose_B=True")
        first, second = (self.facts.index(start).multiple for start in ir.starts(operand.region)[-2:])
        for width in (128, 64, 32):
            panel = width * 8 // self.room(dtype)
            across = self.depth if operand.depth_last else min(rows, panel)
            if shape[-2] % 8 or shape[-1] % panel or first % 8 or second % across or panel % across:
                continue
            layout = _padded(shape, width) if self.room(dtype) > dtypes.bits(dtype) else None
            layout = layout or swizzled(shape, dtypes.bits(dtype), width)
            if (operand.depth_last or rows % across == 0) and settled in (None, layout):
                return layout
        if settled is not None:
            fix = "give this GEMM a tile of its own, with no annotated layout, view or pointer"
            raise ir.error(f"`{name}` already has a layout, which tcgen05 cannot read here", fix)
        raise ir.error(
            f"tcgen05 cannot read this part of `{name}`",
            "give the tile and the slice a multiple of 8 rows, and rows that start and end on multiples of 32 bytes",
        )


def _padded(shape: tuple[int, ...], width: int) -> Layout:
    """Elements of 4 bits, laid out as bytes would be, with each 16 in the first half of their 16 bytes."""
    last, as_bytes = len(shape) - 1, swizzled(shape, 8, width).digits
    digits = [digit._replace(stride=2 * digit.stride) for digit in as_bytes if (digit.dim, digit.step) != (last, 1)]
    digits += [Digit(last, 1, 16, OFFSET, 1), Digit(last, 16, width // 16, OFFSET, 32)]
    return Layout.of(shape, digits, Swizzle(32, width // 16))
