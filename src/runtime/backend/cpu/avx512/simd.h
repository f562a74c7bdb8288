/* The vector primitives for AVX-512: 32 registers of 16 floats. */
#pragma once

#include <immintrin.h>

#define KERNEL static __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq,avx512vnni")))
/* A Xeon's memory is far from its cores: on 16 of them, this makes decoding a sixth faster. */
#define FAR_BYTES 8192
enum { LANES = 16, ACCUMULATORS = 16 };
#include "runtime/backend/cpu/generic/types.h"

INLINE floats splat(float x) { return _mm512_set1_ps(x); }
INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE unsigned lanes_reaching(floats v, float bar) { return _mm512_cmp_ps_mask(v, splat(bar), _CMP_GE_OQ); }
INLINE floats load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE floats load_bf16(const void *from) {
    return (floats)((uints)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}
INLINE void store_f16(void *to, floats v) {
    _mm256_storeu_si256(to, _mm512_maskz_cvtps_ph(0xFFFF, v, _MM_FROUND_TO_NEAREST_INT));
}
INLINE uints load_bytes(const void *from) { return (uints)_mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
