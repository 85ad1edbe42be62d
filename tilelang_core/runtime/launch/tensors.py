"""Copying and poisoning the tensors of a call."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch

_ALIGNMENT = 16
_POISON = 0xA5


def listed(result: Any) -> list[Any]:
    """What a function returned, as a list of its values."""
    return [] if result is None else list(result) if isinstance(result, list | tuple) else [result]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def hollow(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor like this one, with no data."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def span(shape: Collection[int], strides: Collection[int]) -> int:
    """The elements from a tensor's first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) if all(shape) else 0


def span_of(tensor: torch.Tensor) -> int:
    """It may be on the path of every call, so the usual tensor is answered first."""
    return int(tensor.numel()) if tensor.is_contiguous() else span(tensor.shape, tensor.stride())


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from a tensor's first element to its last."""
    return tensor.detach().as_strided((span_of(tensor),), (1,)).view(torch.uint8)


def duplicate(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """A copy with the same strides and the same misalignment, so that it runs the same variant of a kernel."""
    source, skew = memory_of(tensor), tensor.data_ptr() % _ALIGNMENT // tensor.itemsize * tensor.itemsize
    memory = torch.empty(skew + len(source), dtype=torch.uint8, device=device or tensor.device)[skew:]
    return memory.copy_(source).view(tensor.dtype).as_strided(tensor.shape, tensor.stride())


def copied(bound: Mapping[str, Any], names: Collection[str], device: torch.device | None = None) -> dict[str, Any]:
    """A call with copies of these tensors, and of those that are not on `device`. One passed twice stays one."""

    def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype

    tensors = {name: value for name, value in bound.items() if isinstance(value, torch.Tensor)}
    wanted = (each for name, each in tensors.items() if name in names or (device and each.device.type != device.type))
    copies = {key: duplicate(each, device) for key, each in {identity(each): each for each in wanted}.items()}
    return {**bound, **{name: copies.get(identity(each), each) for name, each in tensors.items()}}


def assign(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if tensor is not values:
        tensor.detach().copy_(values)


def poison(tensor: torch.Tensor) -> None:
    """NaN, or an unlikely integer, so that an element that the kernel never writes cannot pass for right."""
    name = str(tensor.dtype.to_real())
    memory_of(tensor).fill_(0x80 if "fnuz" in name else 0xFF if "float" in name and "float4" not in name else _POISON)


def is_poison(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point() and "float4" not in str(tensor.dtype):
        return (tensor.float() if tensor.itemsize == 1 else tensor).isnan()
    return as_bits(tensor) == int.from_bytes(bytes([_POISON]) * tensor.itemsize, "little", signed=True)


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """Complex numbers get a last axis of their two parts."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def clear(tensor: torch.Tensor) -> None:
    memory_of(tensor).zero_()


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.data_ptr() < b.data_ptr() + len(memory_of(b)) and b.data_ptr() < a.data_ptr() + len(memory_of(a))


def is_shared(name: str, bound: Mapping[str, Any]) -> bool:
    """Whether a tensor of a call overlaps another."""
    others = (each for other, each in bound.items() if other != name and isinstance(each, torch.Tensor))
    return any(overlap(bound[name], each) for each in others)


def is_uniform(tensor: torch.Tensor) -> bool:
    bits = as_bits(tensor.detach())
    return not bits.numel() or bool(bits.min() == bits.max())
