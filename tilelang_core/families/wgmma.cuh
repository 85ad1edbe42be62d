// Helpers for WGMMA: matrix descriptors, and the fences, commits and waits of its groups.

// The matrix that starts `offset` 16-byte units into a tile. The template's arguments are in bytes.
template <int SWIZZLE, int LEADING, int STRIDE> TL_DEVICE uint64_t descriptor(const void* tile, int offset) {
  const uint32_t mode = SWIZZLE == 128 ? 1 : SWIZZLE == 64 ? 2 : SWIZZLE == 32 ? 3 : 0;
  const uint32_t low = ((shared_address(tile) & 0x3ffff) >> 4) + (LEADING >> 4 << 16) + offset;
  uint64_t result;
  asm("mov.b64 %0, {%1, %2};" : "=l"(result) : "r"(low), "r"(STRIDE >> 4 | mode << 30));
  return result;
}

TL_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

TL_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> TL_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Keeps the compiler from moving accesses of these registers across this point.
template <int COUNT> TL_DEVICE void pin_floats(float* registers) {
  #pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(registers[i]) :: "memory");
}

// Keeps the compiler from moving accesses of these registers across this point.
template <int COUNT> TL_DEVICE void pin_words(void* registers) {
  #pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(((uint32_t*)registers)[i]) :: "memory");
}

// Reads these registers, one by one, in a branch that is never taken. So ptxas keeps them up to here.
template <int COUNT> TL_DEVICE void keep_words(const void* registers) {
  uint32_t depth;
  asm volatile("mov.u32 %0, %%nctaid.z;" : "=r"(depth));
  if (depth == 0) {
    #pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      asm volatile("st.volatile.shared.b32 [%0], %1;" :: "r"(depth), "r"(((const uint32_t*)registers)[i]));
    }
  }
}

// Fails the launch. ptxas serializes WGMMAs beside a call of assert, and beside `trap` it may ignore setmaxnreg.
TL_DEVICE void stop_unless(bool holds) {
  if (!holds) asm volatile("brkpt;");
}

// Ends a basic block with a branch that is never taken. ptxas hoists a wait to the top of its block, above the
// arithmetic that was meant to run under the GEMM.
TL_DEVICE void end_block() {
  asm volatile("{ .reg .pred p; .reg .b32 n; AGAIN: mov.u32 n, %nctaid.z; setp.eq.u32 p, n, 0; @p bra.uni AGAIN; }"
               ::: "memory");
}
