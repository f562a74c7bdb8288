#include "text/grammar/schema_set.h"

#include <math.h>
#include <string.h>

#include "text/grammar/schema.h"

static rule_id fail(const schema_reader *r, gesso_status kind, const char *keyword, const char *complaint) {
    if (!r->property) return grammar_fail(r->g, kind, "\"%s\" %s", keyword, complaint);
    return grammar_fail(r->g, kind, "\"%s\", under the property \"%.80s\", %s", keyword, r->property, complaint);
}

rule_id schema_refuse(const schema_reader *r, const char *keyword, const char *complaint) {
    return fail(r, GESSO_UNSUPPORTED, keyword, complaint);
}

static void refuse_malformed(const schema_reader *r, const char *keyword, const char *complaint) {
    fail(r, GESSO_INVALID, keyword, complaint);
}

json_t *schema_keep(const schema_reader *r, json_t *made) {
    if (json_array_append_new(r->kept, made) == 0) return made;
    grammar_no_memory(r->g);
    return NULL;
}

json_t *schema_target(const schema_reader *r, const json_t *schema) {
    const char *reference = json_text_or_null(schema, "$ref");
    if (!reference) return NULL;
    size_t work = 0;
    json_t *target = schema_resolve(r->root, reference, &work);
    schema_spend(r, work);
    if (!target) schema_refuse(r, "$ref", "must point into this schema, as \"#/$defs/Name\" does");
    return target;
}

bool schema_spend(const schema_reader *r, size_t cost) {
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
        if (!is_text(json_array_get(v, i))) return false;
    return json_is_array(v);
}

/* `type`, `$ref` and `allOf` are taken as a schema is added. Any other word is an annotation. */
static const struct keyword {
    const char *name;
    bool (*is_valid)(const json_t *value); /* NULL: it is not enforced */
    unsigned about;
} keywords[] = {
    {"const", is_anything, 0},
    {"enum", is_array, 0},
    {"anyOf", is_array, 0},
    {"oneOf", is_array, 0},
    {"not", is_schema, 0},
    {"if", is_schema, 0},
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
    {"contains", is_schema, TYPE_ARRAY},
    {"minContains", is_count, TYPE_ARRAY},
    {"maxContains", is_count, TYPE_ARRAY},
    {"unevaluatedItems", is_schema, TYPE_ARRAY},
    {"properties", is_object, TYPE_OBJECT},
    {"required", is_names, TYPE_OBJECT},
    {"additionalProperties", is_schema, TYPE_OBJECT},
    {"patternProperties", is_object, TYPE_OBJECT},
    {"propertyNames", is_schema, TYPE_OBJECT},
    {"minProperties", is_count, TYPE_OBJECT},
    {"maxProperties", is_count, TYPE_OBJECT},
    {"unevaluatedProperties", is_schema, TYPE_OBJECT},
    {"dependencies", is_object, TYPE_OBJECT},
    {"dependentRequired", is_object, TYPE_OBJECT},
    {"dependentSchemas", is_object, TYPE_OBJECT},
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
        if (value && k->is_valid && !k->is_valid(value)) refuse_malformed(r, k->name, "has the wrong kind of value");
        any = any || value;
    }
    return any;
}

unsigned types_named(const schema_reader *r, const json_t *type) {
    static const struct {
        const char *name;
        unsigned types;
    } names[] = {{"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN}, {"integer", TYPE_INTEGER}, {"number", TYPE_NUMBER},
                 {"string", TYPE_STRING}, {"array", TYPE_ARRAY},     {"object", TYPE_OBJECT}};
    unsigned types = 0;
    for (size_t i = 0; i < json_array_size(type); i++) types |= types_named(r, json_array_get(type, i));
    for (size_t i = 0; json_is_string(type) && i < COUNT(names); i++)
        if (strcmp(json_string_value(type), names[i].name) == 0) types = names[i].types;
    if (!types) refuse_malformed(r, "type", "must name JSON's types");
    return types;
}

/* ---- Gathering ---- */

bool set_has(const schema_set *set, set_part part) {
    for (size_t i = 0; i < set->count; i++)
        if (set->parts[i].schema == part.schema && set->parts[i].kind == part.kind) return true;
    return false;
}

static void add_part(const schema_reader *r, schema_set *set, json_t *schema, part_kind how) {
    if (!schema || set_has(set, (set_part){schema, how})) return;
    if (set->count < SET_PARTS_MAX)
        set->parts[set->count++] = (set_part){schema, how};
    else
        schema_refuse(r, "allOf", "or \"anyOf\" puts too many schemas on one value");
}

void set_forbid(const schema_reader *r, schema_set *set, json_t *schema) {
    if (json_is_true(schema) || (json_is_object(schema) && !json_object_size(schema))) set->types = 0;
    if (json_is_object(schema)) add_part(r, set, schema, FIT_NOT);
}

/* A dependency holds if its property is absent, or else if the object has what it asks for. */
static void add_dependencies(const schema_reader *r, schema_set *set, json_t *dependencies) {
    const char *key;
    json_t *needed;
    json_object_foreach (dependencies, key, needed) {
        json_t *present = json_is_array(needed) ? json_pack("{sO}", "required", needed) : json_incref(needed);
        json_t *choice =
            json_pack("[{s{sb}} {s[s] s[o]}]", "properties", key, false, "required", key, "allOf", present);
        add_part(r, set, schema_keep(r, choice), FIT_DEPENDENCY);
    }
}

static void gather(const schema_reader *r, schema_set *set, json_t *schema, size_t depth) {
    if (!schema || !schema_spend(r, SCHEMA_COST)) return;
    if (!is_schema(schema)) grammar_fail(r->g, GESSO_INVALID, "a schema must be an object or a boolean");
    if (depth > REFERENCE_DEPTH_MAX) schema_refuse(r, "$ref", "leads back to itself, or through too many others");
    const json_t *type = json_member(schema, "type"), *all = json_member(schema, "allOf");
    if (json_is_false(schema)) set->types = 0;
    if (type) set->types &= types_named(r, type);
    if (all && !json_is_array(all)) refuse_malformed(r, "allOf", "has the wrong kind of value");
    gather(r, set, schema_target(r, schema), depth + 1);
    for (size_t i = 0; i < json_array_size(all); i++) gather(r, set, json_array_get(all, i), depth + 1);
    if (!check_keywords(r, schema) || grammar_failed(r->g)) return;
    add_part(r, set, schema, FIT);
    add_part(r, set, json_member(schema, "anyOf"), FIT_ANY);
    add_part(r, set, json_member(schema, "oneOf"), FIT_ONE);
    if (json_member(schema, "if")) add_part(r, set, schema, FIT_CONDITION);
    if (json_member(schema, "dependencies") || json_member(schema, "dependentRequired") ||
        json_member(schema, "dependentSchemas"))
        add_part(r, set, schema, FIT_DEPENDENCIES);
    set_forbid(r, set, json_member(schema, "not"));
}

void set_add(const schema_reader *r, schema_set *set, json_t *schema) { gather(r, set, schema, 0); }

void set_list_dependencies(const schema_reader *r, schema_set *set, const json_t *schema) {
    add_dependencies(r, set, json_member(schema, "dependencies"));
    add_dependencies(r, set, json_member(schema, "dependentRequired"));
    add_dependencies(r, set, json_member(schema, "dependentSchemas"));
}

json_t *set_value(const schema_set *set, size_t part, const char *keyword) {
    return set->parts[part].kind == FIT ? value_of(set->parts[part].schema, keyword) : NULL;
}

json_t *set_find(const schema_set *set, const char *keyword) {
    for (size_t i = 0; i < set->count; i++)
        if (set_value(set, i, keyword)) return set_value(set, i, keyword);
    return NULL;
}

bool set_is_open(const schema_set *set) {
    for (size_t i = 0; i < set->count; i++)
        if (set->parts[i].kind != FIT) return true;
    return false;
}

bool set_wants_distinct(const schema_set *set) {
    for (size_t i = 0; i < set->count; i++)
        if (json_is_true(set_value(set, i, "uniqueItems"))) return true;
    return false;
}

unsigned set_likely_types(const schema_set *set) {
    const char *format = json_string_value(set_find(set, "format"));
    unsigned hinted = format && format_pattern(format) ? TYPE_STRING : 0;
    for (size_t i = 0; set->types == TYPE_ANY && i < COUNT(keywords); i++)
        if (set_find(set, keywords[i].name)) hinted |= keywords[i].about;
    return set->types == TYPE_ANY && hinted ? hinted : set->types;
}

void set_counts(const schema_set *set, const char *lower, const char *upper, uint32_t *least, uint32_t *most) {
    *least = 0;
    *most = NO_LIMIT;
    for (size_t i = 0; i < set->count; i++) {
        const json_t *low = set_value(set, i, lower), *high = set_value(set, i, upper);
        if (low) *least = (uint32_t)fmin(fmax(*least, json_number_value(low)), NO_LIMIT - 1);
        if (high) *most = (uint32_t)fmin(*most, json_number_value(high));
    }
}

/* ---- Scalars ---- */

string_rule set_string(const schema_reader *r, const schema_set *set, buffer *also) {
    for (size_t i = 0; i < set->count; i++) {
        const char *name = json_string_value(set_value(set, i, "format"));
        const char *const patterns[] = {json_string_value(set_value(set, i, "pattern")),
                                        name ? format_pattern(name) : NULL};
        for (size_t j = 0; j < COUNT(patterns); j++)
            if (patterns[j]) buffer_append(also, patterns[j], strlen(patterns[j]) + 1);
    }
    if (also->failed) grammar_no_memory(r->g);
    schema_spend(r, also->length);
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
        if (set->parts[i].kind != FIT) continue;
        const json_t *schema = set->parts[i].schema, *step = json_member(schema, "multipleOf");
        const char *format = json_text_or_null(schema, "format");
        bound_side(&n, json_member(schema, "minimum"), json_member(schema, "exclusiveMinimum"), -1);
        bound_side(&n, json_member(schema, "maximum"), json_member(schema, "exclusiveMaximum"), 1);
        if (step && !number_step(&n, step)) schema_refuse(r, "multipleOf", "must be above 0, with at most 15 decimals");
        if (format && strcmp(format, "int32") == 0) number_fit(&n, INT32_MAX);
    }
    if (!(set->types & TYPE_FRACTION)) number_fit(&n, INT64_MAX);
    return n;
}

/* ---- Constants ---- */

json_t *set_constants(const schema_reader *r, const schema_set *set) {
    json_t *single = set_find(set, "const"),
           *list = single ? json_pack("[O]", single) : json_incref(set_find(set, "enum"));
    if (single && !list) grammar_no_memory(r->g);
    return list;
}

static bool same_value(const json_t *a, const json_t *b) {
    const bool mixed = json_is_number(a) && json_is_number(b) && json_typeof(a) != json_typeof(b);
    return mixed ? json_number_value(a) == json_number_value(b) : json_equal(a, b);
}

bool schema_lists(const schema_reader *r, const json_t *list, const json_t *value) {
    for (size_t i = 0; i < json_array_size(list) && schema_spend(r, COMPARISON_COST); i++)
        if (same_value(json_array_get(list, i), value)) return true;
    return false;
}

unsigned type_of(const json_t *value) {
    if (json_is_number(value))
        return json_number_value(value) == floor(json_number_value(value)) ? TYPE_INTEGER : TYPE_FRACTION;
    return json_is_null(value)      ? TYPE_NULL
           : json_is_boolean(value) ? TYPE_BOOLEAN
           : json_is_string(value)  ? TYPE_STRING
           : json_is_array(value)   ? TYPE_ARRAY
                                    : TYPE_OBJECT;
}

static bool allows_part(const schema_reader *r, const schema_set *set, const json_t *value) {
    return !set_is_open(set) && set_allows(r, set, value, NULL);
}

static bool allows_items(const schema_reader *r, const schema_set *set, const json_t *array) {
    uint32_t least = 0, most = 0;
    set_item_counts(set, &least, &most);
    bool allowed = least <= json_array_size(array) && json_array_size(array) <= most;
    for (size_t i = 0; allowed && i < json_array_size(array); i++) {
        const schema_set item = set_of_item(r, set, i);
        allowed = allows_part(r, &item, json_array_get(array, i));
        for (size_t j = 0; allowed && j < i && set_wants_distinct(set); j++)
            allowed =
                schema_spend(r, COMPARISON_COST) && !same_value(json_array_get(array, j), json_array_get(array, i));
    }
    return allowed;
}

static bool allows_members(const schema_reader *r, const schema_set *set, const json_t *object) {
    uint32_t least = 0, most = 0;
    set_counts(set, "minProperties", "maxProperties", &least, &most);
    bool allowed = least <= json_object_size(object) && json_object_size(object) <= most;
    if (set_find(set, "propertyNames")) schema_refuse(r, "propertyNames", "is not supported beside a constant");
    json_t *names = set_names(r, set), *value;
    const char *key;
    json_object_foreach (names, key, value) allowed &= !json_is_true(value) || json_object_get(object, key);
    json_decref(names);
    json_object_foreach ((json_t *)object, key, value) {
        const schema_set member = set_of_member(r, set, (member_key){.name = key});
        allowed = allowed && allows_part(r, &member, value);
    }
    return allowed;
}

bool set_allows(const schema_reader *r, const schema_set *set, const json_t *value, const json_t *listed_in) {
    const unsigned type = type_of(value);
    if (!(set->types & type) || !schema_spend(r, SCHEMA_COST)) return false;
    for (size_t i = 0; i < set->count; i++) {
        const json_t *single = set_value(set, i, "const"), *list = set_value(set, i, "enum");
        if ((single && !same_value(single, value)) || (list && list != listed_in && !schema_lists(r, list, value)))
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
    if (type == TYPE_ARRAY) return allows_items(r, set, value);
    return type != TYPE_OBJECT || allows_members(r, set, value);
}
