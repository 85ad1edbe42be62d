"""Whether a wrong result is the program's or the compiler's."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Mapping
from typing import NamedTuple

import torch

from tilelang_core import JITKernel, checking
from tilelang_core.errors import TileError

from .simulating import CPU, GLANCE, Progress, Simulated, fresh, simulate


class Blame(NamedTuple):
    culprit: str  #: The name of a pass, or "" if no pass shows the fault.
    advice: str


def blame(
    kernel: JITKernel,
    reference: checking.Reference,
    results: Mapping[str, torch.Tensor],
    final: Mapping[str, torch.Tensor] | None,
    lowered: Simulated | None,
    progress: Progress,
) -> Blame | None:
    """None unless the program as it was written is right in elements where `results` are wrong.

    `final` marks the elements of `results` that count, and `lowered` is a run that found no race.
    """
    try:
        written = simulate(kernel, reference.bound, GLANCE, progress, after="trace")
    except TileError:
        return None
    masks = [each for each in (final, written.final) if each is not None]
    both = {name: masks[0][name] & masks[-1][name] for name in results} if masks else None
    if not all(check.passed for check in reference.check(kernel, written.results, both)):
        return None
    if both and all(check.passed for check in reference.check(kernel, checking.copied(results, (), CPU), both)):
        return None
    arguments = fresh(kernel, reference.bound)
    progress("Looking for the pass at fault", 0, 1)
    with contextlib.suppress(TileError), contextlib.redirect_stdout(io.StringIO()):
        given = (arguments[param.name] for param in kernel.params if not param.is_output)
        if change := kernel.first_change(*given, blocks="auto", work_limit=GLANCE):
            return Blame(change.name, change.advice) if change.advice else None
    if lowered is None or not lowered.is_whole:  # Blocks that were not simulated may race.
        return None
    other = "another --target" if kernel.target.kind == "cpu" else "--target cpu, or compile without fast math"
    return Blame(
        "",
        f"The compiler is at fault: the program is right as written, and no pass changes its result by much, but the "
        f"code for {kernel.target} is wrong. Try {other}.",
    )
