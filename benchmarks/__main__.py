"""Print the table of docs/performance.md. With no GPU, only the figures that need none."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch

import tilelang_core
from tilelang_core.kernels import CATALOGUE

from . import host
from .cases import CASES, LARGE_GEMMS, LATENCY_BARS, VENDORS, Case
from .contender import Contender
from .timing import device_ms

_ROUNDS = 6


class Upstream:
    """A `Contender` in another process, since upstream needs another TVM than we do."""

    def __init__(self, site: str) -> None:
        environment = {**os.environ, "PYTHONPATH": site}
        command = [sys.executable, "-m", "benchmarks.contender"]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process: Any = subprocess.Popen(command, env=environment, text=True, **pipes)

    def send(self, *request: Any) -> None:
        print(json.dumps(request), file=self.process.stdin, flush=True)

    def receive(self) -> Any:
        answer = json.loads(self.process.stdout.readline() or '{"error": "its process ended"}')
        if "error" in answer:
            print(f"upstream: {answer['error']}", file=sys.stderr)
        return answer.get("value")

    def ask(self, *request: Any) -> Any:
        self.send(*request)
        return self.receive()


def _row(*cells: Any) -> None:
    print("| " + " | ".join("" if cell is None else str(cell) for cell in cells) + " |", flush=True)


def _ratio(a: float | None, b: float | None) -> str | None:
    return f"{a / b:.2f}x" if a and b else None


def _verdict(value: float | None, bar: float | None, at_most: bool = False) -> str | None:
    if value is None or bar is None:
        return None
    holds = round(value, 2) <= bar if at_most else round(value, 2) >= bar
    return f"{'<=' if at_most else '>='} {bar:.2f}x {'holds' if holds else 'MISSED'}"


def _speed(case: Case, ours: Contender, upstream: Upstream | None) -> float | None:
    """Print a case's row, and return its ratio to the vendor. Contenders take turns, in every order equally often."""
    entry, options, inputs = CATALOGUE[case.kernel], ours.options(case), ours.inputs(case.label)
    ours.check(case.label)
    timers: dict[str, Callable[[], float]] = {"ours": lambda: ours.time(case.label)}
    if case.vendor:
        work = VENDORS[case.vendor](options, *inputs)
        timers["vendor"] = lambda: device_ms(work)
    if upstream and upstream.ask("time", case.label):
        timers["upstream"] = lambda: upstream.ask("time", case.label)
    orders = itertools.islice(itertools.cycle(itertools.permutations(timers)), _ROUNDS)
    rounds = [{name: timers[name]() for name in order} for order in orders]
    ms = {name: statistics.median(each[name] for each in rounds) for name in timers}
    flops, moved = entry.flops(options), entry.bytes(inputs, ours.kernels[case.label].result()(*inputs))
    rate = f"{flops / ms['ours'] / 1e9:.0f} TFLOP/s" if flops else f"{moved / ms['ours'] / 1e6:.0f} GB/s"
    peer = ms.get("vendor" if case.vendor else "upstream")
    ratio = peer / ms["ours"] if peer else None
    against = f"{_ratio(peer, ms['ours'])} {case.vendor}" if case.vendor else None
    against_upstream = _ratio(ms.get("upstream"), ms["ours"])
    _row(case.label, f"{ms['ours']:.4f}", rate, against, against_upstream, _verdict(ratio, case.bar))
    return ratio


def _on_gpu(cases: list[Case], site: str | None, latency: bool) -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}\n")
    ours, upstream = Contender(tilelang_core, CATALOGUE), Upstream(site) if site else None
    labels = [case.label for case in cases]
    if upstream:
        upstream.send("build", labels)
    ours.build(labels)
    if upstream:
        upstream.receive()
    _row("Work", "ms", "Rate", "Speed against the vendor", "Speed against upstream", "Bar")
    _row(*["---"] * 6)
    ratios = {case.label: _speed(case, ours, upstream) for case in cases}
    if all(ratios.get(case.label) for case in LARGE_GEMMS):
        mean = statistics.geometric_mean(ratios[case.label] or 0 for case in LARGE_GEMMS)
        _row("geometric mean of the first three", None, None, f"{mean:.2f}x cuBLAS", None, _verdict(mean, 1.0))
    if latency:
        print()
        _waits(ours, upstream)


def _waits(ours: Contender, upstream: Upstream | None) -> None:
    def row(label: str, unit: str, bar: float, method: str, *arguments: str) -> None:
        mine = getattr(ours, method)(*arguments)
        theirs = upstream.ask(method, *arguments) if upstream else None
        verdict = _verdict(mine / theirs if theirs else None, bar, at_most=True)
        _row(label, f"{mine:.2f} {unit}", theirs and f"{theirs:.2f} {unit}", _ratio(mine, theirs), verdict)

    _row("Wait", "Ours", "Upstream", "Share", "Bar")
    _row(*["---"] * 5)
    for name, bar in LATENCY_BARS.items():
        row(f"new source to first result, {name}", "s", bar, "latency", name)
    row("launch on three tensors", "us", 1.0, "launch")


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
    if torch.cuda.is_available():
        cases = [case for case in CASES if not arguments.only or any(text in case.label for text in arguments.only)]
        _on_gpu(cases, arguments.upstream, not arguments.only)
    if not arguments.only:
        print()
        for line in host.measure():
            print(f"- {line}", flush=True)


if __name__ == "__main__":
    main()
