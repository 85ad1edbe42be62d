"""C code that gets a fragment sees its thread's registers. The simulator cannot call C, so these run on the host."""

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.language.kernel_text import traced
from tests.places import PLACES, assert_same, integers
from tests.targets import hip_on_host
from tests.targets.final_ir import needs_clang

MARK = """
__attribute__((device)) inline float mark(float* held, int count, int thread) {
  float first = held[0];
  for (int r = 0; r < count; ++r) held[r] += 1000 * thread + 10 * r;
  return first;
}"""


@pytest.fixture(params=[pytest.param("host", marks=needs_clang), pytest.param("gpu", marks=pytest.mark.gpu("sm_80"))])
def run(request):
    def on_the_host(func, *arguments, outputs=1):
        kernel = PLACES["gfx942"].compile(func, outputs)
        hip_on_host.run(kernel, bound := kernel.bind(*arguments))
        return kernel.result(bound)

    return on_the_host if request.param == "host" else PLACES["gpu_sm_80"].run


def test_registers_come_in_the_annotated_order(run):
    def place(i, j):
        return i % 8 * 8 + j % 8, j // 8 * 2 + i // 8

    @T.prim_func
    def kernel(A: T.Tensor((16, 24), "float32"), B: T.Tensor((16, 24), "float32"), C: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64, prelude=MARK):
            tx, tile = T.get_thread_binding(), T.alloc_fragment((16, 24), "float32")
            T.annotate_layout({tile: T.Fragment((16, 24), place)})
            T.copy(A, tile)
            C[tx] = T.call_extern("float32", "mark", T.address_of(tile[0, 0]), 6, tx)
            T.copy(tile, B)

    a, (thread, register) = integers(16, 24), place(torch.arange(16)[:, None], torch.arange(24))
    b, c = run(kernel, a, outputs=2)
    assert_same(b, a + 1000 * thread + 10 * register)
    assert_same(c, a[:8, :8].flatten())


def test_each_thread_sees_its_copy_of_a_replicated_fragment(run):
    @T.prim_func
    def kernel(A: T.Tensor((32,), "float32"), C: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64, prelude=MARK):
            tx, row = T.get_thread_binding(), T.alloc_fragment((32,), "float32")
            T.annotate_layout({row: T.Fragment((32,), lambda i, copy: (i % 16 * 4 + copy, i // 16), replicate=4)})
            T.copy(A, row)
            C[tx] = T.call_extern("float32", "mark", T.address_of(row[16]), 0, tx)

    a = torch.randn(32)
    assert_same(run(kernel, a), a[16:].repeat_interleave(4))


def test_an_accumulator_lies_as_the_tensor_cores_keep_it(run):
    @T.prim_func
    def kernel(A: T.Tensor((64, 16), "float16"), B: T.Tensor((16, 16), "float16"), C: T.Tensor((64, 16), "float32")):
        with T.Kernel(1, threads=128, prelude=MARK):
            a, b = T.alloc_shared((64, 16), "float16"), T.alloc_shared((16, 16), "float16")
            c = T.alloc_fragment((64, 16), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
            T.call_extern("handle", "mark", c.data, 8, T.get_thread_binding())
            T.copy(c, C)

    a, b = integers(64, 16, dtype="float16"), integers(16, 16, dtype="float16")
    expected = a.float() @ b.float()
    for thread in range(128):  # The figure of the accumulator in the PTX manual.
        for register in range(8):
            row = thread // 32 * 16 + thread % 32 // 4 + register // 2 % 2 * 8
            expected[row, register // 4 * 8 + thread % 4 * 2 + register % 2] += 1000 * thread + 10 * register
    assert_same(run(kernel, a, b), expected)
    assert not any("converted" in each.message for each in tilelang.compile(kernel, target="sm_90a").remarks)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        ("T.call_extern('handle', 'f', f.data); T.copy(f, Out)", "nothing says which thread holds what"),
        ("for i in T.Parallel(8): T.call_extern('handle', 'f', f.data)", "outside T.Parallel"),
        ("T.call_extern('handle', 'f', T.address_of(f[I[0]]))", "needs constant indices"),
        ("Out[0] = T.address_of(f[0])", "only C code can take its address"),
    ],
)
def test_what_c_code_could_not_count_on_is_refused(use, message):
    with pytest.raises(tilelang.TileError, match=message) as caught:
        traced(f"f = T.alloc_fragment((8,), 'float32')\n{use}", threads=8)
    assert caught.value.lineno == 5


def test_one_of_two_addresses_is_chosen(run):
    @T.prim_func
    def kernel(A: T.Tensor((2, 64), "float32"), C: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64, prelude=MARK):
            tx = T.get_thread_binding()
            address = T.if_then_else(tx < 10, T.address_of(A[0, tx]), T.address_of(A[1, tx]))
            C[tx] = T.call_extern("float32", "mark", address, 0, 0)

    a = torch.randn(2, 64)
    assert_same(run(kernel, a), torch.cat([a[0, :10], a[1, 10:]]))


def test_the_bulk_sum_needs_no_definition():
    @T.prim_func
    def kernel(A: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=1):
            tile = T.alloc_shared((64,), "float32")
            T.fill(tile, 1)
            T.call_extern("handle", "tl::tma_store_add", T.access_ptr(tile, "r"), T.access_ptr(A, "w"), 256)
            T.tma_store_arrive()
            T.tma_store_wait(0)

    ptx = tilelang.compile(kernel, target="sm_90a").ptx
    steps = [ptx.index(f"cp.{name}") for name in ("reduce.async.bulk", "async.bulk.commit", "async.bulk.wait")]
    assert steps == sorted(steps)
