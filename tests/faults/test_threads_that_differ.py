"""Tile work that only some threads reach, or whose operands differ between them, is done whole or is an error."""

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers, line_of, on
from tilelang_core import TileError

Rows, Row, Numbers = T.Tensor((64, 8), "float32"), T.Tensor((64,), "float32"), T.Tensor((64,), "int32")
on_each = on("cpu", "sm_90a", "gfx942")


def simulate(func, *arguments):
    return tilelang.compile(func, out_idx=-1, target="sm_90a").simulate(*arguments)


@on_each
@pytest.mark.parametrize("through", ["variable", "local array", "shuffle", "ticket", "loop count", "branch", "role"])
def test_a_copy_whose_row_is_each_threads_own(where, through):
    @T.prim_func
    def kernel(Next: T.Tensor((1,), "int32"), A: Rows, B: Rows):
        with T.Kernel(1, threads=64):
            tx, row, rows = T.get_thread_binding(), T.alloc_var("int32"), T.alloc_local((2,), "int32")
            if through == "variable":
                row = tx
            elif through == "local array":
                rows[1] = tx
                row = rows[1]
            elif through == "shuffle":
                row = T.shfl_xor(tx + Next[0], 5)
            elif through == "ticket":
                row = T.atomic_add(Next[0], 1, return_prev=True)
            elif through == "loop count":
                for _ in T.serial(tx):
                    row += 1
            elif through == "branch":
                for bit in T.serial(6):
                    if tx >> bit & 1 == 1:
                        row += 1 << bit
            elif tx < 32:
                T.copy(A[0, :], B[0, :])
                row = tx
            else:
                row = tx
            T.copy(A[row, :], B[row, :])

    assert_same(where.run(kernel, torch.zeros(1, dtype=torch.int32), a := integers(64, 8)), a)


@on_each
@pytest.mark.parametrize("count", [0, 1, 40, 64])
def test_all_the_work_is_done_if_any_thread_takes_the_branch(where, count):
    @T.prim_func
    def kernel(n: T.int32, A: T.Tensor((32, 32), "float16"), B: T.Tensor((32, 32), "float32"), Took: Row):
        with T.Kernel(1, threads=64):
            tx, tile = T.get_thread_binding(), T.alloc_shared((32, 32), "float16")
            product, sums = T.alloc_fragment((32, 32), "float32"), T.alloc_fragment((32,), "float32")
            T.fill(B, 1)
            T.clear(Took)
            if 63 - tx < n:
                T.copy(A, tile)
                T.clear(product)
                for _ in T.serial(2):
                    T.gemm(tile, tile, product)
                    Took[tx] += 1
                T.reduce_sum(product, sums)
                for i, j in T.Parallel(32, 32):
                    B[i, j] += product[i, j] + sums[i]
            else:
                for i, j in T.Parallel(32, 32):
                    B[i, j] *= 2

    a = integers(32, 32, dtype="float16")
    b, took = where.run(kernel, count, a, outputs=2)
    product = 2 * a.float() @ a.float()
    assert_same(b, (1 + (product + product.sum(1, keepdim=True)) * (count > 0)) * (2 if count < 64 else 1))
    assert_same(took, 2 * (63 - torch.arange(64) < count))


@on_each
@pytest.mark.parametrize("leaves", ["at once", "in a loop", "by continue"])
def test_work_after_threads_leave_by_their_data(where, leaves):
    @T.prim_func
    def kernel(Leave: Numbers, A: Rows, B: Rows):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            T.clear(B)
            if leaves == "at once" and Leave[tx] > 0:
                T.thread_return()
            for k in T.serial(2):
                if leaves == "in a loop" and Leave[tx] > k:
                    T.thread_return()
            for _ in T.serial(2):
                if leaves == "by continue" and Leave[tx] > 0:
                    continue
                for i, j in T.Parallel(64, 8):
                    B[i, j] += A[i, j]

    assert_same(where.run(kernel, torch.arange(64, dtype=torch.int32) % 3, a := integers(64, 8)), 2 * a)


@on("cpu", "sm_90a")
def test_a_role_picked_through_a_shuffle_and_a_ticket_shared_by_one(where):
    @T.prim_func
    def kernel(Next: T.Tensor((1,), "int32"), A: Rows, B: Row):
        with T.Kernel(1, threads=64):
            tx, ticket = T.get_thread_binding(), T.alloc_var("int32")
            row, total = T.alloc_fragment((8,), "float32"), T.alloc_fragment((1,), "float32")
            if T.shfl_sync(tx // 32, 0) == 1:
                while True:
                    if tx == 32:
                        ticket = T.atomic_add(Next[0], 1, return_prev=True)
                    ticket = T.shfl_sync(ticket, 0)
                    if ticket >= 64:
                        break
                    T.copy(A[ticket, :], row)
                    T.reduce_sum(row, total)
                    T.copy(total, B[ticket : ticket + 1])

    compiled = where.compile(kernel)
    assert_same(where.call(compiled, torch.zeros(1, dtype=torch.int32), a := integers(64, 8)), a.sum(1))
    assert not [remark for remark in compiled.remarks if "agree" in remark.message]


@T.prim_func
def by_each_warps_total(Picks: Numbers, A: Rows, B: T.Tensor((2, 64), "float32")):
    with T.Kernel(1, threads=64):
        column, picked = T.alloc_fragment((64,), "float32"), T.warp_reduce_max(Picks[T.get_thread_binding()])
        T.copy(A[:, picked], B[0, :])
        T.clear(B[1, :])
        for _ in T.serial(picked):
            T.copy(A[:, picked], column)
            T.atomic_add(B[1, :], column)


@on_each
def test_values_that_cannot_be_proved_equal_but_are(where):
    a = integers(64, 8)
    b = where.run(by_each_warps_total, torch.arange(64, dtype=torch.int32) % 4, a)
    assert_same(b, torch.stack([a[:, 3], 3 * a[:, 3]]))


def test_and_an_error_at_the_line_where_they_are_not():
    a = integers(64, 1).expand(64, 8).contiguous()
    with pytest.raises(TileError, match="take different paths") as caught:
        simulate(by_each_warps_total, torch.arange(64, dtype=torch.int32) // 32, a)
    assert "T.serial(picked)" in str(caught.value)


@pytest.mark.parametrize("differs", ["operand", "extent", "trips"])
def test_work_on_a_fragment_that_surely_differs_is_refused(differs):
    @T.prim_func
    def kernel(A: T.Tensor((64, 64), "float32"), B: Row):
        with T.Kernel(1, threads=64) as bx:
            tx, row = T.get_thread_binding(), T.alloc_fragment((64,), "float32")
            for _ in T.serial(tx + bx if differs == "trips" else 1):
                T.copy(A[tx if differs == "operand" else 0, :], row)
            for i in T.Parallel(tx if differs == "extent" else 64):
                B[i] = row[i]

    with pytest.raises(TileError, match="share") as caught:
        tilelang.compile(kernel, target="sm_90a")
    lines = {"trips": line_of("T.serial"), "operand": line_of("T.copy"), "extent": line_of("T.Parallel")}
    assert caught.value.lineno == lines[differs]


@on_each
@pytest.mark.parametrize(
    "how", ["data", "even ones", "named", "maximum", "run-time divisor", "diagonal", "two stores", "threads"]
)
def test_every_update_of_a_fragment_counts(where, how):
    @T.prim_func
    def kernel(n: T.int32, Bins: Numbers, B: T.Tensor((16,), "int32")):
        with T.Kernel(1, threads=64):
            counts = T.alloc_fragment((16,), "int32")
            T.clear(counts)
            if how == "threads":
                counts[Bins[T.get_thread_binding()]] += 1
            elif how == "diagonal":
                for i, j in T.Parallel(8, 8):
                    counts[i + j] += 1
            elif how == "two stores":
                for i in T.Parallel(15):
                    counts[i] += 1
                    counts[i + 1] += 2
            else:
                for i in T.Parallel(64):
                    if how == "data":
                        counts[Bins[i]] += 1
                    elif how == "even ones":
                        if i % 2 == 0:
                            counts[3] += 1
                    elif how == "named":
                        place = Bins[i]
                        old = counts[place]
                        counts[place] = old + 1
                    elif how == "maximum":
                        counts[Bins[i]] = T.max(counts[Bins[i]], 64 - i)
                    else:
                        counts[i // n] += 1
            T.copy(counts, B)

    bins, i = torch.randint(16, (64,)), torch.arange(64)
    places = {"run-time divisor": i // 5, "diagonal": i // 8 + i % 8}.get(how, bins)
    expected = {
        "maximum": torch.zeros(16, dtype=torch.long).scatter_reduce(0, bins, 64 - i, "amax"),
        "even ones": 32 * torch.eye(16)[3],
        "two stores": [1, *[3] * 14, 2],
    }.get(how, torch.bincount(places, minlength=16))
    assert_same(where.run(kernel, 5, bins.int()), expected)


@on("sm_90a", "sm_80")
def test_updates_that_follow_a_products_layout_need_no_conversion(where):
    @T.prim_func
    def kernel(A: T.Tensor((64, 64), "float16"), B: T.Tensor((128, 2), "float32")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            sums = T.alloc_fragment((128, 2), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
            T.fill(sums, 1)
            for i, j in T.Parallel(64, 64):
                sums[i // 16 * 32 + i % 8 * 4 + j % 8 // 2, j % 2] += c[i, j]
            T.copy(sums, B)

    a, compiled = integers(64, 64, dtype="float16"), where.compile(kernel)
    sums = (a.float() @ a.float()).view(4, 2, 8, 8, 4, 2).sum((1, 3))
    assert_same(where.call(compiled, a), 1 + sums.reshape(128, 2))
    assert not [remark for remark in compiled.remarks if "converted" in remark.message]


@pytest.mark.parametrize("row", ["warp", "data"])
def test_a_shared_loop_cannot_store_to_each_threads_own_row(row):
    @T.prim_func
    def kernel(Picks: Numbers, A: Rows, B: Rows):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            own = tx // 32 if row == "warp" else Picks[tx]
            for j in T.Parallel(8):
                B[own, j] = A[own, j]

    with pytest.raises(TileError, match="only partly written") as caught:
        tilelang.compile(kernel, target="sm_90a")
    assert caught.value.lineno == line_of("T.Parallel")


@on_each
def test_iterations_that_a_test_picks_all_count_in_memory(where):
    @T.prim_func
    def kernel(A: Row, B: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=32):
            B[0] = 0
            for i in T.Parallel(64):
                if i < 60 and A[i] > 0:
                    B[0] += A[i]

    assert_same(where.run(kernel, a := integers(64)), a[:60].clamp(min=0).sum()[None])


def test_threads_cannot_multiply_into_elements_that_they_may_share():
    @T.prim_func
    def kernel(Bins: Numbers, B: Row):
        with T.Kernel(1, threads=64):
            products = T.alloc_fragment((64,), "float32")
            T.fill(products, 1)
            products[Bins[T.get_thread_binding()]] *= 2
            T.copy(products, B)

    with pytest.raises(TileError, match="lose each other's updates") as caught:
        tilelang.compile(kernel, target="sm_90a")
    assert caught.value.lineno == line_of("*= 2")


@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
@pytest.mark.parametrize("use", ["store", "first thread", "later loop", "fill", "maximum"])
def test_a_variable_summed_in_a_parallel_loop_is_not_taken_for_the_sum(target, use):
    @T.prim_func
    def kernel(A: Row, B: Row):
        with T.Kernel(1, threads=64):
            total = T.alloc_var("float32")
            for i in T.Parallel(64):
                if use != "maximum":
                    total += A[i]
                elif A[i] > total:
                    total = A[i]
            mean = total / 64
            if use == "later loop":
                for i in T.Parallel(64):
                    B[i] = A[i] - mean
            elif use == "fill":
                T.fill(B, mean)
            elif use != "first thread" or T.get_thread_binding() == 0:
                B[0] = mean

    with pytest.raises(TileError, match=rf"(?s)own `total`.*line {line_of('T.Parallel')}.*mean.*T.alloc_reducer"):
        tilelang.compile(kernel, target=target)(torch.ones(64), torch.ones(64))


@on_each
def test_but_its_shares_can_be_combined(where):
    @T.prim_func
    def kernel(A: Rows, B: T.Tensor((2,), "float32")):
        with T.Kernel(1, threads=32):
            total = T.alloc_var("float32")
            T.clear(B)
            for i, j in T.Parallel(64, 8):
                total += A[i, j]
            T.atomic_add(B[:1], total)
            T.atomic_add(B[1:], T.warp_reduce_sum(total))

    assert_same(where.run(kernel, a := integers(64, 8)), a.sum().expand(2))


@on_each
def test_an_atomic_on_a_whole_buffer_counts_a_shared_value_once(where):
    @T.prim_func
    def kernel(A: Numbers, Totals: T.Tensor((8,), "int32")):
        with T.Kernel(2, threads=64) as bx:
            tx, shared = T.get_thread_binding(), T.alloc_var("int32", A[bx])
            T.atomic_add(Totals[0:1], 1)
            T.atomic_add(Totals[1:2], shared)
            T.atomic_add(Totals[2:3], A[tx])
            T.atomic_add(Totals[3], 1)
            if tx >= 32:
                T.atomic_add(Totals[4:5], 1)
            for _ in T.Parallel(5):
                T.atomic_add(Totals[5:6], 1)
            T.atomic_add(Totals[6:8], tx)

    totals = torch.zeros(8, dtype=torch.int32)
    where.run(kernel, torch.full((64,), 3, dtype=torch.int32), totals, outputs=0)
    assert_same(totals, [2, 6, 384, 128, 2, 10, 4032, 4032])


@on_each
def test_so_does_an_update_of_memory_that_all_threads_make_alike(where):
    @T.prim_func
    def kernel(A: Row, B: T.Tensor((2,), "float32")):
        with T.Kernel(1, threads=128):
            row, total = T.alloc_fragment((64,), "float32"), T.alloc_fragment((1,), "float32")
            running = T.alloc_shared((2,), "float32")
            T.clear(running)
            T.copy(A, row)
            T.reduce_sum(row, total)
            for k in T.serial(3):
                running[1] -= total[0] + row[k]
            T.copy(running, B)
            B[0] += 5

    a = integers(64)
    assert_same(where.run(kernel, a), [5, -3 * a.sum() - a[:3].sum()])


def test_a_whole_buffer_cannot_count_the_threads_that_pass_a_test():
    @T.prim_func
    def kernel(A: Row, Count: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=64):
            if A[T.get_thread_binding()] > 0:
                T.atomic_add(Count, 1)

    with pytest.raises(TileError, match=r"Count\[0\]") as caught:
        tilelang.compile(kernel, target="sm_90a")
    assert caught.value.lineno == line_of("T.atomic_add")


@on("sm_90a")
def test_each_warp_starts_its_own_bulk_copy(where):
    @T.prim_func
    def kernel(A: T.Tensor((4, 64), "float32"), B: T.Tensor((4, 64), "float32")):
        with T.Kernel(1, threads=128):
            tx, tile, landed = T.get_thread_binding(), T.alloc_shared((4, 64), "float32"), T.alloc_barrier(4)
            if tx % 32 == 1:
                T.tma_copy(A[tx // 32, :], tile[tx // 32, :], barrier=landed)
                T.barrier_arrive(landed)
            T.barrier_wait(landed, 0)
            T.copy(tile, B)

    assert_same(where.run(kernel, a := integers(4, 64)), a)
