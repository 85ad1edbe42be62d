"""Whether a kernel's indices need 64 bits."""

from __future__ import annotations

import math

from ... import ir
from ..driver import Compilation


def needs_64_bits(buffer: ir.Buffer, compilation: Compilation) -> bool:
    """Whether an offset into a global buffer may reach 2**31."""
    sizes, strides = ([ir.as_int(each) for each in axes] for axes in (ir.shape_of(buffer), buffer.ty.strides))
    known = [size for size in sizes if size is not None]
    if None in sizes or None in strides:
        return compilation.variant.wide
    span = 1 + sum((size - 1) * (stride or 0) for size, stride in zip(known, strides, strict=False))
    return max(span, math.prod(known)) >= 2**31 - 2**16
