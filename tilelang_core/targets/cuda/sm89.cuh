// From Ada on, conversions of the two common FP8 types have instructions.

struct fp8_e4_t {  // float8_e4m3fn, which saturates.
  uint8_t bits;
  fp8_e4_t() = default;
  TL_DEVICE explicit fp8_e4_t(float x) {
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    bits = pair;
  }
  TL_DEVICE explicit operator float() const {
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16_t(bits)));
    return float(bitcast<half_t>(uint16_t(pair)));
  }
};

TL_DEVICE void convert_pair_float8_e4m3fn(fp8_e4_t* pair, float a, float b) {
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(*(uint16_t*)pair) : "f"(a), "f"(b));
}

// One instruction widens an aligned pair, and the device compiler shares it between the two elements.
TL_DEVICE float widen_in_pair(const fp8_e4_t* array, int index) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(((const uint16_t*)array)[index >> 1]));
  return float(bitcast<half_t>(uint16_t(index & 1 ? pair >> 16 : pair)));
}

struct fp8_e5_t {  // float8_e5m2. The instruction saturates, and the next code after the greatest is infinity.
  uint8_t bits;
  fp8_e5_t() = default;
  TL_DEVICE explicit fp8_e5_t(float x) {
    uint16_t pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    bits = pair + (fabsf(x) >= 61440.0f);
  }
  TL_DEVICE explicit operator float() const { return float(bitcast<half_t>(uint16_t(bits << 8))); }
};
