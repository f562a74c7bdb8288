/* The vector primitives for AVX2 with FMA and F16C: 16 registers of 8 floats. */
#pragma once

#include <immintrin.h>

#define KERNEL static __attribute__((target("avx2,fma,f16c")))
enum { LANES = 8, ACCUMULATORS = 12 };
#include "runtime/backend/cpu/generic/types.h"

INLINE floats splat(float x) { return _mm256_set1_ps(x); }
INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE unsigned lanes_reaching(floats v, float bar) { return (unsigned)_mm256_movemask_ps((floats)(v >= bar)); }
INLINE floats load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE floats load_bf16(const void *from) {
    return (floats)((uints)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
}
INLINE void store_f16(void *to, floats v) { _mm_storeu_si128(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
INLINE uints load_bytes(const void *from) { return (uints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
