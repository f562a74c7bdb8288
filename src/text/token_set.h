/* A token bitmask: one bit for each token, from the low bit of the first word on. Grammars write these, and samplers
 * read them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/shared_inline.h"

SHARED_INLINE size_t token_set_words(size_t vocabulary) { return (vocabulary + 31) / 32; }
SHARED_INLINE bool token_set_has(const uint32_t *set, uint32_t id) { return set[id / 32] >> id % 32 & 1; }
static inline void token_set_add(uint32_t *set, uint32_t id) { set[id / 32] |= 1U << id % 32; }
