"""nbval compares the plain text of each report. The other renderings hold timings, and are not stored."""

from pathlib import Path

import pytest
import torch


def pytest_collectstart(collector):  # noqa: ANN001, ANN201
    if collector.path.suffix == ".ipynb":
        collector.skip_compare += ("text/html", "application/vnd.tile-workbench+json")
        options = collector.config.option
        options.nbval_sanitize_with = options.nbval_sanitize_with or str(Path(__file__).with_name("sanitize.cfg"))


def pytest_runtest_setup(item: pytest.Item) -> None:
    """With no GPU, a cell with this tag runs with 1024 for 4096. It is still compared whole, and far sooner."""
    cell = item.cell
    if "smaller-in-cpu-tests" in cell.metadata.get("tags", ()) and not torch.cuda.is_available():
        cell.source = cell.source.replace("4096", "1024")
        for output in cell.outputs:
            output.data["text/plain"] = output.data["text/plain"].replace("4096", "1024")
