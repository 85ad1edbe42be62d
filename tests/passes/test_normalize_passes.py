"""What each pass of the first stage does: it settles what the traced program means on this device."""

import tilelang_core.language as T
from tests.passes.listings import Matrix, Vector, assert_leaves_alone, assert_rewrites


def test_bind_target_fills_in_the_warp_size():
    @T.prim_func
    def lanes(A: Vector):
        with T.Kernel(1):
            A[T.get_thread_binding()] = T.get_lane_idx()

    diff = """
        - A[tx] = float32(tx % warp_size())
        + A[tx] = float32(tx % 64)
    """
    assert_rewrites("gfx942", "bind_target", lanes, diff)


def test_bind_target_expands_a_warp_reduction_into_shuffles():
    @T.prim_func
    def total(A: Vector):
        with T.Kernel(1):
            tx = T.get_thread_binding()
            A[tx] = T.warp_reduce_sum(A[tx])

    diff = """
        - A[tx] = warp_reduce(A[tx], ...)
        + lanes = A[tx]
        + lanes = lanes + shuffle(lanes, 16, ...)
        + lanes = lanes + shuffle(lanes, 1, ...)
        + A[tx] = lanes
    """
    assert_rewrites("sm_80", "bind_target", total, diff)


def test_bind_target_approximates_only_with_fast_math():
    @T.prim_func
    def exponential(A: Vector):
        with T.Kernel(1):
            for i in T.Parallel(128):
                A[i] = T.exp(A[i])

    diff = """
        - A[i] = exp(A[i])
        + A[i] = exp(A[i], fast=True)
    """
    assert_rewrites("sm_80", "bind_target", exponential, diff, pass_configs={"tl.enable_fast_math": True})
    assert_leaves_alone("sm_80", "bind_target", exponential)


def test_sink_views_moves_a_view_into_the_kernel_that_uses_it():
    @T.prim_func
    def viewed(A: Vector):
        rows = T.reshape(A, (2, 64))
        with T.Kernel(1):
            rows[1, 0] = 1

    diff = """
        - rows = view(A, float32[2, 64])
          with kernel(...
        +     rows = view(A, float32[2, 64])
              rows[1, 0] = 1.0
    """
    assert_rewrites("sm_80", "sink_views", viewed, diff)


def test_name_atomics_takes_an_atomic_out_of_an_index():
    @T.prim_func
    def append(Count: T.Tensor((1,), "int32"), A: Vector):
        with T.Kernel(1):
            for i in T.Parallel(128):
                A[T.atomic_add(Count[0], 1, return_prev=True)] = i

    @T.prim_func
    def count(Count: T.Tensor((1,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(128):
                T.atomic_add(Count[0], i)

    diff = """
        - A[atomic(Count, 1, ...)] = float32(i)
        + old = atomic(Count, 1, ...)
        + A[old] = float32(i)
    """
    assert_rewrites("sm_80", "name_atomics", append, diff)
    assert_rewrites("cpu", "name_atomics", append, diff)
    assert_leaves_alone("sm_80", "name_atomics", count)


def test_rejoin_threads_makes_a_branch_of_a_jump_that_only_some_threads_take():
    def skipping(by_thread):
        @T.prim_func
        def skipping(A: Vector, B: Vector):
            with T.Kernel(1):
                tile, tx = T.alloc_shared((128,), "float32"), T.get_thread_binding()
                for step in T.serial(4):
                    T.copy(A, tile)
                    if A[tx if by_thread else 0] < step:
                        continue
                    B[tx] += tile[127 - tx]

        return skipping

    diff = """
        + goes_on = True
          if A[tx] < float32(step):
        -     continue
        - B[tx] = B[tx] + tile[127 - tx]
        +     goes_on = False
        + if goes_on:
        +     B[tx] = B[tx] + tile[127 - tx]
    """
    assert_rewrites("sm_80", "rejoin_threads", skipping(by_thread=True), diff)
    assert_leaves_alone("sm_80", "rejoin_threads", skipping(by_thread=False))


def test_settle_threads_leaves_a_whole_copy_to_each_thread_of_a_scattered_branch():
    def copy_if(by_thread):
        @T.prim_func
        def copy_if(A: Vector, B: Vector):
            with T.Kernel(2) as bx:
                if (T.get_thread_binding() if by_thread else bx) % 2 == 0:
                    T.copy(A, B)

        return copy_if

    diff = """
          if tx % 2 == 0:
        -     copy(A, B)
        +     for i in unroll(128):
        +         B[i] = A[i]
    """
    assert_rewrites("sm_80", "settle_threads", copy_if(by_thread=True), diff)
    assert_leaves_alone("sm_80", "settle_threads", copy_if(by_thread=False))


def test_settle_updates_makes_a_reduction_of_iterations_that_add_to_one_element():
    def sums(width):
        @T.prim_func
        def sums(A: Matrix, B: T.Tensor((64, width), "float32")):
            with T.Kernel(1):
                acc = T.alloc_fragment((64, width), "float32")
                T.clear(acc)
                for i, j in T.Parallel(64, 64):
                    acc[i, j if width > 1 else 0] += A[i, j]
                T.copy(acc, B)

        return sums

    diff = """
          for i, j in parallel(64, 64):
        -     acc[i, 0] = acc[i, 0] + A[i, j]
        +     reduce_update(acc_updates[i, :], A[i, j], combiner='sum')
        + finalize_reducer(acc_updates, combiner='sum')
        +     acc[i, j] = acc[i, j] + acc_updates[i, j]
    """
    assert_rewrites("sm_80", "settle_updates", sums(width=1), diff)
    assert_leaves_alone("sm_80", "settle_updates", sums(width=64))


def test_separate_copies_gives_each_group_of_threads_its_own_fragment():
    @T.prim_func
    def two_groups(A: Vector, B: Vector):
        with T.Kernel(1, threads=256):
            part = T.alloc_fragment((128,), "float32")
            with T.ws(0):
                T.fill(part, 1)
                T.copy(part, A)
            with T.ws(1):
                T.fill(part, 2)
                T.copy(part, B)

    diff = """
        - part = fragment(float32[128])
        + part_2 = fragment(float32[128])
        + part_3 = fragment(float32[128])
          with threads(0 :+ 128):
        -     fill(part, 1.0)
        +     fill(part_2, 1.0)
          with threads(128 :+ 128):
        -     fill(part, 2.0)
        +     fill(part_3, 2.0)
    """
    assert_rewrites("sm_80", "separate_copies", two_groups, diff)
    assert_leaves_alone("sm_80", "separate_copies", handed_over(reader=1))


def test_name_operands_reads_a_value_before_the_fill_overwrites_it():
    def fill_from(itself):
        @T.prim_func
        def fill_from(A: Vector, B: Vector):
            with T.Kernel(1):
                T.fill(A, A[0] if itself else B[0])

        return fill_from

    diff = """
        - fill(A, A[0])
        + operand = A[0]
        + fill(A, operand)
    """
    assert_rewrites("sm_80", "name_operands", fill_from(itself=True), diff)
    assert_rewrites("cpu", "name_operands", fill_from(itself=True), diff)
    assert_leaves_alone("sm_80", "name_operands", fill_from(itself=False))


def test_widen_indices_uses_64_bits_only_for_a_tensor_that_needs_them():
    def mark(rows):
        @T.prim_func
        def mark(A: T.Tensor((rows, 2**16), "int8")):
            with T.Kernel(rows) as row:
                for j in T.Parallel(128):
                    A[row, j] = 1

        return mark

    diff = """
        - A[row, j] = int8(1)
        + A[int64(row), int64(j)] = int8(1)
    """
    assert_rewrites("sm_80", "widen_indices", mark(rows=2**16), diff)
    assert_rewrites("cpu", "widen_indices", mark(rows=2**16), diff)
    assert_leaves_alone("sm_80", "widen_indices", mark(rows=2**14))


def handed_over(reader):
    @T.prim_func
    def handed_over(A: Vector, B: Vector):
        with T.Kernel(1, threads=256):
            part = T.alloc_fragment((128,), "float32")
            with T.ws(0):
                T.copy(A, part)
            with T.ws(reader):
                T.copy(part, B)

    return handed_over


def test_place_fragments_moves_to_shared_memory_what_other_threads_read():
    diff = """
        - part = fragment(float32[128])
        + part = shared(float32[128])
    """
    assert_rewrites("sm_80", "place_fragments", handed_over(reader=1), diff)
    assert_leaves_alone("sm_80", "place_fragments", handed_over(reader=0))


def test_place_fragments_separates_a_fragment_that_was_confined_along_with_another():
    @T.prim_func
    def uneven_groups(A: Vector, B: Vector):
        with T.Kernel(1):
            total, step = T.alloc_fragment((128,), "float32"), T.alloc_fragment((128,), "float32")
            for i in T.Parallel(128):
                total[i] = 1
                step[i] = 2
            if T.get_thread_binding() < 32:
                for i in T.Parallel(128):
                    total[i] += step[i]
                T.copy(total, A)
            else:
                for i in T.Parallel(128):
                    total[i] -= step[i]
                T.copy(total, B)

    diff = """
        - step = fragment(float32[128])
        + step_2 = fragment(float32[128])
        + step_3 = fragment(float32[128])
    """
    assert_rewrites("sm_80", "place_fragments", uneven_groups, diff)
