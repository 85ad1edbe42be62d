"""The simulator's checks on a few blocks of a call whose tensors are on a GPU, where they stay.

The simulator fetches only the pages that it touches. The program with short loops needs a compile of its own, so the
worker takes that one, while this process simulates the real one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ...errors import DataRace, TileError, UninitializedRead
from ...ir import serialization
from ..compiling import cache
from ..compiling.compiled import CompiledKernel
from ..trials import worker
from .shortening import with_short_loops

if TYPE_CHECKING:
    from ...simulator import Simulation


def peek(
    kernel: CompiledKernel, bound: Mapping[str, Any], work_limit: int, progress: Callable[[int, int], None]
) -> tuple[Simulation, Simulation | None]:
    """Raises what the simulator finds. It changes no tensor, and gives no masks of what was written.

    If long loops use up the limit, a second run seeks the faults that lie beyond them, with those loops short.
    """
    if (short := with_short_loops(kernel._func)) is None:
        return _simulate(kernel, bound, work_limit, progress), None
    kind: Callable[..., Any] = type(kernel)  # Calling it compiles.
    build = functools.partial(kind, target=str(kernel.target), **kernel._given)
    job = functools.partial(_in_worker, build, serialization.to_json(short), work_limit)
    with worker.meanwhile(job, bound) as from_worker:
        whole = _simulate(kernel, bound, work_limit, progress)
        further = from_worker() if whole.is_cut else None
    try:
        if whole.is_cut and further is None:
            further = _simulate(kernel._as_gpu_kernel(short), bound, work_limit, progress)
    except (DataRace, UninitializedRead):
        raise
    except TileError:  # Anything else may come of the cut.
        pass
    return whole, further


def _in_worker(build: Callable[..., Any], program: str, work_limit: int, bound: Mapping[str, Any]) -> Simulation | None:
    """Only a clean run counts. Any other is made again where the lines of the program are known."""
    cache.disable_cache()
    with contextlib.suppress(TileError):
        return _simulate(build(serialization.from_json(program)), bound, work_limit, None)
    return None


def _simulate(kernel: CompiledKernel, bound: Mapping[str, Any], work_limit: int, progress: Any) -> Simulation:
    from ... import simulator

    outputs = [param.name for param in kernel.params if param.is_output]
    settings = {"blocks": "auto", "work_limit": work_limit, "progress": progress, "undefined": outputs}
    with contextlib.redirect_stdout(io.StringIO()):
        run = simulator.run(kernel.variant(bound).trace[-1].func, kernel.target, bound, in_place=False, **settings)
    return dataclasses.replace(run, written={})
