"""Calls the reference, and checks a run against what it returns."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tilelang_core import JITKernel, KernelParam
from tilelang_core.errors import TileError

from . import partial, tensors
from .compare import Part, compare, dtype_name, take, tolerance_for
from .errors import user_line
from .settings import Peer, Settings

_HALVES = (torch.float16, torch.bfloat16)
_PRODUCTS = frozenset({"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "linear", "einsum", "conv2d"})


def inputs_of(kernel: JITKernel, peer: Peer | None) -> list[KernelParam]:
    """What a reference is given: the arguments that are not only written, or else the first list that it can take."""
    arguments = [param for param in kernel.params if not param.is_output]
    read = [param for param in arguments if param.read or not param.written]
    used = [param for param in read if param.is_used]
    unchanged = [param for param in used if not param.written]
    lists = read, arguments, used, unchanged if any(param.is_tensor for param in unchanged) else read
    return next((params for params in lists if peer is None or _accepts(peer.function, params)), read)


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
    """Most processors multiply 16-bit matrices many times slower than wide ones. A GPU sums in float32 too."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in _PRODUCTS and "out" not in kwargs:
            kinds = {each.dtype for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)}
            if len(kinds) == 1 and (dtype := kinds.pop()) in _HALVES:
                args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs))
                return function(*args, **kwargs).to(dtype)
        return function(*args, **kwargs)


@contextlib.contextmanager
def calling(peer: Peer, inputs: Mapping[str, Any]) -> Iterator[None]:
    """The setting in which a reference or a baseline runs. Its failure becomes an error that says what it was given."""
    on_cpu = any(isinstance(each, torch.Tensor) and each.is_cpu and each.dtype in _HALVES for each in inputs.values())
    try:
        with _WideProducts() if on_cpu else contextlib.nullcontext():
            yield
    except TileError:
        raise
    except Exception as error:
        given = ", ".join(f"{name}: {describe(value)}" for name, value in inputs.items())
        raise TileError(
            f"{peer.name} raised {type(error).__name__}: {error}",
            *user_line(error),
            fix=f"it is called with the kernel's inputs in order ({given})",
        ) from None


def describe(value: Any) -> str:
    return f"{dtype_name(value.dtype)}{list(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)


def check(
    kernel: JITKernel,
    before: Mapping[str, Any],
    after: Mapping[str, torch.Tensor],
    written: Mapping[str, torch.Tensor] | None,
    operands: frozenset[str],
    settings: Settings,
) -> list[dict[str, Any]]:
    """The report's checks. `written` has the elements to compare, if only some blocks ran."""
    peer = settings.reference
    assert peer is not None
    inputs = {param.name: before[param.name] for param in inputs_of(kernel, peer)}
    involved = [dtype_name(value.dtype) for value in inputs.values() if isinstance(value, torch.Tensor)]
    parts = {
        name: Part.of(written[name].flatten().nonzero()[:, 0], tuple(output.shape))
        for name, output in after.items()
        if written is not None and name in written
    }

    def against(given: Mapping[str, Any]) -> list[dict[str, Any]]:
        checks = []
        for name, expected in _expected(kernel, peer, given, after, parts).items():
            dtypes = [*involved, dtype_name(expected.dtype)]
            tolerance = tolerance_for(after[name].dtype, dtypes, operands, settings.rtol, settings.atol)
            checks.append(compare(name, after[name], expected, tolerance, parts.get(name)))
        return checks

    checks = against(inputs)
    if not all(each["passed"] for each in checks) and {"float16", "bfloat16"} & set(involved):
        # A reference that rounds to 16 bits at every step can be further from the truth than the kernel is.
        widened = tree_map_only(torch.Tensor, lambda each: each.float() if each.dtype in _HALVES else each, inputs)
        with contextlib.suppress(TileError):
            closer = against(widened)
            if [each["output"] for each in closer if each["passed"]] == [each["output"] for each in checks]:
                return [{**each, "widened": True} for each in closer]
    return checks


def _expected(
    kernel: JITKernel,
    peer: Peer,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, torch.Tensor],
    parts: Mapping[str, Part],
) -> dict[str, torch.Tensor]:
    """The reference's value for each output that it gives, or for the wanted part of it."""
    if parts:
        # Whatever goes wrong here happens again below, on real tensors, if it is the reference's own fault.
        with contextlib.suppress(Exception):
            deferred = _by_name(kernel, peer, partial.defer(peer.function, list(inputs.values())), outputs)
            return {name: value.part(parts[name].indices) for name, value in deferred.items()}
    given = tensors.copied(inputs, inputs)
    with calling(peer, given):
        returned = peer.function(*given.values())
    if returned is None and any(name in given for name in outputs):  # It works in place, as the kernel does.
        returned = [given.get(name) for name in outputs]
    named = _by_name(kernel, peer, returned, outputs)
    return {name: take(value, parts[name].indices) if name in parts else value for name, value in named.items()}


def _by_name(kernel: JITKernel, peer: Peer, returned: Any, outputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    values = list(returned) if isinstance(returned, tuple | list) else [returned]
    allocated = [kernel.params[position].name for position in kernel.out_idx]
    names: Sequence[str] = allocated if len(values) == len(allocated) else list(outputs)
    if len(values) != len(names) or all(value is None for value in values):
        count = "nothing" if all(value is None for value in values) else f"{len(values)} value{'s' * (len(values) > 1)}"
        raise TileError(
            f"{peer.name} returned {count}, but {kernel.name} writes {', '.join(outputs) or 'nothing'}",
            fix="return one tensor for each, in that order, or None for one that should not be checked",
        )
    pairs = zip(names, values, strict=True)
    return {name: _as_output(peer, name, value, outputs[name]) for name, value in pairs if value is not None}


def _as_output(peer: Peer, name: str, value: Any, output: torch.Tensor) -> Any:
    if isinstance(value, np.ndarray | np.generic | int | float):
        value = torch.as_tensor(value)
    if not isinstance(value, torch.Tensor | partial.Deferred):
        raise TileError(f"{peer.name} returned {value!r:.40} for {name}, where a tensor is needed")
    if isinstance(value, torch.Tensor) and value.squeeze().shape == output.squeeze().shape:
        return value.detach().reshape(output.shape)
    if tuple(value.shape) != tuple(output.shape):
        raise TileError(f"{name} has the shape {list(output.shape)}, but {peer.name} gives {list(value.shape)}")
    return value
