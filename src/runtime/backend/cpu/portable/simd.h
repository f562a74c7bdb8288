/* The vector primitives for any CPU: 16 bytes, which the compiler maps onto the architecture's baseline SIMD. */
#pragma once

#include "base/float16.h"

#define KERNEL static
enum { LANES = 4, ACCUMULATORS = 8 };
#include "runtime/backend/cpu/generic/types.h"

INLINE floats splat(float x) { return (floats){x, x, x, x}; }
INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }
INLINE unsigned lanes_reaching(floats v, float bar) {
    const ints bits = (v >= bar) & (ints){1, 2, 4, 8};
    return (unsigned)(bits[0] | bits[1] | bits[2] | bits[3]);
}

INLINE uints load_halves(const void *from) {
    uint16_t __attribute__((vector_size(LANES * 2))) halves;
    memcpy(&halves, from, sizeof halves);
    return __builtin_convertvector(halves, uints);
}

INLINE floats load_bf16(const void *from) { return (floats)(load_halves(from) << 16); }

/* f16_to_f32, in every lane. */
INLINE floats load_f16(const void *from) {
    const uints halves = load_halves(from), shifted = (halves & 0x7FFF) << 13;
    const uints special = (uints)((halves & 0x7C00) == 0x7C00) & 0x7F800000;
    return (floats)((uints)((floats)shifted * 0x1p112f) | special | (halves & 0x8000) << 16);
}

/* For values that float16 can hold, and NaN. Rounds to nearest, ties to even. */
INLINE void store_f16(void *to, floats v) {
    const uints size = (uints)v & 0x7FFFFFFF;
    const uints normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    const uints subnormal = (uints)((floats)size + 0.5f) & 0x7FF; /* the sum's last bit is worth 2^-24 */
    const uints finite = (uints)choose((floats)size < 0x1p-14f, (floats)subnormal, (floats)normal);
    const uints bits = finite | ((uints)(size > 0x7F800000) & 0x7FFF) | ((uints)v >> 16 & 0x8000);
    for (size_t i = 0; i < LANES; i++) memcpy((f16 *)to + i, &(f16){(f16)bits[i]}, sizeof(f16));
}

INLINE uints load_bytes(const uint8_t *from) { return (uints){from[0], from[1], from[2], from[3]}; }
