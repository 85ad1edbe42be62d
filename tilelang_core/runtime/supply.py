"""Generated inputs, for checking and timing a kernel."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import devices, elements
from .blame import at_caller
from .plan import KernelParam


class TensorSupplyType(enum.Enum):
    Integer = 1  #: Small whole numbers.
    Uniform = 2  #: From -1 to 1.
    Normal = 3  #: Standard normal.
    Randn = 4  #: Standard normal.
    Zero = 5
    One = 6
    Auto = 7  #: `Uniform` for floats, and `Integer` for the rest.


def _draw(kind: TensorSupplyType, shape: tuple[int, ...], dtype: str, device: torch.device) -> torch.Tensor:
    """Values in a dtype that torch can compute with."""
    if kind in (TensorSupplyType.Zero, TensorSupplyType.One):
        return torch.full(shape, int(kind is TensorSupplyType.One), device=device)
    if kind is TensorSupplyType.Integer or not elements.is_float(dtype):
        low, high = (0, 2) if dtype == "bool" else (0, 3) if dtype.startswith("u") else (-2, 3)
        return torch.randint(low, high, shape, device=device, dtype=torch.int8)
    values = torch.empty(shape, dtype=torch.float64 if dtype == "float64" else torch.float32, device=device)
    return values.normal_() if kind in (TensorSupplyType.Normal, TensorSupplyType.Randn) else values.uniform_(-1, 1)


def _packed(kind: TensorSupplyType, shape: tuple[int, ...], dtype: str, device: torch.device) -> torch.Tensor:
    if kind in (TensorSupplyType.Zero, TensorSupplyType.One):
        byte = 0x11 * elements.to_bits(int(kind is TensorSupplyType.One), dtype)
        return torch.full(shape, byte, dtype=torch.uint8, device=device)
    return torch.randint(0, 256, shape, dtype=torch.uint8, device=device)


def supply(
    param: KernelParam,
    kind: TensorSupplyType = TensorSupplyType.Auto,
    sizes: Mapping[str, int] | None = None,
    device: Any = None,
) -> Any:
    """An argument for a parameter. `sizes` gives the run-time sizes, and any scalars that should not be drawn."""
    device, sizes = torch.device(device or ("cuda" if devices.gpu_kind() else "cpu")), sizes or {}
    if param.kind == "pointer":
        raise at_caller(f"the pointer {param.name} has no shape to generate", fix="pass input_tensors")
    if param.kind == "scalar":
        drawn = _draw(kind, (), param.dtype, torch.device("cpu")).item()
        return sizes.get(param.name, elements.convert(drawn, param.dtype))
    try:
        shape, strides = param.shape_for(sizes), param.strides_for(sizes)
    except KeyError as missing:
        raise at_caller(
            f"{param.name} cannot be generated, since its size {missing.args[0]} is known only at run time",
            fix=f"pass input_tensors, or dynamic_symbolic_constraints={{{missing}: ...}}",
        ) from None
    length = (1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)),) if strides else shape
    length = length if all(shape) else shape
    if param.packing > 1:
        values = _packed(kind, length, param.dtype, device).view(param.torch_dtype)
    else:
        values = _draw(kind, length, param.dtype, device).to(param.torch_dtype)
    return values.as_strided(shape, strides) if strides else values


def get_tensor_supply(supply_type: TensorSupplyType = TensorSupplyType.Integer) -> Callable[[KernelParam], Any]:
    """A function from a parameter of static shape to an argument for it."""
    return lambda param: supply(param, supply_type)
