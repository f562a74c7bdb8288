/* Numbers runs of bytes, from 0 in the order first seen, so that equal things get equal numbers. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"

/* Starts as {0}. */
typedef struct {
    buffer keys; /* each starts at a multiple of 8 */
    struct intern_entry {
        uint32_t start, length, hash;
    } * entries;
    size_t count, capacity;
    uint32_t *slots; /* one more than a number, or 0 */
    size_t slot_count;
    bool failed; /* memory ran out; numbers given since then are 0 */
} interner;

/* A new key gets the number `count` had before. `key` may not point into the table. */
uint32_t intern(interner *table, const void *key, size_t length);
void interner_free(interner *table);

/* Valid until the next `intern`. */
static inline const void *interned(const interner *table, uint32_t number) {
    return table->keys.data + table->entries[number].start;
}

static inline size_t interned_length(const interner *table, uint32_t number) { return table->entries[number].length; }

/* Puts numbers in rising order without repeats, so that equal sets make equal keys. Returns how many are left. */
size_t sort_distinct(uint32_t *numbers, size_t count);
