// What a profiled kernel times itself with. Being volatile, these keep their order among waits and products.

// The top bit is 0. Using it keeps ptxas from reading the clock into a uniform register, which stalls the warp.
TL_DEVICE uint32_t cycles() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%clock64;" : "=l"(now));
  return uint32_t(now) + uint32_t(now >> 63);
}

TL_DEVICE uint32_t nanoseconds() {
  uint32_t now;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now));
  return now;
}

TL_DEVICE int multiprocessor() {
  int number;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(number));
  return number;
}

// The comparison cannot issue before the value is there, and the harmless sleep keeps ptxas from dropping it.
TL_DEVICE void await_value(uint32_t value) {
  asm volatile("{ .reg .pred odd; setp.eq.u32 odd, %0, 0x5b; @odd nanosleep.u32 0; }" :: "r"(value));
}

TL_DEVICE void tally_global(uint32_t* counter, uint32_t cycles, bool condition) {
  asm volatile("{ .reg .pred on; setp.ne.u32 on, %2, 0; @on red.relaxed.gpu.global.add.u32 [%0], %1; }"
               :: "l"(counter), "r"(cycles), "r"(uint32_t(condition)));
}

TL_DEVICE void tally_var(uint32_t* held, uint32_t cycles, bool condition) {
  asm volatile("{ .reg .pred on; setp.ne.u32 on, %2, 0; @on add.u32 %0, %0, %1; }"
               : "+r"(*held) : "r"(cycles), "r"(uint32_t(condition)));
}
