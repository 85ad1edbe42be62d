"""An operator's report: its launches, gradients and baselines."""

from browser_lab import show
from browser_reports import HOSTILE, report
from playwright.sync_api import expect

CHECK = {"output": "q", "shape": [4], "compared": 4, "wrong": 0, "passed": True, "maxError": 0, "rtol": 0, "atol": 0}
BASELINES = [
    {"name": "torch", "seconds": 400e-6},
    {"name": "triton", "seconds": 100e-6},
    {"name": HOSTILE, "seconds": 1e-3, "noisy": True},
]
TIMING = {
    "seconds": 200e-6,
    "baseline": BASELINES[0],
    "baselines": BASELINES,
    "backward": {"seconds": 500e-6, "baselines": [{"name": "torch", "seconds": 750e-6}]},
}
LAUNCHES = [
    {"name": "split", "calls": 2, "seconds": 150e-6},
    {"name": "combine", "calls": 1, "seconds": 20e-6},
    {"name": "dq", "calls": 1, "seconds": 450e-6, "backward": True},
    {"name": "dk", "calls": 1, "seconds": 150e-6, "backward": True},
]


def operator(**fields):
    whole = report(name="decode", operator=True, run="device", timing=TIMING, launches=LAUNCHES, **fields)
    return {"version": 1, "kernels": [*report(programs=[("trace", [("x = 1", 1)])])["kernels"], *whole["kernels"]]}


def test_an_operator_shows_each_launchs_share_its_gradients_and_every_baseline(draw):
    root = draw(operator(checks=[CHECK | {"output": "O"}, CHECK | {"gradient": True}]))
    expect(root.locator(".tw-figure")).to_have_text(["200 µs", "2× torch", "0.5× triton", "500 µs backward"])
    expect(root.locator("h4")).to_contain_text(["Output O", "Gradient of q"])
    cards = {
        "Launches": "split × 2150 µs75%combine20 µs10%",
        "Launches, backward": "dq450 µs75%dk150 µs25%",
        "Baselines": f"decode200 µstorch400 µs2× as longtriton100 µs0.5× as long{HOSTILE}1 mstoo noisy",
        "Baselines, backward": "decode500 µstorch750 µs1.5× as long",
    }
    for title, text in cards.items():
        expect(root.get_by_label(title, exact=True)).to_have_text(title + text)

    root.get_by_label("Kernel").select_option(index=0)
    expect(show(root, "Passes")).to_contain_text("x = 1")
    root.get_by_label("Kernel").select_option(index=1)
    expect(root.get_by_role("tab")).to_have_text(["Summary", "Timing"])
    expect(root.get_by_role("tabpanel", name="Summary")).to_be_visible()


def test_baselines_in_one_chart_differ_in_more_than_colour_and_hide_none_of_each_other(draw):
    traces = [{"name": name, "x": ["a", "b"], "y": [at + 1, at + 2]} for at, name in enumerate(["ours", "x", "y"])]
    figures = [{"data": [trace | {"type": kind} for trace in traces]} for kind in ("scatter", "bar")]
    view = show(draw(operator(detail={"charts": [{"title": "Sweep", "figure": each} for each in figures]})), "Timing")
    expect(view.locator("polyline")).to_have_count(3)
    assert len({line.get_attribute("stroke-dasharray") for line in view.locator("polyline").all()}) == 3
    bars = view.locator("path[opacity]").all()
    places = sorted(float(bar.get_attribute("d")[1:].split()[0]) for bar in bars)
    gaps = [after - before for before, after in zip(places, places[1:], strict=False)]
    assert len(bars) == 6 and round(min(gaps), 3) >= round(float(bars[0].get_attribute("stroke-width")), 3)
