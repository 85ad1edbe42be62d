"""The kernel that a cell ends with: compiling it with the pairs, and making its arguments."""

from __future__ import annotations

import contextlib
import inspect
import math
import numbers
import os
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from IPython.core.error import UsageError

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core import JITKernel, KernelParam
from tilelang_core.errors import TileError

from . import tensors
from .factories import Factory
from .options import FLAGS, suggestion
from .outcome import shown

_COPIES = 2


class Subject:
    """A jit function, a `T.prim_func`, a compiled kernel or a `Factory`.

    The pairs do not say which of them are compiled in, and which are tensors, scalars and sizes of the run.
    """

    def __init__(self, source: Any) -> None:
        self.source = source
        self.name = source.name if isinstance(source, JITKernel | T.PrimFunc) else source.__name__
        #: What a factory gave last.
        self._made: Subject | None = None

    @property
    def is_function(self) -> bool:
        return not isinstance(self.source, JITKernel | T.PrimFunc)

    def compile(self, values: Mapping[str, Any], target: str | None) -> JITKernel:
        """A target that the cell names comes before the kernel's own.

        `1e6` and `n / 2` are floats. If the function cannot take them as that, they are given as integers.
        """
        try:
            return self._compile(values, target, ())
        except Exception:
            floats = {name for name, each in self._parameters.items() if isinstance(each.default, float)}
            whole = {name: int(value) for name, value in values.items() if _is_whole(value) and name not in floats}
            if not whole:
                raise
        return self._compile({**values, **whole}, target, ())

    def _compile(self, values: Mapping[str, Any], target: str | None, taken: Collection[str]) -> JITKernel:
        """`taken` has the parameters of the factories around this one."""
        keywords = self._keywords(values, taken)
        known = [*taken, *keywords, *self._parameters]
        with tilelang.default_target(target):
            if isinstance(self.source, Factory):
                source, settled = self.source.make(keywords)
                made = self._made = Subject(source)
                return made._compile({**settled, **values}, target, known)
            if self.is_function:
                kernel = self.source.compile(**keywords)
            else:
                kernel = self.source if isinstance(self.source, JITKernel) else tilelang.compile(self.source)
        is_pinned = isinstance(self.source, JITKernel) or getattr(self.source, "target", None) not in (None, "auto")
        kernel = kernel.retarget(target) if target and is_pinned else kernel
        self._refuse_unknown(values, [*known, *(param.name for param in kernel.params), *kernel.sizes])
        return kernel

    @property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return self.source.signature.parameters if self.is_function else {}

    @property
    def defaults(self) -> dict[str, Any]:
        """The numbers that the function's own signature gives, for scalars that no pair does."""
        own = {name: each.default for name, each in self._parameters.items() if _is_number(each.default)}
        return {**self._made.defaults, **own} if self._made else own

    def _keywords(self, values: Mapping[str, Any], taken: Collection[str]) -> dict[str, Any]:
        """The pairs that the function itself takes: its parameters and its `T.const` sizes."""
        if not self.is_function:
            return {}
        named = {name: value for name, value in values.items() if name in self._parameters}
        if any(each.kind is inspect.Parameter.VAR_KEYWORD for each in self._parameters.values()):
            others = {name: value for name, value in values.items() if name not in taken}
            return {**{name: value for name, value in others.items() if not tensors.is_array(value)}, **named}
        self._refuse_misspelt(values, [name for name, each in self._parameters.items() if each.default is each.empty])
        constants = [] if isinstance(self.source, Factory) else self.source.constants(**named)
        self._refuse_misspelt(values, constants)
        return {**{name: _size(name, value) for name, value in values.items() if name in constants}, **named}

    def _refuse_misspelt(self, values: Mapping[str, Any], needed: Collection[str]) -> None:
        """A needed name in the wrong case would otherwise be reported only as missing."""
        missing = {name.lower(): name for name in needed if name not in values}
        for name in values:
            if name not in needed and name not in self._parameters and len(name) > 1 and name.lower() in missing:
                raise UsageError(f"{self.name} has no {name}. Did you mean {missing[name.lower()]}?")

    def _refuse_unknown(self, values: Mapping[str, Any], known: Collection[str]) -> None:
        if unknown := [name for name in values if name not in known]:
            listed = ", ".join(dict.fromkeys(known))
            hint = suggestion(unknown[0], FLAGS if f"--{unknown[0]}" in FLAGS else known)
            raise UsageError(f"{self.name} has no {unknown[0]}.{hint} It takes {listed}.")


def _is_whole(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) < 2**53


def _size(name: str, value: Any) -> int:
    """`1e6` and `n / 2` are floats, but may well be sizes."""
    if _is_number(value) and math.isfinite(value) and value == int(value) and value >= 0:
        return int(value)
    hint = f" For several values write {name}=*{shown(value)}." if isinstance(value, list | tuple | range) else ""
    hint = " Leave out the quotes." if isinstance(value, str) else hint
    raise UsageError(f"The size {name} needs a whole number that is not negative, but it is {shown(value)}.{hint}")


def _supplied(kernel: JITKernel, values: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that pairs give, by name."""
    given = {param.name: values[param.name] for param in kernel.params if param.name in values}
    if outputs := [param.name for param in kernel.params if param.is_output and param.name in given]:
        raise UsageError(f"{outputs[0]} is an output that {kernel.name} allocates, so a pair cannot supply it.")
    return {name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value for name, value in given.items()}


def arguments_for(kernel: JITKernel, values: Mapping[str, Any], device: torch.device, seed: int) -> dict[str, Any]:
    """The arguments of a call, in order: those that the pairs supply, and generated tensors for the rest."""
    given = _supplied(kernel, values)
    sizes = {**_sizes_of(kernel, given), **{name: value for name, value in values.items() if _is_number(value)}}
    sizes.update({name: _size(name, values[name]) for name in kernel.sizes if name in values})
    if device.type == "cpu":
        _check_room([param for param in kernel.params if param.is_tensor and param.name not in given], sizes)
    inputs = [param for param in kernel.params if not param.is_output]
    return {
        param.name: given[param.name] if param.name in given else _generated(kernel, param, sizes, device, seed, place)
        for place, param in enumerate(inputs)
    }


def _check_room(params: list[KernelParam], sizes: Mapping[str, Any]) -> None:
    """When a GPU's memory runs out, torch raises. When the host's does, the system ends the notebook's process."""
    needed, memory = 0, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for param in params:
        with contextlib.suppress(KeyError):
            needed += math.prod(param.shape_for(sizes)) * param.torch_dtype.itemsize
    if _COPIES * needed > memory:
        raise TileError(
            f"the tensors would take {needed / 2**30:.1f} GiB, and checking them may take {_COPIES} times that, "
            f"but this machine has {memory / 2**30:.1f} GiB",
            fix="use smaller sizes",
        )


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)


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
            f"{kernel.name} needs a value for the {param.kind} {param.name}. Add {param.name}=... after %%tile."
        )
    try:
        return tensors.generate(param, sizes, device, zlib.crc32(f"{seed} {place}".encode()))
    except KeyError as missing:
        size = missing.args[0]
        raise UsageError(f"{param.name} has the run-time size {size}. Add {size}=... after %%tile.") from None
