"""One way to time a GPU function, used for every contender so that none is favoured."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable

import torch

_FLUSHED_BYTES = 256 * 2**20


@functools.cache
def _flush() -> torch.Tensor:
    return torch.empty(_FLUSHED_BYTES // 4, dtype=torch.int32, device="cuda")


def device_ms(function: Callable[[], object], budget_ms: float = 15) -> float:
    """The median time of a call between two CUDA events, with L2 flushed before each."""

    def sample(count: int) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in events:
            _flush().zero_()
            start.record()
            function()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in events]

    estimate = min(sample(3)) + 0.1
    return statistics.median(sample(max(5, int(budget_ms / estimate))))


def host_us(function: Callable[[], object], calls: int = 2000) -> float:
    """The host's time for one call of a function whose device work is negligible: the best of five batches."""
    batches = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        batches.append((time.perf_counter() - start) / calls * 1e6)
    return min(batches)
