// Helpers for Ampere and later: conversions to 16 bits, mbarriers and asynchronous copies.

struct bfloat16_t {
  uint16_t bits;
  bfloat16_t() = default;
  TL_DEVICE explicit bfloat16_t(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  TL_DEVICE explicit operator float() const {
    float x;
    asm("mov.b32 %0, {0, %1};" : "=f"(x) : "h"(bits));  // One instruction from either half of a word; a shift is two.
    return x;
  }
};

TL_DEVICE void convert_pair_float16(half_t* pair, float a, float b) {
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(*(uint32_t*)pair) : "f"(a), "f"(b));
}

TL_DEVICE void convert_pair_bfloat16(bfloat16_t* pair, float a, float b) {
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(*(uint32_t*)pair) : "f"(a), "f"(b));
}

TL_DEVICE void mbarrier_init(uint64_t* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

TL_DEVICE void mbarrier_arrive(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(shared_address(barrier)) : "memory");
}

TL_DEVICE void mbarrier_wait(uint64_t* barrier, int parity) {
  asm volatile("{ .reg .pred done; AGAIN: mbarrier.test_wait.parity.shared.b64 done, [%0], %1; @!done bra AGAIN; }"
               :: "r"(shared_address(barrier)), "r"(parity) : "memory");
}

// It also hides the thread's number. The addresses that follow are then computed here, and not before the loop.
template <int MASK> TL_DEVICE void mbarrier_wait_afresh(uint64_t* barrier, int parity, int& thread) {
  mbarrier_wait(barrier, parity);
  asm volatile("" : "+r"(thread));
  thread &= MASK;
}

TL_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> TL_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

TL_DEVICE void cp_async_arrive(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(shared_address(barrier)) : "memory");
}

// Without .noinc the first instruction also raises the count, so the pair is one arrival.
TL_DEVICE void cp_async_arrive_with_stores(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0]; mbarrier.arrive.shared.b64 _, [%0];"
               :: "r"(shared_address(barrier)) : "memory");
}
