#include "runtime/backend/cpu/kernels.h"

#ifdef __x86_64__
#include "runtime/backend/cpu/avx2/simd.h"

/* Given intrinsics, GCC starts all of a tile's products before any addition, and the sums spill to memory. */
INLINE ints add_pair_dots(ints sums, ints a, ints b) {
    ints products;
    __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
    return sums;
}

INLINE void store_rounded(void *to, floats v) {
    const __m256i wide = _mm256_cvtps_epi32(v);
    _mm_storeu_si128(to, _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
}

#include "runtime/backend/cpu/generic/int16_matmul.h"

const int16_kernels avx2_int16 = INT16_KERNELS;
#endif
