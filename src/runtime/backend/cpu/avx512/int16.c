#include "runtime/backend/cpu/kernels.h"

#ifdef __x86_64__
#include "runtime/backend/cpu/avx512/simd.h"

/* Given the intrinsic, GCC copies each sum to another register and back. */
INLINE ints add_pair_dots(ints sums, ints a, ints b) {
    __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

INLINE void store_rounded(void *to, floats v) {
    _mm256_storeu_si256(to, _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(v)));
}

#include "runtime/backend/cpu/generic/int16_matmul.h"

const int16_kernels avx512_int16 = INT16_KERNELS;
#endif
