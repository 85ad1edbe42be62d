"""On a GPU, an index out of range in a reference would leave the device unusable, so each is checked first."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_INDICES = (torch.int32, torch.int64)
#: They start with the parameters (input, dim, index).
_ALONG_AN_AXIS = {"gather", "scatter", "scatter_add", "scatter_reduce"} | {
    f"index_{name}" for name in ("add", "copy", "fill", "reduce", "select")
}


def checked_indices(inputs: Mapping[str, Any]) -> contextlib.AbstractContextManager[Any]:
    integers = (each for each in inputs.values() if isinstance(each, torch.Tensor) and not each.is_floating_point())
    return CheckedIndices() if any(each.is_cuda for each in integers) else contextlib.nullcontext()


class CheckedIndices(TorchFunctionMode):
    """Raises `IndexError` where torch would fail an assertion on the device."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for index, low, size in _uses(getattr(function, "__name__", ""), args, kwargs):
            if isinstance(index, torch.Tensor) and index.dtype in _INDICES and index.numel():
                for value in map(int, index.aminmax()):
                    if not low <= value < size:
                        raise IndexError(f"index {value} is out of bounds for an axis of size {size}")
        return function(*args, **kwargs)


def _uses(name: str, args: Any, kwargs: Mapping[str, Any]) -> Iterator[tuple[Any, int, int]]:
    """Each index of a call, with its least value and the size of its axis."""

    def given(*names: str) -> list[Any]:
        return [args[at] if at < len(args) else kwargs.get(each) for at, each in enumerate(names)]

    if name in ("__getitem__", "__setitem__"):
        yield from _subscripts(args[0].shape, args[1] if isinstance(args[1], tuple) else (args[1],))
    elif name.removesuffix("_") in _ALONG_AN_AXIS:
        source, dim, index = given("input", "dim", "index")
        if source.ndim:
            yield index, -source.shape[dim] if name.startswith("index_fill") else 0, source.shape[dim]
    elif name == "embedding":
        index, table = given("input", "weight")
        yield index, 0, len(table)
    elif name in ("cross_entropy", "nll_loss"):
        scores, target = given("input", "target")
        yield target[target != kwargs.get("ignore_index", -100)], 0, scores.shape[min(1, scores.ndim - 1)]


def _subscripts(shape: torch.Size, parts: tuple[Any, ...]) -> Iterator[tuple[Any, int, int]]:
    def axes(part: Any) -> int:
        if part is None or part is Ellipsis or isinstance(part, bool):
            return 0
        return part.ndim if isinstance(part, torch.Tensor) and part.dtype in (torch.bool, torch.uint8) else 1

    axis = 0
    for part in parts:
        if axis < len(shape):
            yield part, -shape[axis], shape[axis]
        axis += max(0, len(shape) - sum(map(axes, parts))) if part is Ellipsis else axes(part)
