"""Measure the estimate's error, and `auto` against an exhaustive search; or fit the estimate's constants."""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

import tilelang_core as tilelang
from tilelang_core.kernels import CATALOGUE
from tilelang_core.runtime.estimating.cards import Card
from tilelang_core.runtime.estimating.summary import models_of

from . import cases, fitting

_FINALISTS = 5


def _attention(Q: Any, K: Any, V: Any, causal: bool) -> Any:
    out, log_sum_exp, *_ = torch.ops.aten._scaled_dot_product_flash_attention(Q, K, V, is_causal=causal)
    return out, log_sum_exp


REFERENCES = {"gemm": F.linear, "attention": _attention, "softmax": lambda X: X.softmax(-1)}


def seconds(runners: Sequence[Any], runs: int = 10) -> list[float]:
    return [each.median for each in tilelang.time_in_turns([*map(tilelang.Contender, runners)], runs=runs)]


def compiled(samples: Sequence[cases.Sample]) -> Iterator[tuple[cases.Sample, Any]]:
    """Those that compile."""
    kernels = list(tilelang.autotuner.compile_all(sample.compile for sample in samples))
    return (pair for pair in zip(samples, kernels, strict=True) if not isinstance(pair[1], tilelang.TileError))


def timed(samples: Sequence[cases.Sample]) -> Iterator[tuple[cases.Sample, Any, Any, float]]:
    for sample, kernel in compiled(samples):
        for sizes in sample.sizes:
            bound = kernel.bind(*sample.inputs(kernel, sizes))
            yield sample, kernel.variant(bound), bound, seconds([kernel.runner(bound)])[0]


def error() -> None:
    found = defaultdict(list)
    for sample, kernel, bound, measured in timed(cases.held_out()):
        estimate = kernel.estimate(*(bound[each.name] for each in kernel.params if not each.is_output))
        for name in (sample.name, "all"):
            found[name].append(abs(estimate.seconds / measured - 1))
    print("| Kernel | Pairs | Median error | Largest |\n|---|---|---|---|")
    for name, each in sorted(found.items(), key=lambda item: item[0] == "all"):
        print(f"| {name} | {len(each)} | {statistics.median(each):.0%} | {max(each):.0%} |")


def search(contest: cases.Contest) -> tuple[Any, float]:
    """What `auto` finds for a shape, and the seconds that it takes."""
    reference = REFERENCES[contest.name]
    wanted = {name: value for name, value in contest.shape.items() if name == "causal"}
    configs = {**{name: [value] for name, value in contest.shape.items()}, **dict.fromkeys(contest.tiles[0], "auto")}
    tuner = tilelang.AutoTuner(CATALOGUE[contest.name].factory, configs)
    start = time.perf_counter()
    result = tuner.set_profile_args(ref_prog=functools.partial(reference, **wanted)).run()
    return result, time.perf_counter() - start


def final(contest: cases.Contest, winner: Any, rivals: Sequence[Mapping[str, Any]]) -> tuple[float, float]:
    """The times of a winner and of the best of its rivals, taking turns."""
    kernels = [kernel for _, kernel in compiled([cases.Sample(contest.name, each) for each in rivals])]
    inputs = CATALOGUE[contest.name].inputs(contest.shape, "cuda")
    own, *others = seconds([kernel.runner(kernel.bind(*inputs)) for kernel in (winner, *kernels)], 40)
    return own, min(others)


def auto() -> None:
    print("| Kernel | Shape | Tried in full | Best, µs | `auto`, µs | Timings | Search, s |\n" + "|---" * 7 + "|")
    for contest in cases.contests():
        result, spent = search(contest)
        every = [cases.Sample(contest.name, {**contest.shape, **tile}) for tile in contest.tiles]
        ranked = sorted(((found, each.options) for each, *_, found in timed(every)), key=lambda pair: pair[0])
        own, best = final(contest, result.kernel, [options for _, options in ranked[:_FINALISTS]])
        timings = sum(outcome.latency is not None for outcome in result.outcomes)
        shape = "×".join(str(int(each)) for each in contest.shape.values())
        times = f"{best * 1e6:.1f} | {own * 1e6:.1f}"
        print(f"| {contest.name} | {shape} | {len(ranked)} | {times} | {timings} | {spent:.1f} |")


def fit() -> None:
    measured = [
        fitting.Measured(models_of(kernel, bound, Card.of(kernel.target)), found)
        for _, kernel, bound, found in timed(cases.training())
    ]
    print(fitting.fit(measured, measured[0].models[0][0].card))


def main() -> None:
    parts = {"error": error, "auto": auto, "fit": fit}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(parts), help="by default, error and then auto")
    chosen = parser.parse_args().part
    if not torch.cuda.is_available():
        parser.error("this needs a Hopper GPU")
    print(torch.cuda.get_device_name(), end="\n\n")
    for part in [chosen] if chosen else ["error", "auto"]:
        with tempfile.TemporaryDirectory() as os.environ["TILELANG_CACHE_DIR"]:
            tilelang.clear_cache()
            parts[part]()
        print()


if __name__ == "__main__":
    main()
