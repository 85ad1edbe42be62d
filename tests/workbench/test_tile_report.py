"""The report and its three renderings."""

import json
import re
import types
import typing
from pathlib import Path

import plotly.graph_objects
import pytest
from cell_bodies import ADD, MATMUL

import workbench
from tilelang_core.runtime.launch.devices import DeviceInfo
from workbench import schema
from workbench.__main__ import main
from workbench.report import assembly, charts, contents, render, roofline
from workbench.run.outcome import KernelOutcome
from workbench.run.timing import Timing

SAMPLE = json.loads(Path(__file__).with_name("report_version_1.json").read_text())


def sample_cell(notebook):
    """The cell behind the sample, with a GPU's detail and the timing of whatever device is here."""
    simulated = notebook.run("--ref torch.matmul --target sm_90a M=N=64 K=192", MATMUL).report
    for line in ("N=256", "--ref torch.add N=256"):
        timed = notebook.run(line, ADD, cell_id="sample").report
    wrong = notebook.run("--ref torch.sub N=8", ADD, fails=True).report
    broken = notebook.run("N=8 block=None", ADD, fails=True).report
    return {**simulated, "kernels": [each["kernels"][0] for each in (simulated, timed, wrong, broken)]}


def fields(value, path=""):
    """The path and the JSON type of everything that is present."""
    if isinstance(value, dict):
        inner = (contents.unpack(value) if value.keys() == {"gzip"} else value).items()
        return {each for key, item in inner if key != "figure" for each in fields(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {each for item in value for each in fields(item, f"{path}[]")}
    return set() if value is None else {(path, "number" if type(value) in (int, float) else type(value).__name__)}


def fits(value, kind):
    """Whether JSON data is of one of the schema's types. Much of a report comes from values that mypy sees as `Any`."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if typing.is_typeddict(kind):
        hints = typing.get_type_hints(kind, include_extras=True)
        needed = {key for key, hint in hints.items() if kind.__total__ and "NotRequired" not in str(hint)}
        has_keys = isinstance(value, dict) and needed <= value.keys() <= hints.keys()
        return has_keys and all(fits(item, hints[key]) for key, item in value.items())
    if origin in (typing.Union, types.UnionType, typing.NotRequired):
        return any(fits(value, part) for part in parts)
    if origin is typing.Literal:
        return value in parts
    if origin:
        members = value.values() if isinstance(value, dict) else value
        return isinstance(value, origin) and all(fits(member, parts[-1]) for member in members)
    return kind is typing.Any or type(value) in ((int, float) if kind is float else (kind,))


def misfits(report):
    details = [contents.unpack(kernel["detail"]) for kernel in report["kernels"]]
    hints = typing.get_type_hints(schema.DetailData)
    wrong = [key for detail in details for key in detail if not fits(detail[key], hints[key])]
    wrong += ["the detail" for detail in details if not fits(detail, schema.DetailData)]
    return wrong + ["the report"] * (not fits(report, schema.ReportData))


def test_the_stored_sample_fits_the_schema():
    assert misfits(SAMPLE) == []
    assert misfits({**SAMPLE, "kernels": [{**SAMPLE["kernels"][0], "run": "nowhere"}]}) == ["the report"]


def test_the_format_still_has_every_field_of_the_stored_sample(notebook, times):
    made = json.loads(json.dumps(sample_cell(notebook), allow_nan=False))
    assert misfits(made) == []
    assert made["version"] == SAMPLE["version"] == 1
    depends_on_the_machine = re.compile(r"\.(notes|swizzle|converts)")
    assert {each for each in fields(SAMPLE) - fields(made) if not depends_on_the_machine.search(each[0])} == set()


def test_passes_code_and_layouts_are_linked_to_the_cells_lines(notebook):
    ran = notebook.run("--target sm_90a M=N=64 K=192 --code ptx,sass --code gfx942 -o kept", MATMUL)
    detail, kernel = ran.detail, notebook.names["kept"].kernel
    assert detail["sources"] == [{"name": "This cell", "first": 2, "text": MATMUL.rstrip(), "cell": True}]
    text = None
    for entry, step in zip(detail["passes"], kernel.trace, strict=True):
        text = "\n".join(detail["irLines"][line] for line in entry["lines"]) if "lines" in entry else text
        assert (entry["name"], text) == (step.name, step.ir)
    cuda, ptx, sass, hip = detail["code"]
    assert ".entry" in ptx["text"] and ("HGMMA" in sass["text"] or "disassembler" in sass["note"])
    for code in (cuda, hip):
        assert "T.gemm(a, b, c)" in {ran.source_line(line) for line in code["origins"] if line}
    linked = zip(ptx["text"].split("\n"), ptx["origins"], strict=True)
    assert {ran.source_line(line) for text, line in linked if "wgmma.mma_async" in text} == {"T.gemm(a, b, c)"}
    if sass["text"]:
        assert sass["text"] == kernel.sass and "//##" not in kernel.sass  # The binary that runs has no lines in it.
        pairs = list(zip(sass["text"].split("\n"), sass["origins"], strict=True))
        assert {ran.source_line(line) for text, line in pairs if "HGMMA" in text} == {"T.gemm(a, b, c)"}
        assert {ran.source_line(line)[:8] for text, line in pairs if "UTMALDG" in text} == {"T.copy(A", "T.copy(B"}
    (accumulator,) = [layout for layout in detail["layouts"] if layout["name"] == "c"]
    assert (accumulator["bits"], ran.source_line(accumulator["line"])) == (32, "T.gemm(a, b, c)")
    (pipeline,) = detail["pipelines"]
    assert "T.Pipelined" in ran.source_line(pipeline["line"])
    assert {ran.source_line(buffer["line"])[:8] for buffer in pipeline["buffers"]} == {"T.copy(A", "T.copy(B"}
    (used,) = ran.kernel["resources"]
    assert used["registers"] > 0 and 0 < used["occupancy"] <= 1 and used["sharedBytes"] >= 4 * 64 * 64 * 2


def test_cute_dsl_is_listed_and_linked_to_the_cells_lines(notebook):
    ran = notebook.run("--target sm_80 M=N=64 K=192 --code cutedsl", MATMUL)
    (cute,) = [code for code in ran.detail["code"] if "@cute.kernel" in code["text"]]
    linked = {ran.source_line(line) for line in cute["origins"] if line}
    assert "T.gemm(a, b, c)" in linked and {"T.copy(A", "T.copy(B"} <= {line[:8] for line in linked}


def test_markers_in_machine_code_link_its_instructions():
    plain = ".text.main:\n  /*00*/ MOV R1, R2 ;\n  /*10*/ EXIT ;"
    helper = '\t//## File "k.cu", line 1 inlined at "k.cu", line 2\n\t//## File "k.cu", line 2\n'
    marked = plain.replace("  /*00", helper + "  /*00").replace("  /*10", '\t//## File "k.cu", line 3\n  /*10')
    source = [(None, None), ("cell", 7), ("cell", 9)]
    assert assembly.follow_markers(plain, marked, source) == source
    assert assembly.follow_markers(plain, marked.replace("R2", "R3"), source) == []
    assert assembly.follow_markers(plain, marked + "\n  /*20*/ NOP ;", source) == []
    assert assembly.follow_markers(marked, marked, source)[3::2] == source[1:]  # The user's own -lineinfo.


def test_an_attention_cell_adds_at_most_300_kb(notebook):
    line = "--target sm_90a batch=1 heads=1 length=128 dim=128 causal=True"
    ran = notebook.run(line, "from tilelang_core.kernels import attention")
    assert len(json.dumps(ran.bundle, indent=1)) < 300_000
    assert not any("left out here" in line for line in ran.detail["irLines"])


def test_the_passes_of_a_huge_kernel_are_cut_to_fit_but_never_its_code(notebook, monkeypatch):
    monkeypatch.setattr(contents, "_BUDGET_BYTES", 1000)
    ran = notebook.run("M=N=64 K=192 --target sm_90a -o kept", MATMUL)
    kernel, last = notebook.names["kept"].kernel, [each for each in ran.detail["passes"] if "lines" in each][-1]
    left_out = len(kernel.trace[-1].ir.split("\n")) - (len(last["lines"]) - 1)
    assert ran.detail["irLines"][last["lines"][-1]].startswith(f"# The last {left_out} lines are left out")
    assert ran.detail["code"][0]["text"] == kernel.get_kernel_source()


def test_the_users_text_stays_text(notebook):
    hostile = "</script><script>alert('__TEXT__')</script>"
    notebook.names["hostile"] = hostile[:39]
    ran = notebook.run("N=64 note=hostile", ADD.replace("block=128", "block=128, note=''") + f"# {hostile}")
    page = ran.bundle["text/html"]
    assert "<script>alert" not in page and "&lt;/script&gt;" in page and hostile in ran.detail["sources"][0]["text"]
    assert json.loads(re.search("data-report='(.*?)'", page)[1]) == ran.report
    assert set(ran.bundle) == {workbench.MIME_TYPE, "text/html", "text/plain"}
    assert not re.search(r"""(src|href)=["']?http""", render.page(SAMPLE, ""))


def test_charts_are_plotly_figures(notebook, times):
    notebook.run("--ref torch.add --tune N=256,512 block=64,128 -o kept", ADD)
    kept = notebook.names["kept"]
    titles = [chart["title"] for chart in kept.detail["charts"]]
    assert titles[:3] == ["Tuning", "Sweep over N", "Distribution"]
    assert all(isinstance(kept.figure(title), plotly.graph_objects.Figure) for title in titles)
    with pytest.raises(KeyError, match="Tuning"):
        kept.figure("Pie")


def test_the_roofline_comes_from_the_cards_own_figures(monkeypatch):
    card = DeviceInfo("H100", "cuda", "sm_90a", 132, 1_980_000_000, 2_619_000_000, 5120)
    monkeypatch.setattr("tilelang_core.device_info", lambda: card)
    timing = Timing([2e-4], "one run", 2 * 4096**3, 3 * 2 * 4096**2, frozenset({"bfloat16"}))
    chart = charts.of_run(KernelOutcome("matmul", "sm_90a", timing=timing))[1]
    assert "1071 TFLOP/s and 3352 GB/s" in chart["caption"] and "64%" in chart["caption"]
    assert plotly.graph_objects.Figure(chart["figure"]).data[1].y == (687.2,)


T4 = DeviceInfo("Tesla T4", "cuda", "sm_75", 40, 1_590_000_000, 5_001_000_000, 256)
A40 = DeviceInfo("NVIDIA A40", "cuda", "sm_86", 84, 1_740_000_000, 7_251_000_000, 384)
RTX_4090 = DeviceInfo("NVIDIA GeForce RTX 4090", "cuda", "sm_89", 128, 2_520_000_000, 10_501_000_000, 384)
H100 = DeviceInfo("NVIDIA H100", "cuda", "sm_90a", 132, 1_980_000_000, 2_619_000_000, 5120)
MI300X = DeviceInfo("AMD Instinct MI300X", "hip", "gfx942", 304, 2_100_000_000, 1_300_000_000, 8192)


@pytest.mark.parametrize(
    ("card", "operands", "sums", "teraflops", "gigabytes"),
    [
        (T4, "float16", "float32", 65, 320),
        (T4, "bfloat16", "float32", 8.1, 320),
        (A40, "bfloat16", "float32", 149.7, 696),
        (A40, "float8_e4m3fn", "float32", 149.7, 696),
        (RTX_4090, "float16", "float32", 165.2, 1008),
        (RTX_4090, "float16", "float16", 330.3, 1008),
        (RTX_4090, "float8_e4m3fn", "float32", 330.3, 1008),
        (RTX_4090, "int8", "int32", 660.6, 1008),
        (RTX_4090, "float32", "float32", 82.6, 1008),
        (RTX_4090, "", "float32 float64", 82.6, 1008),
        (RTX_4090, "", "float64", 1.29, 1008),
        (H100, "float64", "float64", 67, 3352),
        (H100, "", "float64", 33.5, 3352),
        (MI300X, "float32", "float32", 163.4, 5325),
        (MI300X, "float8_e4m3fnuz", "float32", 2615, 5325),
    ],
)
def test_a_roof_is_the_makers_figure(card, operands, sums, teraflops, gigabytes):
    timing = Timing([1], "one run", 1, 1, frozenset(operands.split()), device=card, sums=frozenset(sums.split()))
    roof = roofline.roof(timing, card.arch)
    assert (roof.flops / 1e12, roof.bytes / 1e9) == pytest.approx((teraflops, gigabytes), rel=0.01)


def test_the_tutorials_are_copied_out_but_never_over_the_readers_work(tmp_path):
    main(["tutorials", str(tmp_path)])
    first, *others = sorted(tmp_path.glob("*.ipynb"))
    first.write_text("mine")
    main(["tutorials", str(tmp_path)])
    assert first.read_text() == "mine" and len(others) >= 5
