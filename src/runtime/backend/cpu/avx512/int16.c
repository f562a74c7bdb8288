#include "runtime/backend/cpu/kernels.h"

#ifdef __x86_64__
#include "runtime/backend/cpu/avx512/simd.h"

INLINE ints add_pair_dots(ints sums, ints a, ints b) {
    __m512i result = _mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
    __asm__("" : "+v"(result)); /* or the compiler copies the sums from register to register */
    return (ints)result;
}

INLINE void store_rounded(void *to, floats v) {
    _mm256_storeu_si256(to, _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(v)));
}

#include "runtime/backend/cpu/generic/int16_matmul.h"

const int16_kernels avx512_int16 = INT16_KERNELS;
#endif
