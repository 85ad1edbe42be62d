"""Accesses that move out of a loop to become wide never pass what they depend on."""

import pytest
import torch

import tilelang_core.language as T
from tests.places import PLACES, assert_same, integers, on_gpus, on_nvidia

Rows = T.Tensor((4, 32), "int32")
#: The element that step `e` writes, and the one that it reads.
STEPS = {
    "in_place": lambda e: (e, e),
    "forward": lambda e: (e + 4, e),
    "backward": lambda e: (e, e + 4),
    "first": lambda e: (e, 0),
    "halves": lambda e: (e + 8, e),
    "spread": lambda e: (2 * e, e),
    "reversed": lambda e: (e, 7 - e),
}


@on_gpus
@pytest.mark.parametrize("loop", ["vectorized", "serial"])
@pytest.mark.parametrize("step", STEPS)
def test_a_step_reads_what_earlier_steps_wrote(where, loop, step):
    @T.prim_func
    def kernel(A: Rows):
        with T.Kernel(1, threads=4):
            row = T.get_thread_binding()
            for e in getattr(T, loop)(8):
                written, read = STEPS[step](e)
                A[row, written] = A[row, read] + 1

    a = integers(4, 32, dtype="int32", limit=1000)
    expected = a.clone()
    for written, read in map(STEPS[step], range(8)):
        expected[:, written] = expected[:, read] + 1
    compiled = where.compile(kernel, outputs=0)
    where.call(compiled, a)
    assert_same(a, expected)
    assert step not in ("in_place", "halves") or compiled.trace[-1].ir.count("move(") == 2


@on_gpus
def test_a_loop_inside_a_vector_loop_keeps_the_order_of_its_writes(where):
    @T.prim_func
    def kernel(A: Rows):
        with T.Kernel(1, threads=4):
            row = T.get_thread_binding()
            for e in T.vectorized(8):
                for k in T.serial(3):
                    A[row, 4 * k + e] = k + 1

    a = torch.zeros(4, 32, dtype=torch.int32)
    where.run(kernel, a, outputs=0)
    assert_same(a, torch.tensor([1] * 8 + [2] * 4 + [3] * 4 + [0] * 16).expand(4, 32))


@on_gpus
@pytest.mark.parametrize("loop", ["Parallel", "vectorized"])
def test_a_scalar_is_carried_from_lane_to_lane_around_an_inner_loop(where, loop):
    @T.prim_func
    def kernel(A: Rows, B: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            total = T.alloc_var("int32", init=0)
            for e in getattr(T, loop)(32):
                last = T.alloc_var("int32", init=0)
                for k in T.serial(4):
                    last = last * 2 + A[k, e]
                    total += A[k, e]
                total ^= last
            B[0] = total

    a, total = integers(4, 32, dtype="int32", limit=1000), 0
    for column in a.T:
        total = (total + int(column.sum())) ^ int(column @ torch.tensor([8, 4, 2, 1], dtype=torch.int32))
    assert_same(where.run(kernel, a), [total])


@on_gpus
@pytest.mark.parametrize("length", [1024, 1000, 1001])
def test_an_element_that_is_stored_twice_is_read_back_only_inside_its_tensor(where, length):
    @T.prim_func
    def kernel(A: T.Tensor((length,), "int32"), B: T.Tensor((length,), "int32"), C: T.Tensor((1024,), "int32")):
        with T.Kernel(1):
            for j in T.Parallel(1024):
                A[j] += 1
                if j % 3 == 0:
                    A[j] *= 2
                B[j] = 1
                B[j] += j
                C[j] = B[j]

    a, j = integers(length, dtype="int32"), torch.arange(1024)
    expected = (a + 1) * (1 + (j[:length] % 3 == 0))
    b, c = where.run(kernel, a, outputs=2)
    assert_same(a, expected)
    assert_same(b, j[:length] + 1)
    assert_same(c, (j + 1) * (j < length))


@on_gpus
@pytest.mark.parametrize("count", [40, 100, 256, 255])
def test_a_long_serial_loop_goes_a_strip_at_a_time(where, count):
    @T.prim_func
    def kernel(A: T.Tensor((4, 256), "int32")):
        with T.Kernel(1, threads=4):
            row, total = T.get_thread_binding(), T.alloc_var("int32", init=0)
            for k in T.serial(count):
                total += A[row, k]
                A[row, k] = total

    a, compiled = integers(4, 256, dtype="int32"), where.compile(kernel, outputs=0)
    expected = torch.cat([a[:, :count].cumsum(1), a[:, count:]], 1)
    where.call(compiled, a)
    assert_same(a, expected)
    assert compiled.trace[-1].ir.count("move(") == 2 * (count % 4 == 0)


@on_nvidia
@pytest.mark.parametrize("loop", ["Parallel", "serial"])
def test_an_iteration_reads_what_it_wrote_through_another_address(where, loop):
    @T.prim_func
    def kernel(first: T.ptr, second: T.ptr, C: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=4 if loop == "Parallel" else 1):
            A, B = T.make_tensor(first, (32,), "int32"), T.make_tensor(second, (32,), "int32")
            for j in getattr(T, loop)(32):
                A[j] = j
                C[j] = B[j] + 1

    a = torch.zeros(32, dtype=torch.int32, device=where.device)
    assert_same(where.run(kernel, a.data_ptr(), a.data_ptr()), torch.arange(32) + 1)


@on_nvidia
@pytest.mark.parametrize("loop", ["Parallel", "serial", "vectorized"])
def test_a_tensor_is_made_inside_the_loop(where, loop):
    @T.prim_func
    def kernel(Table: T.Tensor((2,), "int64"), B: T.Tensor((2, 32), "int32")):
        with T.Kernel(2, threads=4 if loop == "Parallel" else 1) as row:
            for j in getattr(T, loop)(32):
                A = T.make_tensor(Table[row], (32,), "int32")
                B[row, j] = A[j] * 2

    a = integers(2, 33, dtype="int32").to(where.device)
    assert_same(where.run(kernel, torch.tensor([row.data_ptr() for row in a])), a[:, :32].cpu() * 2)


@on_gpus
def test_a_view_of_a_misaligned_tensor_is_made_in_a_pipeline(where):
    @T.prim_func
    def kernel(A: T.Tensor((2048,), "float32"), B: T.Tensor((4, 512), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((512,), "float32")
            for k in T.Pipelined(4, num_stages=2):
                rows = T.reshape(A, (4, 512))
                T.copy(rows[k, :], tile)
                T.copy(tile, B[k, :])

    a = integers(2049, limit=1000)[1:]
    assert_same(where.run(kernel, a), a.view(4, 512))


@on_gpus
def test_data_stays_on_its_side_of_the_flag_that_publishes_it(where):
    @T.prim_func
    def kernel(Flags: T.Tensor((8,), "int32"), Data: T.Tensor((8,), "int32"), B: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=128):
            tx = T.get_thread_binding()
            if tx == 0:
                for e in T.vectorized(8):
                    while T.atomic_load(Flags[e], "acquire") == 0:
                        pass
                    B[e] = Data[e]
            if tx == 64:
                for e in T.vectorized(8):
                    Data[e] = e + 1
                    T.atomic_store(Flags[e], 1, "release")

    flags, data = torch.zeros(2, 8, dtype=torch.int32).unbind()
    options = {"tl.disable_thread_storage_sync": True}
    assert_same(where.run(kernel, flags.clone(), data.clone(), pass_configs=options), torch.arange(8) + 1)


@on_gpus
def test_a_tensor_of_no_axes_is_read_in_a_vector_loop(where):
    @T.prim_func
    def kernel(Scale: T.Tensor((), "float32"), A: T.Tensor((1024,), "float32"), B: T.Tensor((1024,), "float32")):
        with T.Kernel(1):
            for j in T.Parallel(1024):
                B[j] = A[j] * Scale[()]

    a = integers(1024)
    assert_same(where.run(kernel, torch.tensor(3.0), a), a * 3)


@pytest.mark.parametrize("loop", ["vectorized", "serial"])
def test_the_code_of_a_loop_grows_in_step_with_its_branches(loop):
    def lines(branches):
        @T.prim_func
        def kernel(A: T.Tensor((64, 4), "int32"), Limits: T.Tensor((64,), "int32"), B: T.Tensor((64, 4), "int32")):
            with T.Kernel(1, threads=1):
                for e in getattr(T, loop)(4):
                    for row in list(range(branches)):
                        if e < Limits[row] % 8:
                            B[row, e] = A[row, e]

        compiled, a, limits = (
            PLACES["sm_80"].compile(kernel, outputs=0),
            integers(64, 4, dtype="int32"),
            torch.arange(64),
        )
        PLACES["sm_80"].call(compiled, a, limits.int(), b := torch.zeros_like(a))
        assert_same(b, a * ((torch.arange(4) < limits[:, None] % 8) & (limits[:, None] < branches)))
        return len(compiled.get_kernel_source().splitlines())

    assert lines(16) < 2.2 * lines(8)


@on_gpus
def test_a_serial_loop_that_gains_no_wide_access_stays_as_it_is(where):
    @T.prim_func
    def kernel(A: T.Tensor((4, 33), "int32"), B: T.Tensor((4, 33), "int32")):
        with T.Kernel(1, threads=4):
            row = T.get_thread_binding()
            for e in T.serial(32):
                B[row, e] = A[row, e] + 1
                if row == 0:
                    B[row, 32] = 7

    a, b = integers(4, 33, dtype="int32"), torch.zeros(4, 33, dtype=torch.int32)
    compiled = where.compile(kernel, outputs=0)
    where.call(compiled, a, b)
    assert_same(b, torch.cat([a[:, :32] + 1, torch.tensor([[7], [0], [0], [0]])], 1))
    assert "in range(32)" in compiled.trace[-1].ir
