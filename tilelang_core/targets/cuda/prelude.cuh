// Beside the user's own C, the 16-bit floats are NVIDIA's, so that its intrinsics accept them.

using half_t = __half;

using bfloat16_t = __nv_bfloat16;

using uint = unsigned;

using ushort = unsigned short;

using uchar = unsigned char;

TL_DEVICE unsigned __pack_half2(half_t low, half_t high) { return bitcast<unsigned>(__halves2half2(low, high)); }

TL_DEVICE unsigned __pack_nv_bfloat162(bfloat16_t low, bfloat16_t high) {
  return bitcast<unsigned>(__halves2bfloat162(low, high));
}

TL_DEVICE void tma_store_add(const float* from, float* to, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               :: "l"(to), "r"(unsigned(__cvta_generic_to_shared(from))), "r"(bytes) : "memory");
}

using Barrier = uint64_t;

struct TensorMap { alignas(64) uint64_t opaque[16]; };

using CUtensorMap = TensorMap;

TL_DEVICE unsigned smem_ptr_to_uint(const void* place) { return unsigned(__cvta_generic_to_shared(place)); }

TL_DEVICE void ptx_stmatrix_m8n8_x4(const void* to, unsigned a, unsigned b, unsigned c, unsigned d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(smem_ptr_to_uint(to)), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

struct GmmaDescriptor {  // Of a matrix in shared memory. Its address counts in 16 bytes.
  union { uint64_t desc_; unsigned reg32_[2]; };
  __device__ operator uint64_t() const { return desc_; }
  template <class Step> __device__ GmmaDescriptor operator+(Step step) const {
    GmmaDescriptor moved = *this;
    moved.reg32_[0] += unsigned(step);
    return moved;
  }
};

TL_DEVICE GmmaDescriptor& descriptor_at(uint64_t* bits) { return *reinterpret_cast<GmmaDescriptor*>(bits); }

template <int SWIZZLE = 0, int LEADING = 0, int STRIDE = 0>
TL_DEVICE void initialize_wgmma_descriptor(GmmaDescriptor& descriptor, const void* start) {
  descriptor.reg32_[0] = (smem_ptr_to_uint(start) >> 4 & 0x3fff) | unsigned(LEADING) << 16;
  descriptor.reg32_[1] = unsigned(STRIDE) | unsigned(SWIZZLE) << 30;
}

TL_DEVICE void warpgroup_arrive() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

TL_DEVICE void warpgroup_commit_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> TL_DEVICE void warpgroup_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

template <int PENDING> TL_DEVICE void wait_wgmma() { warpgroup_wait<PENDING>(); }

TL_DEVICE void warpgroup_fence_operand(float* registers, int count) {
  #pragma unroll
  for (int i = 0; i < count; ++i) asm volatile("" : "+f"(registers[i]) :: "memory");
}
TL_DEVICE void warpgroup_fence_operand(unsigned* registers, int count) {
  #pragma unroll
  for (int i = 0; i < count; ++i) asm volatile("" : "+r"(registers[i]) :: "memory");
}
