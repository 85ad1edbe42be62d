"""What each pass of the last stage does: it writes the program of one thread."""

import pytest

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.passes.listings import Vector, assert_leaves_alone, assert_rewrites, gemm


@T.prim_func
def double(A: T.Tensor((512,), "float32"), B: T.Tensor((512,), "float32")):
    with T.Kernel(1):
        tile = T.alloc_fragment((512,), "float32")
        T.copy(A, tile)
        for i in T.Parallel(512):
            B[i] = 2 * tile[i]


def test_lower_to_threads_gives_each_thread_its_registers_and_iterations():
    diff = """
        - tile = fragment(float32[512], layout='512: 128t1 4r1')
        - for i in parallel(512, ...):
        -     B[i] = 2.0 * tile[i]
        + tile = local(float32[4])
        + for e in vectorized(4...):
        +     B[tx * 4 + e] = 2.0 * tile[e]
    """
    assert_rewrites("sm_80", "lower_to_threads", double, diff)


def test_lower_to_threads_spells_a_gemm_in_the_hardware_s_instructions():
    diff = """
        - gemm(a_operand, b_operand, acc, ...)
        +     ldmatrix(a_words, a[...])
        +         mma(a_operand[...], b_operand[...], acc[...], shape=(16, 8, 16))
    """
    assert_rewrites("sm_80", "lower_to_threads", gemm(stages=0), diff)


def test_vectorize_merges_accesses_of_neighbours_and_keeps_the_arithmetic_scalar():
    @T.prim_func
    def strided(A: T.Tensor((512,), "float32")):
        with T.Kernel(1):
            for k in T.serial(4):
                A[k * 128 + T.get_thread_binding()] = 1

    diff = """
        -     tile[e] = A[tx * 4 + e]
        -     B[tx * 4 + e] = 2.0 * tile[e]
        + move(tile, A[tx * 4 :+ 4])
        + for e in unroll(4):
        +     B_run[e] = 2.0 * tile[e]
        + move(B[tx * 4 :+ 4], B_run)
    """
    assert_rewrites("sm_80", "vectorize", double, diff)
    assert_leaves_alone("sm_80", "vectorize", strided)


def test_guard_accesses_checks_only_what_may_lie_outside_its_tensor():
    def take(size):
        @T.prim_func
        def take(A: T.Tensor((size,), "float32"), B: Vector):
            with T.Kernel(1):
                for i in T.Parallel(128):
                    B[i] = A[i]
                    A[i] = 0

        return take

    diff = """
        - B[tx] = A[tx]
        - A[tx] = 0.0
        + B[tx] = if_then_else(tx < 100, A[tx], 0.0)
        + if tx < 100:
        +     A[tx] = 0.0
    """
    assert_rewrites("sm_80", "guard_accesses", take(size=100), diff)
    assert_rewrites("cpu", "guard_accesses", take(size=100), diff.replace("tx", "i"))
    assert_leaves_alone("sm_80", "guard_accesses", take(size=128))


def test_flatten_buffers_applies_the_strides():
    @T.prim_func
    def mark(A: T.Tensor((4, 128), "float32")):
        with T.Kernel(4) as bx:
            A[bx, T.get_thread_binding()] = 1

    diff = """
        - def mark(A: float32[4, 128]):
        -     A[bx, tx] = 1.0
        + def mark(A: float32[512]):
        +     A[bx * 128 + tx] = 1.0
    """
    assert_rewrites("sm_80", "flatten_buffers", mark, diff)


def test_tidy_drops_an_unused_value_unless_computing_it_has_an_effect():
    def wasteful(compute):
        @T.prim_func
        def wasteful(A: Vector):
            with T.Kernel(1):
                unused = compute(A)  # noqa: F841
                A[T.get_thread_binding()] = 1

        return wasteful

    diff = """
        - unused = A[0] * 2.0
          A[tx] = 1.0
    """
    assert_rewrites("sm_80", "tidy", wasteful(lambda A: A[0] * 2), diff)
    assert_leaves_alone("sm_80", "tidy", wasteful(lambda A: T.atomic_add(A[0], 1, return_prev=True)))


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("plain", None),
        ("misaligned", "its accesses are not known to be adjacent, aligned and independent of each other"),
        ("varying", "its length is known only at run time"),
        ("fenced", "no access may pass the barrier, fence or ordered atomic in it"),
    ],
)
def test_vectorize_says_why_a_vector_loop_stays_scalar(case, reason):
    @T.prim_func
    def fill(A: T.Tensor((1024,), "float32"), count: T.int32):
        with T.Kernel(1):
            for e in T.vectorized(count if case == "varying" else 4):
                A[T.get_thread_binding() * (5 if case == "misaligned" else 4) + e] = 1
                if case == "fenced":
                    T.sync_warp()

    remarks = [remark.message for remark in tilelang.compile(fill, target="sm_80").remarks]
    assert remarks == ([f"this loop is not vectorized: {reason}"] if reason else [])


def test_hoist_loads_makes_a_checked_load_once_for_each_row():
    def scaled(rows):
        @T.prim_func
        def scaled(S: T.Tensor((rows,), "float32"), B: T.Tensor((4, 1024), "float32")):
            with T.Kernel(1):
                for i, j in T.Parallel(4, 1024):
                    B[i, j] *= S[i]

        return scaled

    diff = """
        - B[...] = B[...] * S[r // 2]
        + for n in unroll(4):
        +     S_held[n] = S[n]
        + for r in unroll(8):
        +     B[...] = B[...] * S_held[r // 2]
    """
    assert_rewrites("sm_80", "hoist_loads", scaled(3), diff)
    assert_leaves_alone("sm_80", "hoist_loads", scaled(4))


def test_batch_loads_starts_the_loads_of_all_rounds_before_the_first_division():
    @T.prim_func
    def inverse(A: T.Tensor((2048,), "float32"), B: T.Tensor((2048,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(2048):
                B[i] = 1 / A[i]

    diff = """
        - move(A_run, A[...])
        + for r in unroll(4):
        +     move(A_early[r * 4 :+ 4], A[...])
        + for r... in unroll(4):
        +     move(A_run, A_early[r... * 4 :+ 4])
    """
    assert_rewrites("sm_80", "batch_loads", inverse, diff)
    assert_leaves_alone("sm_80", "batch_loads", double)


def test_promote_arrays_chooses_among_registers():
    @T.prim_func
    def alternate(A: Vector, B: Vector):
        with T.Kernel(1):
            tx = T.get_thread_binding()
            pair = T.alloc_local((2,), "float32")
            T.copy(A[0:2], pair)
            B[tx] = pair[tx % 2]

    diff = """
        - B[tx] = pair[tx % 2]
        + B[tx] = ...pair[1]...pair[0]...
    """
    assert_rewrites("sm_80", "promote_arrays", alternate, diff)
    assert_leaves_alone("sm_80", "promote_arrays", double)
