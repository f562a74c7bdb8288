/* Plain C has no dot product of bytes, so the codes are turned into floats and the activations are left as they are. */
#include "runtime/backend/cpu/kernels.h"
#include "runtime/backend/cpu/portable/simd.h"

enum { TILE_VECTORS = 2, TILE_HEIGHT = 4 };

INLINE size_t code_bytes(code_kind kind) {
    (void)kind;
    return sizeof(float);
}

INLINE float code_offset(code_kind kind) { return kind == CODES_4 ? 8 : kind == CODES_8 ? 128 : E2M1_RAISE; }

INLINE void store_codes(code_kind kind, void *to, floats q) {
    (void)kind;
    store(to, q);
}

INLINE uints unpack(code_kind kind, uints words, size_t part) {
    uints codes = words >> (uint32_t)(part % 4 * 8 + part / 4 * 4) & ((1U << code_bits(kind)) - 1);
    for (size_t i = 0; kind == CODES_E2M1 && i < LANES; i++) codes[i] = e2m1_levels[codes[i]];
    return (uints)(__builtin_convertvector((ints)codes, floats) - code_offset(kind));
}

INLINE ints add_dots(code_kind kind, ints sums, uints codes, uints q) {
    (void)kind;
    return (ints)multiply_add((floats)codes, (floats)q, (floats)sums);
}

INLINE floats finish_dots(code_kind kind, ints sums) {
    (void)kind;
    return (floats)sums;
}

#include "runtime/backend/cpu/generic/integer_matmul.h"

const integer_kernels portable_integers = INTEGER_KERNELS;
