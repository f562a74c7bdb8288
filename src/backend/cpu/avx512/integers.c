/* VNNI adds four products of an unsigned byte and a signed one to each 32-bit lane, which suits both widths. */
#include "backend/cpu/kernels.h"

#ifdef __x86_64__
#include "backend/cpu/avx512/simd.h"

enum { TILE_VECTORS = 2, TILE_HEIGHT = 6 };

INLINE size_t code_bytes(size_t bits) {
    (void)bits;
    return 1;
}

INLINE float code_offset(size_t bits) {
    (void)bits;
    return 0;
}

INLINE void store_codes(size_t bits, void *to, floats q) {
    (void)bits;
    _mm_storeu_si128(to, _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(q)));
}

INLINE uints unpack(size_t bits, uints words, size_t part) {
    return bits == 8 ? words : (part ? words >> 4 : words) & 0x0F0F0F0F;
}

INLINE ints add_dots(size_t bits, ints sums, uints codes, uints q) {
    (void)bits;
    return (ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)q);
}

INLINE floats finish_dots(size_t bits, ints sums) {
    (void)bits;
    return _mm512_cvtepi32_ps((__m512i)sums);
}

#include "backend/cpu/generic/integers.h"

const integer_kernels avx512_integers = INTEGER_KERNELS;
#endif
