/* The vector primitives for Arm NEON with dot products: 32 registers of 4 floats. */
#pragma once

#include <arm_neon.h>

#if defined(__ARM_FEATURE_DOTPROD)
#define KERNEL static
#elif defined(__clang__)
#define KERNEL static __attribute__((target("dotprod")))
#else
#define KERNEL static __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
enum { LANES = 4, ACCUMULATORS = 16 };
#include "runtime/backend/cpu/generic/types.h"

INLINE floats splat(float x) { return (floats)vdupq_n_f32(x); }

INLINE floats multiply_add(floats a, floats b, floats c) {
    return (floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE floats larger(floats a, floats b) { return (floats)vmaxnmq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE unsigned lanes_reaching(floats v, float bar) {
    const ints bits = (v >= bar) & (ints){1, 2, 4, 8};
    return (unsigned)(bits[0] | bits[1] | bits[2] | bits[3]);
}
INLINE floats load_f16(const void *from) { return (floats)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE floats load_bf16(const void *from) { return (floats)vshll_n_u16(vld1_u16(from), 16); }
INLINE void store_f16(void *to, floats v) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)v))); }

INLINE uints load_bytes(const uint8_t *from) { return (uints){from[0], from[1], from[2], from[3]}; }
