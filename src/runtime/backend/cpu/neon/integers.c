/* SDOT adds four products of signed bytes to each 32-bit lane. Flipping an 8-bit level's top bit centres it. */
#include "runtime/backend/cpu/kernels.h"

#ifdef HAVE_NEON_KERNELS
#include "runtime/backend/cpu/neon/simd.h"

enum { TILE_VECTORS = 4, TILE_HEIGHT = 4 };

INLINE size_t code_bytes(code_kind kind) {
    (void)kind;
    return 1;
}

INLINE void store_codes(code_kind kind, void *to, floats q) {
    (void)kind;
    const int16x4_t shorts = vmovn_s32(vcvtq_s32_f32((float32x4_t)q));
    const int8x8_t bytes = vmovn_s16(vcombine_s16(shorts, shorts));
    memcpy(to, &bytes, LANES);
}

INLINE uints look_up(const uint8_t levels[16], uints codes) {
    return (uints)vqtbl1q_u8(vld1q_u8(levels), (uint8x16_t)codes);
}

INLINE uints operand(code_kind kind, uints quads, size_t part) {
    (void)part;
    return level_bits(kind) == 8 ? quads ^ 0x80808080 : quads;
}

INLINE uint32_t first_dots(code_kind kind, float low, float high) {
    return level_bits(kind) == 8 ? 0 : (uint32_t)(int32_t)(low + high);
}

INLINE ints add_dots(code_kind kind, ints sums, uints codes, uints q) {
    (void)kind;
    return (ints)vdotq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)q);
}

INLINE floats finish_dots(code_kind kind, ints sums) {
    (void)kind;
    return (floats)vcvtq_f32_s32((int32x4_t)sums);
}

#include "runtime/backend/cpu/generic/integer_matmul.h"

const integer_kernels neon_integers = INTEGER_KERNELS;
#endif
