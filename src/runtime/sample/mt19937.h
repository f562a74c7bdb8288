/* MT19937, seeded and drawn from as Python's `random` does. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { TWISTER_WORDS = 624 };

typedef struct {
    uint32_t words[TWISTER_WORDS];
    size_t next;
} twister;

void twister_seed(twister *t, uint64_t seed);
/* Uniform from 0 to `bound` - 1, which is not 0: random.randrange. */
uint32_t twister_below(twister *t, uint32_t bound);
