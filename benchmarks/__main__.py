"""Print the table of docs/performance.md. With no GPU, only the figures that need none."""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from typing import Any

import torch

import tilelang_core
from tilelang_core.kernels import CATALOGUE

from . import workers
from .cases import CASES, LATENCY_BARS, MEANS, Case
from .contender import Contender
from .timing import device_ms
from .vendors import VENDORS

_ROUNDS = 6
FAILED: list[str] = []  #: The rows that could not be measured.


class Upstream:
    """A `Contender` in another process, since upstream needs another TVM than we do."""

    def __init__(self, site: str) -> None:
        environment = {**os.environ, "PYTHONPATH": site}
        command = [sys.executable, "-m", "benchmarks.contender"]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process: Any = subprocess.Popen(command, env=environment, text=True, **pipes)

    def ask(self, *request: Any) -> Any:
        print(json.dumps(request), file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline() or '{"error": "its process ended"}')
        if "error" in answer:
            print(f"upstream: {answer['error']}", file=sys.stderr)
        return answer.get("value")


def _row(*cells: Any) -> None:
    print("| " + " | ".join("" if cell is None else str(cell) for cell in cells) + " |", flush=True)


def _ratio(a: float | None, b: float | None) -> str | None:
    return f"{a / b:.2f}x" if a and b else None


def _verdict(value: float | None, bar: float | None, at_most: bool = False) -> str | None:
    if value is None or bar is None:
        return None
    holds = round(value, 2) <= bar if at_most else round(value, 2) >= bar
    return f"{'<=' if at_most else '>='} {bar:.2f}x {'holds' if holds else 'MISSED'}"


@contextlib.contextmanager
def _whatever_fails(label: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        FAILED.append(label)
        _row(label, f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:200]}")


def _loaded(built: Future[bytes]) -> Callable[[], Any]:
    return functools.cache(lambda: tilelang_core.Executable(tilelang_core.Program.from_bytes(built.result())))


def _speed(case: Case, ours: Contender, upstream: Upstream | None) -> float | None:
    """Print a case's row, and return its ratio to the vendor. Contenders take turns, in every order equally often."""
    entry, options, inputs = CATALOGUE[case.kernel], ours.options(case), ours.inputs(case.label)
    ours.check(case.label)
    timers: dict[str, Callable[[], float]] = {"ours": lambda: ours.time(case.label)}
    vendor, prepare = VENDORS.get(case.kernel, (None, None))
    if prepare:
        with _whatever_fails(f"{case.label}, by {vendor}"):
            (work := prepare(options, *inputs))()
            timers["vendor"] = lambda: device_ms(work)
    if upstream and upstream.ask("time", case.label):
        timers["upstream"] = lambda: upstream.ask("time", case.label)
    orders = itertools.islice(itertools.cycle(itertools.permutations(timers)), _ROUNDS)
    rounds = [{name: timers[name]() for name in order} for order in orders]
    ms = {name: statistics.median(each[name] for each in rounds) for name in timers}
    flops, moved = entry.flops(options), entry.bytes(inputs, ours.kernels[case.label]()(*inputs))
    if case.kernel == "paged_decode":  # It reads the cache only up to each sequence's length.
        moved = 2 * int(inputs[-1].sum()) * inputs[1][0, 0].nbytes
    rate = flops / ms["ours"] / 1e9 if flops else moved / ms["ours"] / 1e6
    peer = ms.get("vendor" if vendor else "upstream")
    ratio = peer / ms["ours"] if peer else None
    verdict = _verdict(ratio, case.bar)
    if case.least_rate:
        verdict = f">= {case.least_rate} TFLOP/s {'holds' if round(rate) >= case.least_rate else 'MISSED'}"
    against = f"{_ratio(peer, ms['ours'])} {vendor}" if vendor and peer else None
    shown = f"{rate:.0f} {'TFLOP/s' if flops else 'GB/s'}"
    _row(case.label, f"{ms['ours']:.4f}", shown, against, _ratio(ms.get("upstream"), ms["ours"]), verdict)
    return ratio


def _speeds(cases: list[Case], ours: Contender, upstream: Upstream | None) -> None:
    _row("Work", "ms", "Rate", "Speed against the vendor", "Speed against upstream", "Bar")
    _row(*["---"] * 6)
    ratios = {}
    for case in cases:
        with _whatever_fails(case.label):
            ratios[case.label] = _speed(case, ours, upstream)
    for label, (rows, bar) in MEANS.items():
        if all(ratios.get(case.label) for case in rows):
            mean = statistics.geometric_mean(ratios[case.label] or 0 for case in rows)
            _row(f"geometric mean of {label}", None, None, f"{mean:.2f}x cuBLAS", None, _verdict(mean, bar))


def _waits(ours: Contender, upstream: Upstream | None) -> None:
    def row(label: str, unit: str, bar: float, method: str, *arguments: str) -> None:
        with _whatever_fails(label):
            mine = getattr(ours, method)(*arguments)
            theirs = upstream.ask(method, *arguments) if upstream else None
            verdict = _verdict(mine / theirs if theirs else None, bar, at_most=True)
            _row(label, f"{mine:.2f} {unit}", theirs and f"{theirs:.2f} {unit}", _ratio(mine, theirs), verdict)

    _row("Wait", "Ours", "Upstream", "Share", "Bar")
    _row(*["---"] * 5)
    for name, bar in LATENCY_BARS.items():
        row(f"new source to first result, {name}", "s", bar, "latency", name)
    row("launch on three tensors", "us", 1.0, "launch")


def _cell_waits() -> None:
    with _whatever_fails("an edited attention cell"):
        from . import cells  # It needs Jupyter, which the other rows do not.

        print(*(f"- {line}" for line in cells.measure()), sep="\n", end="\n\n", flush=True)


def _on_gpu(cases: list[Case], site: str | None, is_whole: bool, pool: Executor) -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}\n")
    ours, arch, labels = Contender(tilelang_core, CATALOGUE), tilelang_core.device_info().arch, [c.label for c in cases]
    ours.kernels = {label: _loaded(pool.submit(workers.program, label, arch)) for label in labels}
    if upstream := Upstream(site) if site else None:
        upstream.ask("build", labels)
    _speeds(cases, ours, upstream)
    if is_whole:
        print()
        _waits(ours, upstream)
        print()
        _cell_waits()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--upstream", metavar="DIR", help="a folder made by `pip install --target DIR tilelang==0.1.16`"
    )
    parser.add_argument(
        "--only", metavar="TEXT", nargs="+", help="time only the rows whose labels contain one of these"
    )
    arguments = parser.parse_args()
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    with workers.pool() as pool:
        if torch.cuda.is_available():
            cases = [each for each in CASES if any(text in each.label for text in arguments.only or [""])]
            _on_gpu(cases, arguments.upstream, not arguments.only, pool)
        if not arguments.only:
            with _whatever_fails("the figures that need no GPU"):
                print(*(f"- {line}" for line in pool.submit(workers.host_figures).result()), sep="\n")
    if FAILED:
        sys.exit(f"failed: {', '.join(FAILED)}")


if __name__ == "__main__":
    main()
