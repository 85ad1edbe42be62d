"""A report as HTML: a static summary, which the views cover wherever scripts run.

The summary keeps to the tags that nbconvert's sanitizer allows, and takes its colours from nbconvert's own styles.
"""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Iterator
from html import escape
from importlib import resources

from ..schema import KernelData, ReportData, ResourcesData
from .contents import unpack

#: JSON may spell these out, and then needs no other quoting in an attribute.
_IN_ATTRIBUTE = {ord(character): f"\\u{ord(character):04x}" for character in "<&'"}
_NOTE_LABELS = {"finding": "fault", "bank": "banks"}


@functools.cache
def _template() -> str:
    return (resources.files("workbench") / "static" / "standalone.html").read_text(encoding="utf-8")


def page(report: ReportData, text: str) -> str:
    """The markers are filled in one pass, since the user's text may hold one."""
    data = json.dumps(report, separators=(",", ":"), allow_nan=False).translate(_IN_ATTRIBUTE)
    values = {"__REPORT__": data, "__STATIC__": _summary(report["kernels"], text)}
    return re.sub("|".join(values), lambda marker: values[marker.group()], _template())


def _summary(kernels: list[KernelData], text: str) -> str:
    blocks = ["\n".join(map(_headline, kernels)), escape(text)]
    for kernel in kernels:
        if lines := list(_details(kernel)):
            blocks.append("\n".join([_headline(kernel), *lines] if len(kernels) > 1 else lines))
    return '<div class="jp-RenderedText"><pre style="white-space:pre-wrap">' + "\n\n".join(blocks) + "</pre></div>"


def _verdict(kernel: KernelData) -> tuple[str, str]:
    """The words and their colour, as in `extension/src/model/verdict.ts`."""
    checks = kernel["checks"]
    if kernel.get("pending"):
        return "Not checked yet", "default"
    if kernel.get("culprit") is not None:
        return "✕ The compiler is at fault", "red"
    if error := kernel.get("error"):
        return f"✕ {error['kind']}", "red"
    if not all(check["passed"] for check in checks):
        return "✕ Wrong", "red"
    if kernel.get("partly") or any(check["compared"] < math.prod(check["shape"]) for check in checks):
        return "Partly checked", "yellow"
    if any(check.get("nans") for check in checks):
        return "✓ Right, with NaNs", "yellow"
    if checks:
        return "✓ Right", "green"
    return "Compiled" if kernel["run"] == "none" else "Not checked", "default"


def _headline(kernel: KernelData) -> str:
    words, colour = _verdict(kernel)
    name, target = escape(kernel["name"]), escape(kernel["target"])
    return f'<b class="ansi-{colour}-intense-fg">{escape(words)}</b>  <b>{name}</b>  {target}'


def _details(kernel: KernelData) -> Iterator[str]:
    """What the plain text leaves out."""
    detail = unpack(kernel["detail"])
    source = [
        f"{'line' if each.get('cell') else each['name'] + ', line'} {number}: {line.strip()}"
        for each in detail["sources"]
        for number, line in enumerate(each["text"].split("\n"), each["first"])
    ]

    def entry(label: str, message: str, *lines: int) -> str:
        return f"<b>{escape(label)}:</b> " + escape("\n    ".join([message, *(source[at - 1] for at in lines if at)]))

    if error := kernel.get("error"):
        yield entry(error["kind"], error["message"], *(error.get("lines") or ()))
        if fix := error.get("fix"):
            yield entry("Fix", fix)
    for finding in detail.get("diagnosis") or ():
        yield entry("Diagnosis", finding["message"], finding["line"])
    for check in kernel["checks"]:
        if not check["passed"] and (worst := check.get("worst")):
            name = check["output"] + ".grad" * bool(check.get("gradient"))
            yield entry("Worst", f"{name}{worst['index']} is {worst['actual']}, not {worst['expected']}")
    for launch in kernel["resources"]:
        yield entry("Launch", ", ".join(_figures(launch)))
    for note in detail["notes"]:
        if not error or note["message"] != error["message"]:
            yield entry(_NOTE_LABELS.get(note["kind"], note["kind"]).capitalize(), note["message"], note["line"])


def _figures(launch: ResourcesData) -> Iterator[str]:
    if grid := launch.get("grid"):
        yield "grid " + " × ".join(grid)
    units = {
        "threads": "threads",
        "registers": "registers",
        "spillBytes": "bytes spilled",
        "sharedBytes": "bytes shared",
    }
    yield from (f"{count:,} {unit}" for key, unit in units.items() if (count := launch.get(key)))
    if launch.get("occupancy") is not None:
        yield f"{launch['occupancy']:.0%} occupancy"
