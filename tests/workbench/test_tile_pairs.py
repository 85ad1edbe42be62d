"""What the values of pairs can use, and which functions take them."""

import pytest
import torch
from cell_bodies import ADD, INCREMENT, MATMUL
from IPython.core.error import UsageError

FACTORIES = """\
import functools
def inner_jit(N):
    @tilelang.jit(out_idx=-1)
    def tiles(threads=64):
        @T.prim_func
        def main(X: T.Tensor((N,), "float32"), Y: T.Tensor((N,), "float32")):
            with T.Kernel(1, threads=threads):
                T.copy(X, Y)
        return main
    return tiles
"""


def refusal(notebook, line, body):
    error = notebook.run(line, body, fails=True).error
    assert isinstance(error, UsageError)
    return str(error)


def test_a_pair_uses_an_earlier_tensor_pair_and_not_the_notebooks_variable(notebook):
    notebook.names["A"] = torch.zeros(128)
    notebook.run("--ref lambda a, b: -a A=torch.rand(128) B=-2 * A -o kept", ADD)
    a, b = notebook.names["kept"].inputs
    assert notebook.names["kept"].passed and a.any() and torch.equal(b, -2 * a)


def test_a_flag_sees_a_tensor_pair_as_it_was_before_the_run(notebook):
    line = "--ref lambda x, step: X.to(x.device) + step --flops X.sum() X=torch.ones(9) step=2"
    ran = notebook.run(line, INCREMENT)
    assert ran.kernel["checks"][0]["passed"] and ran.kernel["timing"]["flops"] == 9


def test_an_iterable_uses_earlier_pairs(notebook):
    notebook.names["N"] = 1000
    assert notebook.run("N=128 block=*range(64, N + 1, 64)", ADD).control("block").options == ("64", "128")
    assert "which has several" in refusal(notebook, "N=128,256 block=*range(64, N + 1, 64)", ADD)


def test_whole_floats_serve_as_sizes(notebook):
    assert notebook.run("--ref torch.add N=1e3 block=256/2", ADD).kernel["checks"][0]["shape"] == [1000]
    assert notebook.run("--ref torch.matmul M=1e2 N=K=128/2", MATMUL).kernel["checks"][0]["shape"] == [100, 64]


@pytest.mark.parametrize(
    ("line", "body", "message"),
    [
        ("M=N=K=64 dtype=fp16", MATMUL, "Did you mean float16?"),
        ("N=64 block=none", ADD, "Did you mean None?"),
        ("N=128 ref=torch.add", ADD, "Did you mean --ref?"),
        ("N=128", "--ref torch.add\n" + ADD, "backslash"),
        ("threads=32", FACTORIES, "inner_jit needs a value for N"),
        ("N=128 thread=32", FACTORIES, "Did you mean threads?"),
        ("N=128", "def size(N):\n    return N\nsize", "size gave a value of type int, which is not a kernel"),
    ],
)
def test_the_cause_is_named(notebook, line, body, message):
    assert message in refusal(notebook, line, body)


@pytest.mark.parametrize(
    "body",
    [
        "inner_jit",
        "cached = functools.lru_cache(inner_jit)",
        "def program(N, threads):\n    return inner_jit(N).get_tir(threads)",
        "@functools.cache\ndef compiled(N, threads):\n    return inner_jit(N)(threads)\ncompiled",
        "lambda N, **rest: inner_jit(N)(**rest)",
        "functools.partial(inner_jit, N=64)",
    ],
)
def test_factories_of_every_form_are_found(notebook, body):
    notebook.shell.run_cell(FACTORIES, store_history=True).raise_error()
    ran = notebook.run("--ref torch.clone N=128 threads=32 -o kept", body)
    assert ran.kernel["checks"][0]["shape"] == [128] and notebook.names["kept"].passed


def test_a_partial_of_a_kernel_keeps_its_values(notebook):
    ran = notebook.run("N=128", f"import functools\n{ADD}small = functools.partial(add, block=64)")
    assert ["block", "64"] in ran.kernel["parameters"]


def test_helpers_beside_a_kernel_are_not_called(notebook):
    helpers = "def run(N):\n    raise SystemError(add)\n"
    assert notebook.run("N=128", ADD + helpers).kernel["name"] == "add"
    assert notebook.run("", helpers).shown == []
