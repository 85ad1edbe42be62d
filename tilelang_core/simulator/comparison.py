"""Finds the first pass that changes what a program computes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from .. import ir
from ..errors import DataRace, TileError
from ..hardware.target import Target
from ..ir import ops
from .program import run
from .results import Simulation
from .sites import indexed

#: Passes may reorder sums, so results may differ by this many roundings of the coarsest type that is computed in.
_ROUNDINGS = 16
_TF32_EPSILON = 2.0**-10


class Snapshot(Protocol):
    """A step of a trace: the name of a pass, and the program that it left."""

    @property
    def name(self) -> str: ...
    @property
    def func(self) -> ir.PrimFunc: ...


@dataclass(frozen=True)
class Change:
    name: str  #: Of the pass.
    message: str
    error: TileError | None = None  #: If the program fails after that pass.
    advice: str | None = None  #: If it is the compiler's fault: that, and a way round it.

    def __str__(self) -> str:
        return f"after {self.name}: {self.message}" + (f"\n{self.advice}" if self.advice else "")


def first_change(
    steps: Sequence[Snapshot],
    target: Target,
    arguments: Mapping[str, Any],
    *,
    rtol: float | None = None,
    **options: Any,
) -> Change | None:
    """The first step of a trace whose program fails, or gives another result than the first; None if all agree.

    Each runs on copies of the tensors, with the `options` of `run`. Integers must be equal. A float may differ by
    `rtol` of its own size plus the tensor's typical size, which by default follows from the dtypes.
    """
    expected, previous, written = None, None, written_by(steps[0].func)

    @functools.cache
    def races_in_the_end() -> bool:
        last = first_change(steps[-1:], target, arguments, **options)
        return last is not None and isinstance(last.error, DataRace)

    for step in steps:
        if previous is not None and ir.same(step.func, previous):
            continue
        previous, tensors = step.func, copies(arguments, written)
        try:
            simulation = run(step.func, target, tensors, **options)
        except TileError as error:
            # Until each thread has its own program, an asynchronous copy counts as made by all of them.
            is_between = step is not steps[0] and step is not steps[-1]
            if isinstance(error, DataRace) and is_between and not races_in_the_end():
                continue
            return Change(step.name, str(error), error)
        expected = expected or (tensors, simulation, _coarsest(step.func))
        if difference := _difference(tensors, simulation, *expected, rtol):
            return Change(step.name, difference)
    return None


def written_by(func: ir.PrimFunc) -> set[str]:
    """The parameters that a program may write. Through an address, that is any of them."""
    written = func.params if ir.calls(func.body, ops.FROM_ADDRESS) else ir.Storage(func.body).written(func.body)
    return {param.name for param in func.params if param in set(written)}


def copies(arguments: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    """With copies of the named tensors and of those that share their memory, keeping strides, alignment and overlap."""
    tensors = {name: value.detach() for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    held = [tensors[name].untyped_storage() for name in names & tensors.keys()]
    storages = {address: storage.clone() for address, storage in {each.data_ptr(): each for each in held}.items()}
    for name, value in tensors.items():
        if (storage := storages.get(value.untyped_storage().data_ptr())) is not None:
            place = storage, value.storage_offset(), value.shape, value.stride()
            tensors[name] = torch.empty(0, dtype=value.dtype).set_(*place)
    return {**arguments, **tensors}


def _coarsest(func: ir.PrimFunc) -> float:
    """The epsilon of the coarsest float of 16 bits or more that the program keeps on the chip."""
    kept = {ir.dtype_of(each.buffer) for each in ir.find(func.body, ir.AllocBuffer)}
    epsilons = [torch.finfo(getattr(torch, name)).eps for name in kept & {"float16", "bfloat16", "float32"}]
    gemms = any(ir.dtype_of(call.args[0]) == "float32" for call in ir.calls(func.body, *ops.TILE_GEMMS))
    return max([*epsilons, _TF32_EPSILON * gemms])


def _difference(
    tensors: dict[str, Any],
    simulation: Simulation,
    expected: dict[str, Any],
    reference: Simulation,
    epsilon: float,
    rtol: float | None,
) -> str | None:
    for name, written in reference.written.items():
        actual, wanted = tensors[name], expected[name]
        now = simulation.written.get(name, torch.zeros_like(written))
        if not simulation.sampled and not reference.sampled and (missing := written & ~now).any():
            return f"{indexed(name, missing.nonzero()[0])} is no longer written"
        compared = written & now if simulation.sampled or reference.sampled else written | now
        wrong = ~_close(actual, wanted, compared, epsilon, rtol) & compared
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            count = f"{int(wrong.sum())} of {int(compared.sum())} elements differ"
            return f"{indexed(name, at)} is {actual[at].item()} where it was {wanted[at].item()}; {count}"
    return None


def _close(actual: Any, wanted: Any, compared: Any, epsilon: float, rtol: float | None) -> Any:
    if not actual.dtype.is_floating_point or "float4" in str(actual.dtype):
        same_bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
        return actual.view(same_bits) == wanted.view(same_bits)
    own = torch.finfo(actual.dtype).eps
    if rtol is None:
        rtol = max(own, _ROUNDINGS * max(epsilon, own if actual.element_size() > 1 else 0))
    actual, wanted = actual.double(), wanted.double()
    finite = wanted[compared & wanted.isfinite()]
    typical = float(finite.abs().mean()) if finite.numel() else 0.0
    return torch.isclose(actual, wanted, rtol=rtol, atol=rtol * typical, equal_nan=True)
