"""Reports written for the browser tests."""

import json
from pathlib import Path

from browser_lab import show
from playwright.sync_api import expect

from tilelang_core.layout.algebra import Layout

STORED = json.loads((Path(__file__).parents[1] / "workbench" / "report_version_1.json").read_text())
#: A profile from an H200, by record_profile.py.
RECORDED = json.loads(Path(__file__).with_name("recorded_profile.json").read_text())
SOURCE = ["def kernel(A):", "    x = A[0]", "    y = x * 2", "    A[1] = y"]
HOSTILE = "</script><script>alert(1)</script><img src=x onerror=alert(2)>\"'`&amp;"


def report(*, programs=(), source=SOURCE, detail=None, **fields):
    """`programs` gives each pass's name and its lines, as (text, source line), or None if it changed nothing."""
    pool = list(dict.fromkeys(text for _, lines in programs for text, _ in lines or []))
    passes = [
        {"name": name, "summary": f"What {name} does.", "seconds": 0.001}
        | ({"lines": [pool.index(text) for text, _ in lines], "origins": [at for _, at in lines]} if lines else {})
        for name, lines in programs
    ]
    detail = {
        **dict.fromkeys(["code", "layouts", "pipelines", "notes", "charts", "history"], []),
        "sources": [{"name": "cell", "first": 2, "text": "\n".join(source), "cell": True}],
        "irLines": pool,
        "passes": passes,
        "warpSize": 32,
        **(detail or {}),
    }
    kernel = {"name": "kernel", "target": "sm_90a", "parameters": [], "run": "none", "checks": [], "resources": []}
    return {"version": 1, "kernels": [{**kernel, "detail": detail, **fields}]}


def layout_choice(text, name="tile", **fields):
    kind = "shared" if "o" in text.split(";")[0] else "fragment"
    data = Layout.parse(text).to_data()
    return {
        "name": name,
        "kind": kind,
        "dtype": "float16",
        "bits": 16,
        "layout": data,
        "line": 2,
        "reason": "why",
    } | fields


def assert_opens_whole(root):
    """`root` shows the stored report of version 1."""
    for index, verdict in enumerate(["✓ Right", "✓ Right", "✕ Wrong", "✕ TileError"]):
        root.get_by_label("Kernel").select_option(index=index)
        expect(root.locator(".tw-verdict").first).to_have_text(verdict)
    root.get_by_label("Kernel").select_option(index=1)
    expect(show(root, "Timing").locator(".tw-version")).to_have_count(2)
    root.get_by_label("Kernel").select_option(index=0)
    parts = {"Summary": "all 4,096 elements", "Passes": "bind_target", "Layouts": "64×64", "Pipeline": "2 × 8 KiB"}
    for tab, words in {**parts, "Tiles": "--watch", "Code": "__global__"}.items():
        expect(show(root, tab)).to_contain_text(words)
    expect(root.get_by_role("button", name="Save")).to_be_visible()
