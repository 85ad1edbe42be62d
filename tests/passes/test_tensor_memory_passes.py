"""What the two passes for tensor memory do."""

import tilelang_core.language as T
from tests.passes.listings import Matrix, assert_leaves_alone, assert_rewrites, gemm


@T.prim_func
def squared(A: T.Tensor((64, 64), "float16"), C: Matrix):
    with T.Kernel(1):
        a = T.alloc_shared((64, 64), "float16")
        c, other = T.alloc_tmem((64, 64), "float32"), T.alloc_tmem((64, 64), "float32")
        T.copy(A, a)
        T.gemm(a, a, c, clear_accum=True)
        T.copy(c, other)
        T.copy(other, C)


def test_lay_out_tensor_memory_moves_each_copy_through_a_fragment():
    diff = """
        + a = shared(...xor 8 8 8...
        + c = tmem(...layout='64x64: 4t32 16t1, 64r1')
        - copy(other, C)
        + other_held_2 = fragment(...layout='64x64: 4t32 16t1, 2t16 32r1')
        + tmem_copy(other, other_held_2)
        + copy(other_held_2, C)
    """
    assert_rewrites("sm_100a", "lay_out_tensor_memory", squared, diff)
    assert_leaves_alone("sm_100a", "lay_out_tensor_memory", gemm())


def test_plan_tensor_memory_puts_two_tiles_of_64_rows_in_the_same_columns():
    diff = f"""
        + with threads(0 :+ 32):
        +     tcgen05_alloc(tmem_slot, columns=64)
        + c = tmem(...offset=0...)
        + other = tmem(...offset={16 << 16}...)
          tmem_gemm(a, a, c, False)
        + tmem_commit(c_done...)
        + mbarrier_wait(c_done...)
        + with threads(0 :+ 32):
        +     tcgen05_free(tmem_start, columns=64)
    """
    assert_rewrites("sm_100a", "plan_tensor_memory", squared, diff)
    assert_leaves_alone("sm_100a", "plan_tensor_memory", gemm())
