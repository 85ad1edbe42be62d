"""What a thread keeps in registers, and the remarks where it cannot."""

import linecache

import pytest
import torch

import tilelang_core.language as T
from tests.places import PLACES, assert_same, integers, line_of, on_gpus
from tilelang_core import ir
from tilelang_core.errors import OutOfBounds
from tilelang_core.passes.analysis.vector_widths import constant_tensors

HOPPER = PLACES["sm_90a"]


def warnings(kernel):
    return [(remark.lineno, remark.message) for remark in kernel.remarks if remark.is_warning]


def rotated_rows(dtype):
    """Each thread loads and stores the rows of an array in an order of its own."""
    Rows = T.Tensor((128, 4, 4), dtype)

    @T.prim_func
    def kernel(A: Rows, B: Rows):
        with T.Kernel(1):
            tx, held = T.get_thread_binding(), T.alloc_local((4, 4), dtype)
            for j in T.unroll(4):
                for k in T.vectorized(4):
                    held[(j + tx) % 4, k] = A[tx, j, k]
            held[tx // 4 % 4, 0] += 1
            for j in T.unroll(4):
                for k in T.vectorized(4):
                    B[tx, j, k] = held[(j + tx // 2) % 4, k]

    return kernel


@on_gpus
@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32"])
def test_an_array_may_be_indexed_by_the_thread(where, dtype):
    a = integers(128, 4, 4, dtype=dtype, limit=50)
    held = torch.stack([rows.roll(tx, 0) for tx, rows in enumerate(a)])
    held[range(128), torch.arange(128) // 4 % 4, 0] += 1
    expected = torch.stack([rows.roll(-(tx // 2), 0) for tx, rows in enumerate(held)])
    assert_same(where.run(rotated_rows(dtype), a), expected)


def test_such_an_array_stays_out_of_local_memory():
    kernel = HOPPER.compile(rotated_rows("bfloat16"))
    assert [used.stack_bytes for used in kernel.resources.values()] == [0]
    assert not warnings(kernel)


def lookup(size):
    @T.prim_func
    def kernel(A: T.Tensor((size,), "float32"), Picks: T.Tensor((4096,), "int32"), B: T.Tensor((4096,), "float32")):
        with T.Kernel(1):
            table = T.alloc_local((size,), "float32")
            T.copy(A, table)
            for i in T.Parallel(4096):
                B[i] = table[Picks[i]]

    return kernel


def test_a_long_table_gets_a_remark_at_its_index():
    ((line, message),) = warnings(HOPPER.compile(lookup(64)))
    assert linecache.getline(__file__, line).strip() == "B[i] = table[Picks[i]]"
    assert message.startswith("`table` lives in local memory (256 bytes a thread")


def test_the_simulator_still_sees_an_index_outside_a_short_table():
    with pytest.raises(OutOfBounds, match="table"):
        HOPPER.run(lookup(4), integers(4), torch.full((4096,), 4, dtype=torch.int32))


def test_a_store_of_half_a_byte_gets_a_remark():
    def packed(step):
        @T.prim_func
        def kernel(X: T.Tensor((1024,), "float32"), Y: T.Tensor((1024 * step,), "float4_e2m1fn")):
            with T.Kernel(1):
                for i in T.Parallel(1024):
                    Y[i * step] = X[i]

        return HOPPER.compile(kernel)

    assert not warnings(packed(1))
    ((line, message),) = warnings(packed(3))
    assert line == line_of("Y[i * step] = X[i]") and "two atomic operations" in message


def test_fragments_that_overflow_the_registers_get_a_remark():
    def doubled(threads):
        @T.prim_func
        def kernel(A: T.Tensor((16384,), "float32"), B: T.Tensor((16384,), "float32")):
            with T.Kernel(1, threads=threads):
                row = T.alloc_fragment((16384,), "float32")
                T.copy(A, row)
                T.copy(row, B)

        return HOPPER.compile(kernel)

    assert not warnings(doubled(128))
    ((line, message),) = warnings(doubled(32))
    assert line == line_of('row = T.alloc_fragment((16384,), "float32")')
    assert "512 registers" in message


def test_a_padded_loop_does_not_spill():
    """Only its last round needs a test. With a branch in each, all the values would have to be held."""

    @T.prim_func
    def kernel(X: T.Tensor((1, 3600), "float16"), Y: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=32):
            x, total = T.alloc_fragment((1, 3600), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(X, x)
            T.reduce_sum(x, total, dim=1)
            T.copy(total, Y)

    assert HOPPER.compile(kernel).ptx.count(" bra ") < 8


def test_a_grid_of_whole_tiles_needs_no_bounds_checks():
    length = T.dynamic("length")

    @T.prim_func
    def kernel(A: T.Tensor((length,), "float32"), B: T.Tensor((length,), "float32")):
        with T.Kernel(length // 512) as bx:
            for i in T.Parallel(512):
                B[bx * 512 + i] = A[bx * 512 + i]
            for i in T.serial(T.get_thread_binding(), length, 128):
                B[i] += 1

    assert "if (" not in HOPPER.compile(kernel).get_kernel_source()


def paired(dtype, partner):
    """The loop runs `j` on the thread that holds `tile[j]` only if `partner` is the layout of the tile."""
    own = T.Fragment((512,), lambda j: (j % 128, j // 128))

    @T.prim_func
    def kernel(A: T.Tensor((512,), dtype), B: T.Tensor((512,), dtype)):
        with T.Kernel(1):
            tile = T.alloc_fragment((512,), dtype)
            T.annotate_layout({tile: own})
            T.copy(A, tile)
            for j in T.Parallel(512, loop_layout=T.Fragment((512,), forward_thread_fn=partner)):
                tile[j] += T.get_thread_binding() % 4
            T.copy(tile, B)

    return kernel


PARTNERS = {
    "lanes reordered": lambda j: j % 128 // 32 * 32 + j % 4 * 8 + j // 4 % 8,
    "lanes for registers": lambda j: j % 128 // 2 * 2 + j // 128 % 2,
    "other warps": lambda j: j // 4,
}


@on_gpus
@pytest.mark.parametrize(("name", "dtype"), [*zip(PARTNERS, ["int8", "float16", "float32"], strict=True)])
def test_a_conversion_within_warps_needs_no_shared_memory(where, name, dtype):
    kernel, a = where.compile(paired(dtype, PARTNERS[name])), integers(512, dtype=dtype, limit=50)
    assert_same(where.call(kernel, a), a + PARTNERS[name](torch.arange(512)) % 4)
    assert any("by shuffles" in remark.message for remark in kernel.remarks) == (name != "other warps")
    assert any(size for _, size in kernel.block_sizes.values()) == (name == "other warps")


def test_a_tensor_that_may_change_during_the_launch_is_not_taken_for_constant():
    Rows = T.Tensor((4096, 1024), "float16")

    def program(how):
        @T.prim_func
        def kernel(A: Rows, B: Rows, C: Rows):
            with T.Kernel(16, 64) as (bx, by):
                tile = T.alloc_shared((64, 64), "float16")
                T.clear(tile)
                if how == "by a bulk store":
                    T.tma_copy(tile, B[by * 64, bx * 64])
                    T.tma_store_wait()
                elif how == "by a store":
                    T.copy(tile, B[by * 64, bx * 64])
                for i, j in T.Parallel(64, 64):
                    C[by * 64 + i, bx * 64 + j] = B[by * 64 + i, bx * 64 + j] + A[by * 64 + i, bx * 64 + j]

        return HOPPER.compile(kernel)

    def constant(kernel):
        compilation = kernel._shown.compilation
        return {each.name for each in constant_tensors(ir.kernels(compilation.func)[0], compilation)}

    assert constant(program("never")) == {"A", "B"}
    assert constant(program("by a bulk store")) == constant(program("by a store")) == {"A"}


def test_spills_get_a_remark_at_the_largest_array():
    @T.prim_func
    def kernel(A: T.Tensor((65536,), "float32"), B: T.Tensor((65536,), "float32")):
        with T.Kernel(1, threads=1024):
            peak = T.alloc_fragment((1,), "float32")
            values = T.alloc_fragment((65536,), "float32")
            T.copy(B, values)
            T.reduce_max(values, peak, dim=0)
            for i in T.Parallel(65536):
                B[i] = values[i] - peak[0]

    compiled = HOPPER.compile(kernel)
    (used,) = compiled.resources.values()
    ((line, message),) = warnings(compiled)
    assert line == line_of('values = T.alloc_fragment((65536,), "float32")')
    assert f"spills {used.spill_bytes} bytes" in message and "`values` takes 64" in message


def numbered(length, width, is_tiled):
    """Each element plus its column's number."""
    Rows = T.Tensor((11, width), "float16")

    @T.prim_func
    def kernel(X: Rows, Y: Rows):
        with T.Kernel(6, threads=64) as bx:
            tile = T.alloc_fragment((2, length), "float16")
            if is_tiled:
                T.copy(X[bx * 2, 0], tile)
            for i, j in T.Parallel(2, length):
                Y[bx * 2 + i, j] = (tile[i, j] if is_tiled else X[bx * 2 + i, j]) + j

    return kernel


@on_gpus
@pytest.mark.parametrize(
    ("length", "width", "is_tiled"),
    [(515, 515, False), (520, 515, False), (520, T.dynamic("width"), False), (515, 515, True)],
    ids=["odd", "past the row", "run-time", "through a tile"],
)
def test_rows_of_an_odd_length_take_wide_accesses(where, length, width, is_tiled):
    x = integers(11, 515, dtype="float16", limit=500)
    kernel = where.compile(numbered(length, width, is_tiled))
    assert_same(where.call(kernel, x), x + torch.arange(515))
    assert any("accesses are narrow" in remark.message for remark in kernel.remarks) == is_tiled
    if where.target.startswith("sm") and isinstance(width, int):
        assert ("copy16(&Y[" in kernel.get_kernel_source()) != is_tiled
