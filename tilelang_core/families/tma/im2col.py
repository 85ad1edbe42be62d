"""TMA's im2col mode: the engine walks the output pixels of a convolution, and loads one tap's channels for each.

A gather from `T.im2col` has a `window`, and starts by naming its tap. It becomes one bulk copy for each tap.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ... import ir

_MOST_STRIDE, _MOST_CORNER, _MOST_OFFSET, _MOST_PIXELS = 8, 127, 255, 256


class TapCopy(NamedTuple):
    """The columns of a tile that lie under one tap."""

    #: It starts at the first pixel's corner of the window. Its length along the width counts pixels, which wrap.
    image: ir.Region
    tile: ir.Region
    offsets: list[ir.Expr]  #: Of the tap, along the width and then the height.
    window: tuple[int, int, int]  #: As a tensor map has it.


def tap_copies(gather: ir.ParallelLoop, facts: ir.Facts) -> list[TapCopy] | str:
    """The copies that do a gather, or why there are none."""
    if gather.options.window is None:
        return "it gathers its elements"
    size, stride, dilation, pad = gather.options.window
    window = -pad, pad - (size - 1) * dilation, stride
    if not 0 < stride <= _MOST_STRIDE or max(map(abs, window[:2])) > _MOST_CORNER:
        return f"it takes a stride of up to {_MOST_STRIDE}, and a window and padding of up to {_MOST_CORNER}"
    *binds, store = ir.statements(gather.body)
    tap, load = binds[0].var, store.value
    for bind in reversed(binds):
        tap, load = (ir.substitute(each, {bind.var: bind.value}) for each in (tap, load))
    if type(load) is not ir.Load:
        return "it converts its elements"
    (rows, columns), channels = (extent.value for extent in gather.extents), ir.as_int(ir.shape_of(load.source)[-1])
    width = math.gcd(channels or 1, columns)
    if rows > _MOST_PIXELS or width * ir.dtypes.bits(ir.dtype_of(load)) < 256:
        return f"it takes up to {_MOST_PIXELS} pixels, with a constant number of channels in runs of 32 bytes or more"
    copies = []
    for column in range(0, columns, width):
        corner = {name: ir.const(at, ir.dtype_of(name)) for name, at in zip(gather.indices, (0, column), strict=True)}
        here, image, y, x, channel = (ir.substitute(each, corner) for each in (tap, *load.indices))
        offsets = [ir.mul(each, dilation) for each in (ir.floormod(here, size), ir.floordiv(here, size))]
        if not all(ir.dtype_of(each) == "int32" and ir.is_pure(each) for each in (here, image, y, x, channel)):
            return "its indices need 64 bits"
        if facts.exact(here).low < 0 or facts.exact(offsets[1]).high > _MOST_OFFSET or facts.exact(image).low < 0:
            return "its steps are not known to lie within the convolution's matrix"
        starts = map(facts.simplify, (image, ir.sub(y, offsets[1]), ir.sub(x, offsets[0]), channel))
        *leading, row, first = (facts.simplify(ir.substitute(index, corner)) for index in store.indices)
        tile = ir.region(store.buffer, [*leading, row, first], [*[1] * len(leading), rows, width])
        offsets = list(map(facts.simplify, offsets))
        copies.append(TapCopy(ir.region(load.source, list(starts), [1, 1, rows, width]), tile, offsets, window))
    return copies
