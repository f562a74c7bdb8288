#include "text/jinja/value.h"

#include "base/size.h"

void jinja_push(jinja_run *r, list *items, value item) {
    items->items = jinja_grow(r, items->items, items->count, &items->capacity, sizeof item);
    items->items[items->count++] = item;
}

void jinja_extend(jinja_run *r, list *items, list more) {
    for (size_t i = 0; i < more.count; i++) jinja_push(r, items, more.items[i]);
}

value jinja_pair(jinja_run *r, value first, value second) {
    const list pair = {.items = jinja_allocate(r, 2, sizeof first), .count = 2};
    pair.items[0] = first;
    pair.items[1] = second;
    return list_value(VALUE_TUPLE, pair);
}

value jinja_new_dict(jinja_run *r, value_kind kind) {
    return (value){.kind = kind, .dict = jinja_allocate(r, 1, sizeof(dict))};
}

value *jinja_dict_find(jinja_run *r, const dict *d, value key) {
    jinja_spend(r, d->count / 4);
    for (size_t i = 0; i < d->count; i++) {
        const value *other = &d->entries[i].key;
        const bool strings = key.kind == VALUE_STRING && other->kind == VALUE_STRING;
        if (strings && other->string.length != key.string.length) continue;
        if (jinja_equal(r, key, *other)) return &d->entries[i].value;
    }
    return NULL;
}

static void add_entry(jinja_run *r, dict *d, value key, value item) {
    d->entries = jinja_grow(r, d->entries, d->count, &d->capacity, sizeof *d->entries);
    d->entries[d->count++] = (dict_entry){key, item};
}

void jinja_dict_set(jinja_run *r, dict *d, value key, value item) {
    value *present = jinja_dict_find(r, d, key);
    if (present)
        *present = item;
    else
        add_entry(r, d, key, item);
}

list jinja_dict_pairs(jinja_run *r, const dict *d) {
    list pairs = {0};
    for (size_t i = 0; i < d->count; i++) jinja_push(r, &pairs, jinja_pair(r, d->entries[i].key, d->entries[i].value));
    return pairs;
}

value jinja_from_json(jinja_run *r, const json_t *json) {
    if (json_is_string(json)) return string_value(string_at(json_string_value(json), json_string_length(json)));
    if (json_is_integer(json)) return integer_value(json_integer_value(json));
    if (json_is_real(json)) return float_value(json_real_value(json));
    if (json_is_boolean(json)) return boolean_value(json_is_true(json));
    if (!json_is_array(json) && !json_is_object(json)) return none_value();

    jinja_enter(r);
    value result = json_is_array(json) ? list_value(VALUE_LIST, (list){0}) : jinja_new_dict(r, VALUE_DICT);
    for (size_t i = 0; i < json_array_size(json); i++)
        jinja_push(r, &result.list, jinja_from_json(r, json_array_get(json, i)));
    const char *key;
    const json_t *member;
    json_object_foreach ((json_t *)json, key, member)
        add_entry(r, result.dict, text_value(key), jinja_from_json(r, member));
    jinja_leave(r);
    return result;
}

const char *jinja_type_name(value v) {
    static const char *const names[] = {
        [VALUE_UNDEFINED] = "an undefined value",
        [VALUE_NONE] = "none",
        [VALUE_BOOLEAN] = "a boolean",
        [VALUE_INTEGER] = "an integer",
        [VALUE_FLOAT] = "a float",
        [VALUE_STRING] = "a string",
        [VALUE_LIST] = "a list",
        [VALUE_TUPLE] = "a tuple",
        [VALUE_GENERATOR] = "a generator",
        [VALUE_RANGE] = "a range",
        [VALUE_DICT] = "a mapping",
        [VALUE_NAMESPACE] = "a namespace",
        [VALUE_LOOP] = "a loop",
        [VALUE_MACRO] = "a macro",
        [VALUE_BUILTIN] = "a function",
    };
    return names[v.kind];
}

void jinja_need_defined(jinja_run *r, value v) {
    if (v.kind != VALUE_UNDEFINED) return;
    if (v.string.length) jinja_fail(r, "'%.*s' is undefined", STRING_SHOWN(v.string));
    jinja_fail(r, "a value is undefined");
}

void jinja_fail_type(jinja_run *r, const char *what, const char *wanted, value got) {
    jinja_need_defined(r, got);
    jinja_fail(r, "%s needs %s, not %s", what, wanted, jinja_type_name(got));
}

int64_t jinja_need_integer(jinja_run *r, const char *what, value v) {
    if (!is_integral(v)) jinja_fail_type(r, what, "an integer", v);
    return v.integer;
}

string jinja_need_string(jinja_run *r, const char *what, value v) {
    if (v.kind != VALUE_STRING) jinja_fail_type(r, what, "a string", v);
    return v.string;
}

bool jinja_truth(value v) {
    if (is_number(v)) return number_of(v) != 0;
    switch (v.kind) {
    case VALUE_STRING: return v.string.length > 0;
    case VALUE_LIST:
    case VALUE_TUPLE: return v.list.count > 0;
    case VALUE_RANGE: return v.range.count > 0;
    case VALUE_DICT: return v.dict->count > 0;
    default: return !is_absent(v);
    }
}

/* The index of the first items that differ, or the shorter length. */
static size_t common_items(jinja_run *r, value a, value b) {
    const size_t count = size_min(jinja_length(r, a), jinja_length(r, b));
    size_t i = 0;
    jinja_enter(r);
    while (i < count && jinja_equal(r, jinja_item_at(a, i), jinja_item_at(b, i))) i++;
    jinja_leave(r);
    return i;
}

static bool dicts_equal(jinja_run *r, const dict *a, const dict *b) {
    bool equal = a->count == b->count;
    jinja_enter(r);
    for (size_t i = 0; equal && i < a->count; i++) {
        const value *other = jinja_dict_find(r, b, a->entries[i].key);
        equal = other && jinja_equal(r, a->entries[i].value, *other);
    }
    jinja_leave(r);
    return equal;
}

bool jinja_equal(jinja_run *r, value a, value b) {
    jinja_spend(r, 1);
    if (is_integral(a) && is_integral(b)) return a.integer == b.integer;
    if (is_number(a) && is_number(b)) return number_of(a) == number_of(b);
    if (a.kind != b.kind) return false;
    switch (a.kind) {
    case VALUE_STRING:
        if (a.string.length == b.string.length) jinja_spend(r, a.string.length / 64);
        return string_equal(a.string, b.string);
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_GENERATOR:
    case VALUE_RANGE: return jinja_length(r, a) == jinja_length(r, b) && common_items(r, a, b) == jinja_length(r, a);
    case VALUE_DICT: return dicts_equal(r, a.dict, b.dict);
    case VALUE_NAMESPACE: return a.dict == b.dict;
    case VALUE_LOOP: return a.loop == b.loop;
    case VALUE_MACRO: return a.macro.definition == b.macro.definition;
    case VALUE_BUILTIN: return a.builtin.function == b.builtin.function;
    default: return true;
    }
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

int jinja_compare(jinja_run *r, value a, value b) {
    jinja_spend(r, 1);
    if (is_integral(a) && is_integral(b)) return ORDER(a.integer, b.integer);
    if (is_number(a) && is_number(b)) return ORDER(number_of(a), number_of(b));
    if (a.kind == VALUE_STRING && b.kind == VALUE_STRING) { /* UTF-8 sorts as its code points do */
        const size_t shared = size_min(a.string.length, b.string.length);
        jinja_spend(r, shared / 64);
        const int order = shared ? memcmp(a.string.data, b.string.data, shared) : 0;
        return order ? order : ORDER(a.string.length, b.string.length);
    }
    if (holds_list(a) && a.kind == b.kind) {
        const size_t i = common_items(r, a, b);
        if (i == a.list.count || i == b.list.count) return ORDER(a.list.count, b.list.count);
        jinja_enter(r);
        const int order = jinja_compare(r, a.list.items[i], b.list.items[i]);
        jinja_leave(r);
        return order;
    }
    jinja_need_defined(r, a);
    jinja_need_defined(r, b);
    jinja_fail(r, "cannot order %s and %s", jinja_type_name(a), jinja_type_name(b));
}

/* A merge sort, not qsort: it must be stable, and a failed comparison jumps out of it. */
size_t *jinja_sort_order(jinja_run *r, list keys, bool falling) {
    size_t *from = jinja_allocate(r, keys.count, sizeof *from), *to = jinja_allocate(r, keys.count, sizeof *to);
    for (size_t i = 0; i < keys.count; i++) from[i] = i;
    for (size_t width = 1; width < keys.count; width *= 2) {
        for (size_t start = 0; start < keys.count; start += 2 * width) {
            const size_t middle = size_min(start + width, keys.count), end = size_min(middle + width, keys.count);
            for (size_t left = start, right = middle, i = start; i < end; i++) {
                bool take_left = left < middle;
                if (take_left && right < end) {
                    const int order = jinja_compare(r, keys.items[from[left]], keys.items[from[right]]);
                    take_left = falling ? order >= 0 : order <= 0;
                }
                to[i] = from[take_left ? left++ : right++];
            }
        }
        size_t *merged = to;
        to = from;
        from = merged;
    }
    return from;
}

size_t jinja_length(jinja_run *r, value v) {
    if (holds_list(v)) return v.list.count;
    switch (v.kind) {
    case VALUE_UNDEFINED: return 0;
    case VALUE_STRING: return jinja_character_count(r, v.string);
    case VALUE_RANGE: return v.range.count;
    case VALUE_DICT: return v.dict->count;
    default: jinja_fail(r, "%s has no length", jinja_type_name(v));
    }
}

list jinja_items(jinja_run *r, value v) {
    list items = {0};
    if (holds_list(v)) {
        items = (list){.items = v.list.items, .count = v.list.count}; /* no capacity: a push must copy */
    } else if (v.kind == VALUE_STRING) {
        for (size_t start = 0, end = 0; start < v.string.length; start = end) {
            jinja_next_character(v.string, &end);
            jinja_push(r, &items, string_value(string_part(v.string, start, end)));
        }
    } else if (v.kind == VALUE_RANGE) {
        for (size_t i = 0; i < v.range.count; i++) jinja_push(r, &items, jinja_item_at(v, i));
    } else if (v.kind == VALUE_DICT) {
        for (size_t i = 0; i < v.dict->count; i++) jinja_push(r, &items, v.dict->entries[i].key);
    } else if (v.kind != VALUE_UNDEFINED) {
        jinja_fail(r, "cannot iterate over %s", jinja_type_name(v));
    }
    jinja_spend(r, items.count);
    return items;
}

value jinja_item_at(value sequence, size_t index) {
    if (sequence.kind != VALUE_RANGE) return sequence.list.items[index];
    /* The sum is within the range; only the product may wrap. */
    return integer_value((int64_t)((uint64_t)sequence.range.start + index * (uint64_t)sequence.range.step));
}
