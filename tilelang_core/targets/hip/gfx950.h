// CDNA 4 has an instruction that rounds to bfloat16.

struct bfloat16_t {
  __bf16 number;
  bfloat16_t() = default;
  TL_DEVICE explicit bfloat16_t(float x) : number(x) {}
  TL_DEVICE explicit operator float() const { return bitcast<float>(uint32_t(bitcast<uint16_t>(number)) << 16); }
};
