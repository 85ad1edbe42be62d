// Helpers for tcgen05. BLOCKS is 2 where a pair of blocks works together.

template <uint64_t FIELDS> TL_DEVICE uint64_t tcgen05_descriptor(const void* start) {
  return FIELDS | (shared_address(start) & 0x3ffff) >> 4;
}

// The same place in the shared memory of the first block of this pair.
TL_DEVICE uint32_t address_in_leader(const void* place) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(place)), "r"(cluster_rank() & ~1));
  return address;
}

// A block allocates only once, and says so, which lets the next block start beside it.
template <int BLOCKS, int COLUMNS> TL_DEVICE void tcgen05_alloc(int* start) {
  asm volatile("tcgen05.alloc.cta_group::%1.sync.aligned.shared::cta.b32 [%0], %2;"
               " tcgen05.relinquish_alloc_permit.cta_group::%1.sync.aligned;"
               :: "r"(shared_address(start)), "n"(BLOCKS), "n"(COLUMNS) : "memory");
}

template <int BLOCKS, int COLUMNS> TL_DEVICE void tcgen05_free(int start) {
  asm volatile("tcgen05.dealloc.cta_group::%1.sync.aligned.b32 %0, %2;"
               :: "r"(start), "n"(BLOCKS), "n"(COLUMNS) : "memory");
}

template <int BLOCKS> TL_DEVICE void tcgen05_copy_scales(int address, uint64_t descriptor) {
  asm volatile("tcgen05.cp.cta_group::%2.32x128b.warpx4 [%0], %1;"
               :: "r"(address), "l"(descriptor), "n"(BLOCKS) : "memory");
}

template <int BLOCKS> TL_DEVICE void tcgen05_commit(uint64_t* barrier) {
  asm volatile("tcgen05.commit.cta_group::%1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
               :: "r"(shared_address(barrier)), "n"(BLOCKS) : "memory");
}

template <int BLOCKS> TL_DEVICE void tcgen05_commit_to(uint64_t* barrier, uint16_t blocks) {
  asm volatile("tcgen05.commit.cta_group::%2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;"
               :: "r"(shared_address(barrier)), "h"(blocks), "n"(BLOCKS) : "memory");
}

TL_DEVICE void tcgen05_fence_before() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }

TL_DEVICE void tcgen05_fence_after() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

TL_DEVICE void tcgen05_wait_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

// The empty statements keep the compiler from using the registers any earlier.
template <int WORDS> TL_DEVICE void tcgen05_wait_loads(void* registers) {
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
  #pragma unroll
  for (int i = 0; i < WORDS; ++i) asm volatile("" : "+r"(((uint32_t*)registers)[i]));
}
