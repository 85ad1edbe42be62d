"""What each pass of the fourth stage does: tile operations become parallel loops, which are dealt out to threads."""

import tilelang_core.language as T
from tests.passes.listings import Matrix, Vector, assert_leaves_alone, assert_rewrites, gemm, row_sums


def test_expand_products_loads_the_operands_of_a_warp_level_gemm_a_step_at_a_time():
    diff = """
        - gemm(a, b, acc, ...)
        + for step in unroll(4):
        +     a_operand = fragment(float16[64, 16], ...)
        +         a_operand[i, k] = a[i, step * 16 + k]
        +         b_operand[i, k] = b[step * 16 + k, i]
        +     gemm(a_operand, b_operand, acc, ...)
    """
    assert_rewrites("sm_80", "expand_products", gemm(stages=0), diff)
    assert_leaves_alone("sm_90a", "expand_products", gemm())


def test_expand_reductions_folds_partial_results_and_then_combines_them():
    diff = """
        - reduce(tile, sums, ...)
        + fill(sums_partial, 0.0)
        + for i, j in parallel(64, 64):
        +     reduce_update(sums_partial[i], tile[i, j], combiner='sum')
        + finalize_reducer(sums_partial, combiner='sum')
        +     sums[i] = sums_partial[i]
    """
    assert_rewrites("sm_80", "expand_reductions", row_sums, diff)


def test_expand_copies_makes_parallel_loops_of_copies_and_fills():
    @T.prim_func
    def move(A: Matrix):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float32")
            T.copy(A, tile)
            T.clear(A)

    diff = """
        - copy(A, tile)
        - fill(A, 0.0)
        + for i, j in parallel(64, 64):
        +     tile[i, j] = A[i, j]
        + for i, j in parallel(64, 64):
        +     A[i, j] = 0.0
    """
    assert_rewrites("sm_80", "expand_copies", move, diff)
    assert_rewrites("cpu", "expand_copies", move, diff)


def test_normalize_loops_pads_an_extent_to_its_bound_and_writes_out_the_index():
    @T.prim_func
    def mark_the_last(A: Vector, n: T.int32):
        with T.Kernel(1):
            for i in T.Parallel(T.min(n, 128)):
                mirrored = 127 - i
                A[mirrored] = 1

    diff = """
        - for i in parallel(min(n, 128)):
        -     mirrored = 127 - i
        -     A[mirrored] = 1.0
        + for i in parallel(128):
        +     if i < min(n, 128):
        +         A[127 - i] = 1.0
    """
    assert_rewrites("sm_80", "normalize_loops", mark_the_last, diff)


def test_resolve_views_indexes_a_fragment_in_place_of_its_view():
    def reshaped(allocate):
        @T.prim_func
        def reshaped(A: Vector, B: T.Tensor((2, 64), "float32")):
            with T.Kernel(1):
                flat = allocate((128,), "float32")
                rows = T.reshape(flat, (2, 64))
                T.copy(A, flat)
                for i, j in T.Parallel(2, 64):
                    B[i, j] = rows[i, j]

        return reshaped

    diff = """
        - rows = view(flat, float32[2, 64])
        -     B[i, j] = rows[i, j]
        +     B[i, j] = flat[i * 64 + j]
    """
    assert_rewrites("sm_80", "resolve_views", reshaped(T.alloc_fragment), diff)
    assert_leaves_alone("sm_80", "resolve_views", reshaped(T.alloc_shared))


def test_infer_layouts_runs_each_iteration_on_the_thread_that_holds_its_element():
    @T.prim_func
    def double(A: T.Tensor((512,), "float32"), B: T.Tensor((512,), "float32")):
        with T.Kernel(1):
            tile = T.alloc_fragment((512,), "float32")
            T.copy(A, tile)
            for i in T.Parallel(512):
                B[i] = 2 * tile[i]

    diff = """
        - tile = fragment(float32[512])
        - for i in parallel(512):
        + tile = fragment(float32[512], layout='512: 128t1 4r1')
        + for i in parallel(512, layout='512: 128t1 4r1'...):
              tile[i] = A[i]
        - for i in parallel(512):
        + for i in parallel(512, layout='512: 128t1 4r1'...):
              B[i] = 2.0 * tile[i]
    """
    assert_rewrites("sm_80", "infer_layouts", double, diff)


def test_infer_layouts_goes_through_shared_memory_where_no_thread_holds_both_elements():
    @T.prim_func
    def symmetrize(A: Matrix, B: Matrix):
        with T.Kernel(1):
            tile = T.alloc_fragment((64, 64), "float32")
            T.copy(A, tile)
            for i, j in T.Parallel(64, 64):
                B[i, j] = tile[i, j] + tile[j, i]

    diff = """
        + tile_converted = shared(float32[64, 64], ...)
        +     tile_converted[i, j] = tile[i, j]
        -     B[i, j] = tile[i, j] + tile[j, i]
        +     B[i, j] = tile_converted[i, j] + tile_converted[j, i]
    """
    assert_rewrites("sm_80", "infer_layouts", symmetrize, diff)


def test_merge_loops_frees_rows_that_do_not_depend_on_each_other():
    def by_rows(shift):
        @T.prim_func
        def by_rows(A: Matrix, B: Matrix):
            with T.Kernel(1):
                tile = T.alloc_fragment((64, 64), "float32")
                T.copy(A, tile)
                for row in T.serial(64):
                    for j in T.Parallel(64):
                        tile[row, j] = 2 * tile[row ^ 1 if shift else row, j]
                T.copy(tile, B)

        return by_rows

    diff = """
        - for row in range(64):
        -     for j in parallel(64):
        + for row, j in parallel(64, 64):
    """
    assert_rewrites("sm_80", "merge_loops", by_rows(False), diff)
    assert_leaves_alone("sm_80", "merge_loops", by_rows(True))


def test_share_strided_loops_moves_only_iterations_that_no_thread_needs_as_its_own():
    def strided(reads_back):
        @T.prim_func
        def strided(A: T.Tensor((1024,), "float32"), B: T.Tensor((1024,), "float32"), C: Vector):
            with T.Kernel(1):
                for i in T.serial(T.get_thread_binding(), 1024, 128):
                    B[i] = A[i]
                if reads_back:
                    C[T.get_thread_binding()] = B[T.get_thread_binding()]

        return strided

    diff = """
        - for i_count in range(...):
        + for turn, t in parallel(8, 128):
    """
    assert_rewrites("sm_80", "share_strided_loops", strided(False), diff)
    assert_leaves_alone("sm_80", "share_strided_loops", strided(True))


def test_align_rows_shifts_a_loop_to_where_its_rows_are_aligned():
    def copied(length):
        @T.prim_func
        def copied(A: T.Tensor((64, length), "float16"), B: T.Tensor((64, length), "float16")):
            with T.Kernel(64) as bx:
                for j in T.Parallel(length):
                    B[bx, j] = A[bx, j]

        return copied

    diff = """
        - for j in parallel(1027):
        + for j in parallel(1032):
        +     if 8 <= j and j < 1024:
        +         B[bx, j - bx % 8 * 3 % 8] = A[bx, j - bx % 8 * 3 % 8]
    """
    assert_rewrites("sm_80", "align_rows", copied(1027), diff)
    assert_leaves_alone("sm_80", "align_rows", copied(1032))
