"""Making, copying and poisoning the tensors of a call."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from tilelang_core import KernelParam

_DRAWN_ON_HOST = 1 << 20  # Up to this many elements, a seed gives the same values on every device.
_POOL = 4_194_319  # A prime, so that a pool repeated along a large tensor never lines up with its rows or tiles.
_ALIGNMENT = 16


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def generate(param: KernelParam, sizes: Mapping[str, Any], device: torch.device, seed: int) -> torch.Tensor:
    """Standard normal floats, small integers, or fair booleans."""
    shape, strides = param.shape_for(sizes), param.strides_for(sizes)
    count = _span(shape, strides) if strides else math.prod(shape)
    where = device if count > _DRAWN_ON_HOST else torch.device("cpu")
    pool = _draw(param, min(count, _POOL) if where.type == "cpu" else count, torch.Generator(where).manual_seed(seed))
    values = pool if len(pool) == count else pool.view(torch.uint8).repeat(-(-count // _POOL)).view(pool.dtype)[:count]
    values = values.to(device)
    return values.as_strided(shape, strides) if strides else values.view(shape)


def _draw(param: KernelParam, count: int, generator: torch.Generator) -> torch.Tensor:
    dtype, place = param.torch_dtype, {"generator": generator, "device": generator.device}
    if param.packing > 1:
        return torch.randint(256, (count,), dtype=torch.uint8, **place).view(dtype)
    if dtype.is_floating_point:
        return torch.randn(count, dtype=torch.float64 if dtype == torch.float64 else torch.float32, **place).to(dtype)
    low, high = (0, 2) if dtype == torch.bool else (-8, 8) if dtype.is_signed else (0, 16)
    return torch.randint(low, high, (count,), dtype=torch.int8, **place).to(dtype)


def _span(shape: Collection[int], strides: Collection[int]) -> int:
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) if all(shape) else 0


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from a tensor's first element to its last."""
    return tensor.detach().as_strided((_span(tensor.shape, tensor.stride()),), (1,)).view(torch.uint8)


def duplicate(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """A copy with the same strides and the same misalignment, so that it runs the same variant of a kernel."""
    source, skew = _bytes(tensor), tensor.data_ptr() % _ALIGNMENT // tensor.itemsize * tensor.itemsize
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
    name = str(tensor.dtype)
    _bytes(tensor).fill_(0x80 if "fnuz" in name else 0xFF if "float" in name else 0xA5)


def clear(tensor: torch.Tensor) -> None:
    _bytes(tensor).zero_()
