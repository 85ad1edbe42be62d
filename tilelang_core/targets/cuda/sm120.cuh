// GeForce's Blackwell does a load into `shared::cluster` by a call into the driver, which reserves gigabytes for it.

TL_DEVICE void bulk_load(void* to, const void* from, uint64_t* barrier, int bytes) {
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :: "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}
