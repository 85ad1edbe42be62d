"""Copies and fills: working out which elements the two operands mean."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ... import ir
from ...layout.annotations import accepted
from ..control.loops import nested, parallel
from ..program.builder import Builder, current, in_kernel
from ..program.diagnostics import describe, reject
from ..values.buffers import Buffer, Element, Region, region_of, shape_text
from ..values.scalars import Value, binary, choose, constant, convert, index, simplest, static_int

_NEARNESS = {"global": 0, "shared": 1, "tmem": 1, "fragment": 2, "local": 2, "var": 2}
_EVICTION = (None, "evict_normal", "evict_first", "evict_last", 0, 1, 2)
_INSTRUCTIONS = (None, "tma", "cp_async", "sync")


def tile_operation(what: str, *operands: Region) -> Builder:
    """Check that the threads can do an operation together here. With a local operand, each works alone."""
    builder = in_kernel(what)
    spaces = [operand.buffer.space for operand in operands]
    if "barrier" in spaces:
        raise reject(f"{what} cannot work on a barrier")
    if builder.inside("parallel") and "local" not in spaces and "var" not in spaces:
        raise reject(f"{what} is a tile operation, which cannot be inside T.Parallel", "move it out of the loop")
    return builder


def same_size(a: Any, b: Any) -> bool:
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return current().facts.difference(index(a).expr, index(b).expr) == 0


def same_shape(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def _resized(region: Region, extents: list[Any]) -> Region:
    for axis, extent in enumerate(extents):
        region.buffer.check_range(axis, region.starts[axis], extent)
    return Region(region.buffer, region.starts, extents)


def _from_corner(corner: Region, other: Region, what: str) -> Region:
    """The tile at a point: the other operand's extents, along the last axes."""
    extents, rank = list(other.extents), len(corner.starts)
    while len(extents) > rank and 1 in map(constant, extents):
        del extents[list(map(constant, extents)).index(1)]
    if len(extents) > rank:
        raise reject(
            f"{what} pairs {other} with a point of {corner.buffer}, which has too few axes", "slice both operands"
        )
    extents = [1] * (rank - len(extents)) + extents
    pairs = zip(extents, corner.buffer.shape, strict=False)
    if corner.buffer.space != "global" and any((constant(n) or 1) > size for n, size in pairs):
        raise reject(f"{what} pairs {other} with a point of {corner.buffer}, which is smaller", "slice both operands")
    return _resized(corner, extents)


class Pairing(NamedTuple):
    """Two regions whose long axes pair up with equal extents."""

    source: Region
    target: Region
    #: All that the copy must write, if the source is a slice that may end first.
    tile: Region | None = None


def pair(src: Any, dst: Any, what: str) -> tuple[Region, Region]:
    """The regions of a copy that one thread may report as done, so the group finishes any padding first."""
    source, target, tile = _paired(src, dst, what)
    if tile is not None:
        _pad(source.buffer, target, tile)
        current().emit(ir.ops.SYNC_THREADS.stmt())
    return source, target


def _paired(src: Any, dst: Any, what: str) -> Pairing:
    source, target = region_of(src, f"the source of {what}"), region_of(dst, f"the destination of {what}")
    if "var" in (source.buffer.space, target.buffer.space) and (source.long_axes() or target.long_axes()):
        raise reject(f"{what} cannot pair {src} with {dst}: a variable holds one value", "index one element")
    if _is_point(src) and not _is_point(dst):
        return Pairing(_from_corner(source, target, what), target)
    if _is_point(dst) and not _is_point(src):
        return Pairing(source, _from_corner(target, source, what))
    if same_shape(source.long_shape(), target.long_shape()):
        return Pairing(source, target)
    is_transposed = same_shape(source.long_shape()[::-1], target.long_shape())
    mismatch = reject(
        f"{what} cannot pair {src} with {dst}: the shapes "
        f"{shape_text(source.long_shape())} and {shape_text(target.long_shape())} differ",
        "use T.transpose, or exchange the sizes of one"
        if is_transposed
        else "slice the larger one, or give only the corner of the tile, as in A[row, column]",
    )
    are_whole = isinstance(src, Buffer) and isinstance(dst, Buffer)
    if are_whole or len(_paired_axes(source, target)) != len(_paired_axes(target, source)):
        raise mismatch
    return _reconcile(source, target, mismatch, what)


def _paired_axes(region: Region, other: Region) -> list[int]:
    """The long axes. A tile's axis of size 1 counts too, if it faces a slice whose length is known only at run time."""
    axes, space = region.long_axes(), region.buffer.space
    if _NEARNESS[space] < _NEARNESS[other.buffer.space] or len(axes) >= len(other.long_axes()):
        return axes
    faced = other.extents if len(other.extents) == len(region.extents) else other.long_shape()
    if len(faced) != len(region.extents):
        return axes
    return [axis for axis, extent in enumerate(faced) if axis in axes or constant(extent) is None]


def _is_point(operand: Any) -> bool:
    return isinstance(operand, Element) or (isinstance(operand, Region) and operand.is_vector)


def _reconcile(source: Region, target: Region, mismatch: Exception, what: str) -> Pairing:
    """The side nearer the registers sets the extents, and the copy stops where the slice on the other side does."""
    source_leads = _NEARNESS[source.buffer.space] >= _NEARNESS[target.buffer.space]
    tile_operation(what, source, target)
    source, target = source.fixed(), target.fixed()
    extents = list(source.extents), list(target.extents)
    tile = None
    for a, b in zip(_paired_axes(source, target), _paired_axes(target, source), strict=True):
        read, written = constant(source.extents[a]), constant(target.extents[b])
        size, other, axis = (source.extents[a], target, b) if source_leads else (target.extents[b], source, a)
        stops = not _has_room(other, axis, size)
        if read is not None and written is not None and read != written:
            if source_leads and read < written:
                remark = f"only the first {read} of the {written} positions along axis {b} of {target} are written"
            elif read < written:
                remark = f"{source} supplies only the first {read} of the {written} positions along axis {b}"
            elif source_leads and not stops:
                remark = f"only the first {written} of the {read} positions along axis {a} of {source} are stored"
            else:
                raise mismatch
            current().remark(remark)
        if stops:
            size, tile = _clamped(other.starts[axis], other.extents[axis], size), None if source_leads else target
        extents[0][a] = extents[1][b] = size
    return Pairing(_resized(source, extents[0]), _resized(target, extents[1]), tile)


def _has_room(region: Region, axis: int, size: Any) -> bool:
    """Whether `size` positions along an axis leave the region only where they leave its tensor, which is guarded."""
    start = region.starts[axis]
    marks = [size, region.buffer.whole().extents[axis] - start] if region.buffer.space == "global" else [size]
    return current().facts.reaches(index(region.extents[axis]).expr, *(index(mark).expr for mark in marks))


def _clamped(start: Value, length: Any, most: Any) -> Any:
    """The length of a slice within 0 to `most`, in the dtype of that."""
    if constant(length) is None and constant(start) != 0:  # The distance between two int32 bounds may not be one.
        length = convert(start + length, "int64") - convert(start, "int64")
    within = binary(ir.Max, binary(ir.Min, length, most), 0)
    return simplest(current().bind("length", convert(within, index(most).held)))


def _short_axes(part: Region, tile: Region) -> list[int]:
    return [axis for axis, extent in enumerate(tile.extents) if not same_size(part.extents[axis], extent)]


def _pad(source: Buffer, part: Region, tile: Region) -> None:
    """Fill the rest of a tile, as loads outside the source would."""
    builder = current()
    safe = builder.attributes.get("safe_values", {}).get(source.name, 0)
    rests = [tile]  # Registers cannot be indexed from a run-time start, and cost little to set twice.
    if tile.buffer.space == "shared":
        axes = _short_axes(part, tile)
        rests = [Region(tile.buffer, list(tile.starts), list(tile.extents)) for _ in axes]
        for rest, axis in zip(rests, axes, strict=True):
            rest.starts[axis] += part.extents[axis]
            rest.extents[axis] -= part.extents[axis]
    for rest in rests:
        builder.emit(ir.ops.FILL.stmt(rest.place(), convert(safe, tile.dtype.held).expr))


def _gather(source: Region, part: Region, tile: Region) -> None:
    """Load and pad a tile in one loop, which a pipeline can run ahead. Past the slice it reads outside the tensor."""
    short = _short_axes(part, tile)
    with parallel(*tile.extents) as at:
        indices = source.at([at[axis] for axis in tile.long_axes()]).indices
        for read, written in zip(source.long_axes(), tile.long_axes(), strict=True):
            if written in short:
                indices[read] = choose(at[written] < part.extents[written], indices[read], -1, lazy=False)
        Element(tile.buffer, list(at)).store(Element(source.buffer, indices))


@contextmanager
def _each_element(what: str, *operands: Region) -> Iterator[tuple[Value, ...]]:
    """A tile operation as a loop, for a tensor with an annotated layout, of which a tile is no box in memory."""
    builder, shape = tile_operation(what, *operands), operands[0].long_shape()
    is_private = any(operand.buffer.space in ir.PRIVATE for operand in operands)
    parts = [index(part).expr for operand in operands for part in (*operand.starts, *operand.extents)]
    used = [each for part in parts for each in builder.sources(part)]
    may_differ = builder.launch.thread in ir.variables(used) or not ir.is_pure(used)
    if not is_private and (may_differ or any(access.scope in ir.PRIVATE for access in ir.accesses(used))):
        raise reject(
            f"{what} on a tensor with an annotated layout cannot start or end at a value of each thread's own",
            "work on its elements in T.Parallel",
        )
    with (nested if is_private else parallel)(*shape or [1]) as at:
        yield at[: len(shape)]


def _write(element: Element, value: Value, combiner: str | None, order: str | None) -> None:
    if combiner is None:
        element.store(value)
        return
    operand = convert(value, element.held).expr
    atomic = ir.ops.ATOMIC(element.place(), operand, dtype=element.held, combiner=combiner, order=order)
    current().emit(ir.evaluate(atomic))


def _option(name: str, value: Any, allowed: tuple[Any, ...]) -> Any:
    if not isinstance(value, str | int | None) or value not in allowed:
        choices = ", ".join(repr(each) for each in allowed if isinstance(each, str))
        raise reject(f"{name} cannot be {describe(value)}", f"use one of {choices}")
    return value


def emit_copy(what: str, src: Any, dst: Any, *, width: Any = None, layout: Any = None, **attributes: Any) -> None:
    source, target, tile = _paired(src, dst, what)
    if _is_point(src) and _is_point(dst) and not attributes.get("combiner"):
        dst.store(src)
        return
    builder = tile_operation(what, source, target)
    if "var" in (source.buffer.space, target.buffer.space) and not attributes.get("combiner"):
        target.at([]).store(source.at([]))
        return
    if target.buffer.var in ir.variables([start.expr for region in (source, target) for start in region.starts]):
        source, target = source.fixed(), target.fixed()  # The copy overwrites what says where it is.
    if tile is not None and not attributes.get("combiner"):
        is_stream = isinstance(dst, Buffer) and dst.space == "shared" and builder.block.kind == "loop"
        if is_stream and not attributes.get("asynchronous") and target.long_axes() == tile.long_axes():
            _gather(source, target, tile)
            return
        _pad(source.buffer, target, tile)
    if source.buffer.locate or target.buffer.locate:
        with _each_element(what, source, target) as at:
            _write(target.at(at), source.at(at), attributes.get("combiner"), attributes.get("order"))
        return
    digits, declined = accepted(layout, list(map(constant, source.long_shape())), builder.launch.threads)
    if declined:
        builder.remark(declined)
    width = None if width is None else static_int(width, "coalesced_width", 1)
    builder.emit(ir.ops.COPY.stmt(source.place(), target.place(), coalesced_width=width, layout=digits, **attributes))


def copy(
    src: Any,
    dst: Any,
    coalesced_width: Any = None,
    disable_tma: bool = False,
    eviction_policy: Any = None,
    prefer_instruction: str | None = None,
    annotations: dict[str, Any] | None = None,
    loop_layout: Any = None,
) -> None:
    """Copy a tile and cast it. A single element stands for the tile that starts there."""
    given = annotations or {}
    _option("eviction_policy", given.get("eviction_policy", eviction_policy), _EVICTION)
    instruction = _option("prefer_instruction", given.get("prefer_instruction", prefer_instruction), _INSTRUCTIONS)
    no_tma = bool(given.get("disable_tma", disable_tma)) or instruction in ("cp_async", "sync")
    width, layout = given.get("coalesced_width", coalesced_width), given.get("parallel_loop_layout", loop_layout)
    emit_copy("T.copy", src, dst, width=width, layout=layout, disable_tma=no_tma)


def fill(buffer: Any, value: Any, annotations: Any = None) -> None:
    """Set every element of a buffer or a slice."""
    region = region_of(buffer, "the target of T.fill")
    if isinstance(buffer, Element) and (region.buffer.space != "fragment" or current().inside("parallel")):
        buffer.store(value)
        return
    held = convert(value, region.dtype.held)
    if region.buffer.locate:
        held = current().settle("value", held)
        with _each_element("T.fill", region) as at:
            region.at(at).store(held)
        return
    tile_operation("T.fill", region).emit(ir.ops.FILL.stmt(region.place(), held.expr))
    region.buffer.accumulating = region.buffer.combiner is not None


def clear(buffer: Any, annotations: Any = None) -> None:
    """Set every element of a buffer or a slice to zero."""
    fill(buffer, 0)


def transpose(src: Any, dst: Any, annotations: Any = None) -> None:
    """Copy a tile with its last two axes exchanged."""
    source, target = region_of(src, "the source of T.transpose"), region_of(dst, "the destination of T.transpose")
    tile_operation("T.transpose", source, target)
    shape = source.long_shape()
    if not shape or not same_shape([*shape[:-2], *shape[-2:][::-1]], target.long_shape()):
        raise reject(f"{dst} is not the transpose of {src}", "exchange the last two sizes of the destination")
    if source.buffer is target.buffer:
        raise reject(f"T.transpose cannot work within `{source.buffer.name}`", "transpose into another tile")
    with parallel(*shape) as at:
        target.at([*at[:-2], *at[-2:][::-1]]).store(source.at(at))


def im2col(
    img: Any,
    col: Any,
    nhw_step: Any,
    c_step: Any,
    kernel: Any,
    stride: Any,
    dilation: Any,
    pad: Any,
    eviction_policy: Any = None,
    annotations: Any = None,
) -> None:
    """Gather one tile of a convolution's matrix from an NHWC image. Rows are output pixels; columns are (y, x, c)."""
    tile = region_of(col, "the destination of T.im2col")
    if not isinstance(img, Buffer) or img.ndim != 4 or img.space != "global" or len(tile.extents) < 2:
        raise reject(f"T.im2col needs an NHWC tensor and a 2-D tile, but got {describe(img)} and {describe(col)}")
    builder = tile_operation("T.im2col", tile)
    _, height, width, channels = img.shape
    rows, columns = tile.extents[-2:]
    down, across = ((size + 2 * pad - (kernel - 1) * dilation - 1) // stride + 1 for size in (height, width))
    first_row, first_column = builder.settle("step", index(nhw_step)) * rows, builder.settle("step", index(c_step))
    window = tuple(each for each in map(constant, (kernel, stride, dilation, pad)) if each is not None)
    with parallel(rows, columns, window=window if len(window) == 4 else None) as (i, j):
        if constant(channels) is not None and channels % columns == 0:  # The whole tile lies under one tap.
            tap, channel = first_column // (channels // columns), first_column % (channels // columns) * columns + j
        else:
            tap, channel = (first_column * columns + j) // channels, (first_column * columns + j) % channels
        tap = index(tap)  # The loop starts by naming it, even if it is a constant: the copy engine needs it.
        builder.append(ir.bind(name := builder.scalar("tap", tap.held), builder.adopt(tap.expr)))
        tap, pixel = tap.held_in(name, True), builder.bind("pixel", first_row + i)
        y = pixel // across % down * stride + tap // kernel * dilation - pad
        x = pixel % across * stride + tap % kernel * dilation - pad
        image = pixel // (down * across)
        if constant(channels) is None or constant(kernel) is None or kernel * kernel * channels % columns:
            image = image + tap // (kernel * kernel) * img.shape[0]  # Past the last tap, read outside the image.
        axes = range(len(tile.extents))[-2:]
        tile.at([i, j], axes).store(Element(img, [image, builder.bind("y", y), builder.bind("x", x), channel]))
