/* A bump allocator that lays buffers out in one allocation. The same code runs twice: with no memory to find the size,
 * and then with it. */
#pragma once

#include "base/size.h"

typedef struct {
    char *memory; /* or NULL */
    size_t alignment, bytes;
} carver;

static inline void *carve(carver *c, size_t bytes) {
    void *part = c->memory ? c->memory + c->bytes : NULL;
    c->bytes += round_up(bytes, c->alignment);
    return part;
}
