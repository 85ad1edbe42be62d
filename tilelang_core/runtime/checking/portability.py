"""What a GPU would refuse of a call that the CPU, which has no such limits, has run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...errors import TileError
from ..compiling import code_size
from ..compiling.compiled import CompiledKernel


def refusal_on_gpu(kernel: CompiledKernel, bound: Mapping[str, Any]) -> TileError | None:
    """By the limits on arrays and grids, of the GPU that the simulator takes for this kernel."""
    try:
        simulated = kernel._as_gpu_kernel()
        code_size.check_traced(kernel._func, simulated.target)
        simulated.launches(bound)
    except TileError as error:
        return error
    return None
