/* Most changes to the bytes of a JSON text only break its syntax, which is not ours to parse. */
#include "fuzz/fuzz.h"
#include "runtime/sample/shuffle.h"

enum { MOST_PLACES = 4096, LONGEST_STRING = 400 };

/* A member of an object, or an item of an array. */
typedef struct {
    json_t *holder, *value;
    const char *key;
    size_t index;
} place;

typedef struct {
    place places[MOST_PLACES];
    size_t count;
    uint32_t random;
} document;

static size_t below(document *d, size_t count) { return mulberry32(&d->random) % count; }

static void list_places(document *d, json_t *holder) {
    place p = {.holder = holder};
    json_object_foreach (holder, p.key, p.value) {
        if (d->count < MOST_PLACES) d->places[d->count++] = p;
        list_places(d, p.value);
    }
    json_array_foreach (holder, p.index, p.value) {
        if (d->count < MOST_PLACES) d->places[d->count++] = p;
        list_places(d, p.value);
    }
}

static json_t *changed_string(const char *text, size_t length) {
    uint8_t bytes[LONGEST_STRING];
    memcpy(bytes, text, size_min(length, sizeof bytes));
    return json_stringn((const char *)bytes, LLVMFuzzerMutate(bytes, size_min(length, sizeof bytes), sizeof bytes));
}

/* NULL if it came out as no UTF-8. */
static json_t *new_value(document *d, const json_t *old) {
    static const char *const edges[] = {
        "0",     "1",        "-1",   "2",     "3",           "8",     "64",     "255",        "513",
        "65536", "16777216", "0.5",  "1e-40", "1e38",        "1e308", "-1e308", "2147483647", "4294967296",
        "true",  "false",    "null", "\"\"",  "\"\\u0000\"", "[]",    "{}",     "[[]]",       "9223372036854775807"};
    const size_t way = below(d, 4);
    if (way < 2 && json_is_string(old)) return changed_string(json_string_value(old), json_string_length(old));
    if (way < 2 && json_is_integer(old)) {
        const uint64_t n = (uint64_t)json_integer_value(old), near[] = {n + 1, n - 1, n * 2, n / 2, n + 8};
        return json_integer((json_int_t)near[below(d, COUNT(near))]);
    }
    if (way == 2) return json_deep_copy(d->places[below(d, d->count)].value);
    return json_loads(edges[below(d, COUNT(edges))], JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
}

static void change(document *d) {
    const place p = d->places[below(d, d->count)], other = d->places[below(d, d->count)];
    const size_t way = below(d, 8);
    if (way == 0)
        (void)(p.key ? json_object_del(p.holder, p.key) : json_array_remove(p.holder, p.index));
    else if (way == 1 && !p.key)
        json_array_insert_new(p.holder, p.index, json_deep_copy(other.value));
    else if (way == 1 && other.key)
        json_object_set_new(p.holder, other.key, json_deep_copy(other.value));
    else if (p.key)
        json_object_set_new(p.holder, p.key, new_value(d, p.value));
    else
        json_array_set_new(p.holder, p.index, new_value(d, p.value));
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed) {
    static document d;
    d.count = 0;
    d.random = seed;
    json_t *root = below(&d, 8) ? json_loadb((const char *)data, size, JSON_ALLOW_NUL, NULL) : NULL;
    list_places(&d, root);
    if (d.count) change(&d);
    const size_t needed = d.count ? json_dumpb(root, NULL, 0, JSON_COMPACT) : SIZE_MAX;
    size = needed <= room ? json_dumpb(root, (char *)data, room, JSON_COMPACT) : LLVMFuzzerMutate(data, size, room);
    json_decref(root);
    return size;
}
