"""Runs the tutorials and stores their outputs, as plain text only: `python notebooks/refresh.py [NOTEBOOK ...]`."""

import sys
from pathlib import Path

import nbclient
import nbformat


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    metadata = dict(notebook.metadata)
    client = nbclient.NotebookClient(notebook, record_timing=False, store_widget_state=False, coalesce_streams=True)
    client.execute(cwd=path.parent)
    for cell in notebook.cells:
        if "outputs" in cell:  # A report's preview leaves an output with no text.
            cell.outputs = [each for each in cell.outputs if "data" not in each or "text/plain" in each.data]
        for output in cell.get("outputs", ()):
            if "data" in output:
                output.data, output.metadata = {"text/plain": output.data["text/plain"]}, {}
    notebook.metadata = metadata
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for each in [Path(name) for name in sys.argv[1:]] or sorted(Path(__file__).parent.glob("*.ipynb")):
        refresh(each)
        print(f"refreshed {each}")
