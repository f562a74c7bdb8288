/* Plain C has no dot product of bytes, so the codes are turned into floats and the activations are left as they are. */
#include "backend/cpu/portable/simd.h"

enum { TILE_VECTORS = 2, TILE_HEIGHT = 4 };

INLINE size_t code_bytes(size_t bits) {
    (void)bits;
    return sizeof(float);
}

INLINE float code_offset(size_t bits) { return bits == 4 ? 8 : 128; }

INLINE void store_codes(size_t bits, void *to, floats q) {
    (void)bits;
    store(to, q);
}

INLINE uints unpack(size_t bits, uints words, size_t part) {
    const uints codes = words >> (uint32_t)(part % 4 * 8 + part / 4 * 4) & ((1U << bits) - 1);
    return (uints)(__builtin_convertvector((ints)codes, floats) - code_offset(bits));
}

INLINE ints add_dots(size_t bits, ints sums, uints codes, uints q) {
    (void)bits;
    return (ints)multiply_add((floats)codes, (floats)q, (floats)sums);
}

INLINE floats finish_dots(size_t bits, ints sums) {
    (void)bits;
    return (floats)sums;
}

#include "backend/cpu/generic/integers.h"

const integer_kernels portable_integers = INTEGER_KERNELS;
