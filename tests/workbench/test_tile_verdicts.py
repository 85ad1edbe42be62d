"""A cell says "matches" only of what it compared in full, and blames whoever is at fault."""

from types import SimpleNamespace

import pytest
import torch
from cell_bodies import ADD, GATHER, MATMUL, RACE

import tilelang_core
from tilelang_core.errors import DataRace, UninitializedRead
from tilelang_core.passes.schedule import stage_outputs
from workbench import WrongResult
from workbench.run.outcome import KernelOutcome
from workbench.run.verdict import Verdict

SPLIT_K = """\
@tilelang.jit
def matmul(A, B, C):
    A: T.Tensor((512, 256), "float16")
    B: T.Tensor((256, 512), "float16")
    C: T.Tensor((512, 512), "float32")
    with T.Kernel(8, 8, 4, threads=128) as (bx, by, bz):
        a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
        c = T.alloc_fragment((64, 64), "float32")
        T.copy(A[by * 64, bz * 64], a)
        T.copy(B[bz * 64, bx * 64], b)
        T.gemm(a, b, c, clear_accum=True)
        for i, j in T.Parallel(64, 64):
            T.atomic_add(C[by * 64 + i, bx * 64 + j], c[i, j])
"""

DOUBLE = """\
@tilelang.jit
def double(X, Y, block=64):
    X: T.Tensor((200,), "float32")
    Y: T.Tensor((200,), "float32")
    with T.Kernel(200 // block, threads=64) as bx:
        for i in T.Parallel(block):
            Y[bx * block + i] = 2 * X[bx * block + i]
x = torch.randn(200, device=device)
y = 2 * x
"""

TWO_PRODUCTS = """\
@tilelang.jit
def both(A, is_cleared):
    A: T.Tensor((64, 64), "float16")
    X, Y = T.empty((64, 64), "float16"), T.empty((64, 64), "float16")
    with T.Kernel(1, threads=128):
        a, xs, ys = (T.alloc_shared((64, 64), "float16") for _ in range(3))
        x, y = (T.alloc_fragment((64, 64), "float32") for _ in range(2))
        T.copy(A, a)
        if is_cleared:
            T.clear(ys)
        T.gemm(a, a, x, clear_accum=True)
        T.gemm(a, a, y, transpose_B=True, clear_accum=True)
        T.copy(x, xs)
        T.copy(y, ys)
        T.copy(xs, X)
        T.copy(ys, Y)
    return X, Y
"""


@pytest.fixture
def short_simulations(monkeypatch):
    monkeypatch.setattr("workbench.run.simulating.THOROUGH", 10_000)
    monkeypatch.setattr("workbench.run.simulating.GLANCE", 10_000)
    monkeypatch.setattr("workbench.run.culprit.GLANCE", 10_000)


@pytest.fixture
def too_large(monkeypatch, short_simulations):
    monkeypatch.setattr("workbench.run.effort._MOST_SECONDS", 0)


@pytest.mark.no_gpu
def test_a_large_product_is_compared_whole(notebook, short_simulations):
    ran = notebook.run("--ref torch.matmul M=N=1024 K=10240 block=128 -o kept", MATMUL)
    assert notebook.names["kept"].passed and (ran.kernel["target"], ran.kernel["checks"][0]["compared"]) == (
        "cpu",
        2**20,
    )


@pytest.mark.no_gpu
def test_what_is_too_large_is_partly_checked(notebook, too_large):
    ran = notebook.run("--ref torch.matmul M=N=1000 K=128 -o kept", MATMUL)
    assert notebook.names["kept"].passed is None and 0 < ran.kernel["checks"][0]["compared"] < 1000**2
    assert "The grid covers every element of C" in ran.kernel["partly"]
    assert "Partly checked" in ran.text and "matches" not in ran.text


@pytest.mark.no_gpu
def test_the_cpu_target_is_advised_only_where_it_would_help(notebook, too_large):
    line, in_tensor_memory = (
        "--ref torch.matmul M=N=1024 K=128 block=128",
        MATMUL.replace("alloc_fragment", "alloc_tmem"),
    )
    assert "--target cpu" in notebook.run(f"{line} --target sm_100a", MATMUL).kernel["partly"]
    assert "Smaller sizes compare" in notebook.run(f"{line} --target sm_100a", in_tensor_memory).kernel["partly"]


def test_a_typo_in_the_reference_is_not_blamed_on_a_declaration(notebook):
    error = notebook.run("--ref lambda a, b: a.mmm(b) M=N=K=128", MATMUL, fails=True).error
    assert "no attribute 'mmm'" in error.message and error.lineno is None and "declaration" not in error.fix


@pytest.mark.no_gpu
def test_a_sample_does_not_hide_a_grid_that_is_too_small(notebook, too_large):
    body = MATMUL.replace("T.ceildiv(M, block)", "M // block")
    error = notebook.run("--ref torch.matmul M=N=1000 K=128", body, fails=True).error
    assert isinstance(error, WrongResult) and "no block writes 40000 elements of C" in error.fix


@pytest.mark.no_gpu
def test_a_reference_that_is_compared_with_nothing_fails(notebook, too_large):
    assert "nothing was compared" in notebook.run("--ref torch.matmul", SPLIT_K, fails=True).error.message


@pytest.mark.no_gpu
def test_the_simulator_looks_for_races_by_default(notebook, short_simulations):
    ran = notebook.run("--ref torch.add N=1000", ADD)
    assert ran.kernel["clean"] == "all 8 blocks on sm_90a" and "found no race in all 8 blocks" in ran.text
    assert isinstance(notebook.run("", RACE, fails=True).error, DataRace)
    assert notebook.run("--target cpu", RACE).kernel["clean"] is None
    racing = SPLIT_K.replace(
        "T.atomic_add(C[by * 64 + i, bx * 64 + j], c[i, j])", "C[by * 64 + i, bx * 64 + j] += c[i, j]"
    )
    assert isinstance(notebook.run("", racing, fails=True).error, DataRace)


@pytest.mark.no_gpu
def test_a_kernel_too_large_for_the_gpu_is_still_checked_on_the_cpu(notebook):
    ran = notebook.run("--ref torch.matmul M=N=K=512 block=512 stages=4", MATMUL.replace("64", "256"))
    assert ran.kernel["clean"] is None and any("could not look for races" in n["message"] for n in ran.detail["notes"])


ROWS = """\
@tilelang.jit
def rows(X, blocks, held):
    X: T.Tensor((blocks, held), "float32")
    Y = T.empty((blocks, held), "float32")
    with T.Kernel(1, blocks, threads=32) as (_, by):
        row = T.alloc_fragment((held,), "float32")
        T.copy(X[by, :], row)
        for i in T.Parallel(held):
            Y[by, i] = T.sqrt(T.abs(row[i]))
    return Y
"""


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("sizes", "words"),
    [("blocks=70000 held=4", "line 6: the grid"), ("blocks=1 held=140000", "line 7: `row`"), ("blocks=2 held=4", None)],
)
def test_the_cpu_says_what_a_gpu_would_refuse(notebook, sizes, words):
    ran = notebook.run(f"--ref lambda x: x.abs().sqrt() {sizes}", ROWS)
    assert f"sm_90a would refuse {words}" in ran.text if words else "would refuse" not in ran.text


def test_a_nan_of_the_reference_is_not_called_unwritten(notebook):
    error = notebook.run("--ref torch.sqrt blocks=2 held=64", ROWS, fails=True).error
    assert "are NaN only in torch.sqrt" in str(error) and "written" not in str(error)


@pytest.mark.parametrize("reference", ["lambda x: 2 * x", "lambda x, y: 2 * x", "lambda x, y: y.copy_(2 * x)"])
def test_right_values_left_in_an_output_do_not_pass(notebook, reference):
    assert "is WRONG: 8 of 200" in notebook.run(f"--ref {reference}", DOUBLE + "double(x, y)", fails=True).text
    assert torch.equal(notebook.names["y"], 2 * notebook.names["x"])
    notebook.run(f"--ref {reference} X=x Y=y", DOUBLE, fails=True)
    notebook.run(f"--ref {reference}", DOUBLE + "double(x, y, block=50)")


def test_a_kernel_may_leave_what_its_reference_leaves(notebook):
    notebook.run("--ref lambda x, y: torch.cat([2 * x[:192], y[192:]])", DOUBLE + "y.fill_(7)\ndouble(x, y)")
    assert notebook.names["y"][192:].tolist() == [7] * 8


def test_a_search_with_no_reference_compares_its_candidates(notebook):
    assert "left out block=64: its result differs" in notebook.run("--tune block=64,50,100", DOUBLE).text


@pytest.mark.parametrize(("is_cleared", "kind"), [(True, WrongResult), (False, UninitializedRead)])
@pytest.mark.parametrize("target", [pytest.param("", marks=pytest.mark.no_gpu), "--target sm_90a --simulate"])
def test_a_faulty_pass_is_named(notebook, monkeypatch, request, target, is_cleared, kind):
    tilelang_core.disable_cache()
    request.addfinalizer(tilelang_core.enable_cache)
    monkeypatch.setattr(stage_outputs, "_relays", lambda first, _: stage_outputs._is_staging(first))
    ran = notebook.run(f"--ref lambda a: (a @ a, a @ a.T) is_cleared={is_cleared} {target}", TWO_PRODUCTS, fails=True)
    assert isinstance(ran.error, kind) and ran.kernel["culprit"] == "forward_outputs"
    assert "the compiler is at fault, in the pass forward_outputs" in ran.text
    assert "'tile.disable_passes': ['forward_outputs']" in ran.error.fix and "race" not in ran.error.fix


def test_a_wrong_program_is_not_blamed_on_the_compiler(notebook):
    ran = notebook.run("--ref lambda a: (a @ a, a @ a) is_cleared=True", TWO_PRODUCTS, fails=True)
    assert ran.kernel["culprit"] is None and "compiler" not in ran.text + str(ran.error)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("sizes", ["M=N=K=4096", "M=N=256 K=65536"])
def test_a_product_on_tensor_cores_matches_torch(notebook, sizes, dtype):
    assert notebook.run(f"--ref torch.matmul {sizes} dtype={dtype}", MATMUL).kernel["checks"][0]["passed"]


@pytest.mark.no_gpu
def test_a_race_beyond_a_long_loop_is_found_and_is_not_blamed_on_the_compiler(notebook, short_simulations):
    body = (
        SPLIT_K.replace("(512, 256)", "(64, 65536)").replace("(256, 512)", "(65536, 64)").replace("512, 512", "64, 64")
    )
    start, end = body.index("        T.copy(A"), body.index("        for i, j")
    loop = """\
        T.clear(c)
        for k in T.Pipelined(512, num_stages=2):
            T.copy(A[0, (bz * 512 + k) * 64], a)
            T.copy(B[(bz * 512 + k) * 64, 0], b)
            T.gemm(a, b, c)
"""
    body = (body[:start] + loop + body[end:]).replace("8, 8, 4", "1, 1, 2")
    assert "all 2 blocks with shortened loops" in notebook.run("--ref torch.matmul", body).kernel["clean"]
    racing = body.replace("T.atomic_add(C[by * 64 + i, bx * 64 + j], c[i, j])", "C[i, j] += c[i, j]")
    ran = notebook.run("--ref torch.matmul", racing, fails=True)
    assert isinstance(ran.error, DataRace) and ran.kernel["culprit"] is None
    uncleared = notebook.run("", body.replace("        T.clear(c)\n", ""), fails=True)
    assert isinstance(uncleared.error, UninitializedRead)


@pytest.mark.gpu
def test_the_simulator_looks_at_a_kernel_that_ran_on_a_gpu(notebook):
    for _ in range(2):
        assert "all 8 blocks" in notebook.run("--ref torch.add N=1000", ADD).kernel["clean"]
    assert isinstance(notebook.run("", RACE, fails=True).error, DataRace)


@pytest.mark.gpu
def test_a_reference_that_indexes_out_of_range_leaves_the_gpu_usable(notebook):
    line = "--ref lambda x, order: x[:50][order]"
    assert "IndexError" in notebook.run(line, GATHER, fails=True).error.message
    assert torch.ones(2, device="cuda").sum().item() == 2


def test_right_values_left_in_an_output_that_is_also_read_do_not_pass(notebook):
    body = DOUBLE.replace("= 2 * X[bx * block + i]", "= X[bx * block + i]\n            Y[bx * block + i] *= 2")
    assert "is WRONG: 8 of 200" in notebook.run("--ref lambda x: 2 * x", body + "double(x, y)", fails=True).text
    notebook.run("--ref lambda x: 2 * x", body + "double(x, y, block=50)")


def test_the_look_that_follows_a_run_on_a_gpu(notebook, monkeypatch):
    def look(line, body):
        notebook.run(f"--target cpu -o kept {line}", body)
        kernel = notebook.names["kept"].kernel.retarget("sm_90a")
        bound = notebook.names["kept"].kernel.bind(*notebook.names["kept"].inputs)
        outcome = KernelOutcome("kernel", "sm_90a", run="device")
        Verdict(kernel, bound, SimpleNamespace(reference=None), outcome, lambda *_: None, None).reach({}, False, False)
        return outcome.clean

    with pytest.raises(DataRace):
        look("", RACE)
    assert look("N=1000", ADD) == "all 8 blocks on sm_90a"
    monkeypatch.setattr("tilelang_core.checking.peek", None)
    assert look("N=1000", ADD) == "all 8 blocks on sm_90a"
