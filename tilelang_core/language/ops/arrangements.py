"""Tensors whose elements lie in the order of an annotated layout. Each access goes through a view in that order."""

from __future__ import annotations

import functools
import math
from typing import Any

from ... import ir
from ...layout.annotations import Layout
from ..program.builder import Builder, current
from ..program.diagnostics import describe, reject
from ..values.buffers import Buffer, Element
from ..values.scalars import Value, choose, constant, index, logical, once, simplest
from .allocation import make_buffer


def arrange(tensor: Buffer, layout: Any) -> None:
    """From here on, an element of the tensor lies at the row-major place of the indices that the layout gives it."""
    builder = current()
    layout = layout if isinstance(layout, Layout) or not callable(layout) else Layout(tensor.shape, layout)
    if type(layout) is not Layout or len(layout.shape) != tensor.ndim or tensor.dtype.lanes > 1:
        raise reject(f"{tensor} cannot take the layout {describe(layout)}", "give a T.Layout of its shape")
    if len(tensor.var.ty.strides):
        raise reject(f"{tensor} has strides, so it cannot take a layout too", "declare it with T.Tensor")
    earlier = [stmt for block in builder.stack for stmt in block.statements]
    if any(access.buffer.same_as(tensor.var) for access in ir.accesses(earlier)):
        raise reject(f"{tensor} is used before it is given a layout", "annotate it at the top of the first kernel")
    shape = _physical_shape(tensor, layout)
    fits = index(math.prod(shape)) == math.prod(tensor.shape)
    if constant(fits) == 0:
        builder.remark(f"`{tensor.name}` stays row-major, since its layout needs the shape {tuple(shape)}")
        return
    home = next(block for block in builder.stack if tensor.var in block.declared or block is builder.block)
    if builder.facts.difference(index(math.prod(shape)).expr, index(math.prod(tensor.shape)).expr) != 0:
        builder.append(ir.ops.ASSUME.stmt(builder.adopt(fits.expr)), home)
    view = make_buffer(builder.unique(f"{tensor.name}_arranged"), shape, tensor.dtype, "global")
    builder.append(ir.ops.VIEW.stmt(builder.declare(view.var, home), tensor.var), home)
    view.base, tensor.is_aliased = tensor.base, True
    tensor.locate = functools.partial(_locate, builder, tensor, layout, view)


def _physical_shape(tensor: Buffer, layout: Layout) -> list[Any]:
    """One more than the greatest of each index that the layout gives."""
    sizes = [index(size) for size in tensor.shape]
    names = [ir.var("i", size.held) for size in sizes]
    facts = ir.Facts(ir.variables([size.expr for size in sizes]))
    for name, size in zip(names, sizes, strict=True):
        facts.declare(name, 0, facts.exact(size.expr).high - 1)
    shape = []
    for each, last in zip(layout(*map(Value, names)), layout(*(size - 1 for size in sizes)), strict=True):
        most = facts.exact(index(each).expr).high
        shape.append(int(most) + 1 if most < 2**31 - 1 else simplest(Value(facts.simplify(index(last + 1).expr))))
    return shape


def _locate(builder: Builder, tensor: Buffer, layout: Layout, view: Buffer, indices: list[Value]) -> Element:
    """What is outside the tensor is outside the view too."""
    indices, checks = [*map(once, indices)], []
    for at, size in zip(indices, tensor.shape, strict=True):
        low, high = builder.facts.bounds(at.expr)
        checks += [at >= 0] * (low < 0) + [at < size] * (high >= (constant(size) or 0))
    first, *others = map(index, layout(*indices))
    if checks:
        first = choose(functools.reduce(functools.partial(logical, ir.And), checks), first, -1, lazy=False)
    if tensor.name in (safe := builder.attributes.get("safe_values", {})):
        safe[view.name] = safe[tensor.name]
    return Element(view, [index(first), *others])
