/* Large zeroed blocks that become resident only as they are touched. */
#pragma once

#include <stddef.h>

/* 256-byte aligned; NULL when there is no room. */
void *block_new(size_t bytes);
void block_free(void *block); /* accepts NULL */

/* Lays many allocations end to end in large blocks, so that even the small ones lie in huge pages. A block is freed
 * with the last of its allocations. Starts as {0}; one thread at a time. */
typedef struct {
    struct slab *current;
} arena;

/* Zeroed and 64-byte aligned; NULL when there is no room. */
void *arena_take(arena *a, size_t bytes);
void arena_give_back(void *memory); /* accepts NULL */
/* Allocations stay valid after their arena is closed. */
void arena_close(arena *a);
