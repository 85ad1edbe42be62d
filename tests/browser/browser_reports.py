"""Reports written for the browser tests."""

from tilelang_core.layout.algebra import Layout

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
