// Helpers for Hopper and later: clusters, transaction barriers and bulk copies.

struct TensorMap { alignas(64) uint64_t opaque[16]; };

TL_DEVICE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map)); }

TL_DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

TL_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }

TL_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

TL_DEVICE void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

TL_DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The form that names no state space also waits for the whole device, which these two do not.
TL_DEVICE void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta; fence.proxy.async.global;" ::: "memory");
}

TL_DEVICE void fence_proxy_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

TL_DEVICE void fence_proxy_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

TL_DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

TL_DEVICE void mbarrier_wait(uint64_t* barrier, int parity) {
  asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra AGAIN; }"
               :: "r"(shared_address(barrier)), "r"(parity) : "memory");
}

TL_DEVICE void mbarrier_arrive_in(uint64_t* barrier, int block) {
  asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
               " mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
               :: "r"(shared_address(barrier)), "r"(block) : "memory");
}

TL_DEVICE void mbarrier_expect(uint64_t* barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
}

TL_DEVICE void mbarrier_expect_and_arrive(uint64_t* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
               :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
}

TL_DEVICE void bulk_load(void* to, const void* from, uint64_t* barrier, int bytes) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :: "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}

TL_DEVICE void bulk_store(void* to, const void* from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
               :: "l"(to), "r"(shared_address(from)), "r"(bytes) : "memory");
}

TL_DEVICE void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

template <int PENDING> TL_DEVICE void bulk_wait() {
  asm volatile("cp.async.bulk.wait_group %0;" :: "n"(PENDING) : "memory");
}

template <int PENDING> TL_DEVICE void bulk_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(PENDING) : "memory");
}

TL_DEVICE void dependent_launch_trigger() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

TL_DEVICE void dependent_launch_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

template <int COUNT> TL_DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT));
}

template <int COUNT> TL_DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT));
}
