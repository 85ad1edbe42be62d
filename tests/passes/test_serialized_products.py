"""ptxas waits after every WGMMA of a kernel that has a call. The compiler adds none, and tells of the program's."""

import tilelang_core as tilelang
import tilelang_core.language as T


def products(form):
    @T.prim_func
    def products(A: T.Tensor((64, 64), "float16"), Counts: T.Tensor((128,), "int32"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.clear(c)
            if form == "asserts":
                T.device_assert(Counts[0] > 0)
            if form == "addressed":
                T.call_extern("handle", "__builtin_assume_aligned", T.access_ptr(a, "rw"), 16)
            if form == "calls":
                T.call_extern("handle", "free", T.access_ptr(Counts, "rw"))
            for _ in T.serial(Counts[T.get_thread_binding() if form == "agrees" else 0]):
                if form == "addressed":
                    T.wgmma_gemm(a, a, c)
                    T.wait_wgmma(0)
                else:
                    T.gemm(a, a, c)
            T.copy(c, C)

    return tilelang.compile(products, target="sm_90a")


def serialized(kernel):
    assert kernel.binary
    return [remark for remark in kernel.remarks if "serialize" in remark.message]


def test_the_check_that_threads_agree_does_not_serialize():
    kernel = products("agrees")
    assert "BPT.TRAP" in kernel.sass
    assert not serialized(kernel)


def test_an_assertion_is_named_as_the_cause():
    kernel = products("asserts")
    (remark,) = serialized(kernel)
    assert remark.is_warning and "this assertion" in remark.message
    assert remark.lineno == products.__code__.co_firstlineno + 8


def test_any_other_cause_is_told_at_the_first_gemm():
    (remark,) = serialized(products("calls"))
    assert "Its reason: " in remark.message
    assert remark.lineno == products.__code__.co_firstlineno + 18


def test_a_tile_that_c_code_fills_for_wgmma_gemm_is_swizzled():
    assert products("addressed").layouts["a"].layout.swizzle


def test_a_short_loop_around_a_loop_of_gemms_stays_rolled():
    """NVRTC would write out both, and has then left an accumulator in local memory."""

    @T.prim_func
    def kernel(A: T.Tensor((192, 128), "float16"), C: T.Tensor((192, 64), "float32")):
        with T.Kernel(1):
            a, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            for turn in T.serial(3):
                for k in T.serial(2):
                    T.copy(A[turn * 64, k * 64], a)
                    T.gemm(a, a, acc, transpose_B=True, clear_accum=k == 0)
                T.copy(acc, C[turn * 64, 0])

    words = " ".join(tilelang.compile(kernel, target="sm_90a").get_kernel_source().split())
    assert "#pragma unroll 1 for (int turn" in words and "#pragma unroll 1 for (int k" not in words
