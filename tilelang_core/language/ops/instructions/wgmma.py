"""A warp group's asynchronous matrix instruction, `wgmma`, with its descriptors and fences."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .... import ir
from ... import dtypes
from ...program.builder import Block, in_kernel
from ...program.diagnostics import describe, reject
from ...values.buffers import Address, Buffer, Element, region_of
from ...values.scalars import Value, call, constant, convert, index, static_int, truth
from ..allocation import scratch
from ..asynchrony import wait_wgmma
from ..gemm import gemm_sp
from ..warps import bare
from .operands import address_in, by_each_thread, product_types, registers, shape_named

_SWIZZLES = (0, 128, 64, 32)  # In bytes, by a descriptor's layout type.
_UNIT = 16  # The bytes that a descriptor counts in.

warpgroup_arrive = bare("warpgroup_arrive", ir.ops.WGMMA_FENCE, "Order accesses of registers before the next `wgmma`.")
warpgroup_commit_batch = bare("warpgroup_commit_batch", ir.ops.WGMMA_COMMIT, "Close the group of `wgmma`s.")


def warpgroup_wait(num_mma: Any) -> None:
    """Wait until at most `num_mma` groups of `wgmma`s remain."""
    wait_wgmma(num_mma)


def wgmma_gemm_sp(*operands: Any, **options: Any) -> None:
    """`T.gemm_sp`, which has finished at once but counts as a group."""
    gemm_sp(*operands, **options)
    warpgroup_commit_batch()


def warpgroup_fence_operand(buffer_or_ptr: Any, offset: Any = 0, num_regs: Any = None, dtype: Any = None) -> None:
    """Keep the device compiler from moving accesses of a fragment or a local array, all of it, across this line."""
    what = "T.warpgroup_fence_operand"
    builder = by_each_thread(what)
    given = buffer_or_ptr.region if isinstance(buffer_or_ptr, Address) else buffer_or_ptr
    buffer = region_of(given, f"the operand of {what}").buffer.base
    if buffer.space not in ("fragment", "local"):
        raise reject(f"{what} takes a fragment or a local array, but `{buffer.name}` is in {buffer.space} memory")
    builder.emit(ir.ops.PIN_REGISTERS.stmt(buffer.whole().place()))


@dataclass
class _Targets:
    """What a descriptor may point into. The passes must know what each `wgmma` reads."""

    tiles: list[ir.Buffer] = field(default_factory=list)
    set_in: list[Block] = field(default_factory=list)
    #: The loops in which it is used before it is set, so that an iteration may use what the last one set.
    carried_by: list[Block] = field(default_factory=list)


def alloc_wgmma_desc(dtype: Any = "uint64") -> Buffer:
    """A variable for a descriptor of a matrix in shared memory."""
    builder = in_kernel("T.alloc_wgmma_desc")
    if dtypes.dtype(dtype) != "uint64":
        raise reject(f"a descriptor is a uint64, not a {dtypes.dtype(dtype)}")
    made = scratch(builder.hint("descriptor"), [1], "uint64", "var")
    builder.launch.state.setdefault("descriptors", {})[made] = _Targets()
    return made


def alloc_descriptor(kind: str = "wgmma", dtype: Any = "uint64") -> Buffer:
    if kind != "wgmma":
        raise reject(
            f"a descriptor of the kind {describe(kind)} needs Blackwell, which is not supported", 'use "wgmma"'
        )
    return alloc_wgmma_desc(dtype)


def _descriptor(operand: Any, what: str) -> tuple[Element, _Targets]:
    buffer = operand.buffer if isinstance(operand, Element) else operand
    known = in_kernel(what).launch.state.get("descriptors", {})
    if not isinstance(buffer, Buffer) or buffer not in known:
        raise reject(f"{what} needs a descriptor, but got {describe(operand)}", "make one with T.alloc_wgmma_desc()")
    return buffer[0], known[buffer]


def initialize_wgmma_descriptor(
    descriptor: Any,
    start_address: Any,
    layout_type_: Any = 0,
    leading_byte_offset: Any = 0,
    stride_byte_offset: Any = 0,
) -> None:
    """Point a descriptor at a matrix. Both offsets count in 16 bytes, despite their names."""
    what = "T.initialize_wgmma_descriptor"
    builder, (variable, targets) = by_each_thread(what), _descriptor(descriptor, what)
    start, kind = (
        address_in("shared", start_address, f"the matrix of {what}"),
        static_int(layout_type_, "a layout type"),
    )
    if kind not in range(len(_SWIZZLES)):
        raise reject(f"the layout type cannot be {kind}", "use 0 for no swizzle, or 1, 2 or 3 for 128, 64 or 32 bytes")
    leading, stride = (
        static_int(each, f"an offset of {what}", 0) for each in (leading_byte_offset, stride_byte_offset)
    )
    if max(leading, stride) >= 2**14:
        raise reject(f"a descriptor cannot hold the offset {max(leading, stride)}", "count it in units of 16 bytes")
    if start.buffer.var not in targets.tiles:
        if any(loop.is_open for loop in targets.carried_by):
            raise reject(
                f"this loop has used `{variable.buffer.name}` already, and now points it into another tile",
                "give each tile a descriptor of its own",
            )
        targets.tiles.append(start.buffer.var)
    targets.set_in.append(builder.block)
    fields = {"swizzle": _SWIZZLES[kind], "leading": leading * _UNIT, "stride": stride * _UNIT}
    variable.store(call(ir.ops.MATRIX_DESCRIPTOR, start.place(), dtype="uint64", **fields))


def increase_descriptor_offset(descriptor: Any, offset: Any) -> None:
    """Move a descriptor's matrix on by `offset` bytes."""
    variable, _ = _descriptor(descriptor, "T.increase_descriptor_offset")
    if (constant(offset) or 0) % _UNIT:
        raise reject(f"a descriptor moves by multiples of {_UNIT} bytes, not by {offset}")
    variable.store(_moved(variable, index(offset, "an offset") // _UNIT))


def _moved(descriptor: Value, units: Any) -> Value:
    return descriptor + convert(convert(index(units, "the offset of a descriptor"), "int64"), "uint64")


def _matrix(descriptor: Any, offset: Any, what: str) -> tuple[ir.Expr, list[ir.Buffer]]:
    """A descriptor's value, and the tiles that it may lead into. One that C code has set may lead into any."""
    builder, (variable, targets) = in_kernel(what), _descriptor(descriptor, what)
    for block in reversed(builder.stack):
        if block in targets.set_in:
            break
        targets.carried_by += [block] * (block.kind == "loop")
    shared = [name for name in builder.launch.root.declared if ir.is_buffer(name) and ir.scope_of(name) == "shared"]
    return _moved(variable, offset).expr, list(targets.tiles or shared)


def _is_negated(scale: Any, what: str) -> bool:
    known = static_int(scale, f"the scale of an operand of {what}")
    if known not in (1, 0, -1):
        raise reject(f"{what} cannot scale an operand by {known}", "pass 1 or True; -1 or False negates it")
    return known != 1


def _wgmma(
    what: str,
    shape: Any,
    k_major: tuple[Any, Any],
    types: tuple[Any, ...],
    operands: tuple[tuple[Any, Any], ...],
    scales: tuple[Any, Any, Any],
) -> None:
    builder, (m, n, k), (a, b, c) = by_each_thread(what), shape_named(shape, what), product_types(what, *types)
    bits, is_integer = ir.dtypes.bits(a), ir.dtypes.is_integer(a)
    step = 16 if is_integer and n > 24 else 8
    if bits == 64:
        raise reject(f"{what} takes no float64", "use T.ptx_mma")
    if (m, k) != (64, 256 // bits) or n % step or not 8 <= n <= 256:
        raise reject(
            f"{what} has no shape {shape} for {a}", f"use m64nNk{256 // bits}, with N a multiple of {step} up to 256"
        )
    a_mn_major, b_mn_major = (not static_int(each, f"whether an operand of {what} is K-major") for each in k_major)
    if (a_mn_major or b_mn_major) and bits != 16:
        raise reject(f"{what} takes operands of {a} only K-major", "store the tile with K as its last axis")
    negate_a, negate_b = (_is_negated(scale, what) for scale in scales[1:])
    if (negate_a or negate_b) and is_integer:
        raise reject(f"{what} cannot negate an operand of {a}", "pass 1 as its scale")
    tiles: list[ir.Buffer] = []
    if what.endswith("_rs"):
        left = registers(*operands[0], a, k // 2, f"operand A of {what}")
    else:
        left, tiles = _matrix(*operands[0], what)
    right, others = _matrix(*operands[1], what)
    sums = registers(*operands[2], c, n // 2, f"operand C of {what}")
    flags = {"a_mn_major": a_mn_major, "b_mn_major": b_mn_major, "negate_a": negate_a, "negate_b": negate_b}
    accumulate, read = truth(scales[0]).expr, map(ir.whole, dict.fromkeys([*tiles, *others]))
    builder.emit(
        ir.ops.WGMMA.stmt(left, right, sums, accumulate, *read, shape=(m, n, k), a_dtype=a, b_dtype=b, **flags)
    )


def ptx_wgmma_ss(
    dtype: Any,
    wgmma_prefix: str,
    a_is_k_major: Any,
    b_is_k_major: Any,
    a_dtype_abbrv: Any,
    b_dtype_abbrv: Any,
    accum_dtype_abbrv: Any,
    A_desc: Any,
    A_offset: Any,
    B_desc: Any,
    B_offset: Any,
    C_data: Any,
    C_offset: Any,
    scale_out: Any,
    scale_in_a: Any,
    scale_in_b: Any,
) -> None:
    """Start one `wgmma` of two shared matrices. Their offsets count in 16 bytes. It adds to C if `scale_out`."""
    types, scales = (a_dtype_abbrv, b_dtype_abbrv, accum_dtype_abbrv), (scale_out, scale_in_a, scale_in_b)
    operands = (A_desc, A_offset), (B_desc, B_offset), (C_data, C_offset)
    _wgmma("T.ptx_wgmma_ss", wgmma_prefix, (a_is_k_major, b_is_k_major), types, operands, scales)


def ptx_wgmma_rs(
    dtype: Any,
    wgmma_prefix: str,
    b_is_k_major: Any,
    a_dtype_abbrv: Any,
    b_dtype_abbrv: Any,
    accum_dtype_abbrv: Any,
    A_buf: Any,
    A_offset: Any,
    B_desc: Any,
    B_offset: Any,
    C_data: Any,
    C_offset: Any,
    scale_out: Any,
    scale_in_a: Any,
    scale_in_b: Any,
) -> None:
    """Like `T.ptx_wgmma_ss`, with A in a local array."""
    types, scales = (a_dtype_abbrv, b_dtype_abbrv, accum_dtype_abbrv), (scale_out, scale_in_a, scale_in_b)
    operands = (A_buf, A_offset), (B_desc, B_offset), (C_data, C_offset)
    _wgmma("T.ptx_wgmma_rs", wgmma_prefix, (True, b_is_k_major), types, operands, scales)
