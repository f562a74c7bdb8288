/* VNNI adds a dot product of four unsigned and four signed bytes to each 32-bit lane, for codes of any width. */
#include "runtime/backend/cpu/kernels.h"

#ifdef __x86_64__
#include "runtime/backend/cpu/avx512/simd.h"

enum { TILE_VECTORS = 2, TILE_HEIGHT = 6 };

INLINE size_t code_bytes(code_kind kind) {
    (void)kind;
    return 1;
}

INLINE void store_codes(code_kind kind, void *to, floats q) {
    (void)kind;
    _mm_storeu_si128(to, _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(q)));
}

INLINE uints look_up(const uint8_t levels[16], uints codes) {
    return (uints)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xFFFF, _mm_loadu_si128((const void *)levels)),
                                      (__m512i)codes);
}

INLINE uints operand(code_kind kind, uints quads, size_t part) {
    (void)kind, (void)part;
    return quads;
}

INLINE uint32_t first_dots(code_kind kind, float low, float high) {
    (void)kind;
    return (uint32_t)(int32_t)(low + high);
}

INLINE ints add_dots(code_kind kind, ints sums, uints codes, uints q) {
    (void)kind;
    return (ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)q);
}

INLINE floats finish_dots(code_kind kind, ints sums) {
    (void)kind;
    return _mm512_cvtepi32_ps((__m512i)sums);
}

#include "runtime/backend/cpu/generic/integer_matmul.h"

const integer_kernels avx512_integers = INTEGER_KERNELS;
#endif
