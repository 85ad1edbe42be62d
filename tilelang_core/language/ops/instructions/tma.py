"""Tensor maps that a program describes itself, the loads and stores of their boxes, and copies within a cluster."""

from __future__ import annotations

import math
from typing import Any

from .... import ir
from ...program.builder import Builder, current, in_kernel, is_stable
from ...program.diagnostics import describe, reject
from ...values.buffers import Buffer, Region
from ...values.scalars import Value, constant, convert, index, scalar, static_int
from ..asynchrony import barrier_of
from ..copies import copy, pair
from .operands import address_in, by_each_thread

#: By the driver's numbers: CUtensorMapDataType, and CUtensorMapSwizzle in bytes.
_ELEMENTS = ("uint8", "uint16", "uint32", "int32", "uint64", "int64", "float16", "float32", "float64", "bfloat16")
_SWIZZLES = (0, 32, 64, 128)
_MOST_AXES, _MOST_BOX = 5, 256
_CREATE = "T.create_tma_descriptor"


class TmaDescriptor(Value):
    """A tensor map. The IR's map has the tensor's own dtype, whatever `element` the program counts in."""

    def __init__(self, handle: ir.Var, tensor: Buffer, element: str, box: list[int]) -> None:
        super().__init__(handle)
        self.tensor, self.element, self.box = tensor, element, box


def _written_out(builder: Builder, node: Any) -> Any:
    """An expression with the values of the kernel's names in their place."""
    while names := ir.variables(node) & builder.bound.keys():
        node = ir.substitute(node, {name: builder.bound[name] for name in names})
    return node


def _host_depth(builder: Builder) -> int:
    """How many of the open blocks lie outside the kernel."""
    return builder.stack.index(builder.launch.root) if builder.open_launch else len(builder.stack)


def _at_launch(builder: Builder, value: Any, what: str) -> Value:
    expr = _written_out(builder, builder.adopt(index(value, what).expr))
    inner = {name for block in builder.stack[_host_depth(builder) :] for name in block.declared}
    if not is_stable(expr) or inner & ir.variables(expr):
        raise reject(f"{what} is `{value}`, which is not known before the launch", "use sizes of the parameters")
    return convert(Value(expr), "int64")


def _recounted(count: Any, bits: int, dtype: Any, what: str) -> Any:
    """So many elements of `bits`, as elements of a dtype."""
    if bits >= dtype.bits:
        return count * (bits // dtype.bits)
    if (constant(count) or 0) % (dtype.bits // bits):
        raise reject(f"{what} is {count}, which is no whole number of the tensor's elements of {dtype}")
    return count // (dtype.bits // bits)


def create_tma_descriptor(*args: Any) -> TmaDescriptor:
    """A tensor map, from the arguments of the driver's cuTensorMapEncodeTiled. The launch encodes it.

    They are the data type, the rank and the tensor; for each axis, innermost first, the sizes, the strides in bytes,
    the box and the element strides; and then the interleave, the swizzle, the L2 promotion and the fill.
    """
    builder, rank = current(_CREATE), constant(args[1]) if len(args) > 1 else None
    if rank is None or not 1 <= rank <= _MOST_AXES or len(args) != 4 * rank + 7:
        raise reject(
            f"{_CREATE} takes a rank from 1 to {_MOST_AXES}, and 4 * rank + 7 arguments in all, but got {len(args)}",
            "pass the data type, the rank, the tensor; the sizes, byte strides, box and element strides; "
            "then the interleave, swizzle, L2 promotion and fill",
        )
    tensor = args[2]
    if not isinstance(tensor, Buffer) or tensor.space != "global" or tensor.base.dtype.bits < 8:
        raise reject(f"{_CREATE} maps a whole tensor of whole bytes, not {describe(tensor)}", "pass its `.data`")
    tensor, outside = tensor.base, builder.stack[: _host_depth(builder)]
    if any(tensor.var in block.declared for block in builder.stack[len(outside) :]):
        raise reject(f"the address of `{tensor.name}` is not known before the launch", "map a tensor parameter")
    sizes, strides, box, steps = (list(args[3 + part * rank :][:rank]) for part in range(4))
    kind, interleave, mode, _, fill = (static_int(each, f"an option of {_CREATE}") for each in (args[0], *args[-4:]))
    refusals = {
        f"the data type {kind}": kind not in range(len(_ELEMENTS)),
        f"the swizzle {mode}": mode not in range(len(_SWIZZLES)),
        "an interleaved layout": interleave != 0,
        "filling with NaNs": fill != 0,
        "an element stride other than 1": any(constant(step) != 1 for step in steps),
    }
    for option in (option for option, is_given in refusals.items() if is_given):
        raise reject(f"{_CREATE} does not support {option}")
    element, swizzle, dtype = _ELEMENTS[kind], _SWIZZLES[mode], tensor.dtype
    bits, box = ir.dtypes.bits(element), [static_int(size, "the size of a box", 1) for size in box]
    sizes = [_at_launch(builder, size, "the size of a tensor map") for size in sizes]
    strides = [_at_launch(builder, stride, "the stride of a tensor map") for stride in strides[1:]]
    _check_box(box[0] * bits // 8, swizzle, strides)
    sizes[0], box[0] = (_recounted(each[0], bits, dtype, "the innermost size") for each in (sizes, box))
    if max(box) > _MOST_BOX:
        raise reject(f"a box has at most {_MOST_BOX} elements of {dtype} along each axis, but this is {box}")
    measures = [each.expr for each in (*sizes, *(stride // (dtype.bits // 8) for stride in strides))]
    handle = builder.declare(ir.var(builder.unique(f"{tensor.name}_descriptor"), "handle"), outside[-1])
    made = ir.ops.TENSOR_MAP(builder.adopt(tensor.var), *measures, dtype="handle", box=box, swizzle=swizzle)
    builder.append(ir.bind(handle, made), outside[-1])
    return TmaDescriptor(handle, tensor, element, box)


def _check_box(row: int, swizzle: int, strides: list[Value]) -> None:
    if row % 16 or any((constant(stride) or 0) % 16 for stride in strides):
        raise reject(f"a box's rows of {row} bytes and the strides of {strides} bytes must be multiples of 16")
    if swizzle and row != swizzle:
        raise reject(f"a swizzle of {swizzle} bytes needs a box with rows of as many, not of {row}")


def _box(what: str, descriptor: Any, address: Any, rest: tuple[Any, ...], options: int) -> tuple[Any, ...]:
    """The whole tensor, the whole tile, and the operands that locate the box in each. `options` may end `rest`."""
    if not isinstance(descriptor, TmaDescriptor):
        raise reject(f"{what} needs a tensor map first, but got {describe(descriptor)}", f"make one with {_CREATE}")
    rank, dtype = len(descriptor.box), descriptor.tensor.dtype
    if len(rest) not in (rank, rank + options):
        raise reject(f"{what} takes {rank} coordinates for this map, and may take {options} more, but got {len(rest)}")
    start = address_in("shared", address, f"the tile of {what}")
    size, room = math.prod(descriptor.box) * dtype.bits // 8, ir.bytes_of(start.buffer.base.var)
    if size > room:
        raise reject(f"a box of {size} bytes does not fit {start.buffer}, which has {room}")
    corner = [index(each, "a coordinate") for each in rest[:rank]]
    corner[0] = _recounted(corner[0], ir.dtypes.bits(descriptor.element), dtype, "the innermost coordinate")
    places = [descriptor.expr, start.place(), *(convert(each, "int32").expr for each in corner)]
    return ir.whole(descriptor.tensor.var), ir.whole(start.buffer.var), places


def tma_load(descriptor: Any, mbarrier: Any, address: Any, *coordinates: Any) -> None:
    """Each thread that runs this starts loading one box. An eviction policy may follow the coordinates.

    The program tells the barrier to expect the bytes, and arrives at it.
    """
    builder = by_each_thread("T.tma_load")
    tensor, tile, places = _box("T.tma_load", descriptor, address, coordinates, 1)
    builder.emit(ir.ops.BOX_LOAD.stmt(tensor, tile, barrier_of(mbarrier, "T.tma_load"), *places))


def tma_store(descriptor: Any, address: Any, *coordinates: Any) -> None:
    """Each thread that runs this starts storing one box. Whether it adds, and an eviction policy, may follow."""
    builder = by_each_thread("T.tma_store")
    tensor, tile, places = _box("T.tma_store", descriptor, address, coordinates, 2)
    adds = len(coordinates) > len(descriptor.box) and static_int(coordinates[-2], "whether T.tma_store adds") != 0
    summed = ("float16", "bfloat16", "float32", "int32", "uint32", "uint64")
    if adds and not (descriptor.element == descriptor.tensor.dtype.held and descriptor.element in summed):
        raise reject(f"T.tma_store cannot add {descriptor.element} into a tensor of {descriptor.tensor.dtype}")
    builder.emit(ir.ops.BOX_STORE.stmt(tile, tensor, *places, combiner="sum" if adds else None))


def copy_cluster(
    src: Any,
    dst: Any,
    *,
    dst_block: Any = None,
    cluster_mask: Any = None,
    remote_barrier: Any = None,
    eviction_policy: Any = None,
    coalesced_width: Any = None,
    annotations: Any = None,
    loop_layout: Any = None,
) -> None:
    """`T.copy`, by which every block of `cluster_mask` gets the tile that the first of them names."""
    builder, mask = in_kernel("T.copy_cluster"), static_int(cluster_mask or 0, "cluster_mask", 0)
    if dst_block is not None or remote_barrier is not None:
        raise reject(
            "T.copy_cluster cannot write another block's shared memory, so it takes no dst_block or remote_barrier",
            "pass the tile through T.alloc_global and T.cluster_sync",
        )
    if mask:
        src, dst = pair(src, dst, "T.copy_cluster")
        src = _as_in_leader(builder, src, mask)
        builder.remark("each block loads this tile for itself; T.tma_copy with a cluster_mask loads it once for all")
    copy(src, dst, coalesced_width, eviction_policy=eviction_policy, annotations=annotations, loop_layout=loop_layout)


def _as_in_leader(builder: Builder, source: Region, mask: int) -> Region:
    """The region that the mask's first block names, for the blocks of the mask; their own for the others."""
    cluster, blocks = builder.launch.options.cluster or (1, 1, 1), builder.launch.root.indices
    if source.buffer.space != "global" or mask >> math.prod(cluster):
        raise reject(f"cluster_mask={mask} must choose among the {math.prod(cluster)} blocks, for a load of a tensor")
    if mask.bit_count() == 1:
        return source
    leader, rank = (mask & -mask).bit_length() - 1, ir.ops.CLUSTER_RANK(dtype="int32")
    moved = {
        block: ir.add(ir.mul(ir.floordiv(block, size), size), leader // math.prod(cluster[:axis]) % size)
        for axis, (block, size) in enumerate(zip(blocks, cluster, strict=True))
        if size > 1
    }
    conditions = _written_out(builder, [block.arm[0] for block in builder.stack if block.arm])
    if ir.calls(conditions, ir.ops.CLUSTER_RANK):
        raise reject("every block of cluster_mask must run T.copy_cluster", "move it out of the branch on the rank")
    starts = _written_out(builder, [start.expr for start in source.starts])
    if (
        any(access.scope != "global" for access in ir.accesses(starts))
        or source.buffer.var in builder.launch.root.declared
    ):
        raise reject(
            "this tile's place comes from on-chip values, so the other blocks cannot tell which one the first names",
            "use T.copy if all name the same, or T.tma_copy with a cluster_mask",
        )

    def as_led(start: ir.Expr) -> Value:
        led = ir.replace(start, ir.Call, lambda node: ir.const(leader) if ir.same(node, rank) else node)
        led, is_member = ir.substitute(led, moved), (scalar(mask) >> Value(rank) & 1) == 1
        is_everyone = mask == 2 ** math.prod(cluster) - 1
        return Value(led if is_everyone or ir.same(led, start) else ir.select(is_member.expr, led, start))

    return Region(source.buffer, [as_led(start) for start in starts], source.extents)
