"""How a reference is called: which arguments it takes, what it computes in, and what a call would cost."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ..compiling.compiled import CompiledKernel
from ..launch.plan import KernelParam
from .composite import Composite

HALVES = (torch.float16, torch.bfloat16)
_GEMMS = frozenset({"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "linear", "einsum", "conv2d"})
_LEAVING_TORCH = ("numpy", "__array__", "tolist", "data_ptr")
_INDICES = (torch.int32, torch.int64)
#: They start with the parameters (input, dim, index).
_ALONG_AN_AXIS = {"gather", "scatter", "scatter_add", "scatter_reduce"} | {
    f"index_{name}" for name in ("add", "copy", "fill", "reduce", "select")
}


def inputs_of(
    kernel: CompiledKernel, function: Callable[..., Any] | None, prefers_all: bool = False
) -> list[KernelParam]:
    """What a reference is given: the arguments that are not only written, or else the first list that it can take."""
    arguments = list(kernel._signature.inputs)
    read = [param for param in arguments if param.read or not param.written]
    used = [param for param in read if param.is_used]
    unchanged = [param for param in used if not param.written]
    lists = [arguments, read] if prefers_all else [read, arguments]
    lists += [used, unchanged if any(param.is_tensor for param in unchanged) else read]
    return next((params for params in lists if function is None or _accepts(function, params)), lists[0])


def written_tensors(kernel: CompiledKernel | Composite, bound: Mapping[str, Any]) -> list[KernelParam]:
    """The tensors of a bound call that it writes or allocates."""
    params = (each for each in kernel.params if each.written or each.is_output)
    return [each for each in params if isinstance(bound.get(each.name), torch.Tensor)]


def _accepts(function: Any, params: list[KernelParam]) -> bool:
    """torch's built-in functions have no signature, so they are tried on empty tensors."""
    try:
        attempt = inspect.signature(function).bind
    except (TypeError, ValueError):
        if not str(getattr(function, "__module__", "")).startswith("torch"):
            return True
        attempt = function
    try:
        attempt(*(torch.empty(0) if param.is_tensor else 0 for param in params))
    except Exception as error:
        return not isinstance(error, TypeError)
    return True


class _WideProducts(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in _GEMMS and "out" not in kwargs:
            kinds = {each.dtype for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)}
            if len(kinds) == 1 and (dtype := kinds.pop()) in HALVES:
                args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs))
                return function(*args, **kwargs).to(dtype)
        return function(*args, **kwargs)


def wide_products(inputs: Mapping[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """Most processors multiply 16-bit matrices many times slower than wide ones. A GPU sums in float32 too."""
    on_cpu = any(isinstance(each, torch.Tensor) and each.is_cpu and each.dtype in HALVES for each in inputs.values())
    return _WideProducts() if on_cpu else contextlib.nullcontext()


class WithoutHalves(TorchFunctionMode):
    """Whatever would be computed in a 16-bit float is computed in float32."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("half", "bfloat16"):
            return args[0].float()
        if name in ("view", "__get__", "__setitem__") or (name.endswith("_") and not name.endswith("__")):
            return function(*args, **kwargs)
        args, kwargs = tree_map(wider, (args, kwargs))
        return function(*args, **kwargs)


def wider(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float32 if value in HALVES else value
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in HALVES else value


def is_byte_float(value: Any) -> bool:
    return isinstance(value, torch.dtype) and "float8" in str(value) and "e8m0" not in str(value)


class WithoutByteFloats(TorchFunctionMode):
    """Whatever would be rounded to an 8-bit float is kept in float32."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") != "view":
            args, kwargs = tree_map(lambda each: torch.float32 if is_byte_float(each) else each, (args, kwargs))
        return function(*args, **(kwargs or {}))


class Exactness(TorchFunctionMode):
    """Finds whether a call may have rounded in float32, which fills the last bit of about every second value."""

    is_exact = True

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        value = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") in _LEAVING_TORCH:
            self.is_exact = False
        self.is_exact = self.is_exact and not any(map(_fills_float32, tree_leaves((args, kwargs, value))))
        return value


def _fills_float32(value: Any) -> bool:
    if isinstance(value, float):
        return value != torch.tensor(value, dtype=torch.float32).item()
    is_wide = isinstance(value, torch.Tensor) and value.dtype in (torch.float32, torch.float64)
    return is_wide and bool((value.detach().float().view(torch.int32) & 1).any())


class _Allocations(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.made: list[int] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        value = function(*args, **(kwargs or {}))
        tensors = (each for each in tree_leaves(value) if isinstance(each, torch.Tensor))
        self.made += [each.nbytes for each in tensors if each._base is None]
        return value


def bytes_made(function: Callable[..., Any], inputs: Sequence[Any]) -> list[int]:
    """The size of each tensor that a call would make, as far as it gets on tensors with no data."""
    hollow = tree_map_only(torch.Tensor, lambda each: torch.empty_like(each, device="meta"), list(inputs))
    with _Allocations() as sizes, contextlib.suppress(Exception):
        function(*hollow)
    return sizes.made


def checked_indices(inputs: Mapping[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """On a GPU, an index out of range in a reference would leave the device unusable, so each is checked first."""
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
