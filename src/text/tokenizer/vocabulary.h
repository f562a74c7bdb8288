/* The vocabulary: from a token's id to its spelling, and back. A spelling is the token's piece as tokenizer.json writes
 * it, such as "Ġthe" or "<0x0A>", before the decoder turns it into bytes. */
#pragma once

#include "text/tokenizer.h"

enum { MOST_TOKENS = 1 << 22 };

/* A string for each id, all in one allocation. Starts as {0}. */
typedef struct {
    buffer text;
    struct string_place {
        uint32_t start, length;
    } * places; /* [count] */
    size_t count, capacity;
} string_table;

/* Ids that are skipped get the empty string. `id` is below MOST_TOKENS. */
bool string_table_set(string_table *table, int32_t id, const char *text, size_t length);
void string_table_free(string_table *table);

/* Empty for an id beyond the table. */
static inline const char *string_table_get(const string_table *table, int32_t id, size_t *length) {
    const bool known = id >= 0 && (size_t)id < table->count;
    *length = known ? table->places[id].length : 0;
    return known ? table->text.data + table->places[id].start : "";
}

/* Starts as {0}. Fill in `spellings`, then call vocabulary_index. */
typedef struct {
    string_table spellings;
    double *scores; /* of a Unigram model, by id; else NULL */
    size_t score_capacity;
    size_t longest;                /* of the spellings that are indexed, in bytes */
    struct vocabulary_slot *slots; /* [slot_mask + 1], open addressing */
    size_t slot_mask;
} vocabulary;

/* Makes the spellings searchable. Those set later are not found. */
gesso_status vocabulary_index(vocabulary *v, gesso_error *err);
/* The id, or NO_TOKEN. */
int32_t vocabulary_find(const vocabulary *v, const char *spelling, size_t length);
void vocabulary_free(vocabulary *v);

static inline bool token_list_append(token_list *list, int32_t id) {
    if (list->count == list->capacity && !ARRAY_RESERVE(list->ids, list->capacity, list->count + 1)) return false;
    list->ids[list->count++] = id;
    return true;
}

/* Spreads every bit of a key over the high half of the result. */
static inline uint64_t hash_mix(uint64_t key) { return (key ^ key >> 29) * 0x9E3779B97F4A7C15U; }

/* A power of two of slots that `count` entries fill to at most a half. */
static inline size_t hash_slots_for(size_t count) {
    size_t slots = 16;
    while (slots < 2 * count) slots *= 2;
    return slots;
}
