"""Generated inputs, for checking and timing a kernel."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from ... import scalars
from ..compiling.compiled import CompiledKernel
from ..launch import devices, tensors
from ..launch.blame import at_caller
from ..launch.plan import KernelParam
from .calling import written_tensors
from .flow import Flow
from .integers import Domain, domains

_DRAWN_ON_HOST = 1 << 20  # Up to this many elements, a seed gives the same values on every device.
_POOL = 4_194_319  # A prime, so that a pool repeated along a large tensor never lines up with its rows or tiles.


class TensorSupplyType(enum.Enum):
    """Under `Uniform`, `Normal`, `Randn` and `Auto`, integers suit what the kernel does with them."""

    Integer = 1  #: Small whole numbers.
    Uniform = 2  #: From -1 to 1.
    Normal = 3  #: Standard normal.
    Randn = 4  #: Standard normal.
    Zero = 5
    One = 6
    Auto = 7  #: The same as `Uniform`.


def domain_of(kernel: CompiledKernel, param: KernelParam, sizes: Mapping[str, Any]) -> Domain | None:
    """The values that an integer tensor is drawn from."""
    is_integer = param.is_tensor and "int" in param.dtype and param.packing == 1
    return domains(Flow(kernel, sizes))[param.name] if is_integer else None


def generate(
    kernel: CompiledKernel | None,
    param: KernelParam,
    sizes: Mapping[str, Any] | None = None,
    device: Any = None,
    kind: TensorSupplyType = TensorSupplyType.Normal,
    seed: int | None = None,
) -> Any:
    """An argument for a parameter. `sizes` gives the run-time sizes, and any scalars that should not be drawn.

    With no `seed`, torch's own generator picks one. With no `kernel` to say what they are for, integers are small.
    """
    device, sizes = torch.device(device or ("cuda" if devices.gpu_kind() else "cpu")), sizes or {}
    seed = int(torch.randint(1 << 62, ())) if seed is None else seed
    if param.kind == "pointer":
        raise at_caller(f"the pointer {param.name} has no shape to generate", fix="pass input_tensors")
    if param.kind == "scalar":
        drawn = _draw(param, kind, None, 1, torch.Generator().manual_seed(seed)).item()
        return sizes.get(param.name, scalars.convert_number(drawn, param.dtype))
    try:
        shape, strides = param.shape_for(sizes), param.strides_for(sizes)
    except KeyError as missing:
        raise at_caller(
            f"{param.name} cannot be generated, since its size {missing.args[0]} is known only at run time",
            fix=f"pass input_tensors, or dynamic_symbolic_constraints={{{missing}: ...}}",
        ) from None
    count = tensors.span(shape, strides) if strides else math.prod(shape)
    domain = domain_of(kernel, param, sizes) if kernel and kind is not TensorSupplyType.Integer else None
    where = device if count > _DRAWN_ON_HOST else torch.device("cpu")
    drawn = count if where.type != "cpu" or (domain and domain.is_index) else min(count, _POOL)
    values = _draw(param, kind, domain, drawn, torch.Generator(where).manual_seed(seed))
    values = values.view(param.torch_dtype) if param.packing > 1 else values.to(param.torch_dtype)
    if drawn < count:
        values = values.view(torch.uint8).repeat(-(-count // drawn)).view(values.dtype)[:count]
    values = values.to(device)
    return values.as_strided(shape, strides) if strides else values.view(shape)


def _draw(
    param: KernelParam, kind: TensorSupplyType, domain: Domain | None, count: int, generator: torch.Generator
) -> torch.Tensor:
    """Values in a dtype that torch can compute with, or the bytes of packed ones."""
    dtype, place = param.dtype, {"generator": generator, "device": generator.device}
    if kind in (TensorSupplyType.Zero, TensorSupplyType.One):
        value = int(kind is TensorSupplyType.One)
        value = 0x11 * scalars.to_bits(value, dtype) if param.packing > 1 else value
        return torch.full((count,), value, dtype=torch.uint8, device=generator.device)
    if param.packing > 1:
        return torch.randint(256, (count,), dtype=torch.uint8, **place)
    if domain is not None:
        return _integers(domain, count, place)
    if kind is TensorSupplyType.Integer or not scalars.is_float(dtype):
        low, high = (0, 2) if dtype == "bool" else (0, 3) if dtype.startswith("u") else (-2, 3)
        return torch.randint(low, high, (count,), dtype=torch.int8, **place)
    wide = torch.float64 if dtype == "float64" else torch.float32
    if kind in (TensorSupplyType.Normal, TensorSupplyType.Randn):
        return torch.randn(count, dtype=wide, **place)
    return torch.rand(count, dtype=wide, **place).mul_(2).sub_(1)


def _integers(domain: Domain, count: int, place: Mapping[str, Any]) -> torch.Tensor:
    low, high = domain.low, min(domain.high, 2**63 - 1)
    if domain.codes:
        shifts = torch.arange(0, (domain.high - low).bit_length() - 1, 4, device=place["device"])
        picks = torch.randint(len(domain.codes), (count, len(shifts)), **place)
        return (torch.tensor(domain.codes, device=picks.device)[picks] << shifts).sum(-1)
    if domain.is_rising:
        values = torch.randint(low, high + 1, (count,), **place).sort().values
        values[-1:], values[:1] = high, low
        return values
    if domain.is_distinct and count <= high - low:
        return torch.randperm(high - low, **place)[:count] + low
    if domain.is_repeated and count > 2:
        values = torch.randint(low, high, (count,), **place)
        values[1] = values[-1] = values[0]  # In the blocks that a sample takes.
        return values
    if low >= -256 and high <= 256:
        return torch.randint(low, high, (count,), dtype=torch.int16, **place)
    values = torch.randint(-high if domain.high == 2**64 else low, high, (count,), **place)
    if domain.is_index:
        return values
    # Among so many values none would be zero, or equal to another.
    small = torch.randint(max(low, -8), 8, (count,), **place)
    return torch.where(torch.rand(count, **place) < 0.125, small, values)


def integers_from(domain: Domain, like: torch.Tensor) -> torch.Tensor:
    """A tensor like another, with values of a domain that are not all zero."""
    count = tensors.span(like.shape, like.stride())
    values = _integers(domain, count, {"generator": torch.Generator().manual_seed(0), "device": "cpu"})
    if not values.any():
        values[-1:] = domain.high - 1
    return values.to(like).as_strided(like.shape, like.stride())


def get_tensor_supply(supply_type: TensorSupplyType = TensorSupplyType.Integer) -> Callable[[KernelParam], Any]:
    """A function from a parameter of static shape to an argument for it."""
    return lambda param: generate(None, param, kind=supply_type)


def only_written(kernel: CompiledKernel, bound: Mapping[str, Any]) -> list[KernelParam]:
    """The arguments that a call writes and never reads, not even as part of another."""
    unread = (param for param in written_tensors(kernel, bound) if not (param.read or param.is_output))
    return [param for param in unread if not tensors.is_shared(param.name, bound)]


def prepare(
    kernel: CompiledKernel, bound: Mapping[str, Any], takes: Collection[str], generated: Collection[str] = ()
) -> None:
    """Change what a call is about to write, so that nothing which is there now can pass for its result.

    What the kernel only writes is poisoned, or made random if the reference `takes` it too. An accumulator that was
    `generated`, and that the reference does not take, starts at zero.
    """
    stale = only_written(kernel, bound)
    for place, param in enumerate(kernel.params):
        if not isinstance(tensor := bound.get(param.name), torch.Tensor):
            continue
        if param.is_output or (param in stale and param.name not in takes):
            tensors.poison(tensor)
        elif param in stale and param.name not in generated:
            tensors.assign(tensor, generate(kernel, param, bound, tensor.device, seed=place).view(tensor.dtype))
        elif param.written and param.name in generated and param.name not in takes:
            tensors.clear(tensor)
