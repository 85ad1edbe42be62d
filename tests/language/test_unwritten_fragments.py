"""A fragment that nothing writes has no values to read."""

import pytest

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.language.kernel_text import traced
from tests.places import assert_same, integers


@pytest.mark.parametrize(
    "read",
    [
        "T.copy(f, Out)",
        "T.copy(T.reshape(f, (2, 4))[0, :], Out[:4])",
        "T.reduce_sum(f, g); Out[0] = g[0]",
        "first = f[0]; Out[0] = first",
        "if f[0] > 0: Out[0] = 1",
        "T.atomic_add(Out, f)",
    ],
)
def test_the_read_is_refused_at_its_line(read):
    with pytest.raises(tilelang.TileError, match="fragment `f`, which nothing in the kernel writes") as caught:
        traced(f"f = T.alloc_fragment((8,), 'float32')\ng = T.alloc_fragment((1,), 'float32')\n{read}")
    assert caught.value.lineno == 6


def two_products(stores_second):
    @T.prim_func
    def kernel(Q: T.Tensor((64, 32), "float16"), K: T.Tensor((64, 32), "float16"), S: T.Tensor((64, 32), "float32")):
        with T.Kernel(1, threads=128):
            q, k = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            scores, second = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((64, 32), "float32")
            p = T.alloc_fragment((64, 32), "float16")
            T.copy(Q, q)
            T.clear(scores)
            for i in T.Pipelined(2, num_stages=2):
                T.copy(K[i * 32, 0], k)
                T.gemm(q, k, scores)
                T.gemm(p, k, second, clear_accum=True)
            T.copy(second if stores_second else scores, S)

    return kernel


def test_the_operand_of_a_product_is_refused():
    with pytest.raises(tilelang.TileError, match=r"(?s)fragment `p`.*T.gemm\(p, k"):
        two_products(True)


def test_a_read_that_goes_nowhere_is_harmless(where):
    q, k = integers(64, 32, dtype="float16"), integers(64, 32, dtype="float16")
    assert_same(where.run(two_products(False), q, k), q.float() @ (k[:32] + k[32:]).float())
