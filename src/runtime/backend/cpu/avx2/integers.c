/* AVX2 multiplies bytes only into 16-bit sums of pairs, and a block's products are added up in two such sums. They fit
 * in 2^15 with 4-bit codes (16 * 15 * 127), and once centred with 5 bits (16 * 16 * 127), or with 6 in blocks of 16
 * (8 * 32 * 127). On the way they may wrap around. With 8-bit levels even one pair could overflow, so those use 16-bit
 * activations, which costs no more than working around the overflow would. */
#include "runtime/backend/cpu/kernels.h"

#ifdef __x86_64__
#include "runtime/backend/cpu/avx2/simd.h"

enum { TILE_VECTORS = 2, TILE_HEIGHT = 5 };

INLINE bool is_wide(code_kind kind) { return level_bits(kind) == 8; }
INLINE size_t code_bytes(code_kind kind) { return is_wide(kind) ? 2 : 1; }

INLINE void store_codes(code_kind kind, void *to, floats q) {
    /* `operand` gives a quad's even bytes and then its odd ones, so 16-bit activations go in the order 0, 2, 1, 3. */
    const __m256i wide = _mm256_cvtps_epi32(is_wide(kind) ? _mm256_permute_ps(q, _MM_SHUFFLE(3, 1, 2, 0)) : (__m256)q);
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
    if (is_wide(kind))
        _mm_storeu_si128(to, shorts);
    else
        _mm_storel_epi64(to, _mm_packs_epi16(shorts, shorts));
}

INLINE uints look_up(const uint8_t levels[16], uints codes) {
    return (uints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)levels)),
                                      (__m256i)codes);
}

INLINE uints operand(code_kind kind, uints quads, size_t part) {
    return !is_wide(kind) ? quads : part ? (uints)_mm256_srli_epi16((__m256i)quads, 8) : quads & 0x00FF00FF;
}

INLINE uint32_t first_dots(code_kind kind, float low, float high) {
    if (is_wide(kind)) return (uint32_t)(int32_t)(low + high);
    return (uint16_t)(int32_t)low | (uint32_t)(int32_t)high << 16;
}

INLINE ints add_dots(code_kind kind, ints sums, uints codes, uints q) {
    __m256i result = is_wide(kind) ? _mm256_add_epi32((__m256i)sums, _mm256_madd_epi16((__m256i)codes, (__m256i)q))
                                   : _mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)codes, (__m256i)q));
    __asm__("" : "+x"(result)); /* or the compiler regroups the additions into trees, and runs out of registers */
    return (ints)result;
}

INLINE floats finish_dots(code_kind kind, ints sums) {
    return _mm256_cvtepi32_ps(is_wide(kind) ? (__m256i)sums : _mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)));
}

#include "runtime/backend/cpu/generic/integer_matmul.h"

const integer_kernels avx2_integers = INTEGER_KERNELS;
#endif
