"""Bad kernels: each is refused with a TileError at the line marked `#!`, and with none of the tracer's frames."""

import ast
import linecache
import random
import traceback
import warnings

import pytest
from kernel_text import cell, traced

import tilelang_core.language as T
from tests.costs import Calls
from tilelang_core import ir
from tilelang_core.errors import TileError
from tilelang_core.ir.verify import verify
from tilelang_core.language.program import limits

TILES = """\
s = T.alloc_shared((16, 8), "float16")
f = T.alloc_fragment((16, 16), "float32")
r = T.alloc_fragment((8,), "float32")
"""

BAD = [
    ("x = A[0]\nif I[0] > 0:\n    x = 1.0  #!\nOut[0] = x", "T.alloc_var"),
    ("x = 0\nfor i in range(8):\n    x = I[i]  #!\nOut[0] = x", "T.alloc_var"),
    ("if I[0] > 0:\n    x = 1\nelse:\n    x = 2  #!\nOut[0] = x", "T.alloc_var"),
    ("if I[0] > 0:\n    x = A[0]\nOut[0] = x  #!", "`x` is used after the block"),
    ("kept = []\nfor i in range(8):\n    kept.append(i + 1)\nOut[0] = kept[0]  #!", "`kept` is used after the block"),
    ("n = 0\nwhile n < I[0]:\n    n += 1  #!", "tests `n`"),
    ("while True:  #!\n    Out[0] = 1", "never ends"),
    ("for i in range(8):\n    if I[i]:\n        break  #!\nelse:\n    Out[0] = 1", "`else` clause"),
    ("for i in T.vectorized(8):\n    break  #!", "not allowed in T.vectorized"),
    ("for i in [1, 2]:\n    if I[i]:\n        break  #!", "runs at compile time"),
    ("for i, j in enumerate(T.serial(4)):  #!\n    pass", "device loop can only follow"),
    ("for i, j in T.Parallel(8):  #!\n    pass", "2 names are given 1 value"),
    ("for i in T.Parallel(8):\n    T.copy(A, r)  #!", "inside T.Parallel"),
    ("own = T.alloc_local(8, 'int32')\nfor i in T.Parallel(8):\n    own[i] = 0  #!", "T.alloc_fragment"),
    ("Out[0] = I[0] / 2  #!", "use //"),
    ("Out[0] = A[0] % 2  #!", "needs integers"),
    ("Out[0] = I[0] // 0  #!", "divided by zero"),
    ("Out[0] = I[0] << 32  #!", "shifted by 32"),
    ("Out[A[0]] = 1  #!", "must be an integer"),
    ("Out[0] = [1, 2][I[0]]  #!", "known only when the kernel runs"),
    ("Out[0] = r * 2  #!", "`r` of shape (8,)"),
    ("r += 1  #!", "as a whole"),
    ("Out[0] = s[3]  #!", "`s` of shape (16, 8) needs 2 indices"),
    ("T.fill(r[6:12], 0)  #!", "6:12 is outside axis 0 of `r` of shape (8,)"),
    ("T.copy(A[0:8:2], r)  #!", "step 2"),
    ("T.copy(s, f)  #!", "(16, 8) and (16, 16) differ"),
    ("T.copy(r, Out[0:4])  #!", "(8,) and (4,) differ"),
    ("T.copy(s, T.alloc_shared((8, 16), 'float32'))  #!", "use T.transpose"),
    ("for i in range(4):\n    Out[i] = {1: 10}.get(i, 20)  #!", "cannot look it up in a dict"),
    ("Out[0] = (I[0], I[1]) in {(3, 2)}  #!", "cannot look it up in a set"),
    ("from collections import Counter\nOut[0] = Counter([3])[I[0]]  #!", "cannot look it up in a Counter"),
    ("match I[0] > 0:  #!\n    case True:\n        Out[0] = 1", "`match` cannot choose"),
    ("for i in range(4):\n    try:\n        continue  #!\n    finally:\n        Out[i] = 1", "skip the `finally`"),
    ("try:\n    if I[0]:\n        return  #!\nfinally:\n    Out[0] = 1", "skip the `finally`"),
    ("T.copy(A[0], s)  #!", "too few axes"),
    ("T.gemm(s, s, f)  #!", "`s` (16x8) by `s` (16x8) into `f` (16x16)"),
    ("T.gemm(A, s, f)  #!", "global memory"),
    ("T.reduce_sum(f, r)  #!", "gives the shape (16,)"),
    ("q = T.alloc_reducer(1, 'int32')\nq[0] += T.get_thread_binding()  #!", "differ between threads"),
    ("T.cumsum(f, dim=2)  #!", "has 2 axes"),
    ("T.reshape(s, (3, 5))  #!", "holds 2048 bits"),
    ("Out[0] = T.reinterpret(A[0], T.int16)  #!", "32 bits of float32"),
    ("T.atomic_add(r[0], 1)  #!", "in registers"),
    ("T.tma_copy(A, T.alloc_shared(8, 'float32'))  #!", "needs a barrier"),
    ("T.alloc_shared((I[0],), 'int32')  #!", "compile-time integer"),
    ("T.alloc_shared((4,), 'float17')  #!", "float17 is not a dtype"),
    ("with T.ws(1):  #!\n    pass", "threads=256"),
    ("with T.Kernel(1):  #!\n    pass", "inside another"),
    ("T.clc_try_cancel()  #!", "Blackwell"),
    ("T.ptx_mma_sp(A[0])  #!", "not supported"),
    ("T.reduce_sun(f, r)  #!", "T.reduce_sum"),
    ("T.copy(A)  #!", "dst"),
    ("Out[0] = missing  #!", "missing"),
    ("assert s.shape[1] == 4, 'narrow'  #!", "narrow"),
    ("T.alloc_shared((2**20, 2**20), 'int8')  #!", "may have 1048576"),
    ("while bx is not None: pass  #!", "without an end"),
    ("for n in list(range(10**5)): Out[0] = n  #!", "more than 2000 statements"),
    ("Out[0] = sum(A[n % 8] for n in range(10**6))  #!", "too large"),
    ("Out[0] = __import__('functools').reduce(lambda x, _: x * x, range(99), A[0])  #!", "too large"),
]


@pytest.mark.parametrize(("body", "words"), BAD, ids=[words for _, words in BAD])
def test_a_bad_statement_is_refused_at_its_line(body, words, monkeypatch):
    """And soon: with a tenth of the limits on a trace's length, in a tenth of ten seconds."""
    monkeypatch.setattr(limits, "STEPS", limits.STEPS // 10)
    monkeypatch.setattr(limits, "STATEMENTS", limits.STATEMENTS // 10)
    with pytest.raises(TileError) as caught, Calls() as calls:
        traced(TILES + body, threads=128)
    error = caught.value
    assert "#!" in linecache.getline(error.filename, error.lineno)
    assert words in str(error).replace(linecache.getline(error.filename, error.lineno).strip(), "")
    ours = [frame.name for frame in traceback.extract_tb(error.__traceback__) if "tilelang_core" in frame.filename]
    assert ours == ["prim_func", "run"]
    assert calls.count < 2_000_000  # About as many as the tracer makes in a second.


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("def main():\n    with T.Kernel(1, threads=2048):  #!\n        pass", "at most 1024 threads"),
        ("def main():\n    with T.Kernel(2**31):  #!\n        pass", "2147483648 blocks"),
        ("def main(A: T.Tensor(4)):\n    A[0] = 1  #!", "outside `with T.Kernel"),
        ("def main(A: T.Tensor((4, -1))):  #!\n    pass", "cannot be negative"),
        ("def main(\n    A,  #!\n):\n    pass", "`A` needs a tensor type"),
        ("def main():  #!\n    pass", "launches nothing"),
        ("def main(_multiprocessors: T.int32):  #!\n    pass", "reserved"),
        ("def main():\n    n = T.dynamic('_multiprocessors')  #!", "reserved"),
        ("def main(A: T.Tensor(4)):\n    with T.Kernel(1):\n        pass\n    return A  #!", "only what T.empty"),
        ("def main():\n    B = T.empty(4)  #!\n    with T.Kernel(1):\n        pass", "never returned"),
    ],
)
def test_a_bad_function_is_refused_at_its_line(text, words):
    with pytest.raises(TileError, match=words) as caught:
        cell("@T.prim_func\n" + text)
    assert "#!" in linecache.getline(caught.value.filename, caught.value.lineno)


def test_nesting_and_recursion_are_limited():
    with pytest.raises(TileError, match="nested more than 48"):
        traced("".join(" " * depth + f"if I[0] > {depth}:\n" for depth in range(60)) + " " * 60 + "pass")

    @T.macro
    def endless(x):
        endless(x)

    with pytest.raises(TileError, match="nested more than 64"):
        traced("endless(1)", endless=endless)


def test_the_users_own_exceptions_stay_theirs():
    def helper():
        raise KeyError("mine")

    with pytest.raises(KeyError) as caught:
        traced("helper()", helper=helper)
    assert type(caught.value) is KeyError and caught.traceback[-1].name == "helper"
    with pytest.raises(NameError):
        traced("Out[0] = missing")


VALID = """
@T.macro
def rescale(tile, by: T.Ref):
    for i, j in T.Parallel(16, 16):
        tile[i, j] = T.if_then_else(i >= j, T.exp2(tile[i, j] - by), 0)

@T.prim_func
def main(A: T.Tensor((64, 32), "float16"), N: T.Tensor((4,), "int32"), Out: T.Tensor((64, 16), "float32"), n: T.int32):
    with T.Kernel(T.ceildiv(64, 16), threads=128) as bx:
        a = T.alloc_shared((16, 16), "float16")
        c = T.alloc_fragment((16, 16), "float32")
        top = T.alloc_fragment((16,), "float32")
        bar = T.alloc_barrier([128, 1])
        shift = T.alloc_var("float32", init=1.5)
        T.annotate_layout({a: T.Layout((16, 16), lambda i, j: (j, i))})
        T.clear(c)
        for k in T.Pipelined(N[bx] // 2, num_stages=2):
            T.copy(A[bx * 16, k * 16], a)
            T.gemm(a, a[0:16, :], c, transpose_B=True)
        while shift < 4 and n > 0:
            shift *= 2
        rescale(c, shift)
        T.reduce_max(c, top, dim=1)
        T.cumsum(top)
        if T.get_thread_binding() < 32:
            T.mbarrier_arrive(bar[0])
            T.atomic_add(N[0], T.shfl_xor(n << 2, 1))
        for i in range(1, 8, 2):
            Out[i, 0:4] = T.cast(A[i, 4:8], "float32")
        T.copy(c, Out[bx * 16 : (bx + 1) * 16, :])
"""
STRAYS = "0 -1 3 2**31 2**70 0.5 1e999 None True 'x' () [] [1,2] T T.int8 A A[0,0] A[0,:] c top bx n bar shift T.copy"


def mutated(seed):
    """The valid kernel with one expression, operator, call or statement changed."""
    chance, tree = random.Random(seed), ast.parse(VALID)
    expressions = [
        node for node in ast.walk(tree.body[1].body[0]) if isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
    ]
    donors = [
        ast.unparse(node) for node in expressions if isinstance(node, ast.Call | ast.BinOp | ast.Subscript | ast.Name)
    ]
    places = [
        (node, field) for root in tree.body for stmt in root.body for node in ast.walk(stmt) for field in node._fields
    ]
    while True:
        node, field = chance.choice(places)
        held = getattr(node, field, None)
        stray = ast.parse(f"_[{chance.choice(chance.choice([STRAYS.split(), donors]))}]", mode="eval").body.slice
        if field == "attr":
            node.attr = chance.choice([name for name in dir(T) if not name.startswith("_")])
        elif isinstance(held, ast.operator):
            node.op = chance.choice(ast.operator.__subclasses__())()
        elif isinstance(held, list) and held and isinstance(held[0], ast.expr | ast.stmt):
            position = chance.randrange(len(held))
            held[position : position + 1] = chance.choice([[], [held[position]] * 2, [stray] * (field != "body")])
        elif isinstance(held, ast.expr):
            setattr(node, field, stray)
        else:
            continue
        try:
            text = ast.unparse(tree)
            compile(text, "", "exec")
            return text
        except (SyntaxError, AttributeError, IndexError):
            return VALID


@pytest.mark.parametrize("first", [0, 200])
def test_every_mutation_gives_a_sound_program_or_a_tile_error(first):
    refused = 0
    for seed in range(first, first + 200):
        with warnings.catch_warnings(action="ignore"):
            text = mutated(seed)
            try:
                func = cell(text)["main"].func
            except TileError as error:
                refused += 1
                assert error.lineno and not any(word in str(error) for word in ("Check failed", "tvm::", "ffi.")), text
            else:
                verify(func, [], f"tracing\n{text}")
                assert not ir.symbols(func), text
    assert 50 < refused < 190
