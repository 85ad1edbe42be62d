// `tl::wgmma_ss` and `tl::wgmma_rs`, for a kernel's own C. The instruction's text is put together at compile time.
#pragma once

namespace tl {

enum class DataType { kFloat16, kBFloat16, kTensorFloat32, kFloat8_e4m3, kFloat8_e5m2, kInt8, kUInt8, kFloat32, kInt32 };

struct Letters {
  char letters[96] = {};
  int length = 0;
  __device__ constexpr Letters operator+(const char* more) const {
    Letters all = *this;
    while (*more) all.letters[all.length++] = *more++;
    return all;
  }
  __device__ constexpr Letters operator+(int number) const {
    Letters all = number < 10 ? *this : *this + number / 10;
    all.letters[all.length++] = '0' + number % 10;
    return all;
  }
  __device__ constexpr Letters operator+(DataType type) const {
    const char* names[] = {".f16", ".bf16", ".tf32", ".e4m3", ".e5m2", ".s8", ".u8", ".f32", ".s32"};
    return *this + names[int(type)];
  }
};

// Inline assembly takes only a whole array of characters.
template <const Letters& L, int LEFT = L.length, int... AT> struct Chars : Chars<L, LEFT - 1, LEFT - 1, AT...> {};
template <const Letters& L, int... AT> struct Chars<L, 0, AT...> { static constexpr char text[] = {L.letters[AT]..., 0}; };

template <DataType A, DataType B, DataType C, int M, int N, int K, bool TA, bool TB, int SA, int SB, bool IN_REGISTERS>
struct WgmmaText {
  static constexpr bool is_float = C != DataType::kInt32, is_16_bits = A <= DataType::kBFloat16;
  static_assert(is_16_bits || !(TA || TB), "wgmma transposes only 16-bit operands");
  static_assert(!(IN_REGISTERS && TA), "wgmma cannot transpose an operand in registers");
  static constexpr Letters name = Letters() + "wgmma.mma_async.sync.aligned.m" + M + "n" + N + "k" + K + C + A + B;
  static constexpr Letters tail = Letters()
      + (!is_float ? "" : SA == 1 ? ", 1" : ", -1") + (!is_float ? "" : SB == 1 ? ", 1" : ", -1")
      + (!is_16_bits || IN_REGISTERS ? "" : TA ? ", 1" : ", 0") + (!is_16_bits ? "" : TB ? ", 1" : ", 0");
};

template <int REGISTERS, class Register, bool IN_REGISTERS> struct Wgmma;
#include <tile/wgmma_forms.cuh>

template <class Text, DataType C, int N, bool IN_REGISTERS, class Left>
TL_DEVICE void wgmma_of(Left a, uint64_t b, unsigned* c, bool keep) {
  if constexpr (C == DataType::kFloat32) {
    Wgmma<N / 2, float, IN_REGISTERS>::template run<Text>(a, b, reinterpret_cast<float*>(c), keep);
  } else {
    Wgmma<C == DataType::kFloat16 ? N / 4 : N / 2, unsigned, IN_REGISTERS>::template run<Text>(a, b, c, keep);
  }
}

template <DataType A, DataType B, DataType C, int M, int N, int K, bool TA, bool TB, int SA = 1, int SB = 1>
TL_DEVICE void wgmma_ss(uint64_t a, uint64_t b, unsigned* c, bool keep) {
  wgmma_of<WgmmaText<A, B, C, M, N, K, TA, TB, SA, SB, false>, C, N, false>(a, b, c, keep);
}

template <DataType A, DataType B, DataType C, int M, int N, int K, bool TA, bool TB, int SA = 1, int SB = 1>
TL_DEVICE void wgmma_rs(const unsigned* a, uint64_t b, unsigned* c, bool keep) {
  wgmma_of<WgmmaText<A, B, C, M, N, K, TA, TB, SA, SB, true>, C, N, true>(a, b, c, keep);
}

}  // namespace tl
