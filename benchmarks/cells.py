"""How long an edited `%%tile` cell keeps its user waiting, as a front end sees it. It needs a GPU."""

from __future__ import annotations

import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
from jupyter_client.manager import start_new_kernel

from workbench import MIME_TYPE

_READING_SECONDS = 2  # Before each edit.
_MOST_SECONDS = 120


class Waits(NamedTuple):
    """Seconds from the request."""

    first_views: float
    checked_result: float  #: With the simulator's look for races, and the timing.


BARS = Waits(0.6, 1.8)


def source_with(text: str) -> str:
    """The first cell of the acceptance notebook that has this text."""
    cells = nbformat.read(Path(__file__).with_name("acceptance.ipynb"), as_version=4).cells
    return str(next(cell.source for cell in cells if text in cell.source))


@contextlib.contextmanager
def notebook() -> Iterator[Callable[[str], Waits]]:
    """A new Jupyter kernel with an empty cache. Yields a function that runs a cell."""

    def run(source: str) -> Waits:
        request = client.session.msg("execute_request", {"code": source, "silent": False}, metadata={"cellId": "cell"})
        start, reports = time.perf_counter(), list[float]()
        client.shell_channel.send(request)
        while True:
            message: dict[str, Any] = client.get_iopub_msg(timeout=_MOST_SECONDS)
            content, now = message["content"], time.perf_counter() - start
            if message["parent_header"].get("msg_id") != request["header"]["msg_id"]:
                continue
            if "evalue" in content:
                raise RuntimeError(f"{content['ename']}: {content['evalue']}")
            print(content.get("text", ""), end="", flush=True)
            reports += [now] * (MIME_TYPE in content.get("data", {}))
            if content.get("execution_state") == "idle":
                return Waits(min(reports, default=now), now)

    with tempfile.TemporaryDirectory() as cache:
        manager, client = start_new_kernel(env={**os.environ, "TILELANG_CACHE_DIR": cache})
        try:
            run("%load_ext workbench")
            yield run
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


def edited_attention(edits: int = 5) -> Waits:
    """The medians. Each edit renames a tile, which changes the CUDA source, so that no cache has any of its work."""
    cell, waits = source_with("def attention"), []
    with notebook() as run:
        run(source_with("def cudnn"))
        run(cell)
        for edit in range(edits):
            time.sleep(_READING_SECONDS)
            waits.append(run(cell.replace("shrink", f"shrink_{edit}")))
            run("assert result.passed and result.seconds and result.report['kernels'][-1]['clean']")
    return Waits(*map(statistics.median, zip(*waits, strict=True)))


def measure() -> Iterator[str]:
    for label, seconds, bar in zip(("first views", "checked result"), edited_attention(), BARS, strict=True):
        verdict = "holds" if round(seconds, 2) <= bar else "MISSED"
        yield f"an edited attention cell, {label}: {seconds:.2f} s; <= {bar} s {verdict}"


if __name__ == "__main__":
    print(*measure(), sep="\n")
