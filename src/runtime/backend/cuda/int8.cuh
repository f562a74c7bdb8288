/* Quantizing a row to INT8, as int8.cu describes. Each thread holds eight adjacent values, and all lanes must call. */
#pragma once

#include "runtime/backend/cuda/common.cuh"

/* Multiplies eight lanes' values by the Hadamard matrix of 64, which is 8 times an orthogonal matrix. */
__device__ inline vec8 hadamard(vec8 x) {
#pragma unroll
    for (int bit = 1; bit < 8; bit *= 2) {
        vec8 next;
#pragma unroll
        for (int i = 0; i < 8; i++) next.v[i] = i & bit ? x.v[i ^ bit] - x.v[i] : x.v[i ^ bit] + x.v[i];
        const float sign = threadIdx.x & bit ? -1 : 1;
#pragma unroll
        for (int i = 0; i < 8; i++) x.v[i] = fmaf(sign, next.v[i], __shfl_xor_sync(ALL_LANES, next.v[i], bit));
    }
    return x;
}

/* Magnitudes are compared as bits, which puts a NaN above them all, so that it reaches the row's scale. */
__device__ inline uint32_t max_abs_bits(const vec8 &x) {
    uint32_t largest = 0;
    for (float value : x.v) largest = max(largest, __float_as_uint(value) & 0x7FFFFFFF);
    return largest;
}

/* A kernel may call this only once, since no barrier protects `slots` from a second call. */
__device__ inline float block_max(uint32_t size) {
    __shared__ uint32_t slots[WARP];
    const int lane = threadIdx.x % WARP;
    size = __reduce_max_sync(ALL_LANES, size);
    if (lane == 0) slots[threadIdx.x / WARP] = size;
    __syncthreads();
    return __uint_as_float(__reduce_max_sync(ALL_LANES, lane < blockDim.x / WARP ? slots[lane] : 0));
}

__device__ inline float int8_scale(float largest) { return largest * (1.0f / (127 * 8)); }

__device__ inline uint2 int8_codes(const vec8 &rotated, float largest) {
    constexpr float ROUNDER = 0x1.8p23f; /* leaves the nearest integer in the low bits of a sum */
    const float factor = 127 / fmaxf(largest, 1e-30f);
    uint32_t bits[8];
    for (int i = 0; i < 8; i++) bits[i] = __float_as_uint(fmaf(rotated.v[i], factor, ROUNDER));
    const auto four = [](const uint32_t *b) {
        return __byte_perm(__byte_perm(b[0], b[1], 0x40), __byte_perm(b[2], b[3], 0x40), 0x5410);
    };
    return {four(bits), four(bits + 4)};
}

/* For a thread block that holds row blockIdx.x. The thread's values go to `at`, if they are `real`. */
__device__ inline void store_quantized(const vec8 &x, bool real, int8_rows to, size_t at) {
    const vec8 rotated = hadamard(x);
    const float largest = block_max(max_abs_bits(rotated));
    if (real) *reinterpret_cast<uint2 *>(to.codes + at) = int8_codes(rotated, largest);
    if (threadIdx.x == 0) to.scales[blockIdx.x] = int8_scale(largest);
}
