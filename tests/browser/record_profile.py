"""Records the report that the tests of the Profile tab draw: `python tests/browser/record_profile.py`, on a Hopper GPU.

It is the tutorial's kernel with four stages. What those tests do not look at is left out.
"""

import json
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell

from workbench.report.contents import pack

HERE = Path(__file__).parent
TUTORIAL = HERE.parents[1] / "notebooks" / "11-why-is-it-slow.ipynb"


def record(path):
    cells = json.loads(TUTORIAL.read_text(encoding="utf-8"))["cells"]
    setup, cell, *_ = ("".join(each["source"]) for each in cells if each["cell_type"] == "code")
    shell = InteractiveShell.instance()
    for source in (setup, cell.replace("-o first", "stages=4 -o recorded")):
        shell.run_cell(source).raise_error()
    result = shell.user_ns["recorded"]
    assert result.profile, "this needs a GPU"
    detail = result.detail
    last = [each for each in detail["passes"] if each.get("lines")][-1]
    detail |= {"irLines": [detail["irLines"][at] for at in last["lines"]], "layouts": [], "charts": [], "history": []}
    detail["passes"] = [last | {"lines": list(range(len(last["lines"])))}]
    kernel = result.report["kernels"][-1] | {"detail": pack(detail)}
    path.write_text(json.dumps({"version": result.report["version"], "kernels": [kernel]}) + "\n", encoding="utf-8")


if __name__ == "__main__":
    record(HERE / "recorded_profile.json")
