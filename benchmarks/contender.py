"""One compiler's side of the benchmark. Upstream's runs this file in a process of its own, on the same kernels."""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from .cases import CASES, Case
from .timing import device_ms, host_us

_BY_LABEL = {case.label: case for case in CASES}
_TRACING = threading.Lock()


class Contender:
    def __init__(self, tilelang: Any, catalogue: dict[str, Any]) -> None:
        self.tilelang, self.catalogue = tilelang, catalogue
        self.kernels: dict[str, Callable[[], Any]] = {}  #: Each gives its kernel, once that is built.
        tilelang.disable_cache()

    def options(self, case: Case) -> dict[str, Any]:
        return {**self.catalogue[case.kernel].large, **case.options}

    @functools.lru_cache(maxsize=1)  # noqa: B019
    def inputs(self, label: str) -> list[torch.Tensor]:
        case = _BY_LABEL[label]
        return self.catalogue[case.kernel].inputs(self.options(case), "cuda")

    def compile(self, label: str, **how: Any) -> Any:
        with _TRACING:
            factory = self.catalogue[_BY_LABEL[label].kernel].factory
            func = factory.get_tir(**self.options(_BY_LABEL[label]))
        return self.tilelang.compile(func, out_idx=factory.out_idx, pass_configs=factory.pass_configs, **how)

    def build(self, labels: list[str]) -> None:
        """Compile side by side. Upstream waits for nvcc most of the time, so threads will do."""
        with ThreadPoolExecutor() as pool:
            for label in labels:
                self.kernels[label] = pool.submit(self.compile, label).result  # A failure then costs only its row.

    def check(self, label: str) -> None:
        case, inputs = _BY_LABEL[label], self.inputs(label)
        self.catalogue[case.kernel].check(self.options(case), inputs, self.kernels[label]()(*inputs))
        torch.cuda.empty_cache()

    def time(self, label: str) -> float:
        return device_ms(functools.partial(self.kernels[label](), *self.inputs(label)))

    def latency(self, name: str) -> float:
        """Seconds from calling a factory with sizes it has not seen to having the result; the median of three."""
        entry, seconds = self.catalogue[name], []
        for attempt in (2, 3, 5):
            options = {**entry.large, **({"batch": attempt} if "batch" in entry.large else {"M": 1024 * attempt})}
            inputs = entry.inputs(options, "cuda")
            torch.cuda.synchronize()
            start = time.perf_counter()
            entry.factory(**options)(*inputs)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds)

    def launch(self) -> float:
        """Microseconds to launch a kernel on three tensors."""
        entry = self.catalogue["add"]
        kernel = self.tilelang.compile(entry.factory.get_tir(M=8, N=512))
        a, b = entry.inputs({"M": 8, "N": 512}, "cuda")
        return host_us(functools.partial(kernel, a, b, torch.empty_like(a)))


def _serve_upstream() -> None:
    """Answer one JSON request a line. The library's kernels import `tilelang_core`, which here is upstream."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    tilelang = importlib.import_module("tilelang")
    sys.modules.update({"tilelang_core": tilelang, "tilelang_core.language": tilelang.language})
    folder = Path(__file__).parents[1] / "tilelang_core" / "kernels"
    spec = importlib.util.spec_from_file_location(
        "library", folder / "__init__.py", submodule_search_locations=[str(folder)]
    )
    assert spec and spec.loader
    library = sys.modules["library"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(library)
    contender = Contender(tilelang, library.CATALOGUE)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            print(json.dumps({"value": getattr(contender, method)(*arguments)}), file=answers)
        except Exception as error:
            print(json.dumps({"error": f"{type(error).__name__}: {error}"[:300]}), file=answers)


if __name__ == "__main__":
    _serve_upstream()
