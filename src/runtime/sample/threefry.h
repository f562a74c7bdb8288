/* MLX's random words and the distributions made from them, so that a seed gives the same reply there and here.
 * Any one word can be computed without the others. Shared by host code and CUDA kernels. */
#pragma once

#include <math.h>
#include <stdint.h>

#include "base/shared_inline.h"

typedef struct {
    uint32_t first, second;
} random_key;

SHARED_INLINE void threefry_round(random_key *x, int rotation) {
    x->first += x->second;
    x->second = (x->second << rotation | x->second >> (32 - rotation)) ^ x->first;
}

/* Threefry-2x32 with 20 rounds. */
SHARED_INLINE random_key threefry(random_key key, uint32_t counter0, uint32_t counter1) {
    const uint32_t schedule[3] = {key.first, key.second, key.first ^ key.second ^ 0x1BD11BDAU};
    random_key x = {counter0 + key.first, counter1 + key.second};
    for (uint32_t i = 1; i <= 5; i++) {
        threefry_round(&x, i % 2 ? 13 : 17);
        threefry_round(&x, i % 2 ? 15 : 29);
        threefry_round(&x, i % 2 ? 26 : 16);
        threefry_round(&x, i % 2 ? 6 : 24);
        x.first += schedule[i % 3];
        x.second += schedule[(i + 1) % 3] + i;
    }
    return x;
}

/* Word `index` of a draw of `count`. One block of Threefry fills one place in each half of the draw. */
SHARED_INLINE uint32_t random_word_at(random_key key, uint32_t index, uint32_t count) {
    const uint32_t half = count - count / 2, block = index < half ? index : index - half;
    const random_key words = threefry(key, block, block + half < count ? block + half : 0);
    return index < half ? words.first : words.second;
}

/* In [0, 1). The conversion rounds to nearest; it is not a shift into the mantissa. */
SHARED_INLINE float random_uniform(uint32_t word) {
    const float u = (float)word * 0x1p-32f;
    return u < 1 ? u : 0x1.fffffep-1f;
}

SHARED_INLINE float random_gumbel(uint32_t word) { return -logf(-logf(random_uniform(word))); }
