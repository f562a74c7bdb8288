#include "text/tokenizer/vocabulary.h"

#include <stdlib.h>
#include <string.h>

bool string_table_set(string_table *table, int32_t id, const char *text, size_t length) {
    if (length > UINT32_MAX - table->text.length || !ARRAY_RESERVE(table->places, table->capacity, (size_t)id + 1))
        return false;
    while (table->count <= (size_t)id) table->places[table->count++] = (struct string_place){0};
    table->places[id] = (struct string_place){(uint32_t)table->text.length, (uint32_t)length};
    buffer_append(&table->text, text, length);
    return !table->text.failed;
}

void string_table_free(string_table *table) {
    buffer_free(&table->text);
    free(table->places);
    *table = (string_table){0};
}

struct vocabulary_slot {
    uint32_t hash; /* kept here, so that a probe reads a spelling only when it is all but certain to match */
    int32_t id;
};

/* Most spellings are under 16 bytes, so this takes them in a few loads, which overlap where they must. */
static uint32_t hash_text(const char *text, size_t length) {
    uint64_t hash = hash_mix(length);
    if (length < 4) {
        for (size_t i = 0; i < length; i++) hash ^= (uint64_t)(unsigned char)text[i] << 8 * i;
        return (uint32_t)(hash_mix(hash) >> 32);
    }
    for (size_t at = 0; at < length; at += 8) {
        uint32_t low, high;
        memcpy(&low, text + (at + 4 < length ? at : length - 4), 4);
        memcpy(&high, text + (at + 8 < length ? at + 4 : length - 4), 4);
        hash = hash_mix(hash ^ ((uint64_t)high << 32 | low));
    }
    return (uint32_t)(hash_mix(hash) >> 32);
}

/* The slot that holds the spelling, or the empty one where it belongs. */
static struct vocabulary_slot *find_slot(const vocabulary *v, const char *spelling, size_t length, uint32_t hash) {
    for (size_t i = hash;; i++) {
        struct vocabulary_slot *slot = &v->slots[i & v->slot_mask];
        if (slot->id == NO_TOKEN) return slot;
        if (slot->hash != hash) continue;
        const struct string_place place = v->spellings.places[slot->id];
        if (place.length == length && !memcmp(v->spellings.text.data + place.start, spelling, length)) return slot;
    }
}

gesso_status vocabulary_index(vocabulary *v, gesso_error *err) {
    const size_t slots = hash_slots_for(v->spellings.count);
    if (!(v->slots = malloc(slots * sizeof *v->slots))) return error_no_memory(err);
    memset(v->slots, 0xFF, slots * sizeof *v->slots); /* NO_TOKEN */
    v->slot_mask = slots - 1;
    for (int32_t id = 0; (size_t)id < v->spellings.count; id++) {
        size_t length;
        const char *spelling = string_table_get(&v->spellings, id, &length);
        const uint32_t hash = hash_text(spelling, length);
        if (length) *find_slot(v, spelling, length, hash) = (struct vocabulary_slot){hash, id};
        if (length > v->longest) v->longest = length;
    }
    return GESSO_OK;
}

int32_t vocabulary_find(const vocabulary *v, const char *spelling, size_t length) {
    return find_slot(v, spelling, length, hash_text(spelling, length))->id;
}

void vocabulary_free(vocabulary *v) {
    string_table_free(&v->spellings);
    free(v->scores);
    free(v->slots);
    *v = (vocabulary){0};
}
