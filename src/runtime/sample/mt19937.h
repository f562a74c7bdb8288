/* The Mersenne Twister, seeded and drawn from as Python's `random` does. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { MT19937_WORDS = 624 };

typedef struct {
    uint32_t words[MT19937_WORDS];
    size_t next;
} mt19937;

void mt19937_seed(mt19937 *t, uint64_t seed);
/* Uniform from 0 to `bound` - 1, which is not 0: random.randrange. */
uint32_t mt19937_below(mt19937 *t, uint32_t bound);
