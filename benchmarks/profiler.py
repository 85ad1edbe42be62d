"""Measures the profiler on a GPU: `python -m benchmarks.profiler`. It prints the tables of docs/profiling.md.

The exit status is 1 if a bar is missed.
"""

from __future__ import annotations

import statistics
import sys

import torch

from tests.planted.slow import SLOW
from tilelang_core.kernels import CATALOGUE

#: The profiled build's time over the plain one's.
_MOST_FOR = {"gemm": 1.05, "attention": 1.05, "attention_causal": 1.05}
_MOST_MEDIAN = 1.10


def overheads() -> bool:
    print("| Kernel | Plain | Overhead | Same result |\n|---|---|---|---|")
    found, agree = {}, True
    for name, entry in CATALOGUE.items():
        profile = entry.compile(entry.large).profile(*entry.inputs(entry.large, "cuda"), ncu=False)
        found[name], agree = profile.overhead, agree and bool(profile.agrees)
        print(
            f"| {name} | {profile.seconds * 1e6:.0f} µs | {profile.overhead - 1:+.1%} | {profile.agrees} |", flush=True
        )
    median = statistics.median(found.values())
    print(f"\nThe median overhead is {median - 1:+.1%}.\n")
    return agree and median <= _MOST_MEDIAN and all(found[name] <= most for name, most in _MOST_FOR.items())


def verdicts() -> bool:
    """It also profiles each kernel's cure, which should get another verdict."""
    print("| Planted | Named, with its line | Slow | Cured | Named once cured | Verdict |\n|---|---|---|---|---|---|")
    named = 0
    for slow in SLOW:
        kernels = {cured: slow.compile(cured=cured) for cured in (False, True)}
        before, after = (each.profile(*slow.inputs(each, "cuda", cured), ncu=False) for cured, each in kernels.items())
        is_named = slow.is_named_by(before)
        named += is_named
        times = f"{before.seconds * 1e6:.0f} µs | {after.seconds * 1e6:.0f} µs"
        print(f"| {slow.cause} | {is_named} | {times} | {after.cause} | {before.verdict} |", flush=True)
    print(f"\n{named} of {len(SLOW)} were named.")
    return named == len(SLOW)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("The profiler needs a GPU, and there is none here.")
    print(f"{torch.cuda.get_device_name()}\n")
    sys.exit(not all([overheads(), verdicts()]))
