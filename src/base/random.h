/* Randomness from the operating system, for seeds and for ids. */
#pragma once

#include <sys/random.h>

#include "base/clock.h"

/* The result is below 2^53, so that it survives any JSON reader. */
static inline uint64_t random_fresh_seed(void) {
    uint64_t seed = 0;
    if (getrandom(&seed, sizeof seed, 0) != sizeof seed) seed = (uint64_t)(clock_ms() * 1e6) * 0x9E3779B97F4A7C15U;
    return seed >> 11;
}
