"""nbval compares the plain text of each report. The other renderings hold timings, and are not stored."""

from pathlib import Path


def pytest_collectstart(collector):  # noqa: ANN001, ANN201
    if collector.path.suffix == ".ipynb":
        collector.skip_compare += ("text/html", "application/vnd.tile-workbench+json")
        options = collector.config.option
        options.nbval_sanitize_with = options.nbval_sanitize_with or str(Path(__file__).with_name("sanitize.cfg"))
