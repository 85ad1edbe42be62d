// Lets a host run generated HIP, one thread after another.
static int thread, block;
#define __builtin_amdgcn_workitem_id_x() thread
#define __builtin_amdgcn_workgroup_id_x() block
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_s_barrier()
#define __builtin_amdgcn_exp2f __builtin_exp2f
#define __builtin_amdgcn_logf __builtin_log2f
#define __builtin_amdgcn_sqrtf __builtin_sqrtf
#define __builtin_amdgcn_rsqf(x) (1 / __builtin_sqrtf(x))
#define __builtin_amdgcn_rcpf(x) (1 / (x))
#define __HIP_MEMORY_SCOPE_AGENT 4

static int __builtin_amdgcn_sdot4(int a, int b, int sum, bool) {
  for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
  return sum;
}

extern "C" void become(int new_block, int new_thread) { block = new_block, thread = new_thread; }
