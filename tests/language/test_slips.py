"""Slips in a shape, a declaration or a keyword are refused at their line, with what was probably meant."""

import inspect
import linecache

import pytest
import torch
from kernel_text import cell, traced

import tilelang_core.language as T
from tilelang_core.errors import TileError

RIGHT = """\
@tilelang.jit(target="cpu")
def f(X):
    M, N = T.const("M, N")
    X: T.Tensor((M, N), "float32")
    Y = T.empty((M, N), "float32")
    with T.Kernel(1, threads=128):
        T.copy(X, Y)
    return Y
"""


@pytest.mark.parametrize(
    ("right", "wrong", "fix"),
    [
        ("X: T.Tensor(", "X = T.Tensor(", "write a colon: `X: T.Tensor((M, N), 'float32')`"),
        ("f(X)", "f(X=T.Tensor((4, 8)))", "write a colon"),
        ("Tensor((M, N),", "Tensor(M, N,", "T.Tensor((rows, columns), dtype)"),
        ("Tensor((M, N),", "Tensor((M, N / 2),", "divide with //"),
        ("Tensor((M, N),", "Tensor((M, 'n'),", "without quotes"),
        ("Tensor((M, N),", "Tensor((M, -1),", "T.dynamic"),
        ('Tensor((M, N), "float32"', 'Tensor((M, N), dtyp="float32"', "`dtype`"),
        ('empty((M, N), "float32"', 'empty("float32", (M, N)', "T.empty((rows, columns), dtype)"),
        ("empty((M, N),", "empty((M, None),", "T.empty((rows, columns), dtype)"),
        ("empty((M, N),", "empty(X,", "`.shape`"),
        ("empty((M, N),", "empty((M << 40, N << 20),", "check its sizes"),
        ("threads=", "thread=", "`threads`"),
        ("T.copy(X, Y)", "T.copy(X, Y, disable_TMA=True)", "`disable_tma`"),
        ("T.copy(X, Y)", "T.exp(value=1)", "its keywords are x"),
    ],
)
def test_a_slip_is_refused_at_its_line(right, wrong, fix):
    with pytest.raises(TileError) as caught:
        cell(RIGHT.replace(right, wrong))["f"](torch.zeros(4, 8))
    assert wrong in linecache.getline(caught.value.filename, caught.value.lineno)
    assert fix in caught.value.fix


def test_every_function_suggests_each_of_its_keywords_outside_a_kernel_too():
    tried = 0
    for name, function in vars(T).items():
        is_class = name in ("Kernel", "Parallel", "Layout", "Fragment")
        if inspect.isfunction(function) and not name.startswith("_") or is_class:
            params = inspect.signature(function).parameters.values()
            if any(param.kind is param.VAR_KEYWORD for param in params):
                continue
            for keyword in (p.name for p in params if p.kind is not p.VAR_POSITIONAL and len(p.name) > 2):
                with pytest.raises(TileError, match=f"did you mean `{keyword}`") as caught:
                    function(**{keyword + "_": 1})
                assert caught.value.filename == __file__
                tried += 1
    assert tried > 300
    for function in (T.prim_func, T.macro, T.int32, T.StridedTensor):
        with pytest.raises(TileError, match="has no keyword `misspelt`"):
            function(misspelt=1)


def test_a_program_knows_where_its_tensors_are_declared():
    program = cell(RIGHT)["f"].get_tir(M=4, N=8)
    assert [program.declaration(name)[1] for name in ("X", "Y", "Z")] == [4, 5, None]


def test_a_failed_lookup_of_a_dtype_is_not_taken_for_the_program_s_own_slip():
    with pytest.raises(TileError, match="an operand of the wrong kind"):
        traced('Out[0] = T.reinterpret(T.address_of(I[0]), "int64")')
