"""The model of a call.

1. `sketching.py` reduces each lowered kernel to its loops and waits, with `pricing.py` for the work between them.
2. `counting.py` finds how much each block does, and `launches.py` deals the blocks to the multiprocessors.
3. `replay.py` plays the busiest multiprocessor, with the clocks from `bursts.py`.
4. `verdict.py` plays it again without each fault that it finds, and names the one that costs most.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ... import ir
from ...ir import dtypes, ops
from ...targets.backends import Resources
from .cards import Card
from .formulas import formula, value_of
from .launches import LaunchModel, Played


def _reader(tensor: Any) -> Any:
    """The tensor is copied to the host only if a loop, a branch or an index needs it."""
    flat = functools.cache(lambda: (tensor.numpy(force=True) if torch.is_tensor(tensor) else tensor).ravel())

    def read(index: Any) -> Any:
        found = flat().take(index, mode="clip").astype(np.int64)
        return found if np.ndim(found) else int(found)

    return read


def _is_readable(buffer: ir.Buffer, value: Any) -> bool:
    has_data = isinstance(value, torch.Tensor | np.ndarray) and all(value.shape) and not getattr(value, "is_meta", 0)
    return bool(has_data and dtypes.is_integral(ir.dtype_of(buffer)) and dtypes.bits(ir.dtype_of(buffer)) != 4)


def launch_models(
    func: ir.PrimFunc, card: Card, given: Mapping[str, Any], resources: Sequence[Resources | None] = ()
) -> Iterator[tuple[LaunchModel, float]]:
    """Each launch of a lowered program, and how often it is made. `given` has its arguments and sizes by name."""
    given, written = {ir.MULTIPROCESSORS: card.multiprocessors, **given}, ir.Storage(func.body).written(func.body)
    known: dict[int, Any] = {}
    for name in (*func.params, *ir.symbols(func)):
        value = given.get(name.name)
        if not ir.is_buffer(name) and isinstance(value, int | np.integer):
            known[hash(name)] = int(value)
        elif ir.is_buffer(name) and name not in written and _is_readable(name, value):
            known[hash(name)] = _reader(value)
    maps: dict[int, Any] = {}
    recent: set[int] = set()
    used = dict(zip((hash(each.thread) for each in ir.kernels(func)), resources, strict=False))

    def visit(body: Any, times: float) -> Iterator[tuple[LaunchModel, float]]:
        nonlocal recent
        for stmt in ir.statements(body):
            if kernel := ir.Kernel.of(stmt):
                grid = [int(value_of(formula(size), known, 1)) for size in kernel.grid]
                if min(grid) > 0 and times > 0:
                    own = used.get(hash(kernel.thread))
                    model = LaunchModel(kernel, grid, dict(known), maps, card, own, recent)
                    uses = filter(None, (part.footprint for part in model.executions))
                    recent = {each.tensor for each in uses if each.writes}
                    yield model, times
            elif type(stmt) is ir.Bind and ir.op_of(stmt.value) is ops.TENSOR_MAP:
                maps[hash(stmt.var)] = stmt.value
            elif type(stmt) is ir.Bind and (value := value_of(formula(stmt.value), known)) is not None:
                known[hash(stmt.var)] = value
            elif type(stmt) is ir.IfThenElse:
                yield from visit(
                    stmt.then_case if value_of(formula(stmt.condition), known, 1) else stmt.else_case, times
                )
            elif type(stmt) is ir.For:  # Its middle iteration stands for all.
                extent = value_of(formula(stmt.extent), known, 1)
                known[hash(stmt.loop_var)] = extent // 2
                yield from visit(stmt.body, times * extent)
            else:
                yield from visit(ir.blocks_of(stmt), times)

    return visit(func.body, 1)


def launch_clocks(card: Card, launches: float) -> float:
    return card.constants.first_launch + card.constants.next_launch * max(0, launches - 1)


def seconds_of(card: Card, played: list[tuple[Played, float]]) -> float:
    clocks = sum(each.clocks * times for each, times in played)
    return (clocks + launch_clocks(card, sum(times for _, times in played))) / card.figures.clock_hz
