"""Inputs that show an index which was swapped onto an axis of size 1.

With a batch of 1, `table[page, b]` is `table[b, page]` for the only page in range, so generated indices hide the swap.
The program alone cannot show it either: a right kernel may use one row of a larger cache. So the reference is asked.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ... import ir
from ..compiling.compiled import CompiledKernel
from ..launch import tensors
from .flow import Flow
from .integers import domains
from .reference import Reference
from .supply import integers_from

_CPU = torch.device("cpu")  # An index out of range does no harm there.
_NOISE = 1e-2
#: After these, an index past the end of one axis may land further along another.
_FLATTENING = (
    "view",
    "view_as",
    "reshape",
    "reshape_as",
    "flatten",
    "ravel",
    "take",
    "as_strided",
    "numpy",
    "__array__",
)


def exposing_swaps(
    kernel: CompiledKernel,
    arguments: Mapping[str, Any],
    generated: Collection[str],
    function: Callable[..., Any],
    takes: Sequence[str],
) -> tuple[dict[str, Any], str | None]:
    """The arguments to check with, and what to tell the user if they are not the given ones.

    `generated` integers are drawn again over a longer axis that the kernel never walks. They are kept only if the
    reference accepts them, and its answer then depends on what the kernel cannot read.
    """
    has_integers = any("int" in each.dtype and each.read and each.name in generated for each in kernel.params)
    if not has_integers or not any(1 in each.shape for each in arguments.values() if isinstance(each, torch.Tensor)):
        return dict(arguments), None
    flow = Flow(kernel, kernel.bind(*arguments.values()))
    usual = domains(flow)
    for buffer, axis, size in _unwalked(kernel, flow):
        wider = domains(flow, {buffer: size})
        names = [name for name in wider if wider[name] != usual[name] and name in generated and name in arguments]
        trial = {**arguments, **{name: integers_from(wider[name], arguments[name]) for name in names}}
        if names and _depends_on_axis(function, trial, takes, buffer.name, axis):
            return trial, (
                f"are two indices of {buffer.name} swapped? The reference reads along its axis {axis}, where the "
                f"kernel's index is always 0. To show that, {names[0]} holds {wider[names[0]]}, past the kernel's "
                f"range. If the kernel is right as it is, add {names[0]}=..."
            )
    return dict(arguments), None


def _unwalked(kernel: CompiledKernel, flow: Flow) -> Iterator[tuple[ir.Var, int, int]]:
    """Each axis, with its size, that is read only at 0, of the inputs that also have an axis of size 1."""
    inputs = {each.name for each in kernel.params if each.is_tensor and each.read and not each.written}
    walked = _walked(flow)
    for buffer in (each for each in flow.func.params if ir.is_buffer(each) and each.name in inputs):
        sizes = [flow.last(size) or 0 for size in ir.shape_of(buffer)]
        for axis, size in enumerate(sizes):
            if 1 in sizes and size > 1 and axis not in walked[buffer]:
                yield buffer, axis, size


def _walked(flow: Flow) -> Mapping[ir.Var, set[int]]:
    """The axes of each buffer that may be read past 0. Through a view, that is all of them."""
    walked, facts = defaultdict[ir.Var, set[int]](set), ir.Facts()
    for name, value in flow.known.items():
        facts.define(name, facts.index(ir.expr(value)))

    def note(stmt: ir.Stmt, here: ir.Facts) -> None:
        for read in ir.find(list(ir.own_exprs(stmt)), (ir.Load, ir.Region)):
            root = flow.root(read.source)
            axes = range(len(ir.shape_of(root)))
            walked[root] |= {axis for axis in axes if not (read.source.same_as(root) and _is_at_zero(read, axis, here))}

    ir.rewrite_knowing(flow.func.body, facts, note)
    return walked


def _is_at_zero(read: Any, axis: int, facts: ir.Facts) -> bool:
    if type(read) is ir.Load:
        return facts.exact(read.indices[axis]).bounds == (0, 0)
    return ir.as_int(ir.extents(read)[axis]) == 1 and facts.exact(ir.starts(read)[axis]).bounds == (0, 0)


def _depends_on_axis(
    function: Callable[..., Any], arguments: Mapping[str, Any], takes: Sequence[str], name: str, axis: int
) -> bool:
    def watched(*values: Any) -> Any:
        with _AxisByAxis(arguments[name].shape[axis]):
            return function(*values)

    with contextlib.suppress(Exception):  # It refuses the wider values, as it should if the kernel is right.
        given = tensors.copied(arguments, (), _CPU)
        level = {**given, name: given[name].narrow(axis, 0, 1).expand_as(given[name]).contiguous()}
        answers = (tree_leaves(Reference(watched, each, takes).answer()[0]) for each in (given, level))
        pairs = ((a.double(), b.double()) for a, b in zip(*answers, strict=True) if isinstance(a, torch.Tensor))
        return any(not torch.allclose(a, b, _NOISE, _NOISE, equal_nan=True) for a, b in pairs)
    return False


class _AxisByAxis(TorchFunctionMode):
    """Stops a reference that may merge an axis of this size with one of size 1. What it leaves unset is zero."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in _FLATTENING and {1, self.size} <= set(args[0].shape):
            raise IndexError(f"{name} hides which axis is read")
        result = function(*args, **(kwargs or {}))
        return result.zero_() if "empty" in name and isinstance(result, torch.Tensor) else result
