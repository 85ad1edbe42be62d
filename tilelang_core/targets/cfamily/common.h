// Helpers of every dialect. Each paragraph defines one name, and is copied into the kernels that use it.

TL_DEVICE float inf() { return bitcast<float>(0x7f800000); }

TL_DEVICE float nan() { return bitcast<float>(0x7fc00000); }

template <class T> TL_DEVICE bool is_nan(T x) { return x != x; }

template <class T> TL_DEVICE bool is_inf(T x) { return x == inf() || x == -inf(); }

template <class T> TL_DEVICE bool is_finite(T x) { return -inf() < x && x < inf(); }

template <class T> TL_DEVICE T min(T a, T b) { return a < b ? a : b; }

template <class T> TL_DEVICE T max(T a, T b) { return a > b ? a : b; }

template <class T> TL_DEVICE T min_nan(T a, T b) { return a != a || a < b ? a : b; }

template <class T> TL_DEVICE T max_nan(T a, T b) { return a != a || a > b ? a : b; }

template <class T> TL_DEVICE T floor_div(T a, T b) {
  T quotient = a / b, rest = a % b;
  return quotient - (rest != 0 && (rest < 0) != (b < 0));
}

template <class T> TL_DEVICE T floor_mod(T a, T b) {
  T rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T> TL_DEVICE T float_floor_mod(T a, T b) {
  T rest = fmod(double(a), double(b));
  return rest == 0 ? T(copysign(0.0, double(b))) : (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T> TL_DEVICE T float_floor_div(T a, T b) {
  if (b == 0) return a / b;
  T rest = fmod(double(a), double(b));
  T quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
  return quotient == 0 ? copysign(0.0, double(a / b)) : rint(double(quotient));
}

// In two steps, so that a count outside the type's width shifts every bit out.
template <class T> TL_DEVICE T shift_left(T value, T count) {
  const int clamped = min<uint64_t>(count, 8 * sizeof(T));
  return value << (clamped >> 1) << ((clamped + 1) >> 1);
}

// In two steps, so that a count outside the type's width shifts every bit out.
template <class T> TL_DEVICE T shift_right(T value, T count) {
  const int clamped = min<uint64_t>(count, 8 * sizeof(T));
  return value >> (clamped >> 1) >> ((clamped + 1) >> 1);
}

template <class T> TL_DEVICE T integer_abs(T x) { return x > 0 ? x : T(0 - uint64_t(x)); }

template <class T> TL_DEVICE T integer_pow(T base, T exponent) {
  if (exponent < 1 && exponent != 0 && base != 1 && base != T(-1)) return 0;
  uint64_t result = 1, square = base;
  for (uint64_t rest = exponent; rest; rest >>= 1, square *= square)
    if (rest & 1) result *= square;
  return T(result);
}

TL_DEVICE int8_t wrap_int4(int value) { return ((value & 15) ^ 8) - 8; }

TL_DEVICE uint8_t wrap_uint4(int value) { return value & 15; }

template <class Index> TL_DEVICE uint8_t nibble(uint8_t pair, Index index) { return pair >> (index & 1) * 4 & 15; }

template <class Index> TL_DEVICE uint8_t load_nibble(const uint8_t* pairs, Index index) {
  return nibble(pairs[index >> 1], index);
}

template <class Index> TL_DEVICE void store_nibble(uint8_t* pairs, Index index, uint8_t bits) {
  uint8_t& pair = pairs[index >> 1];
  pair = index & 1 ? (pair & 0x0f) | bits << 4 : (pair & 0xf0) | bits;
}

// Another thread may be writing the other half of the byte.
template <class Index> TL_DEVICE void store_nibble_atomically(uint8_t* pairs, Index index, uint8_t bits) {
  uint8_t* pair = pairs + (index >> 1);
  const int byte = uint64_t(pair) & 3, shift = byte * 8 + (index & 1) * 4;
  clear_and_set((uint32_t*)(pair - byte), uint32_t(bits ^ 15) << shift, uint32_t(bits) << shift);
}

// Atomically applies `change` to a field of the aligned word around `address`, and returns the old field.
template <class Word, int WIDTH, class Change> TL_DEVICE Word update_bits(void* address, int shift, Change change) {
  const int byte = WIDTH < 32 ? uint64_t(address) & 3 : 0;
  Word* word = (Word*)((char*)address - byte);
  const Word field = Word(-1) >> (8 * sizeof(Word) - WIDTH);
  shift += 8 * byte;
  Word seen = *(volatile Word*)word, old;
  do {
    old = seen;
    seen = compare_and_swap(word, old, (old & ~(field << shift)) | Word(change(old >> shift & field)) << shift);
  } while (seen != old);
  return old >> shift & field;
}

TL_DEVICE void copy1(void* to, const void* from) { *(uint8_t*)to = *(const uint8_t*)from; }

TL_DEVICE void copy2(void* to, const void* from) { *(uint16_t*)to = *(const uint16_t*)from; }

TL_DEVICE void copy4(void* to, const void* from) { *(uint32_t*)to = *(const uint32_t*)from; }

// The code of the magnitude nearest to x, ties to even, in a format whose exponent has no upper limit.
template <int MANTISSA, int BIAS> TL_DEVICE uint32_t encode_magnitude(float x) {
  const uint32_t bits = bitcast<uint32_t>(x) & 0x7fffffff;
  const uint32_t unit = (151 - BIAS - MANTISSA) << 23;  // A float whose last place is the least subnormal.
  if (bits < (128 - BIAS) << 23) return bitcast<uint32_t>(bitcast<float>(bits) + bitcast<float>(unit)) - unit;
  const uint32_t rounded = bits + (1 << (22 - MANTISSA)) - 1 + (bits >> (23 - MANTISSA) & 1);
  return (rounded >> (23 - MANTISSA)) - ((127 - BIAS) << MANTISSA);
}

template <int MANTISSA, int BIAS> TL_DEVICE float decode_magnitude(uint32_t code) {
  if (code < 1 << MANTISSA) return code * bitcast<float>((128 - BIAS - MANTISSA) << 23);
  return bitcast<float>((code + ((127 - BIAS) << MANTISSA)) << (23 - MANTISSA));
}

TL_DEVICE uint32_t sign_of(float x) { return bitcast<uint32_t>(x) >> 31; }

struct fp8_e4_t {  // float8_e4m3fn, which saturates.
  uint8_t bits;
  fp8_e4_t() = default;
  TL_DEVICE explicit fp8_e4_t(float x) {
    bits = sign_of(x) << 7 | (x != x ? 0x7f : min(encode_magnitude<3, 7>(x), 0x7eu));
  }
  TL_DEVICE explicit operator float() const {
    const float magnitude = (bits & 0x7f) == 0x7f ? nan() : decode_magnitude<3, 7>(bits & 0x7f);
    return bits & 0x80 ? -magnitude : magnitude;
  }
};

// An 8-bit float with infinities and NaNs as IEEE 754 has them.
template <int MANTISSA, int BIAS> struct Float8 {
  static constexpr uint32_t INFINITE = 0x7f >> MANTISSA << MANTISSA;
  uint8_t bits;
  Float8() = default;
  TL_DEVICE explicit Float8(float x) {
    bits = sign_of(x) << 7 | (x != x ? 0x7f : min(encode_magnitude<MANTISSA, BIAS>(x), INFINITE));
  }
  TL_DEVICE explicit operator float() const {
    const uint32_t code = bits & 0x7f;
    const float magnitude = code < INFINITE ? decode_magnitude<MANTISSA, BIAS>(code) : code > INFINITE ? nan() : inf();
    return bits & 0x80 ? -magnitude : magnitude;
  }
};

using fp8_e5_t = Float8<2, 15>;

using fp8_e4_ieee_t = Float8<3, 7>;

// An 8-bit float with no infinity. The code of minus zero is its only NaN.
template <int MANTISSA, int BIAS> struct Float8Fnuz {
  uint8_t bits;
  Float8Fnuz() = default;
  TL_DEVICE explicit Float8Fnuz(float x) {
    const uint32_t code = encode_magnitude<MANTISSA, BIAS>(x);
    bits = code > 0x7f ? 0x80 : code ? sign_of(x) << 7 | code : 0;
  }
  TL_DEVICE explicit operator float() const {
    const float magnitude = decode_magnitude<MANTISSA, BIAS>(bits & 0x7f);
    return bits == 0x80 ? nan() : bits & 0x80 ? -magnitude : magnitude;
  }
};

using fp8_e4_fnuz_t = Float8Fnuz<3, 8>;

using fp8_e5_fnuz_t = Float8Fnuz<2, 16>;

struct fp8_e8_t {  // float8_e8m0fnu: a power of two, with no sign. Zero becomes the least.
  uint8_t bits;
  fp8_e8_t() = default;
  TL_DEVICE explicit fp8_e8_t(float x) {
    const uint32_t code = bitcast<uint32_t>(x) & 0x7fffffff;
    bits = code <= 0x400000 ? 0 : min((code + 0x400000) >> 23, 0xffu);
  }
  TL_DEVICE explicit operator float() const {
    return bits == 0xff ? nan() : bitcast<float>(bits ? bits << 23 : 0x400000);
  }
};

TL_DEVICE float saturate(float x) { return fminf(fmaxf(x, 0.0f), 1.0f); }

struct fp4_e2_t {  // float4_e2m1fn, which saturates, in the low half of a byte.
  uint8_t bits;
  fp4_e2_t() = default;
  // The code rises by 4 from 0 to 2, by 2 from there to 4, and by 1 to 6. Adding 2^23 rounds it to the even integer.
  TL_DEVICE explicit fp4_e2_t(float x) {
    const float half = fabsf(x) * 0.5f;
    const float code = 8388608.0f + 4 * saturate(half) + 2 * saturate(half - 1) + saturate(half - 2);
    bits = (bitcast<uint32_t>(code) | (x != x ? 1 : sign_of(x)) << 3) & 15;
  }
  // As a float16 these bits are 2^14 times too small.
  TL_DEVICE explicit operator float() const {
    return float(bitcast<half_t>(uint16_t(int(uint32_t(bits) << 28) >> 19 & 0x8e00))) * 16384.0f;
  }
};
