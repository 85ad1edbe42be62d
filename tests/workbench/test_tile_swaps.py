"""An index swapped onto an axis of size 1 fails the check, and a kernel that uses part of a larger tensor does not."""

import pytest
from tilelang_core.autotuner import AutoTuner

import tilelang_core.language as T
from workbench import WrongResult


def cell(shape, statement):
    return f"""
        @tilelang.jit(out_idx=-1)
        def kernel():
            @T.prim_func
            def main(I: T.Tensor((8,), "int32"), X: T.Tensor({shape}, "float32"), Y: T.Tensor((8, 4), "float32")):
                with T.Kernel(8, 1) as (i, b):
                    group = i % 1
                    {statement}
            return main
    """


def gather(index):
    return f"for d in T.Parallel(4): Y[i, d] = X[{index}, d]"


@pytest.mark.parametrize("zero", ["b", "0", "i // 8", "group"])
@pytest.mark.parametrize("form", [gather, "T.copy(X[{}, :], Y[i, :])".format], ids=["load", "copy"])
def test_a_swap_is_wrong_and_named(notebook, zero, form):
    line = "--ref lambda at, x: x[0, at]"
    assert notebook.run(line, cell((1, 9, 4), form(f"{zero}, I[i]"))).kernel["checks"][0]["passed"]
    error = notebook.run(line, cell((1, 9, 4), form(f"I[i], {zero}")), fails=True).error
    assert isinstance(error, WrongResult) and "are two indices of X swapped?" in error.fix


@pytest.mark.parametrize(
    ("statement", "reference"),
    [
        (gather("I[i], b"), "x[at, 0]"),
        (gather("I[i], b"), "x[at.clamp(max=0), 0]"),
        (gather("I[i], b"), "x.view(-1, 4)[at]"),
        (gather("I[i], b"), "x.double().transpose(0, 1).flatten(0, 1)[at].float()"),
        (gather("I[i], b"), "torch.empty(8, 4).index_put_((at == 0,), x[0, 0])"),
        (gather("I[i], i % 7"), "x[0, torch.arange(8) % 7]"),
        (gather("I[i], b") + " + X[0, 1, d]", "(x[0, 0] + x[0, 1]).expand(8, 4)"),
        ("T.copy(X[I[i], 0:4, 0], Y[i, :])", "x[0, :4, 0].expand(8, 4)"),
    ],
)
def test_a_right_kernel_keeps_indices_in_range(notebook, statement, reference):
    assert notebook.run(f"--ref lambda at, x: {reference}", cell((1, 9, 4), statement)).kernel["checks"][0]["passed"]


def test_indices_that_share_their_memory(notebook):
    body = cell((1, 9, 4), gather("I[i], b")).replace('T.Tensor((8,), "int32")', 'T.StridedTensor((8,), (0,), "int32")')
    assert notebook.run("--ref lambda at, x: x[at, 0]", body).kernel["checks"][0]["passed"]


def test_the_tuner_rejects_a_swap():
    def gathering(is_swapped):
        @T.prim_func
        def main(At: T.Tensor((8,), "int32"), X: T.Tensor((1, 9)), Y: T.Tensor((8,))):
            with T.Kernel(8) as i:
                Y[i] = X[At[i], 0] if is_swapped else X[0, At[i]]

        return main

    search = AutoTuner(gathering, [{"is_swapped": True}, {"is_swapped": False}])
    result = search.set_compile_args(out_idx=-1, target="cpu").run(ref_prog=lambda at, x: x[0, at], warmup=1, rep=1)
    assert [outcome.error is None for outcome in result.outcomes] == [False, True]
