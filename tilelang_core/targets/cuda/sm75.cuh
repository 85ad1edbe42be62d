// Helpers for every NVIDIA GPU. Each paragraph defines one name, and is copied into the kernels that use it.

template <class To, class From> TL_DEVICE To bitcast(From value) { return *(To*)&value; }

struct half_t {
  uint16_t bits;
  half_t() = default;
  TL_DEVICE explicit half_t(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  TL_DEVICE explicit operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

struct bfloat16_t {
  uint16_t bits;
  bfloat16_t() = default;
  TL_DEVICE explicit bfloat16_t(float x) {
    const uint32_t all = bitcast<uint32_t>(x);
    bits = x != x ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }
  TL_DEVICE explicit operator float() const { return bitcast<float>(uint32_t(bits) << 16); }
};

TL_DEVICE void copy8(void* to, const void* from) { *(uint2*)to = *(const uint2*)from; }

TL_DEVICE void copy16(void* to, const void* from) { *(uint4*)to = *(const uint4*)from; }

TL_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TL_DEVICE float fast_exp(float x) { return fast_exp2(x * 1.442695f); }

TL_DEVICE float fast_exp10(float x) { return fast_exp2(x * 3.321928f); }

TL_DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TL_DEVICE float fast_log(float x) { return fast_log2(x) * 0.6931472f; }

TL_DEVICE float fast_log10(float x) { return fast_log2(x) * 0.30103f; }

TL_DEVICE float fast_sin(float x) { return __sinf(x); }

TL_DEVICE float fast_cos(float x) { return __cosf(x); }

TL_DEVICE float fast_tan(float x) { return __tanf(x); }

TL_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

TL_DEVICE float fast_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TL_DEVICE float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// As a product, so that a row that is divided by one value needs one reciprocal.
TL_DEVICE float fast_divide(float a, float b) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
  return a * b;
}

TL_DEVICE int popcount32(uint32_t bits) { return __popc(bits); }

TL_DEVICE int64_t popcount64(uint64_t bits) { return __popcll(bits); }

TL_DEVICE int clz32(uint32_t bits) { return __clz(bits); }

TL_DEVICE int64_t clz64(uint64_t bits) { return __clzll(bits); }

TL_DEVICE int integer_dp4a(int a, int b, int sum) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

template <class Word> TL_DEVICE Word compare_and_swap(Word* word, Word old, Word next) {
  return atomicCAS(word, old, next);
}

TL_DEVICE void clear_and_set(uint32_t* word, uint32_t zeros, uint32_t ones) {
  atomicAnd(word, ~zeros);
  atomicOr(word, ones);
}

TL_DEVICE void device_fence() { __threadfence(); }

TL_DEVICE void check(bool holds, const char* message, const char* file, int line) {
  if (!holds) __assertfail(message, file, line, "kernel", 1);
}

template <class T> TL_DEVICE uint32_t match_all(uint32_t mask, T value) {
  int same;
  return __match_all_sync(mask, value, &same);
}

// The arrivals of a grid add up to 2^31, so the last one flips the top bit and leaves the counter fit for reuse.
// Launches that overlap in time take different counters.
TL_DEVICE void sync_grid() {
  static uint32_t counters[256];
  __syncthreads();
  if (threadIdx.x == 0) {
    uint64_t launch;
    asm("mov.u64 %0, %%gridid;" : "=l"(launch));
    uint32_t* counter = counters + launch % 256;
    const uint32_t others = gridDim.x * gridDim.y * gridDim.z - 1;
    const uint32_t share = blockIdx.x | blockIdx.y | blockIdx.z ? 1 : 0x80000000u - others;
    uint32_t old, now;
    asm volatile("atom.release.gpu.add.u32 %0, [%1], %2;" : "=r"(old) : "l"(counter), "r"(share) : "memory");
    do {
      asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
    } while ((old ^ now) < 0x80000000u);
  }
  __syncthreads();
}

TL_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

TL_DEVICE void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" :: "r"(id), "r"(threads) : "memory");
}

TL_DEVICE void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" :: "r"(id), "r"(threads) : "memory");
}

// Before Hopper nothing reaches shared memory through the asynchronous proxy.
TL_DEVICE void fence_proxy_async() {}

// Before Hopper a barrier serves one block, so the block's own synchronisation publishes it.
TL_DEVICE void fence_barrier_init() {}
