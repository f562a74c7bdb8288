/* Plain C has no dot product of bytes, so the codes are turned into floats and the activations are left as they are. */
#include "runtime/backend/cpu/kernels.h"
#include "runtime/backend/cpu/portable/simd.h"

#define UNROLL_QUADS ROLLED
enum { TILE_VECTORS = 2, TILE_HEIGHT = 4 };

INLINE size_t code_bytes(code_kind kind) {
    (void)kind;
    return sizeof(float);
}

INLINE void store_codes(code_kind kind, void *to, floats q) {
    (void)kind;
    store(to, q);
}

INLINE uints look_up(const uint8_t levels[16], uints codes) {
    uint8_t bytes[sizeof codes];
    memcpy(bytes, &codes, sizeof codes);
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = levels[bytes[i]];
    return (uints)load(bytes);
}

INLINE uints operand(code_kind kind, uints quads, size_t part) {
    return (uints)(__builtin_convertvector((ints)(quads >> (uint32_t)(part * 8) & 255), floats) - code_centre(kind));
}

INLINE uint32_t first_dots(code_kind kind, float low, float high) {
    (void)kind, (void)low, (void)high;
    return 0;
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
