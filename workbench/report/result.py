"""What `-o name` keeps, and `inspect` gives."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from tilelang_core import JITKernel

from ..debug.evidence import Clue
from ..run.outcome import KernelOutcome
from ..schema import DetailData, ReportData
from . import render
from .contents import unpack


@dataclass
class Result:
    """The last kernel of a cell, or its operator, and what came of its run. It follows the cell's controls."""

    #: None if it did not compile. Of an operator, the last that it launched.
    kernel: JITKernel | None
    #: The arguments of the run, in order, so that `kernel(*inputs)` repeats it.
    inputs: list[Any] = field(repr=False)
    #: Each tensor that the kernel wrote, in the order of its parameters. A sample of blocks leaves the rest poisoned.
    outputs: list[torch.Tensor] = field(repr=False)
    #: Whether the outputs matched the reference. None if nothing was compared.
    passed: bool | None
    #: The median time of a run. None if it was simulated.
    seconds: float | None
    baseline_seconds: float | None
    #: For each line with bank conflicts, the most ways. Empty unless the simulator ran.
    bank_conflicts: dict[int, int]
    #: The whole cell's report, as it is saved in the notebook.
    report: ReportData = field(repr=False)
    _text: str = field(repr=False)
    #: What `diff` compares: the run's outcomes, and the values of its pairs as text.
    _outcomes: list[KernelOutcome] = field(repr=False)
    _values: dict[str, str] = field(repr=False)
    #: The filename and the text of the cell that made it.
    _cell: tuple[str, str] | None = field(default=None, repr=False)
    #: All that the report has.
    kernels: list[JITKernel] = field(default_factory=list, repr=False)
    #: A row for each combination of the pairs that has been run in full, as `pandas.DataFrame` takes them.
    table: list[dict[str, Any]] = field(default_factory=list, repr=False)
    #: With `--grad`: the median time of the backward pass, and each gradient by its argument's name.
    backward_seconds: float | None = field(default=None, repr=False)
    gradients: dict[str, torch.Tensor] = field(default_factory=dict, repr=False)
    #: What the debugger found, each with a `message`, a `filename` and a `lineno`.
    findings: list[Clue] = field(default_factory=list, repr=False)
    #: The first write that departs from `--expect`, or else from the last right version.
    first_wrong_tile: Any = field(default=None, repr=False)
    #: The writes of the blocks that the debugger looked into, as `kernel.watch` gives them.
    tiles: list[Any] = field(default_factory=list, repr=False)
    #: With `--profile`: what `kernel.profile` gives, if it ran on a GPU, and what `kernel.estimate` gives.
    profile: Any = field(default=None, repr=False)
    estimate: Any = field(default=None, repr=False)

    def __str__(self) -> str:
        return self._text

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as one file, which needs no network."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(render.document(self.report, self._text), encoding="utf-8")

    @property
    def detail(self) -> DetailData:
        """The packed part of this kernel's report: passes, code, layouts, notes and charts."""
        return unpack(self.report["kernels"][-1]["detail"])

    def figure(self, title: str) -> Any:
        """One of the report's charts as a plotly figure: "Distribution", "Roofline", "Tuning" and so on."""
        import plotly.graph_objects

        charts = {chart["title"]: chart["figure"] for chart in self.detail["charts"]}
        if title not in charts:
            raise KeyError(f"there is no chart {title!r}; this report has {', '.join(charts) or 'none'}")
        return plotly.graph_objects.Figure(charts[title]).update_layout(title=title)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return render.bundle(self.report, self._text)
