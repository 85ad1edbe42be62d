// Helpers for AMD's CDNA GPUs. Each paragraph defines one name, and is copied into the kernels that use it.

template <class To, class From> TL_DEVICE To bitcast(From value) { return __builtin_bit_cast(To, value); }

template <class T, int COUNT> using Vector = T __attribute__((ext_vector_type(COUNT)));

struct half_t {
  _Float16 number;
  half_t() = default;
  TL_DEVICE explicit half_t(float x) : number(x) {}
  TL_DEVICE explicit operator float() const { return number; }
};

struct bfloat16_t {
  uint16_t bits;
  bfloat16_t() = default;
  TL_DEVICE explicit bfloat16_t(float x) {
    const uint32_t word = bitcast<uint32_t>(x);
    bits = x != x ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  TL_DEVICE explicit operator float() const { return bitcast<float>(uint32_t(bits) << 16); }
};

using uint = unsigned;

using ushort = unsigned short;

using uchar = unsigned char;

TL_DEVICE void copy8(void* to, const void* from) { *(Vector<int, 2>*)to = *(const Vector<int, 2>*)from; }

TL_DEVICE void copy16(void* to, const void* from) { *(Vector<int, 4>*)to = *(const Vector<int, 4>*)from; }

TL_DEVICE float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }

TL_DEVICE double rsqrt(double x) { return 1 / __builtin_sqrt(x); }

TL_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }

TL_DEVICE float fast_exp(float x) { return fast_exp2(x * 1.442695f); }

TL_DEVICE float fast_exp10(float x) { return fast_exp2(x * 3.321928f); }

TL_DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }

TL_DEVICE float fast_log(float x) { return fast_log2(x) * 0.6931472f; }

TL_DEVICE float fast_log10(float x) { return fast_log2(x) * 0.30103f; }

TL_DEVICE float fast_sqrt(float x) { return __builtin_amdgcn_sqrtf(x); }

TL_DEVICE float fast_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }

TL_DEVICE float fast_divide(float a, float b) { return a * __builtin_amdgcn_rcpf(b); }

TL_DEVICE int popcount32(uint32_t bits) { return __builtin_popcount(bits); }

TL_DEVICE int64_t popcount64(uint64_t bits) { return __builtin_popcountll(bits); }

TL_DEVICE int clz32(uint32_t bits) { return bits ? __builtin_clz(bits) : 32; }

TL_DEVICE int64_t clz64(uint64_t bits) { return bits ? __builtin_clzll(bits) : 64; }

TL_DEVICE int integer_dp4a(int a, int b, int sum) { return __builtin_amdgcn_sdot4(a, b, sum, false); }

template <class Word> TL_DEVICE Word compare_and_swap(Word* word, Word old, Word next) {
  __hip_atomic_compare_exchange_strong(word, &old, next, __ATOMIC_RELAXED, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  return old;
}

TL_DEVICE void clear_and_set(uint32_t* word, uint32_t zeros, uint32_t ones) {
  __hip_atomic_fetch_and(word, ~zeros, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  __hip_atomic_fetch_or(word, ones, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

TL_DEVICE void device_fence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }

TL_DEVICE void sync_threads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

TL_DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// The arrivals of a grid add up to 2^31, so the last one flips the top bit and leaves the counter fit for reuse.
// Launches that overlap in time have different dispatch packets, and so take different counters.
TL_DEVICE void sync_grid() {
  static uint32_t counters[251];
  uint32_t& counter = counters[uint64_t(__builtin_amdgcn_dispatch_ptr()) / 64 % 251];
  device_fence();
  sync_threads();
  if (__builtin_amdgcn_workitem_id_x() == 0) {
    const uint32_t columns = __builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x();
    const uint32_t others = columns * __builtin_amdgcn_grid_size_y() * __builtin_amdgcn_grid_size_z() - 1;
    const bool later = __builtin_amdgcn_workgroup_id_x() | __builtin_amdgcn_workgroup_id_y()
                     | __builtin_amdgcn_workgroup_id_z();
    const uint32_t step = later ? 1 : 0x80000000u - others;
    const uint32_t old = __hip_atomic_fetch_add(&counter, step, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_AGENT);
    while ((old ^ __hip_atomic_load(&counter, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT)) < 0x80000000u) {}
  }
  sync_threads();
  device_fence();
}

TL_DEVICE int lane() { return __builtin_amdgcn_mbcnt_hi(-1, __builtin_amdgcn_mbcnt_lo(-1, 0)); }

TL_DEVICE uint64_t ballot(bool predicate, uint64_t mask = -1) { return __builtin_amdgcn_ballot_w64(predicate) & mask; }

TL_DEVICE bool any(bool predicate, uint64_t mask) { return ballot(predicate, mask) != 0; }

TL_DEVICE bool all(bool predicate, uint64_t mask) { return ballot(!predicate, mask) == 0; }

// A barrier that counts the threads with a true predicate. Any wavefront may have ended, so each resets the sum.
TL_DEVICE int sync_count(bool predicate) {
  __shared__ int total;
  __hip_atomic_store(&total, 0, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
  sync_threads();
  if (predicate) __hip_atomic_fetch_add(&total, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
  sync_threads();
  const int count = total;
  sync_threads();
  return count;
}

template <class T> TL_DEVICE T from_lane(T value, int source) {
  auto words = bitcast<Vector<int, sizeof(T) / 4>>(value);
  for (int i = 0; i < int(sizeof(T) / 4); ++i) words[i] = __builtin_amdgcn_ds_bpermute(source << 2, words[i]);
  return bitcast<T>(words);
}

template <class T> TL_DEVICE T shuffle_idx(T value, int source, int width) {
  return from_lane(value, (lane() & -width) | (source & (width - 1)));
}

template <class T> TL_DEVICE T shuffle_xor(T value, int flip, int width) {
  const int source = lane() ^ (flip & 63);
  return from_lane(value, width == 64 || source <= (lane() | (width - 1)) ? source : lane());
}

template <class T> TL_DEVICE T shuffle_up(T value, int distance, int width) {
  return from_lane(value, (lane() & (width - 1)) >= distance ? lane() - distance : lane());
}

template <class T> TL_DEVICE T shuffle_down(T value, int distance, int width) {
  return from_lane(value, (lane() & (width - 1)) + distance < width ? lane() + distance : lane());
}

// Each round takes the value of the first lane that has no answer yet.
template <class T> TL_DEVICE uint64_t match_any(T value, uint64_t mask) {
  uint64_t result = 0;
  for (uint64_t waiting = ballot(true, mask); waiting;) {
    const bool same = value == from_lane(value, __builtin_ctzll(waiting));
    const uint64_t group = ballot(same, mask);
    if (same) result = group;
    waiting &= ~group;
  }
  return result;
}

template <class T> TL_DEVICE uint64_t match_all(T value, uint64_t mask) {
  const uint64_t lanes = ballot(true, mask);
  return all(value == from_lane(value, __builtin_ctzll(lanes)), mask) ? lanes : 0;
}

TL_DEVICE void check(bool holds, const char* message, const char* file, int line) {
  if (holds) return;
  printf("%s:%d: Assertion `%s` failed.\n", file, line, message);
  __builtin_trap();
}
