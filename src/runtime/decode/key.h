/* What a sequence's cache depends on beside its token ids. Two sequences may share cache only as far as both their
 * tokens and their keys agree. */
#pragma once

#include "runtime/image/image.h"

/* From `first` on, the cache depends on whatever has this digest: an image, or with a `first` of 0 something that
 * changes the whole model. Tokens [first, end) see each other, so they are cached all together or not at all. */
typedef struct {
    size_t first, end;
    uint8_t digest[DIGEST_BYTES];
} key_part;

/* Starts as {0}; free `parts`. */
typedef struct {
    key_part *parts; /* by `first`, and among equals in the order that they were added */
    size_t count, capacity;
} sequence_key;

/* False if memory runs out. */
bool key_add(sequence_key *key, size_t first, size_t end, const uint8_t digest[DIGEST_BYTES]);
/* Of `length` tokens that are the same in two sequences, how many have the same cache in both. */
size_t key_agreement(const sequence_key *a, const sequence_key *b, size_t length);
