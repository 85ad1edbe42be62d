// A warp's product by multiply-adds, on operands that lie as for mma.sync's m16n8k8.

TL_DEVICE float2 pair_from(const float* pair, int lane) {
  return {__shfl_sync(0xffffffffu, pair[0], lane), __shfl_sync(0xffffffffu, pair[1], lane)};
}
TL_DEVICE float2 pair_from(const void* bfloat16_pair, int lane) {
  const uint32_t bits = __shfl_sync(0xffffffffu, *(const uint32_t*)bfloat16_pair, lane);
  return {bitcast<float>(bits << 16), bitcast<float>(bits & 0xffff0000u)};
}

// Each of four neighbouring lanes holds two of the eight values of k.
template <int ROWS, int COLUMNS, int A_PITCH, int B_PITCH, class T>
TL_DEVICE void warp_fma(const T* a, const T* b, float* c) {
  const int lane = threadIdx.x % 32;
  #pragma unroll 1
  for (int holder = 0; holder < 4; ++holder) {
    float2 left[2 * ROWS];
    #pragma unroll
    for (int i = 0; i < 2 * ROWS; ++i) left[i] = pair_from(a + i / 2 * A_PITCH + i % 2 * 2, lane / 4 * 4 + holder);
    #pragma unroll
    for (int j = 0; j < 2 * COLUMNS; ++j) {
      const float2 right = pair_from(b + j / 2 * B_PITCH, lane % 4 * 8 + j % 2 * 4 + holder);
      #pragma unroll
      for (int i = 0; i < 2 * ROWS; ++i) {
        float& sum = c[(i / 2 * COLUMNS + j / 2) * 4 + i % 2 * 2 + j % 2];
        sum = fmaf(left[i].y, right.y, fmaf(left[i].x, right.x, sum));
      }
    }
  }
}
