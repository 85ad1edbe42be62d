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
