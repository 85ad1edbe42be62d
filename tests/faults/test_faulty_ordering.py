"""Programs whose meaning depends on the order of their effects."""

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same, integers, line_of
from tilelang_core.errors import TileError


def test_a_name_keeps_the_value_from_before_a_store(where):
    @T.prim_func
    def kernel(A: T.Tensor((512,), "float32"), B: T.Tensor((512,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(512):
                t = T.max(A[i], 1)
                A[i] = 2 * t
                B[i] = t / 2

    a = torch.randn(512) * 3
    old = a.clamp(min=1)
    assert_same(where.run(kernel, a), old / 2)
    assert_same(a, old * 2)


def test_a_local_vector_is_read_again_after_it_is_overwritten(where):
    @T.prim_func
    def kernel(A: T.Tensor((3, 256), "float32"), B: T.Tensor((2, 256), "float32")):
        with T.Kernel(1, threads=64):
            first = T.get_thread_binding() * 4
            vector = T.alloc_local((4,), "float32")
            for v in T.vectorized(4):
                vector[v] = A[0, first + v]
            for v in T.vectorized(4):
                B[0, first + v] = vector[v]
            for v in T.vectorized(4):
                vector[v] = A[1, first + v]
            for v in T.vectorized(4):
                B[1, first + v] = vector[v] + A[2, first + v]

    a = torch.randn(3, 256)
    assert_same(where.run(kernel, a), torch.stack([a[0], a[1] + a[2]]))


def test_stores_before_an_early_return(where):
    @T.prim_func
    def kernel(Mask: T.Tensor((128,), "bool"), A: T.Tensor((2, 128), "int32")):
        with T.Kernel(1):
            tx = T.get_thread_binding()
            if Mask[tx]:
                A[0, tx] = 1
                T.thread_return()
            A[1, tx] = 2

    mask, a = torch.rand(128) < 0.5, torch.zeros(2, 128, dtype=torch.int32)
    where.run(kernel, mask, a, outputs=0)
    assert_same(a, torch.stack([mask * 1, ~mask * 2]))


def test_a_literal_assigned_under_a_symbolic_condition_is_rejected():
    with pytest.raises(TileError, match=r"T\.alloc_var") as caught:

        @T.prim_func
        def kernel(A: T.Tensor((128,), "float32"), B: T.Tensor((128,), "float32")):
            with T.Kernel(1):
                tx = T.get_thread_binding()
                value = A[tx]
                if value < 0:
                    value = 0.0
                B[tx] = value

    assert caught.value.lineno in (line_of("value = 0.0"), line_of("B[tx] = value"))


def test_the_else_clause_of_a_device_loop_that_breaks_is_refused():
    with pytest.raises(TileError, match=r"(?s)cannot have an `else` clause.*T.alloc_var") as caught:

        @T.prim_func
        def kernel(A: T.Tensor((32, 4), "int32"), B: T.Tensor((32,), "int32")):
            with T.Kernel(1, threads=32):
                tx = T.get_thread_binding()
                for k in T.serial(4):
                    if A[tx, k] == 0:
                        B[tx] = k
                        break
                else:
                    B[tx] = -1

    assert caught.value.lineno == line_of("  break")


def test_an_exchange_through_shared_memory_in_divergent_code(where):
    @T.prim_func
    def kernel(A: T.Tensor((3, 128), "float32"), B: T.Tensor((3, 32), "float32")):
        with T.Kernel(1):
            tx = T.get_thread_binding()
            box = T.alloc_shared((128,), "float32")
            if tx % 4 == 0:
                for k in T.serial(3):
                    box[tx] = A[k, tx]
                    B[k, tx // 4] = box[(tx + 68) % 128]

    a = torch.randn(3, 128)
    assert_same(where.run(kernel, a), a.roll(-68, 1)[:, ::4])


def test_every_thread_adds_to_a_whole_one_element_buffer(where):
    @T.prim_func
    def kernel(A: T.Tensor((128,), "float32"), Total: T.Tensor((1,), "float32")):
        with T.Kernel(1):
            T.atomic_add(Total, A[T.get_thread_binding()])

    a, total = integers(128) + 4, torch.zeros(1)
    where.run(kernel, a, total, outputs=0)
    assert_same(total, a.sum(0, keepdim=True))


def test_a_swap_and_a_variable_that_carries_across_iterations(where):
    @T.prim_func
    def kernel(N: T.Tensor((32,), "int32"), Fibonacci: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            a, b, left = T.alloc_var("int32", init=0), T.alloc_var("int32", init=1), T.alloc_var("int32", init=N[tx])
            while left > 0:
                a, b = b, a + b
                left -= 1
            Fibonacci[tx] = a

    series = [0, 1]
    while len(series) < 32:
        series.append(series[-1] + series[-2])
    n = torch.randperm(32, dtype=torch.int32)
    assert_same(where.run(kernel, n), torch.tensor(series)[n])


def test_arguments_that_overlap(where):
    @T.prim_func
    def kernel(A: T.Tensor((128, 4), "float32"), B: T.Tensor((128, 4), "float32")):
        with T.Kernel(1):
            tx = T.get_thread_binding()
            for k in T.serial(3):
                B[tx, k + 1] = A[tx, k] + 1

    a = integers(128, 4).to(where.device)
    expected = a[:, :1].cpu() + torch.arange(4)
    where.run(kernel, a, a, outputs=0)
    assert_same(a.cpu(), expected)
