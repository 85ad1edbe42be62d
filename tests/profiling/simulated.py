"""Runs a kernel's stamped build in the simulator, whose cycles are steps, and reads it as the profiler does."""

import torch

from tilelang_core import ir, simulator
from tilelang_core.runtime.profiling import interface
from tilelang_core.runtime.profiling.build import StampedBuild


def run_stamped(kernel, *arguments, followed=(0,), left_out=None):
    """Gives the call's result and its launches. The simulator raises if a stamp races or strays."""
    bound = kernel.bind(*arguments)
    build = StampedBuild(kernel, bound, left_out)
    ir.verify(build.func, build.kernel._shown.compilation.sizes, "stamp")
    counters = build.counters("cpu")
    chosen = [{block: "first" for block in followed if block < count} for count in build.blocks]
    given = {**bound, **build.arguments(counters, [list(each) for each in chosen])}
    outputs = [each.name for each in kernel.params if each.is_output]
    for name in outputs:
        bound[name].view(torch.uint8).fill_(0xFF)
    simulator.run(build.func, kernel.target, given, undefined=outputs, multiprocessors=kernel.target.multiprocessors)
    return kernel.result(bound), interface.read(build, counters, chosen, 1.0)
