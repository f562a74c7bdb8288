/* What a set of schemas demands of an object's members and of an array's items. */
#include <math.h>
#include <string.h>

#include "text/grammar/schema_set.h"

/* ---- Members ---- */

json_t *set_names(const schema_reader *r, const schema_set *set) {
    json_t *names = json_object(), *value;
    const char *key;
    int failures = !names;
    for (size_t i = 0; i < set->count; i++)
        json_object_foreach (set_value(set, i, "properties"), key, value)
            failures |= json_object_set_new_nocheck(names, key, json_false());
    for (size_t i = 0; i < set->count; i++)
        for (size_t j = 0; (value = json_array_get(set_value(set, i, "required"), j)); j++)
            failures |= json_object_set_new(names, json_string_value(value), json_true());
    if (failures) grammar_no_memory(r->g);
    schema_spend(r, COMPARISON_COST * json_object_size(names));
    return names;
}

/* A schema that lists properties, and is silent on others, gets none: no one who wrote it expects any. */
bool set_takes_unnamed(const schema_set *set) {
    const json_t *others = set_find(set, "additionalProperties");
    if (others) return !json_is_false(others);
    for (size_t i = 0; i < set->count; i++) {
        const json_t *patterns = set_value(set, i, "patternProperties");
        json_t *properties = set_value(set, i, "properties"), *member;
        const char *key;
        if (json_object_size(patterns) || (properties && !json_object_size(properties))) return false;
        json_object_foreach (properties, key, member)
            if (!json_is_false(member)) return false;
    }
    return true;
}

void pattern_append_absence(buffer *patterns, const char *pattern) {
    /* Python's $ also matches before a closing newline. */
    buffer_printf(patterns, "^(?![^]*(?:%s))(?![^]*\n$)", pattern);
    buffer_append_byte(patterns, '\0');
}

bool key_has_pattern(const schema_reader *r, const char *key, const char *pattern, bool present) {
    buffer patterns = {0};
    if (present)
        buffer_append(&patterns, pattern, strlen(pattern) + 1);
    else
        pattern_append_absence(&patterns, pattern);
    if (patterns.failed) grammar_no_memory(r->g);
    const string_rule keys = {grammar_pattern(r->g, patterns.data, patterns.length), .most = NO_LIMIT};
    buffer_free(&patterns);
    return schema_spend(r, SCHEMA_COST) && string_allows(&keys, key, strlen(key));
}

/* Adds what a schema's `properties` and `patternProperties` ask of a member, and returns whether they surely cover it.
 * `member` may be NULL. */
static bool add_own_member(const schema_reader *r, const json_t *schema, member_key key, schema_set *member) {
    json_t *own = key.name ? json_object_get(json_member(schema, "properties"), key.name) : NULL, *value;
    if (member) set_add(r, member, own);
    bool covered = own;
    const char *pattern;
    json_object_foreach (json_member(schema, "patternProperties"), pattern, value) {
        const bool surely =
            key.name ? key_has_pattern(r, key.name, pattern, true) : key.pattern && strcmp(key.pattern, pattern) == 0;
        if (member && (surely || (key.name && !key_has_pattern(r, key.name, pattern, false))))
            set_add(r, member, value);
        covered |= surely;
    }
    return covered;
}

/* Whether the schema, or one within it that the value is known to fit, has a say in this member. */
static bool evaluates(const schema_reader *r, const schema_set *set, json_t *schema, member_key key, size_t depth) {
    static const char *const lists[] = {"allOf", "anyOf", "oneOf"};
    if (!json_is_object(schema) || depth > REFERENCE_DEPTH_MAX || !schema_spend(r, SCHEMA_COST)) return false;
    if (set_has(set, (set_part){schema, FIT}) &&
        (add_own_member(r, schema, key, NULL) || json_member(schema, "additionalProperties")))
        return true;
    for (size_t i = 0; i < COUNT(lists); i++)
        for (size_t j = 0; j < json_array_size(json_member(schema, lists[i])); j++)
            if (evaluates(r, set, json_array_get(json_member(schema, lists[i]), j), key, depth + 1)) return true;
    return evaluates(r, set, json_member(schema, "then"), key, depth + 1) ||
           evaluates(r, set, json_member(schema, "else"), key, depth + 1) ||
           evaluates(r, set, schema_target(r, schema), key, depth + 1);
}

schema_set set_of_member(const schema_reader *r, const schema_set *set, member_key key) {
    schema_reader inner = *r;
    if (key.name) inner.property = key.name;
    schema_set member = ANY_VALUE;
    for (size_t i = 0; i < set->count; i++) {
        json_t *schema = set->parts[i].schema, *unevaluated = set_value(set, i, "unevaluatedProperties");
        if (set->parts[i].kind != FIT) continue;
        if (!add_own_member(&inner, schema, key, &member))
            set_add(&inner, &member, json_member(schema, "additionalProperties"));
        if (unevaluated && !evaluates(r, set, schema, key, 0)) set_add(&inner, &member, unevaluated);
    }
    return member;
}

/* ---- Items ---- */

/* Before 2020, a tuple was an array in `items`, and what follows it was `additionalItems`. */
static const json_t *tuple_of(const json_t *schema, json_t **rest) {
    json_t *items = json_member(schema, "items");
    *rest = json_is_array(items) ? json_member(schema, "additionalItems") : items;
    return json_is_array(items) ? items : json_member(schema, "prefixItems");
}

/* The items that `contains` asks for are written first. */
static size_t contained_count(const schema_set *set, size_t part) {
    const json_t *least = set_value(set, part, "minContains");
    return !set_value(set, part, "contains") ? 0 : least ? (size_t)fmin(json_number_value(least), RULES_MAX) : 1;
}

schema_set set_of_item(const schema_reader *r, const schema_set *set, size_t index) {
    schema_set item = ANY_VALUE;
    for (size_t i = 0; i < set->count; i++) {
        if (set->parts[i].kind != FIT) continue;
        json_t *rest, *own = json_array_get(tuple_of(set->parts[i].schema, &rest), index);
        set_add(r, &item, own ? own : rest ? rest : set_value(set, i, "unevaluatedItems"));
        if (index < contained_count(set, i))
            set_add(r, &item, set_value(set, i, "contains"));
        else if (set_value(set, i, "maxContains"))
            set_forbid(r, &item, set_value(set, i, "contains"));
    }
    return item;
}

size_t set_tuple_length(const schema_set *set) {
    size_t length = 0;
    json_t *rest;
    for (size_t i = 0; i < set->count; i++)
        if (set->parts[i].kind == FIT)
            length = size_max(size_max(length, contained_count(set, i)),
                              json_array_size(tuple_of(set->parts[i].schema, &rest)));
    return length;
}

void set_item_counts(const schema_set *set, uint32_t *least, uint32_t *most) {
    set_counts(set, "minItems", "maxItems", least, most);
    for (size_t i = 0; i < set->count; i++) {
        const json_t *limit = set_value(set, i, "maxContains");
        *least = (uint32_t)size_max(*least, contained_count(set, i));
        if (limit && json_number_value(limit) < (double)contained_count(set, i)) *most = 0;
    }
}
