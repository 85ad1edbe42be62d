"""What each pass of the third stage does: it decides when things happen, and in which block and warp."""

import tilelang_core.language as T
from tests.faults.test_paged_loads import handshake, paged
from tests.passes.listings import Matrix, assert_leaves_alone, assert_rewrites, gemm
from tests.passes.test_spared_loads import picked
from tests.passes.test_unasked_stages import running_sum

Halves = T.Tensor((64, 64), "float16")


def attention(steps=4):
    @T.prim_func
    def attention(
        Q: T.Tensor((128, 64), "float16"),
        K: T.Tensor((512, 64), "float16"),
        V: T.Tensor((512, 128), "float16"),
        Out: T.Tensor((128, 128), "float32"),
    ):
        with T.Kernel(1, threads=256):
            q, k = T.alloc_shared((128, 64), "float16"), T.alloc_shared((128, 64), "float16")
            v, weights = T.alloc_shared((128, 128), "float16"), T.alloc_fragment((128, 128), "float16")
            scores, acc = T.alloc_fragment((128, 128), "float32"), T.alloc_fragment((128, 128), "float32")
            T.copy(Q, q)
            T.clear(acc)
            for step in T.Pipelined(steps, num_stages=2):
                T.copy(K[step * 128, 0], k)
                T.gemm(q, k, scores, transpose_B=True, policy=T.GemmWarpPolicy.FullRow, clear_accum=True)
                for i, j in T.Parallel(128, 128):
                    scores[i, j] = T.exp(scores[i, j])
                T.copy(scores, weights)
                T.copy(V[step * 128, 0], v)
                T.gemm(weights, v, acc, policy=T.GemmWarpPolicy.FullRow)
            T.copy(acc, Out)

    return attention


def test_separate_loads_gives_each_tile_a_loop_over_its_pages():
    diff = """
          for step in range(3, stages=2):
              for p in range(4):
                  copy(K[page, :, :], k[p * 16 :+ 16, :])
        +     for p in range(4):
                  copy(V[page, :, :], v[p * 16 :+ 16, :])
    """
    assert_rewrites("sm_90a", "separate_loads", paged("pages"), diff)


def test_deepen_pipelines_gives_a_lone_block_the_idle_shared_memory():
    diff = """
        - for step in range(...stages=2):
        + for step in range(...stages=8):
    """
    assert_rewrites("sm_90a", "deepen_pipelines", picked(T.alloc_shared, steps=20), diff)


def test_pipeline_plain_loops_gives_stages_to_a_small_grids_serial_loop():
    diff = """
        - for k in range(10):
        + for k in range(10, stages=3):
    """
    assert_rewrites("sm_80", "pipeline_plain_loops", running_sum(), diff)


def test_stage_handshakes_lets_the_programs_own_producer_run_ahead():
    diff = """
        - mbarrier_wait(ready..., k % 2)
        + mbarrier_wait(ready[stage], phase)
        + gemm(a[stage, :, :], a[stage, :, :], total, ...)
        + mbarrier_arrive(free[stage])
    """
    assert_rewrites("sm_90a", "stage_handshakes", handshake(), diff)


def test_skip_masks_masks_only_the_tiles_that_the_diagonal_cuts():
    def masked(hides):
        @T.prim_func
        def masked(A: Halves, C: T.Tensor((256, 64), "float32")):
            with T.Kernel(4) as bx:
                a, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
                T.copy(A, a)
                T.gemm(a, a, acc, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    if hides(bx * 64 + i, j):
                        acc[i, j] = 0
                T.copy(acc, C[bx * 64, 0])

        return masked

    diff = """
        + if not 0 <= bx * 64 - 63:
              for i, j in parallel(64, 64):
                  if bx * 64 + i < j:
    """
    assert_rewrites("sm_80", "skip_masks", masked(lambda row, column: row < column), diff)
    assert_leaves_alone("sm_80", "skip_masks", masked(lambda row, column: (row + column) % 2 == 0))


def test_fold_clears_lets_the_first_gemm_overwrite_its_accumulator():
    diff = """
        - fill(acc, 0.0)
          for k in range(4, ...):
        -     gemm(a, b, acc, True, ...)
        +     gemm(a, b, acc, 0 < k, ...)
    """
    assert_rewrites("sm_90a", "fold_clears", gemm(), diff)
    assert_leaves_alone("sm_90a", "fold_clears", gemm(start=1))
    assert_leaves_alone("sm_80", "fold_clears", gemm())


def test_hold_operands_loads_a_loop_invariant_operand_into_registers_once():
    diff = """
        + q_held = fragment(float16[128, 64], ...)
        +     q_held[i, k] = q[i, k]
          for step in range(4, ...):
        -     gemm(q, k, scores, ...)
        +     gemm(q_held, k, scores, ...)
    """
    assert_rewrites("sm_90a", "hold_operands", attention(), diff)
    assert_leaves_alone("sm_90a", "hold_operands", attention(steps=2))


def test_forward_outputs_joins_two_copies_unless_the_tile_between_is_read_again():
    def relayed(twice):
        @T.prim_func
        def relayed(A: Halves, C: Matrix, D: Matrix):
            with T.Kernel(1):
                a, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
                c = T.alloc_shared((64, 64), "float32")
                T.copy(A, a)
                T.gemm(a, a, acc, clear_accum=True)
                T.copy(acc, c)
                T.copy(c, C)
                if twice:
                    T.copy(c, D)

        return relayed

    diff = """
        - copy(acc, c)
        - copy(c, C)
        + copy(acc, C)
    """
    assert_rewrites("sm_90a", "forward_outputs", relayed(twice=False), diff)
    assert_leaves_alone("sm_90a", "forward_outputs", relayed(twice=True))


def test_schedule_blocks_walks_a_large_grid_in_panels_of_16():
    diff = """
        + bx_tile = ...(by * 32 + bx) % 512 // 16...
        + by_tile = ...(by * 32 + bx) // 512 * 16 + (by * 32 + bx) % 512 % 16...
        - copy(acc, C[by * 64 :+ 64, bx * 64 :+ 64])
        + copy(acc, C[by_tile * 64 :+ 64, bx_tile * 64 :+ 64])
    """
    assert_rewrites("sm_90a", "schedule_blocks", gemm(blocks=32), diff)
    assert_leaves_alone("sm_90a", "schedule_blocks", gemm())


def test_specialize_warps_gives_the_loads_to_an_added_producer():
    diff = """
        - with kernel(...threads=128...
        -         copy(A[...], a)
        + with kernel(...threads=160...
        +     a = shared(float16[2, 64, 64], ...)
        +     with threads(128 :+ 32):
        +         for k in range(4, ...):
        +             mbarrier_wait(a_empty[a_stage], 1 - a_phase)
        +             mbarrier_expect(a_full[a_stage], 16384, ...)
        +             tma_copy(A[...], a[a_stage, :, :], a_full[a_stage]...)
        +     with threads(0 :+ 128):
        +         for k in range(4, ...):
        +             mbarrier_wait(a_full[a_stage], a_phase)
        +             gemm(a[a_stage, :, :], b[a_stage, :, :], acc, ...)
        +                 mbarrier_arrive(a_empty[a_stage]...)
    """
    assert_rewrites("sm_90a", "specialize_warps", gemm(), diff)
    assert_leaves_alone("sm_90a", "specialize_warps", gemm(stages=0))
    assert_leaves_alone("sm_80", "specialize_warps", gemm())


def test_pipeline_loops_starts_each_asynchronous_load_an_iteration_early():
    diff = """
        - a = shared(float16[64, 64], ...)
        + a = shared(float16[2, 64, 64], ...)
        + for early in unroll(1):
        +         copy(A[..., early * 64 :+ 64], a[next_stage, :, :], asynchronous=True)
          for k in range(4, ...):
        -     copy(A[..., k * 64 :+ 64], a)
        +     cp_async_wait(pending=0)
        +     sync_threads()
        +     if k + 1 < 4:
        +         copy(A[..., (k + 1) * 64 :+ 64], a[next_stage, :, :], asynchronous=True)
        +     cp_async_commit()
        +     gemm(a[stage, :, :], b[stage, :, :], acc, ...)
    """
    assert_rewrites("sm_80", "pipeline_loops", gemm(), diff)
    assert_leaves_alone("sm_80", "pipeline_loops", gemm(stages=0))


def test_pipeline_loops_keeps_the_next_tile_in_registers_where_no_load_is_asynchronous():
    diff = """
        + copy(A[..., 0 * 64 :+ 64], a_next)
          for k in range(4, ...):
        -     copy(A[..., k * 64 :+ 64], a)
        +     copy(a_next, a)
        +     if k + 1 < 4:
        +         copy(A[..., (k + 1) * 64 :+ 64], a_next)
              gemm(a, b, acc, ...)
    """
    assert_rewrites("gfx942", "pipeline_loops", gemm(), diff)


def test_stage_outputs_stores_an_accumulator_through_shared_memory():
    diff = """
        - copy(acc, C[...])
        + copy(acc, C_staging)
        + sync_threads()
        + tma_copy(C_staging, C[...]...)
        + bulk_wait(pending=0, ...)
    """
    assert_rewrites("sm_90a", "stage_outputs", gemm(), diff)
    assert_leaves_alone("sm_80", "stage_outputs", gemm())


def test_overlap_products_runs_the_second_gemm_an_iteration_late():
    diff = """
        -     gemm(q_held, k[k_stage, :, :], scores, ...)
        -         scores[i, j] = exp(scores[i, j])
        -     gemm(weights, v[v_stage, :, :], acc, ...)
        + gemm(q_held, k[k_stage, :, :], scores, ...)
        +     scores[i, j] = exp(scores[i, j])
        + for step_before in range(3, ...):
        +     gemm(q_held, k[k_stage, :, :], scores, ...)
        +     gemm(weights, v[v_stage_before, :, :], acc, ...)
        +         scores[i, j] = exp(scores[i, j])
        + gemm(weights, v[v_stage_before, :, :], acc, ...)
    """
    assert_rewrites("sm_90a", "overlap_products", attention(), diff)
    assert_leaves_alone("sm_90a", "overlap_products", gemm())


def test_place_waits_keeps_a_gemm_in_flight_and_frees_its_stage_an_iteration_late():
    diff = """
          for k in range(4, ...):
        -     gemm(a[a_stage, :, :], ...)
        -         mbarrier_arrive(a_empty[a_stage]...)
        +     gemm(a[a_stage, :, :], ...)
        +     wgmma_wait(pending=1)
        +     if 0 < k:
        +         mbarrier_arrive(a_empty[last_a_stage]...)
        + wgmma_wait(acc, a, b, pending=0)
          copy(acc, C_staging)
    """
    assert_rewrites("sm_90a", "place_waits", gemm(), diff)
    assert_leaves_alone("sm_80", "place_waits", gemm())
