"""Which thread runs each iteration of the parallel loops that can tell. Any other loop gives the same values anyway."""

from __future__ import annotations

from typing import Any

import numpy as np

from ... import ir
from ...layout.algebra import REGISTER, THREAD, Layout
from ...passes.analysis.divergence import Divergence
from ...targets.cpu.single_thread import shows_its_layouts
from ..compiling.compiled import CompiledKernel

#: For each round of a loop, the threads of the group that take part, and the row-major number of each one's iteration.
Rounds = list[tuple[Any, Any]]


def rounds_by_loop(kernel: CompiledKernel, func: ir.PrimFunc) -> dict[ir.Var, Rounds]:
    """By each loop's first index, from the layouts that the compiler gave the loops of those lines."""
    found: dict[ir.Var, Rounds] = {}
    if not (kernel.target.is_gpu or kernel.is_simulated):
        return found
    for launch, written in zip(ir.kernels(func), ir.kernels(kernel._func), strict=True):
        divergence = Divergence.of(launch)
        for loop in filter(None, map(ir.ParallelLoop.of, ir.shared_work(launch.body))):
            if not divergence.shows_in(loop.body, loop.indices):
                continue
            shape, choices = tuple(map(ir.as_int, loop.extents)), kernel._as_gpu_kernel().layouts.values()
            here = (
                each
                for each in choices
                if each.kind == "loop" and (each.filename, each.lineno) == ir.location(loop.span)
            )
            layouts = {each.layout for each in here if each.layout.shape == shape}
            if layout := loop.options.layout or (layouts.pop() if len(layouts) == 1 else None):
                found[loop.indices[0]] = _rounds(layout)
            elif shows_its_layouts(written):
                raise ir.error(
                    "this kernel cannot be watched: this loop's values depend on which thread runs an iteration, "
                    "and only its lowering settles that",
                    "give the loop a loop_layout, or use T.print with kernel.simulate(...)",
                    loop.span,
                )
    return found


def _rounds(layout: Layout) -> Rounds:
    threads, rounds = np.arange(layout.extent(THREAD)), []
    for register in range(layout.extent(REGISTER)):
        index = np.array([np.broadcast_to(along, threads.shape) for along in layout.index(threads, register)])
        taken = np.less(index.T, layout.shape).all(axis=1) & (layout.replica(threads) == 0)
        if taken.any():
            rounds.append((threads[taken], np.ravel_multi_index(tuple(index[:, taken]), layout.shape)))
    return rounds
