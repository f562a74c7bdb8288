#include "grammar/schema_set.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "grammar/formats.h"

enum { REFERENCE_DEPTH_MAX = 32, SCHEMA_COST = 200, COMPARISON_COST = 4 };

json_t *schema_resolve(json_t *root, const char *reference) {
    if (!reference || *reference != '#') return NULL;
    const char *at = reference + 1;
    buffer key = {0};
    json_t *place = root;
    while (place && *at == '/') {
        buffer_truncate(&key, 0);
        for (at++; *at && *at != '/'; at++) {
            char byte = *at;
            if (byte == '~' && (at[1] == '0' || at[1] == '1')) {
                byte = *++at == '0' ? '~' : '/';
            } else if (byte == '%' && isxdigit((unsigned char)at[1]) && isxdigit((unsigned char)at[2])) {
                byte = (char)strtol((const char[]){at[1], at[2], '\0'}, NULL, 16);
                at += 2;
            }
            buffer_append_byte(&key, byte);
        }
        const char *name = buffer_text(&key);
        place = json_is_array(place) ? json_array_get(place, strtoul(name, NULL, 10)) : json_object_get(place, name);
    }
    if (*at || key.failed) place = NULL;
    buffer_free(&key);
    return place;
}

rule_id schema_refuse(const schema_reader *r, const char *keyword, const char *complaint) {
    if (!r->property) return grammar_fail(r->g, GESSO_UNSUPPORTED, "\"%s\" %s", keyword, complaint);
    return grammar_fail(r->g, GESSO_UNSUPPORTED, "\"%s\", under the property \"%.80s\", %s", keyword, r->property,
                        complaint);
}

static bool spend(const schema_reader *r, size_t cost) {
    if (!budget_spend(&r->g->budget, cost)) grammar_fail(r->g, GESSO_UNSUPPORTED, "it is too large to enforce");
    return !grammar_failed(r->g);
}

/* ---- Keywords ---- */

static bool is_anything(const json_t *v) { return v; }
static bool is_number(const json_t *v) { return json_is_number(v); }
static bool is_object(const json_t *v) { return json_is_object(v); }
static bool is_array(const json_t *v) { return json_is_array(v); }
static bool is_boolean(const json_t *v) { return json_is_boolean(v); }
static bool is_schema(const json_t *v) { return json_is_object(v) || json_is_boolean(v); }
static bool is_items(const json_t *v) { return is_schema(v) || json_is_array(v); }
static bool is_exclusion(const json_t *v) { return json_is_number(v) || json_is_boolean(v); }
static bool is_text(const json_t *v) {
    return json_is_string(v) && strlen(json_string_value(v)) == json_string_length(v);
}

static bool is_count(const json_t *v) {
    return json_is_number(v) && json_number_value(v) >= 0 && json_number_value(v) == floor(json_number_value(v));
}

static bool is_names(const json_t *v) {
    for (size_t i = 0; i < json_array_size(v); i++)
        if (!json_is_string(json_array_get(v, i))) return false;
    return json_is_array(v);
}

enum { TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION };

/* `type`, `$ref`, `allOf` and `not` are taken as a schema is added. Any other word is an annotation. */
static const struct keyword {
    const char *name;
    bool (*is_valid)(const json_t *value); /* NULL: it is not enforced */
    unsigned about;
} keywords[] = {
    {"const", is_anything, 0},
    {"enum", is_array, 0},
    {"anyOf", is_array, 0},
    {"oneOf", is_array, 0},
    {"format", is_text, 0},
    {"minimum", is_number, TYPE_NUMBER},
    {"maximum", is_number, TYPE_NUMBER},
    {"exclusiveMinimum", is_exclusion, TYPE_NUMBER},
    {"exclusiveMaximum", is_exclusion, TYPE_NUMBER},
    {"multipleOf", is_number, TYPE_NUMBER},
    {"minLength", is_count, TYPE_STRING},
    {"maxLength", is_count, TYPE_STRING},
    {"pattern", is_text, TYPE_STRING},
    {"items", is_items, TYPE_ARRAY},
    {"prefixItems", is_array, TYPE_ARRAY},
    {"additionalItems", is_schema, TYPE_ARRAY},
    {"minItems", is_count, TYPE_ARRAY},
    {"maxItems", is_count, TYPE_ARRAY},
    {"uniqueItems", is_boolean, TYPE_ARRAY},
    {"properties", is_object, TYPE_OBJECT},
    {"required", is_names, TYPE_OBJECT},
    {"additionalProperties", is_schema, TYPE_OBJECT},
    {"patternProperties", is_object, TYPE_OBJECT},
    {"propertyNames", is_schema, TYPE_OBJECT},
    {"minProperties", is_count, TYPE_OBJECT},
    {"maxProperties", is_count, TYPE_OBJECT},
    {.name = "if"},
    {.name = "contains"},
    {.name = "dependencies"},
    {.name = "dependentRequired"},
    {.name = "dependentSchemas"},
    {.name = "unevaluatedItems"},
    {.name = "unevaluatedProperties"},
    {.name = "$dynamicRef"},
    {.name = "$recursiveRef"},
};

static json_t *value_of(const json_t *schema, const char *keyword) {
    return strcmp(keyword, "const") == 0 ? json_object_get(schema, keyword) : json_member(schema, keyword);
}

/* Returns whether the schema has any of them. */
static bool check_keywords(const schema_reader *r, const json_t *schema) {
    bool any = false;
    for (const struct keyword *k = keywords; k < keywords + COUNT(keywords); k++) {
        const json_t *value = value_of(schema, k->name);
        if (value && !k->is_valid) schema_refuse(r, k->name, "is not supported");
        if (value && k->is_valid && !k->is_valid(value)) schema_refuse(r, k->name, "has the wrong kind of value");
        any = any || value;
    }
    return any;
}

static unsigned types_named(const schema_reader *r, const json_t *type) {
    static const struct {
        const char *name;
        unsigned types;
    } names[] = {{"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN}, {"integer", TYPE_INTEGER}, {"number", TYPE_NUMBER},
                 {"string", TYPE_STRING}, {"array", TYPE_ARRAY},     {"object", TYPE_OBJECT}};
    unsigned types = 0;
    for (size_t i = 0; i < json_array_size(type); i++) types |= types_named(r, json_array_get(type, i));
    for (size_t i = 0; json_is_string(type) && i < COUNT(names); i++)
        if (strcmp(json_string_value(type), names[i].name) == 0) types = names[i].types;
    if (!types) schema_refuse(r, "type", "must name JSON's types");
    return types;
}

/* ---- Gathering ---- */

static bool set_has(const schema_set *set, const json_t *part) {
    for (size_t i = 0; part && i < set->count; i++)
        if (set->parts[i] == part) return true;
    return false;
}

static void add_part(const schema_reader *r, schema_set *set, json_t *part) {
    if (set_has(set, part)) return;
    if (set->count < SET_PARTS_MAX)
        set->parts[set->count++] = part;
    else
        schema_refuse(r, "allOf", "or \"anyOf\" puts too many schemas on one value");
}

static void gather(const schema_reader *r, schema_set *set, json_t *schema, size_t depth) {
    if (!schema || !spend(r, SCHEMA_COST)) return;
    if (!is_schema(schema)) grammar_fail(r->g, GESSO_INVALID, "a schema must be an object or a boolean");
    if (depth > REFERENCE_DEPTH_MAX) schema_refuse(r, "$ref", "leads back to itself, or through too many others");
    const json_t *type = json_member(schema, "type"), *reference = json_member(schema, "$ref");
    const json_t *all = json_member(schema, "allOf"), *negated = json_member(schema, "not");
    if (json_is_false(schema) || negated) set->types = 0;
    if (negated && !json_is_true(negated) && !(json_is_object(negated) && !json_object_size(negated)))
        schema_refuse(r, "not", "is not supported");
    if (type) set->types &= types_named(r, type);

    json_t *target = schema_resolve(r->root, json_string_value(reference));
    if (reference && !target) schema_refuse(r, "$ref", "must point into this schema, as \"#/$defs/Name\" does");
    if (all && !json_is_array(all)) schema_refuse(r, "allOf", "has the wrong kind of value");
    gather(r, set, target, depth + 1);
    for (size_t i = 0; i < json_array_size(all); i++) gather(r, set, json_array_get(all, i), depth + 1);
    if (check_keywords(r, schema)) add_part(r, set, schema);
}

void set_add(const schema_reader *r, schema_set *set, json_t *schema) { gather(r, set, schema, 0); }

json_t *set_find(const schema_set *set, const char *keyword) {
    for (size_t i = 0; i < set->count; i++)
        if (value_of(set->parts[i], keyword)) return value_of(set->parts[i], keyword);
    return NULL;
}

unsigned set_likely_types(const schema_set *set) {
    unsigned hinted = set_find(set, "format") ? TYPE_STRING : 0;
    for (size_t i = 0; set->types == TYPE_ANY && i < COUNT(keywords); i++)
        if (set_find(set, keywords[i].name)) hinted |= keywords[i].about;
    return set->types == TYPE_ANY && hinted ? hinted : set->types;
}

void set_counts(const schema_set *set, const char *lower, const char *upper, uint32_t *least, uint32_t *most) {
    *least = 0;
    *most = NO_LIMIT;
    for (size_t i = 0; i < set->count; i++) {
        const json_t *low = json_member(set->parts[i], lower), *high = json_member(set->parts[i], upper);
        if (low) *least = (uint32_t)fmin(fmax(*least, json_number_value(low)), NO_LIMIT - 1);
        if (high) *most = (uint32_t)fmin(*most, json_number_value(high));
    }
}

/* ---- Members and items ---- */

schema_set set_of_member(const schema_reader *r, const schema_set *set, const char *key, size_t key_length) {
    const schema_reader inner = {r->g, r->root, key ? key : r->property};
    schema_set member = ANY_VALUE;
    for (size_t i = 0; i < set->count; i++) {
        json_t *own = key ? json_get_sized(json_member(set->parts[i], "properties"), key, key_length)
                          : json_object_iter_value(json_object_iter(json_member(set->parts[i], "patternProperties")));
        set_add(&inner, &member, own ? own : json_member(set->parts[i], "additionalProperties"));
    }
    return member;
}

/* Before 2020, a tuple was an array in `items`, and what follows it was `additionalItems`. */
static const json_t *tuple_of(const json_t *schema, json_t **rest) {
    json_t *items = json_member(schema, "items");
    *rest = json_is_array(items) ? json_member(schema, "additionalItems") : items;
    return json_is_array(items) ? items : json_member(schema, "prefixItems");
}

schema_set set_of_item(const schema_reader *r, const schema_set *set, size_t index) {
    schema_set item = ANY_VALUE;
    for (size_t i = 0; i < set->count; i++) {
        json_t *rest, *own = json_array_get(tuple_of(set->parts[i], &rest), index);
        set_add(r, &item, own ? own : rest);
    }
    return item;
}

size_t set_tuple_length(const schema_set *set) {
    size_t length = 0;
    json_t *rest;
    for (size_t i = 0; i < set->count; i++) length = size_max(length, json_array_size(tuple_of(set->parts[i], &rest)));
    return length;
}

/* ---- Scalars ---- */

string_rule set_string(const schema_reader *r, const schema_set *set, buffer *also) {
    for (size_t i = 0; i < set->count; i++) {
        const char *name = json_string_value(json_member(set->parts[i], "format"));
        const char *const patterns[] = {json_string_value(json_member(set->parts[i], "pattern")),
                                        name ? format_pattern(name) : NULL};
        if (name && !patterns[1]) grammar_fail(r->g, GESSO_UNSUPPORTED, "the format \"%.80s\" is not supported", name);
        for (size_t j = 0; j < COUNT(patterns); j++)
            if (patterns[j]) buffer_append(also, patterns[j], strlen(patterns[j]) + 1);
    }
    if (also->failed) grammar_fail(r->g, GESSO_NO_MEMORY, "out of memory");
    spend(r, also->length);
    string_rule string = {.pattern = grammar_pattern(r->g, buffer_text(also), size_max(also->length, 1))};
    set_counts(set, "minLength", "maxLength", &string.least, &string.most);
    buffer_free(also);
    return string;
}

/* Before 2017, the exclusive keyword was a switch on the other. */
static void bound_side(number_rule *n, const json_t *inclusive, const json_t *exclusive, int side) {
    if (inclusive) number_bound(n, inclusive, side, json_is_true(exclusive));
    if (json_is_number(exclusive)) number_bound(n, exclusive, side, true);
}

number_rule set_number(const schema_reader *r, const schema_set *set) {
    number_rule n = number_any(!(set->types & TYPE_FRACTION));
    for (size_t i = 0; i < set->count; i++) {
        const json_t *schema = set->parts[i], *step = json_member(schema, "multipleOf");
        const char *format = json_string_value(json_member(schema, "format"));
        bound_side(&n, json_member(schema, "minimum"), json_member(schema, "exclusiveMinimum"), -1);
        bound_side(&n, json_member(schema, "maximum"), json_member(schema, "exclusiveMaximum"), 1);
        if (step && !number_step(&n, step))
            schema_refuse(r, "multipleOf",
                          "is supported only for whole numbers and binary fractions, such as 5 or 0.25");
        if (format && strcmp(format, "int32") == 0) number_fit(&n, INT32_MAX);
    }
    if (!(set->types & TYPE_FRACTION)) number_fit(&n, INT64_MAX);
    return n;
}

/* ---- Constants ---- */

json_t *set_constants(const schema_reader *r, const schema_set *set) {
    json_t *single = set_find(set, "const"),
           *list = single ? json_pack("[O]", single) : json_incref(set_find(set, "enum"));
    if (single && !list) grammar_fail(r->g, GESSO_NO_MEMORY, "out of memory");
    return list;
}

static bool same_value(const json_t *a, const json_t *b) {
    const bool mixed = json_is_number(a) && json_is_number(b) && json_typeof(a) != json_typeof(b);
    return mixed ? json_number_value(a) == json_number_value(b) : json_equal(a, b);
}

static bool lists(const schema_reader *r, const json_t *list, const json_t *value) {
    for (size_t i = 0; i < json_array_size(list) && spend(r, COMPARISON_COST); i++)
        if (same_value(json_array_get(list, i), value)) return true;
    return false;
}

static unsigned type_of(const json_t *value) {
    if (json_is_number(value))
        return json_number_value(value) == floor(json_number_value(value)) ? TYPE_INTEGER : TYPE_FRACTION;
    return json_is_null(value)      ? TYPE_NULL
           : json_is_boolean(value) ? TYPE_BOOLEAN
           : json_is_string(value)  ? TYPE_STRING
           : json_is_array(value)   ? TYPE_ARRAY
                                    : TYPE_OBJECT;
}

bool set_allows(const schema_reader *r, const schema_set *set, const json_t *value, const json_t *listed_in) {
    const unsigned type = type_of(value);
    if (!(set->types & type) || !spend(r, SCHEMA_COST)) return false;
    for (size_t i = 0; i < set->count; i++) {
        const json_t *single = value_of(set->parts[i], "const"), *list = json_member(set->parts[i], "enum");
        if ((single && !same_value(single, value)) || (list && list != listed_in && !lists(r, list, value)))
            return false;
    }
    if (type & TYPE_NUMBER) {
        const number_rule number = set_number(r, set);
        return number_allows(&number, value);
    }
    if (type == TYPE_STRING) {
        const string_rule string = set_string(r, set, &(buffer){0});
        return !grammar_failed(r->g) && string_allows(&string, json_string_value(value), json_string_length(value));
    }
    for (size_t i = 0; i < COUNT(keywords); i++)
        if (keywords[i].about & type && set_find(set, keywords[i].name))
            schema_refuse(r, keywords[i].name, "is not supported beside \"const\" or \"enum\"");
    return true;
}

/* ---- Alternatives ---- */

schema_set set_with_alternative(const schema_reader *r, const schema_set *set, json_t *alternatives, size_t index) {
    schema_set taken = *set, own = ANY_VALUE;
    add_part(r, &taken, alternatives);
    set_add(r, &own, json_array_get(alternatives, index));
    taken.types &= own.types;
    for (size_t i = 0; i < own.count; i++) {
        if (set_has(&taken, json_member(own.parts[i], "anyOf")) || set_has(&taken, json_member(own.parts[i], "oneOf")))
            schema_refuse(r, "$ref", "leads back to itself with no object or array between");
        add_part(r, &taken, own.parts[i]);
    }
    return taken;
}

static bool constants_differ(const schema_reader *r, const schema_set *a, const schema_set *b) {
    json_t *left = set_constants(r, a), *right = set_constants(r, b);
    bool differ = left;
    for (size_t i = 0; differ && i < json_array_size(left); i++)
        differ = !(b->types & type_of(json_array_get(left, i))) || (right && !lists(r, right, json_array_get(left, i)));
    json_decref(left);
    json_decref(right);
    return differ;
}

static bool values_differ(const schema_reader *r, const schema_set *a, const schema_set *b) {
    return !(a->types & b->types) || constants_differ(r, a, b) || constants_differ(r, b, a);
}

/* Whether a member that `a` requires tells the two apart. */
static bool has_discriminator(const schema_reader *r, const schema_set *a, const schema_set *b) {
    if ((a->types & b->types) != TYPE_OBJECT || set_find(a, "patternProperties") || set_find(b, "patternProperties"))
        return false;
    for (size_t i = 0; i < a->count; i++) {
        const json_t *required = json_member(a->parts[i], "required"), *name;
        for (size_t j = 0; (name = json_array_get(required, j)) && !grammar_failed(r->g); j++) {
            const schema_set left = set_of_member(r, a, json_string_value(name), json_string_length(name));
            const schema_set right = set_of_member(r, b, json_string_value(name), json_string_length(name));
            if (values_differ(r, &left, &right)) return true;
        }
    }
    return false;
}

/* "Exactly one" is "any" where no value can fit two. */
static void check_exclusive(const schema_reader *r, const schema_set *set, json_t *alternatives) {
    for (size_t i = 1; i < json_array_size(alternatives) && !grammar_failed(r->g); i++) {
        const schema_set a = set_with_alternative(r, set, alternatives, i);
        for (size_t j = 0; j < i; j++) {
            const schema_set b = set_with_alternative(r, set, alternatives, j);
            if (!values_differ(r, &a, &b) && !has_discriminator(r, &a, &b) && !has_discriminator(r, &b, &a))
                schema_refuse(r, "oneOf",
                              "needs alternatives that differ in their type or in a constant; try \"anyOf\"");
        }
    }
}

json_t *set_open_alternatives(const schema_reader *r, const schema_set *set) {
    for (size_t i = 0; i < set->count; i++) {
        json_t *any = json_member(set->parts[i], "anyOf"), *one = json_member(set->parts[i], "oneOf");
        if (any && !set_has(set, any)) return any;
        if (!one || set_has(set, one)) continue;
        check_exclusive(r, set, one);
        return one;
    }
    return NULL;
}
