// CUTLASS's names for number types and for stmatrix. Its layouts and tensors are not here.
#pragma once

namespace cutlass {
template <class Float> struct WithBits : Float {
  using Float::Float;
  __device__ WithBits(Float value) : Float(value) {}
  __device__ uint16_t raw() const { return tl::bitcast<uint16_t>(*this); }
};
using half_t = WithBits<tl::half_t>;
using bfloat16_t = WithBits<tl::bfloat16_t>;
using float_e4m3_t = tl::fp8_e4_t;
using float_e5m2_t = tl::fp8_e5_t;
}

namespace cute {
struct alignas(16) uint128_t { uint64_t low, high; };

struct SM90_U32x2_STSM_N {
  static TL_DEVICE void copy(unsigned a, unsigned b, uint128_t& to) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};"
                 :: "r"(tl::smem_ptr_to_uint(&to)), "r"(a), "r"(b) : "memory");
  }
};

struct SM90_U32x4_STSM_N {
  static TL_DEVICE void copy(unsigned a, unsigned b, unsigned c, unsigned d, uint128_t& to) {
    tl::ptx_stmatrix_m8n8_x4(&to, a, b, c, d);
  }
};
}
