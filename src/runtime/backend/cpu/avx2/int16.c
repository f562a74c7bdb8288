#include "runtime/backend/cpu/kernels.h"

#ifdef __x86_64__
#include "runtime/backend/cpu/avx2/simd.h"

INLINE ints add_pair_dots(ints sums, ints a, ints b) {
    __m256i result = _mm256_add_epi32((__m256i)sums, _mm256_madd_epi16((__m256i)a, (__m256i)b));
    __asm__("" : "+x"(result)); /* or the compiler starts all the products first, and runs out of registers */
    return (ints)result;
}

INLINE void store_rounded(void *to, floats v) {
    const __m256i wide = _mm256_cvtps_epi32(v);
    _mm_storeu_si128(to, _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
}

#include "runtime/backend/cpu/generic/int16_matmul.h"

const int16_kernels avx2_int16 = INT16_KERNELS;
#endif
