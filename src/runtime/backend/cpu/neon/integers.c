/* SDOT adds four products of signed bytes to each 32-bit lane. Flipping an 8-bit code's top bit takes 128 off it. */
#include "runtime/backend/cpu/kernels.h"

#ifdef HAVE_NEON_KERNELS
#include "runtime/backend/cpu/neon/simd.h"

enum { TILE_VECTORS = 4, TILE_HEIGHT = 4 };

INLINE size_t code_bytes(code_kind kind) {
    (void)kind;
    return 1;
}

INLINE float code_offset(code_kind kind) { return kind == CODES_8 ? 128 : 0; }

INLINE void store_codes(code_kind kind, void *to, floats q) {
    (void)kind;
    const int16x4_t shorts = vmovn_s32(vcvtq_s32_f32((float32x4_t)q));
    const int8x8_t bytes = vmovn_s16(vcombine_s16(shorts, shorts));
    memcpy(to, &bytes, LANES);
}

INLINE uints unpack(code_kind kind, uints words, size_t part) {
    if (kind == CODES_8) return words ^ 0x80808080;
    const uints codes = part ? (uints)vshrq_n_u8((uint8x16_t)words, 4) : words & 0x0F0F0F0F;
    return kind == CODES_4 ? codes : (uints)vqtbl1q_u8(vld1q_u8(e2m1_levels), (uint8x16_t)codes);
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
