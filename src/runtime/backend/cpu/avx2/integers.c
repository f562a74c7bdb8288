/* AVX2 multiplies bytes only into 16-bit sums of pairs. With 4-bit codes a whole block's sum fits: 16 * 15 * 127 is
 * under 2^15, and so is E2M1's 8 * 24 * 127. With 8-bit codes even one pair could overflow, so those use 16-bit
 * activations, which costs no more than working around the overflow would. */
#include "runtime/backend/cpu/kernels.h"

#ifdef __x86_64__
#include "runtime/backend/cpu/avx2/simd.h"

enum { TILE_VECTORS = 2, TILE_HEIGHT = 5 };

INLINE size_t code_bytes(code_kind kind) { return code_bits(kind) / 4; }

INLINE float code_offset(code_kind kind) {
    (void)kind;
    return 0;
}

INLINE void store_codes(code_kind kind, void *to, floats q) {
    /* unpack gives a word's even bytes and then its odd ones, so 16-bit activations go in the order 0, 2, 1, 3. */
    const __m256i wide =
        _mm256_cvtps_epi32(kind != CODES_8 ? (__m256)q : _mm256_permute_ps(q, _MM_SHUFFLE(3, 1, 2, 0)));
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
    if (kind != CODES_8)
        _mm_storel_epi64(to, _mm_packs_epi16(shorts, shorts));
    else
        _mm_storeu_si128(to, shorts);
}

INLINE uints unpack(code_kind kind, uints words, size_t part) {
    if (kind == CODES_8) return part ? (uints)_mm256_srli_epi16((__m256i)words, 8) : words & 0x00FF00FF;
    const uints codes = (part ? words >> 4 : words) & 0x0F0F0F0F;
    const __m256i levels = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)e2m1_levels));
    return kind == CODES_4 ? codes : (uints)_mm256_shuffle_epi8(levels, (__m256i)codes);
}

INLINE ints add_dots(code_kind kind, ints sums, uints codes, uints q) {
    __m256i result = kind != CODES_8 ? _mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)codes, (__m256i)q))
                                     : _mm256_add_epi32((__m256i)sums, _mm256_madd_epi16((__m256i)codes, (__m256i)q));
    __asm__("" : "+x"(result)); /* or the compiler regroups the additions into trees, and runs out of registers */
    return (ints)result;
}

INLINE floats finish_dots(code_kind kind, ints sums) {
    return _mm256_cvtepi32_ps(kind != CODES_8 ? _mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)) : (__m256i)sums);
}

#include "runtime/backend/cpu/generic/integer_matmul.h"

const integer_kernels avx2_integers = INTEGER_KERNELS;
#endif
