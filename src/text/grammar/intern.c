#include "text/grammar/intern.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"

static uint32_t hash_of(const char *key, size_t length) {
    uint64_t hash = length;
    for (size_t i = 0; i < length; i += sizeof hash) {
        uint64_t word = 0;
        if (length - i >= sizeof word)
            memcpy(&word, key + i, sizeof word);
        else
            memcpy(&word, key + i, length - i);
        hash = (hash ^ word) * 0x9E3779B97F4A7C15U;
        hash ^= hash >> 32;
    }
    return (uint32_t)hash;
}

static bool grow(interner *table) {
    const size_t count = size_max(64, table->slot_count * 4);
    uint32_t *slots = calloc(count, sizeof *slots);
    if (!slots) return false;
    for (uint32_t number = 0; number < table->count; number++) {
        size_t at = table->entries[number].hash & (count - 1);
        while (slots[at]) at = (at + 1) & (count - 1);
        slots[at] = number + 1;
    }
    free(table->slots);
    table->slots = slots;
    table->slot_count = count;
    return true;
}

uint32_t intern(interner *table, const void *key, size_t length) {
    if (table->failed || (table->failed = table->count * 2 >= table->slot_count && !grow(table))) return 0;
    const uint32_t hash = hash_of(key, length);
    size_t at = hash & (table->slot_count - 1);
    for (; table->slots[at]; at = (at + 1) & (table->slot_count - 1)) {
        const uint32_t number = table->slots[at] - 1;
        const struct intern_entry *entry = &table->entries[number];
        if (entry->hash == hash && entry->length == length &&
            (!length || !memcmp(interned(table, number), key, length)))
            return number;
    }
    const size_t start = table->keys.length;
    buffer_append(&table->keys, key, length);
    buffer_append(&table->keys, &(uint64_t){0}, -length % sizeof(uint64_t));
    table->failed = table->keys.failed || table->keys.length > UINT32_MAX ||
                    !ARRAY_RESERVE(table->entries, table->capacity, table->count + 1);
    if (table->failed) return 0;
    table->entries[table->count++] = (struct intern_entry){(uint32_t)start, (uint32_t)length, hash};
    table->slots[at] = (uint32_t)table->count;
    return table->slots[at] - 1;
}

void interner_free(interner *table) {
    buffer_free(&table->keys);
    free(table->entries);
    free(table->slots);
    *table = (interner){0};
}

static int by_number(const void *left, const void *right) {
    const uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

size_t sort_distinct(uint32_t *numbers, size_t count) {
    if (count > 1) qsort(numbers, count, sizeof *numbers, by_number);
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (!kept || numbers[i] != numbers[kept - 1]) numbers[kept++] = numbers[i];
    return kept;
}
