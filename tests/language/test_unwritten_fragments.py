"""A fragment that nothing writes has no values to read."""

import pytest

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.language.kernel_text import traced
from tests.places import assert_same, integers
from tilelang_core.errors import UninitializedRead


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


def sums_of_squares(by_gemm):
    @T.prim_func
    def kernel(A: T.Tensor((4, 64, 64), "float16"), S: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[k, :, :], a)
                if by_gemm:
                    T.gemm(a, a, total)
                else:
                    for i, j in T.Parallel(64, 64):
                        total[i, j] += a[i, j] * a[i, j]
            T.copy(total, S)

    return kernel


@pytest.mark.parametrize("by_gemm", [False, True])
def test_an_update_with_no_clear_is_reported_and_starts_from_zeros(by_gemm):
    compiled = tilelang.compile(sums_of_squares(by_gemm), target="sm_90a", out_idx=-1)
    assert "float total[32] = {};" in compiled.get_kernel_source()
    assert any("`total`, which has no values yet" in remark.message for remark in compiled.remarks)
    with pytest.raises(UninitializedRead):
        compiled.simulate(integers(4, 64, 64, dtype="float16"))


@pytest.mark.gpu("cuda")
@pytest.mark.parametrize("by_gemm", [False, True])
def test_on_a_gpu_that_update_gives_the_sum(by_gemm):
    a = integers(4, 64, 64, dtype="float16")
    squares = a.float() @ a.float() if by_gemm else a.float() ** 2
    assert_same(tilelang.compile(sums_of_squares(by_gemm), out_idx=-1)(a.cuda()).cpu(), squares.sum(0))
