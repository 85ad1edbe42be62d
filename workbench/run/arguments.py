"""Makes the arguments of the call that a cell makes up."""

from __future__ import annotations

import contextlib
import math
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tilelang_core import JITKernel, KernelParam, checking
from tilelang_core.errors import TileError

from ..errors import UsageError
from .subject import as_size, is_number

_COPIES = 2


def _supplied(kernel: JITKernel, values: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that pairs give, by name."""
    given = {param.name: values[param.name] for param in kernel.params if param.name in values}
    if outputs := [param.name for param in kernel.params if param.is_output and param.name in given]:
        raise UsageError(f"{outputs[0]} is an output that {kernel.name} allocates, so a pair cannot supply it.")
    return {name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value for name, value in given.items()}


def arguments_for(kernel: JITKernel, values: Mapping[str, Any], device: torch.device, seed: int) -> dict[str, Any]:
    """The arguments of a call, in order: those that the pairs supply, and generated tensors for the rest."""
    given = _supplied(kernel, values)
    sizes = _all_sizes(kernel, values)
    _check_room([param for param in kernel.params if param.is_tensor and param.name not in given], sizes, device)
    inputs = [param for param in kernel.params if not param.is_output]
    return {
        param.name: given[param.name] if param.name in given else _generated(kernel, param, sizes, device, seed, place)
        for place, param in enumerate(inputs)
    }


def _all_sizes(kernel: JITKernel, values: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in values.items() if is_number(value)}
    sizes = {name: as_size(name, values[name]) for name in kernel.sizes if name in values}
    return {**_sizes_of(kernel, _supplied(kernel, values)), **given, **sizes}


def advice_on_integers(kernel: JITKernel, values: Mapping[str, Any]) -> str | None:
    """Generated indices stay inside their buffers, but they may have to mean more."""
    for param in kernel.params:
        if param.read and not param.is_output and param.name not in values:
            domain = checking.domain_of(kernel, param, _all_sizes(kernel, values))
            if domain and domain.is_index:
                return f"{param.name} holds {domain}; if it needs others, add {param.name}=..."
    return None


def _check_room(params: list[KernelParam], sizes: Mapping[str, Any], device: torch.device) -> None:
    """When the host's memory runs out, the system ends the notebook's process."""
    needed, memory, place = 0, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "this machine"
    if device.type != "cpu":
        memory, place = torch.cuda.get_device_properties(device).total_memory, "the GPU"
    for param in params:
        with contextlib.suppress(KeyError):
            needed += math.prod(param.shape_for(sizes)) * param.torch_dtype.itemsize
    if _COPIES * needed > memory:
        raise TileError(
            f"the tensors would take {needed / 2**30:.1f} GiB, and checking them may take {_COPIES} times that, "
            f"but {place} has {memory / 2**30:.1f} GiB",
            fix="use smaller sizes",
        )


def _sizes_of(kernel: JITKernel, given: Mapping[str, Any]) -> dict[str, int]:
    """The run-time sizes that the supplied tensors show."""
    sizes = {}
    for param in kernel.params:
        with contextlib.suppress(KeyError, AttributeError, ValueError):
            shape = [*given[param.name].shape[:-1], *(size * param.packing for size in given[param.name].shape[-1:])]
            sizes.update({name: size for name, size in zip(param.shape, shape, strict=True) if name in kernel.sizes})
    return sizes


def _generated(
    kernel: JITKernel, param: KernelParam, sizes: Mapping[str, Any], device: torch.device, seed: int, place: int
) -> torch.Tensor:
    if not param.is_tensor:
        raise UsageError(
            f"{kernel.name} needs a value for the {param.kind} {param.name}. Add {param.name}=... as a pair."
        )
    try:
        param.shape_for(sizes), param.strides_for(sizes)
    except KeyError as missing:
        size = missing.args[0]
        raise UsageError(f"{param.name} has the run-time size {size}. Add {size}=... as a pair.") from None
    return checking.generate(kernel, param, sizes, device, seed=zlib.crc32(f"{seed} {place}".encode()))
