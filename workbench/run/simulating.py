"""The cell's runs of the simulator. Each has a limit on its work, and none on its time."""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from tilelang_core import JITKernel, checking
from tilelang_core.errors import DataRace, TileError, UninitializedRead

Progress = Callable[[str, int, int], None]

#: With no GPU, this one is simulated.
USUAL_GPU = "sm_90a"
CPU = torch.device("cpu")
#: In the simulator's steps, of which a core runs about 40,000 a second: for the checks that nobody asked for, and for a
#: run that somebody did.
GLANCE, THOROUGH = 60_000, 300_000


@dataclass(frozen=True)
class Simulated:
    """A run that ended with no finding."""

    simulation: Any
    target: str
    #: What it left in each tensor that the kernel writes.
    results: dict[str, torch.Tensor]
    #: The blocks of a further run with the main loops cut short, if there was one.
    shortened: str | None = None

    @property
    def is_whole(self) -> bool:
        return not (self.simulation.sampled or self.simulation.is_cut)

    @property
    def final(self) -> dict[str, torch.Tensor] | None:
        """The elements that have their final values. None for all."""
        if self.is_whole:
            return None
        written = self.simulation.written
        return {
            name: written[name] if name in written else torch.zeros(each.shape, dtype=torch.bool)
            for name, each in self.results.items()
        }

    @property
    def blocks(self) -> str:
        return blocks_of(self.simulation)


def blocks_of(simulation: Any) -> str:
    ran, total = simulation.blocks_run, simulation.blocks_total
    if not (simulation.sampled or simulation.is_cut):
        return "the only block" if total == 1 else f"all {total} blocks"
    return f"{ran} of {total} blocks" if ran else "the start of the first block"


def written_by(kernel: JITKernel, bound: Mapping[str, Any]) -> list[str]:
    written = (param.name for param in kernel.params if param.written or param.is_output)
    return [name for name in written if isinstance(bound[name], torch.Tensor)]


def fresh(kernel: JITKernel, before: Mapping[str, Any]) -> dict[str, Any]:
    """A call as it was before its run, on the CPU, with tensors of its own to write."""
    copies = checking.copied(before, written_by(kernel, before), CPU)
    for position in kernel.out_idx:
        checking.poison(copies[kernel.params[position].name])
    return copies


def simulate(
    kernel: JITKernel, before: Mapping[str, Any], work_limit: int, progress: Progress, prints: bool = False, **more: Any
) -> Simulated:
    """Runs every block if that fits in the limit, and else a sample. `before` is left alone."""
    bound = fresh(kernel, before)
    options = {
        "blocks": "auto",
        "work_limit": work_limit,
        "progress": functools.partial(progress, "Simulating"),
        **more,
    }
    with contextlib.nullcontext() if prints else contextlib.redirect_stdout(io.StringIO()):
        simulation = kernel.simulate_bound(bound, **options)
    kernel.last_simulation = None  # Its masks are as large as the outputs, and the kernel stays in a cache.
    target = USUAL_GPU if kernel.target.kind == "cpu" else str(kernel.target)
    return Simulated(simulation, target, {name: bound[name].detach() for name in written_by(kernel, bound)})


def search(
    kernel: JITKernel, before: Mapping[str, Any], work_limit: int, progress: Progress, prints: bool = False
) -> Simulated:
    """`simulate`. If long loops use up the limit, the faults that lie beyond them are sought with those loops short."""
    run = simulate(kernel, before, work_limit, progress, prints)
    if not run.simulation.is_cut:
        return run
    try:
        short = checking.shortened(kernel)
        further = short and simulate(short, before, min(work_limit, GLANCE // 2), progress)
    except (DataRace, UninitializedRead):
        raise
    except TileError:  # Anything else may come of the cut.
        return run
    return replace(run, shortened=further.blocks) if further else run


def glance(kernel: JITKernel, before: Mapping[str, Any], progress: Progress) -> Simulated:
    """A few blocks of each launch. The full limit would often be spent on many more, so a part of it is tried first."""
    run = simulate(kernel, before, GLANCE // 4, progress)
    is_enough = not run.simulation.is_cut and all(launch.blocks for launch in run.simulation.launches)
    return run if run.is_whole or is_enough else search(kernel, before, GLANCE, progress)
