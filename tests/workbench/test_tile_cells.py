"""What a `%%tile` cell runs, checks and says."""

import linecache
import textwrap

import pytest
import torch
from cell_bodies import ADD, COLUMN_SUMS, GATHER, INCREMENT, MATMUL
from IPython.core.error import UsageError

import workbench
from tilelang_core.errors import TileError


def test_generated_inputs_are_checked_and_timed(notebook, times):
    ran = notebook.run("--ref torch.add N=1000 -o kept", ADD)
    first, verdict, place = ran.text.split("\n")
    assert first == "add(block=128, N=1000)"
    assert verdict == "  C: float32[1000] matches torch.add within rtol 2e-05, atol 4e-05 × the row's median"
    assert place.startswith("  ran on ") and place.endswith("2.00× the speed of torch.add")
    timing = ran.kernel["timing"]
    assert (timing["bytes"], timing["flops"], timing["bound"]) == (12000, 1024, "memory")
    kept = notebook.names["kept"]
    assert kept.passed and kept.seconds == timing["seconds"] == 1e-3 and kept.report is ran.report
    assert torch.equal(kept.outputs[0], kept.inputs[0] + kept.inputs[1])
    assert torch.equal(kept.kernel(*kept.inputs), kept.outputs[0])
    assert not torch.equal(*kept.inputs)


def test_a_lazy_kernel_with_values_from_the_namespace(notebook):
    notebook.names["size"] = 64
    ran = notebook.run("--ref torch.matmul M=N=2 * size K=M + 64 dtype=bfloat16 --vs lambda a, b: a + 1", MATMUL)
    assert ran.text.startswith("matmul(M=128, N=128, K=192, block=64, stages=2, dtype=bfloat16)")
    assert ran.kernel["checks"][0]["passed"] and ran.kernel["timing"]["flops"] == 2 * 128 * 128 * 192
    assert ran.kernel["timing"]["baseline"]["name"] == "the baseline"
    assert notebook.run("M=N=K=64 --flops 3*M*N", MATMUL).kernel["timing"]["flops"] == 3 * 64 * 64


def test_the_seed_decides_the_inputs(notebook):
    def first_input(line):
        notebook.run(f"N=1000 -o kept {line}", ADD)
        return notebook.names["kept"].inputs[0]

    assert torch.equal(first_input(""), first_input("--seed 0"))
    assert not torch.equal(first_input(""), first_input("--seed 1"))


def test_a_wrong_result_fails_the_cell(notebook):
    ran = notebook.run("--ref torch.sub N=1000 -o kept", ADD, fails=True)
    assert isinstance(ran.error, workbench.WrongResult) and "is WRONG" in ran.text
    assert ran.kernel["checks"][0]["wrong"] > 990 and notebook.names["kept"].passed is False
    assert "matches" in notebook.run("--ref torch.sub N=1000 --atol 100", ADD).text


def test_an_unwritten_element_is_seen(notebook):
    body = ADD.replace("T.ceildiv(N, block)", "N // block")
    ran = notebook.run("--ref torch.add N=1000", body, fails=True)
    check = ran.kernel["checks"][0]
    assert (check["wrong"], check["worst"]["actual"], check["map"][0][-1]) == (1000 - 896, "nan", "n")


def test_a_pair_supplies_a_tensor_and_a_written_argument_is_an_output(notebook):
    notebook.names["backwards"] = torch.arange(64).flip(0)
    ran = notebook.run("--ref lambda x, order: x[order] order=backwards -o kept", GATHER)
    assert "Y: int32[64] matches the reference exactly" in ran.text
    assert notebook.names["kept"].inputs[1].tolist() == list(range(63, -1, -1))


@pytest.mark.parametrize("reference", ["lambda x, step: x + step", "torch.Tensor.add_", "in_place"])
def test_a_supplied_tensor_sees_one_run(notebook, reference):
    notebook.names.update(mine=torch.zeros(100), in_place=lambda x, step: x.add_(step).sum() and None)
    ran = notebook.run(f"--ref {reference} X=mine step=1.5", INCREMENT)
    assert ran.kernel["checks"][0]["passed"] and ran.kernel["timing"]
    assert notebook.names["mine"].tolist() == [1.5] * 100


def test_calls_in_the_body_are_reported_with_its_own_tensors(notebook):
    calls = """
import tilelang
x = torch.zeros(300, device=device)
y = add(x + 1, x + 2)
for _ in range(3):
    increment(x, 2.0)
def later(x, step):
    return x + step
y.sum().item()
"""
    ran = notebook.run("--ref later", ADD + INCREMENT + calls)
    assert ran.value == 900 and notebook.names["x"].tolist() == [6.0] * 300
    added, incremented = ran.report["kernels"]
    assert (added["name"], added["checks"], added["run"]) == ("add", [], "device")
    assert incremented["checks"][0]["compared"] == 300 and incremented["timing"]


def test_a_kernel_that_the_body_only_compiles_runs_on_generated_inputs(notebook):
    ran = notebook.run("--ref torch.matmul", MATMUL + "small = matmul(64, 64, 64)\nlarge = matmul(128, 64, 64)")
    assert [kernel["run"] for kernel in ran.report["kernels"]] == ["none", "device"]
    assert ran.kernel["checks"][0]["shape"] == [128, 64]


def test_the_kernel_can_come_from_elsewhere(notebook):
    notebook.run("N=128", ADD)
    ran = notebook.run("--ref torch.add N=256", "add")
    assert ran.value is None and ran.detail["sources"][0]["name"] == "Another cell"
    ran = notebook.run("--ref torch.add M=8 N=512", "from tilelang_core.kernels import add")
    assert ran.kernel["checks"][0]["passed"] and ran.detail["sources"][0]["name"].endswith(".py")
    factory = MATMUL.removeprefix("@tilelang.jit(out_idx=-1)\n")
    for body in (factory, "matmul", "matmul\nx = 1"):
        assert notebook.run("--ref torch.matmul M=N=K=64", body).kernel["checks"][0]["passed"]


@pytest.mark.parametrize(
    ("line", "body", "message"),
    [
        ("N=64 blok=32", ADD, "Did you mean block?"),
        ("N=64 --ref torhc.add", ADD, "Did you mean torch?"),
        ("N=64 --ref 3", ADD, "needs a function"),
        ("N=64 --target sm90a", ADD, "Did you mean sm_90a?"),
        ("N=64 --code sas", ADD, "Did you mean sass?"),
        ("N=64 --ref torch.add --rtol=-1", ADD, "not negative"),
        ("step=1", INCREMENT, "Add n=..."),
        ("n=64", INCREMENT, "Add step=..."),
        ("N=64", "x = 1", "no kernel"),
        ("", ADD.removeprefix("@tilelang.jit"), "Put @tilelang.jit above it"),
        ("N=64 --target H100", ADD, "Did you mean sm_90a?"),
        ("N=64 --target T4", ADD, "Did you mean sm_75?"),
        ("N=64 --target sm_70", ADD, "that we compile for. You can use"),
        ("N=64 --ref first + second", ADD, "It needs a function"),
        ("N=64.5", ADD, "whole number"),
        ("N=[64, 128]", ADD, "write N=*[64, 128]"),
        ("N=64 block=*64", ADD, "a list or a range"),
    ],
)
def test_mistakes_in_the_line(notebook, line, body, message):
    error = notebook.run(line, body, fails=True).error
    assert isinstance(error, UsageError) and message in str(error)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("lambda a: a", "A: float32[64], B: float32[64]"),
        ("lambda a, b: (a, b)", "returned 2 values, but add writes C"),
        ("lambda a, b: None", "returned nothing"),
        ("lambda a, b: a[:32]", "has the shape [64], but the reference gives [32]"),
    ],
)
def test_mistakes_in_the_reference(notebook, reference, message):
    error = notebook.run(f"N=64 --ref {reference}", ADD, fails=True).error
    assert isinstance(error, TileError) and message in str(error)


def test_an_error_names_the_cells_line_and_shows_no_frames_of_ours(notebook, capsys):
    ran = notebook.run("N=64", ADD.replace("+ B[bx * block + i]", "+ B[bx, i]"), fails=True)
    assert isinstance(ran.error, TileError) and ran.error.lineno == 10
    assert ran.text.endswith("TileError at line 10")
    assert ran.source_line(ran.kernel["error"]["lines"][0]).endswith("B[bx, i]")
    printed = capsys.readouterr().out
    assert "B[bx, i]" in printed and "tilelang_core" not in printed and "workbench" not in printed


@pytest.mark.parametrize(("slip", "kind"), [("1 / 0", "ZeroDivisionError"), ("def f(:", "SyntaxError")])
def test_a_slip_in_plain_python_is_shown_at_its_line(notebook, capsys, slip, kind):
    notebook.run("", f"x = 1\n{slip}", fails=True)
    printed = capsys.readouterr().out
    assert kind in printed and "line 3" in printed and "workbench" not in printed


def test_windows_line_ends_and_tabs(notebook):
    body = ADD.replace("    ", "\t").replace("\n", "\r\n").replace("block", "größe")
    assert notebook.run("--ref torch.add N=200 größe=64  # a comment", body).kernel["checks"][0]["passed"]


@pytest.mark.parametrize(
    ("line", "body", "message"),
    [("N=64 A=torch.ones(64).half()", ADD, "float16"), ("", ADD, "N=..."), ("M=64 N=64", MATMUL, "`K`")]
    + [("A=[1.0]", ADD, "must be a tensor"), ("N=64 block=[32, 64]", ADD, "write block=*[32, 64]")]
    + [("N=64 --ref torch.nn.Identity()", ADD, "Identity"), ("N=64 --ref lambda a, b: c", ADD, "NameError")]
    + [("n=2**44 step=1 block=2**20", INCREMENT, "use smaller sizes")],
)
def test_a_bad_or_missing_pair_is_not_blamed_on_ipython(notebook, line, body, message):
    error = notebook.run(line, body, fails=True).error
    assert isinstance(error, TileError) and message in str(error) and ".py" not in str(error)
    assert error.filename is None or error.filename.startswith("<cell")


def test_a_line_can_be_continued_and_a_body_indented(notebook):
    line = "--ref torch.add \\\n  N=1e3 \\\n  block=64"
    ran = notebook.run(line, "# \n" + ADD.replace("+ B[bx * block + i]", "+ B[bx, i]"), fails=True)
    assert ran.error.lineno == 13 and ran.source_line(ran.kernel["error"]["lines"][0]).endswith("B[bx, i]")
    notebook.shell.run_cell(f"%%tile -o kept {line}\n{textwrap.indent(ADD, '  ')}").raise_error()
    assert notebook.names["kept"].passed and notebook.names["kept"].outputs[0].shape == (1000,)


@pytest.mark.parametrize(
    "line",
    [
        "--ref lambda x, y, s: y + s * x.sum(0)",
        "--ref lambda x, s: s * x.sum(0) scale=2",
        "--ref lambda x, s: 1 + x.sum(0) Y=torch.ones(64)",
    ],
)
def test_an_accumulator_and_a_scalar_with_a_default(notebook, line):
    assert notebook.run(line, COLUMN_SUMS).kernel["checks"][0]["passed"]


def test_a_built_in_reference_for_a_product_that_accumulates(notebook):
    body = MATMUL.replace("(out_idx=-1)", "").replace("T.copy(c, C[by * block, bx * block])", "T.atomic_add(C, c)")
    assert notebook.run("--ref torch.matmul M=N=K=64 dtype=float32", body).kernel["checks"][0]["passed"]


def test_a_wrong_result_suggests_its_likely_cause(notebook):
    fix = notebook.run("--ref lambda x, order: x[order // 2]", GATHER, fails=True).error.fix
    assert "order holds random integers from 0 to 99; if it needs others, add order=..." in fix
    assert notebook.run("--ref torch.sub N=64", ADD, fails=True).error.fix is None
    assert "to accumulate" in notebook.run("--ref torch.add N=64", ADD.replace("] = A", "] += A"), fails=True).error.fix


def test_nans_on_both_sides_are_counted(notebook):
    body = ADD.replace("T.ceildiv(N, block)", "N // block")
    ran = notebook.run(
        "--ref lambda a, b: (a + b).where(torch.arange(N, device=a.device) < 128, torch.nan) N=192", body
    )
    assert "but 64 of 192 elements are NaN in both" in ran.text and ran.kernel["checks"][0]["nans"] == 64
    assert "nothing but NaN" in notebook.run("--ref lambda a, b: a * torch.nan N=64", body, fails=True).error.message


@pytest.mark.filterwarnings("error")
def test_a_written_tensor_may_need_a_gradient(notebook):
    assert notebook.run("--ref torch.add X=torch.ones(9, requires_grad=True) step=1", INCREMENT).kernel["timing"]


def test_a_traceback_leaves_out_the_libraries_that_we_called(notebook, monkeypatch, capsys):
    monkeypatch.setattr("tilelang_core.checking.generate", torch.nn.Identity())
    notebook.run("N=64", ADD, fails=True)
    printed = capsys.readouterr().out
    assert "TypeError" in printed and "File" not in printed and "TILELANG_DEBUG=1" in printed


def test_a_wrong_output_shape_names_its_declaration(notebook):
    ran = notebook.run("N=256 --ref torch.add", ADD.replace("T.empty((N,)", "T.empty((N // 2,)"), fails=True)
    assert "T.empty" in linecache.getline(ran.error.filename, ran.error.lineno) and "declared" in ran.error.fix


@pytest.mark.parametrize("reference", ["torch.add", "lambda a, b: a + b"])
@pytest.mark.parametrize("call", ["", "\nadd(torch.ones(256, device=device), torch.ones(257, device=device))"])
def test_a_shape_that_the_reference_refuses_names_the_declarations(notebook, reference, call):
    body = textwrap.dedent(ADD).replace("B: T.Tensor((N,)", "B: T.Tensor((257,)") + call
    ran = notebook.run(f"N=256 --ref {reference}", body, fails=True)
    assert "B: T.Tensor((257,)" in str(ran.error)
    assert [ran.source_line(line)[:2] for line in ran.kernel["error"]["lines"]] == ["B:", "A:"]
