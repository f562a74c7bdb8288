/* The files of this folder are written once and compiled for each instruction set. A set's simd.h defines
 *     KERNEL        how its functions are declared, with their target
 *     LANES         the floats in a vector
 *     ACCUMULATORS  the vectors of sums that a tile may keep in registers
 * then includes this file, and adds the primitives that C's operators lack. larger(a, b) is b where a is NaN.
 * lanes_reaching(v, bar) has bit i set where v[i] >= bar. */
#pragma once

#include <stdint.h>
#include <string.h>

#define INLINE KERNEL inline __attribute__((always_inline))
/* Loops over a tile must vanish, or its sums would live in memory. With a sanitizer's checks in every copy of the body,
 * that takes the compiler minutes, except in the small float kernels. */
#if defined(__SANITIZE_ADDRESS__) && !defined(UNROLL_UNDER_SANITIZERS)
#define UNROLL
#define LOOPS_STAY_ROLLED
#elif defined(__clang__) /* given a count, it would unroll before the bounds are known */
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

#ifdef LOOPS_STAY_ROLLED
#define ROLLED
#else
#define ROLLED _Pragma("GCC unroll 1")
#endif

typedef float floats __attribute__((vector_size(LANES * 4)));
typedef int32_t ints __attribute__((vector_size(LANES * 4)));
typedef uint32_t uints __attribute__((vector_size(LANES * 4)));

INLINE floats load(const void *from) {
    floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(float *to, floats v) { memcpy(to, &v, sizeof v); }

/* Loads the end of a row, of which `left` values remain. Other lanes get `filler`. */
INLINE floats load_some(const float *from, size_t left, float filler) {
    if (__builtin_expect(left >= LANES, 1)) return load(from);
    float lanes[LANES];
    for (size_t i = 0; i < LANES; i++) lanes[i] = i < left ? from[i] : filler;
    return load(lanes);
}

INLINE void store_some(float *to, size_t left, floats v) {
    if (__builtin_expect(left >= LANES, 1)) {
        store(to, v);
        return;
    }
    float lanes[LANES];
    store(lanes, v);
    for (size_t i = 0; i < left; i++) to[i] = lanes[i];
}

INLINE floats choose(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }

INLINE float lane_sum(floats v) {
    float lanes[LANES];
    store(lanes, v);
    UNROLL for (size_t half = LANES / 2; half; half /= 2) {
        UNROLL for (size_t i = 0; i < half; i++) lanes[i] += lanes[i + half];
    }
    return lanes[0];
}

INLINE float lane_max(floats v) {
    float lanes[LANES];
    store(lanes, v);
    UNROLL for (size_t half = LANES / 2; half; half /= 2) {
        UNROLL for (size_t i = 0; i < half; i++) lanes[i] = lanes[i] > lanes[i + half] ? lanes[i] : lanes[i + half];
    }
    return lanes[0];
}
