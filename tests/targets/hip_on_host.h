// Lets a host run generated HIP. Blocks run one after another, and the threads of a block take turns as fibres.
#include <ucontext.h>

namespace host {

enum State { READY, IN_WAVE_OPERATION, AT_BARRIER, DONE };

struct Fibre {
  ucontext_t context;
  State state;
  bool took_part;         // In its wavefront's latest operation.
  double offer[2][16];    // What it brings to its next one.
  double offered[2][16];  // What it brought to the latest.
  char stack[1 << 18];
};

static Fibre fibres[1024];
static ucontext_t scheduler;
static int thread, block[3];
static void (*body)();

static void pause(State state) {
  fibres[thread].state = state;
  swapcontext(&fibres[thread].context, &scheduler);
}

// Waits until every lane has offered something or stopped elsewhere, and returns the first lane.
static const Fibre* exchange() {
  pause(IN_WAVE_OPERATION);
  return fibres + (thread & ~63);
}

static void run_wavefront(int first, int end) {
  for (bool again = true; again;) {
    for (thread = first; thread < end; ++thread)
      if (fibres[thread].state == READY) swapcontext(&scheduler, &fibres[thread].context);
    again = false;
    for (Fibre* lane = fibres + first; lane < fibres + first + 64; ++lane) {
      lane->took_part = lane < fibres + end && lane->state == IN_WAVE_OPERATION;
      if (!lane->took_part) continue;
      __builtin_memcpy(lane->offered, lane->offer, sizeof lane->offer);
      lane->state = READY, again = true;
    }
  }
}

static void run_block(int threads) {
  for (Fibre* fibre = fibres; fibre < fibres + threads; ++fibre) {
    getcontext(&fibre->context);
    fibre->context.uc_stack = {fibre->stack, 0, sizeof fibre->stack};
    makecontext(&fibre->context, +[] { body(), pause(DONE); }, 0);
    fibre->state = READY;
  }
  for (bool again = true; again;) {
    for (int first = 0; first < threads; first += 64) run_wavefront(first, first + 64 < threads ? first + 64 : threads);
    again = false;
    for (Fibre* fibre = fibres; fibre < fibres + threads; ++fibre)
      if (fibre->state == AT_BARRIER) fibre->state = READY, again = true;
  }
}

// `values` has eight bytes for each argument.
template <class... Arguments> void launch(void (*kernel)(Arguments...), const int* sizes, const long* values) {
  static void (*function)(Arguments...);
  static const long* slots;
  function = kernel, slots = values;
  body = [] {
    struct Call { Call(Arguments... arguments) { function(arguments...); } };
    const long* slot = slots;
    Call{*(const Arguments*)slot++...};  // Braces evaluate from left to right.
  };
  for (block[2] = 0; block[2] < sizes[2]; ++block[2])
    for (block[1] = 0; block[1] < sizes[1]; ++block[1])
      for (block[0] = 0; block[0] < sizes[0]; ++block[0]) run_block(sizes[3]);
}

// A 16x16 product. Lane l holds a run of k for row or column l % 16, and rows 4 * (l / 16) to + 3 of column l % 16.
template <class Element, class Factor, class Sums> Sums mfma(Factor a, Factor b, Sums sums) {
  const int run = sizeof(Factor) / sizeof(Element), lane = thread % 64;
  for (int k = 0; k < run; ++k) {
    fibres[thread].offer[0][k] = float(((Element*)&a)[k]);
    fibres[thread].offer[1][k] = float(((Element*)&b)[k]);
  }
  const Fibre* lanes = exchange();
  for (int i = 0; i < 4; ++i)
    for (int group = 0; group < 64; group += 16)
      for (int k = 0; k < run; ++k)
        sums[i] += lanes[group + lane / 16 * 4 + i].offered[0][k] * lanes[group + lane % 16].offered[1][k];
  return sums;
}

}  // namespace host

extern "C" {
alignas(16) unsigned char shared_memory[64 << 10];
}

#define __builtin_amdgcn_workitem_id_x() host::thread
#define __builtin_amdgcn_workgroup_id_x() host::block[0]
#define __builtin_amdgcn_workgroup_id_y() host::block[1]
#define __builtin_amdgcn_workgroup_id_z() host::block[2]
#define __builtin_amdgcn_mbcnt_hi(mask, below) (host::thread % 64)
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_s_barrier() host::pause(host::AT_BARRIER)
#define __builtin_amdgcn_wave_barrier() host::exchange()
#define __builtin_amdgcn_exp2f __builtin_exp2f
#define __builtin_amdgcn_logf __builtin_log2f
#define __builtin_amdgcn_sqrtf __builtin_sqrtf
#define __builtin_amdgcn_rsqf(x) (1 / __builtin_sqrtf(x))
#define __builtin_amdgcn_rcpf(x) (1 / (x))
#define __builtin_amdgcn_mfma_f32_16x16x4f32(a, b, c, ...) host::mfma<float>(a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, ...) host::mfma<_Float16>(a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, ...) host::mfma<bfloat16_t>(a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(a, b, c, ...) host::mfma<fp8_e4_fnuz_t>(a, b, c)
#define __builtin_amdgcn_mfma_i32_16x16x32_i8(a, b, c, ...) host::mfma<signed char>(a, b, c)
#define __HIP_MEMORY_SCOPE_WORKGROUP 3
#define __HIP_MEMORY_SCOPE_AGENT 4

static int __builtin_amdgcn_sdot4(int a, int b, int sum, bool) {
  for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
  return sum;
}

static int __builtin_amdgcn_ds_bpermute(int address, int value) {
  host::fibres[host::thread].offer[0][0] = value;
  const host::Fibre& source = host::exchange()[address >> 2 & 63];
  return source.took_part ? source.offered[0][0] : 0;
}

static unsigned long __builtin_amdgcn_ballot_w64(bool predicate) {
  host::fibres[host::thread].offer[0][0] = predicate;
  const host::Fibre* lanes = host::exchange();
  unsigned long mask = 0;
  for (int lane = 0; lane < 64; ++lane) mask |= (lanes[lane].took_part && lanes[lane].offered[0][0] ? 1ul : 0) << lane;
  return mask;
}
