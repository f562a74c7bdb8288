/* Expands `anyOf`, `oneOf`, `if`, `dependencies` and `not` into branches, each a set of plain schemas. Every branch is
 * at least as strict as the set that it came from, so whatever is generated under it is valid. The branches together
 * may still miss some valid values. */
#include "text/grammar/schema_set.h"

#include <math.h>
#include <string.h>

#include "text/grammar/regex.h"

enum {
    CHOICES_MAX = 256,
    BREADTH_MAX =
        64, /* beyond this many sets for one value, a choice that no `anyOf` or `oneOf` names is not left open */
    LISTED_BREADTH_MAX = 4096,
    PROOF_DEPTH_MAX = 6,
    LOOK_DEPTH = 3,
    STEP_COST = 100,
};

/* A draft 4 validator ignores `const`, so a value that differs from it does not surely fail the schema. */
static json_t *listed_values(const schema_reader *r, const json_t *schema) {
    json_t *single = json_object_get(schema, "const");
    if (!single || strstr(json_text(r->root, "$schema"), "draft-04")) return json_member(schema, "enum");
    return schema_keep(r, json_pack("[O]", single));
}

static unsigned types_of_schema(const schema_reader *r, const json_t *schema) {
    return json_member(schema, "type") ? types_named(r, json_member(schema, "type")) : TYPE_ANY;
}

/* What a schema surely demands of a member; NULL if nothing. */
static json_t *demand_on(const schema_reader *r, const json_t *schema, const char *key) {
    json_t *own = json_object_get(json_member(schema, "properties"), key), *value;
    const char *pattern;
    if (own) return own;
    json_object_foreach (json_member(schema, "patternProperties"), pattern, value)
        if (!key_has_pattern(r, key, pattern, false)) return key_has_pattern(r, key, pattern, true) ? value : NULL;
    return json_member(schema, "additionalProperties");
}

/* ---- Proofs that no value of a set fits a schema ---- */

static bool excludes(const schema_reader *r, const schema_set *set, const json_t *schema, size_t depth);

static bool excludes_constants(const schema_reader *r, const schema_set *set, const json_t *schema, unsigned types) {
    json_t *own = set_constants(r, set);
    const json_t *listed = listed_values(r, schema), *value;
    bool excluded = own || listed;
    for (size_t i = 0; excluded && (value = json_array_get(own ? own : listed, i)); i++)
        excluded = !(types & type_of(value)) || (own && listed && !schema_lists(r, listed, value));
    json_decref(own);
    return excluded;
}

static bool excludes_members(const schema_reader *r, const schema_set *set, const json_t *schema, size_t depth) {
    const json_t *name;
    for (size_t i = 0; i < set->count; i++)
        for (size_t j = 0; (name = json_array_get(set_value(set, i, "required"), j)); j++) {
            const json_t *demand = demand_on(r, schema, json_string_value(name));
            if (!demand) continue;
            const schema_set member = set_of_member(r, set, (member_key){.name = json_string_value(name)});
            if (excludes(r, &member, demand, depth + 1)) return true;
        }
    for (size_t i = 0; json_is_string(name = json_array_get(json_member(schema, "required"), i)); i++)
        if (!set_of_member(r, set, (member_key){.name = json_string_value(name)}).types) return true;
    return false;
}

static bool excludes_each(const schema_reader *r, const schema_set *set, const json_t *list, size_t depth) {
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!excludes(r, set, json_array_get(list, i), depth + 1)) return false;
    return json_is_array(list);
}

/* Before 2019, whatever stands beside a `$ref` is ignored, so here and below it counts for nothing. */
static bool excludes(const schema_reader *r, const schema_set *set, const json_t *schema, size_t depth) {
    if (!json_is_object(schema)) return json_is_false(schema);
    if (depth > PROOF_DEPTH_MAX || !schema_spend(r, STEP_COST)) return false;
    if (json_member(schema, "$ref")) return excludes(r, set, schema_target(r, schema), depth + 1);
    const unsigned types = set->types & types_of_schema(r, schema);
    if (!types || excludes_constants(r, set, schema, types)) return true;
    if (types == TYPE_OBJECT && excludes_members(r, set, schema, depth)) return true;
    for (size_t i = 0; i < json_array_size(json_member(schema, "allOf")); i++)
        if (excludes(r, set, json_array_get(json_member(schema, "allOf"), i), depth + 1)) return true;
    return excludes_each(r, set, json_member(schema, "anyOf"), depth) ||
           excludes_each(r, set, json_member(schema, "oneOf"), depth);
}

/* ---- The ways to break a schema. Each is a schema itself ---- */

typedef struct {
    const schema_reader *r;
    const schema_set *set;
    json_t *list;
} ways;

static void add_way(const ways *w, json_t *way) {
    if (json_array_append_new(w->list, way) != 0) grammar_no_memory(w->r->g);
}

/* A number that is no integer cannot be asked for. */
static void add_other_types(const ways *w, unsigned types) {
    static const struct {
        const char *name;
        unsigned types;
    } names[] = {{"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN}, {"number", TYPE_NUMBER},
                 {"string", TYPE_STRING}, {"array", TYPE_ARRAY},     {"object", TYPE_OBJECT}};
    for (size_t i = 0; i < COUNT(names); i++)
        if (w->set->types & names[i].types && !(types & names[i].types))
            add_way(w, json_pack("{ss}", "type", names[i].name));
}

static void add_pattern(const ways *w, buffer *pattern) {
    add_way(w, pattern->failed ? NULL : json_pack("{ss ss}", "type", "string", "pattern", pattern->data));
    buffer_free(pattern);
}

static json_t *next_number(const json_t *listed, const json_t *after) {
    json_t *next = NULL, *value;
    for (size_t i = 0; (value = json_array_get(listed, i)); i++)
        if (json_is_number(value) && (!after || json_number_value(value) > json_number_value(after)) &&
            (!next || json_number_value(value) < json_number_value(next)))
            next = value;
    return next;
}

static void add_other_values(const ways *w, const json_t *listed) {
    json_t *own = set_constants(w->r, w->set), *value;
    if (own) {
        json_t *left = json_array();
        for (size_t i = 0; (value = json_array_get(own, i)); i++)
            if (!schema_lists(w->r, listed, value)) json_array_append(left, value);
        add_way(w, json_pack("{so}", "enum", left));
        json_decref(own);
        return;
    }
    unsigned types = 0;
    buffer strings = {0};
    for (size_t i = 0; (value = json_array_get(listed, i)); i++) {
        types |= type_of(value);
        if (!json_is_string(value)) continue;
        buffer_append_string(&strings, strings.length ? "|" : "^(?!(");
        regex_quote(&strings, json_string_value(value), json_string_length(value));
    }
    add_other_types(w, types);
    buffer_append_string(&strings, ")$)");
    if (types & TYPE_STRING) add_pattern(w, &strings);
    buffer_free(&strings);
    for (int flag = 0; flag < 2 && types & TYPE_BOOLEAN; flag++)
        if (!schema_lists(w->r, listed, json_boolean(flag))) add_way(w, json_pack("{sb}", "const", flag));
    json_t *low = NULL;
    for (bool more = types & TYPE_NUMBER; more && schema_spend(w->r, json_array_size(listed)); more = low) {
        json_t *high = next_number(listed, low);
        add_way(w, json_pack("{ss sO* sO*}", "type", "number", "exclusiveMinimum", low, "exclusiveMaximum", high));
        low = high;
    }
}

static void add_broken_bounds(const ways *w, const json_t *schema) {
    static const struct {
        const char *type, *bound, *opposite;
        int shift; /* of a count */
    } bounds[] = {
        {"number", "minimum", "exclusiveMaximum", 0},
        {"number", "maximum", "exclusiveMinimum", 0},
        {"number", "exclusiveMinimum", "maximum", 0},
        {"number", "exclusiveMaximum", "minimum", 0},
        {"string", "minLength", "maxLength", -1},
        {"string", "maxLength", "minLength", 1},
        {"array", "minItems", "maxItems", -1},
        {"array", "maxItems", "minItems", 1},
        {"object", "minProperties", "maxProperties", -1},
        {"object", "maxProperties", "minProperties", 1},
    };
    for (size_t i = 0; i < COUNT(bounds); i++) {
        json_t *bound = json_member(schema, bounds[i].bound);
        const double count = json_number_value(bound) + bounds[i].shift;
        if (!json_is_number(bound) || (bounds[i].shift && count < 0)) continue;
        add_way(w, json_pack("{ss so}", "type", bounds[i].type, bounds[i].opposite,
                             bounds[i].shift ? json_real(floor(count)) : json_incref(bound)));
    }
}

static json_t *without_member(const char *key) {
    return json_pack("{ss s{sb}}", "type", "object", "properties", key, false);
}

static void add_broken_member(const ways *w, const char *key, json_t *demand) {
    if (!demand || json_is_true(demand)) return;
    add_way(w, json_pack("{ss s[s] s{s{sO}}}", "type", "object", "required", key, "properties", key, "not", demand));
}

/* Only members that the set names are written, unless it names none. */
static void add_broken_members(const ways *w, const json_t *schema) {
    json_t *names = set_names(w->r, w->set), *value;
    const json_t *required = json_member(schema, "required");
    const char *key;
    for (size_t i = 0; (key = json_string_value(json_array_get(required, i))); i++) {
        if (json_object_get(names, key) || set_takes_unnamed(w->set)) continue;
        add_way(w, without_member(key)); /* it leaves nothing out, so no other way is needed */
        json_decref(names);
        return;
    }
    for (size_t i = 0; (key = json_string_value(json_array_get(required, i))); i++) add_way(w, without_member(key));
    json_object_foreach (names, key, value) add_broken_member(w, key, demand_on(w->r, schema, key));
    json_object_foreach (json_member(schema, "properties"), key, value)
        if (!json_object_size(names)) add_broken_member(w, key, value);
    json_decref(names);
}

static json_t *none_of(const json_t *schemas) {
    json_t *all = json_array();
    for (size_t i = 0; i < json_array_size(schemas); i++)
        json_push(&all, json_pack("{sO}", "not", json_array_get(schemas, i)));
    return json_pack("{so}", "allOf", all);
}

static void add_ways(const ways *w, const json_t *schema) {
    if (json_member(schema, "$ref")) {
        json_t *target = schema_target(w->r, schema);
        if (target) add_way(w, json_pack("{sO}", "not", target));
        return;
    }
    json_t *listed = listed_values(w->r, schema), *items = json_member(schema, "items"), *value;
    const char *pattern = json_text_or_null(schema, "pattern");
    add_other_types(w, types_of_schema(w->r, schema));
    if (listed) add_other_values(w, listed);
    add_broken_bounds(w, schema);
    if (w->set->types & TYPE_OBJECT) add_broken_members(w, schema);
    if (pattern) {
        buffer absence = {0};
        pattern_append_absence(&absence, pattern);
        add_pattern(w, &absence);
    }
    if (json_is_object(items) && !json_member(schema, "prefixItems"))
        add_way(w, json_pack("{ss s{sO}}", "type", "array", "contains", "not", items));
    for (size_t i = 0; (value = json_array_get(json_member(schema, "allOf"), i)); i++)
        add_way(w, json_pack("{sO}", "not", value));
    if ((value = json_member(schema, "anyOf"))) add_way(w, none_of(value));
    if ((value = json_member(schema, "oneOf"))) add_way(w, none_of(value));
    if ((value = json_member(schema, "not"))) add_way(w, json_incref(value));
}

/* ---- Branches ---- */

static void add_branch(buffer *branches, const schema_set *branch) {
    if (branch->types) buffer_append(branches, branch, sizeof *branch);
}

/* An alternative that cannot be enforced is left out, and the others stay. */
static void add_alternative(const schema_reader *r, schema_set branch, json_t *list, size_t index, bool alone,
                            buffer *branches) {
    set_add(r, &branch, json_array_get(list, index));
    for (size_t i = 0; alone && branch.types && i < json_array_size(list); i++)
        if (i != index && !excludes(r, &branch, json_array_get(list, i), 0))
            set_forbid(r, &branch, json_array_get(list, i));
    if (!grammar_recover(r->g)) add_branch(branches, &branch);
}

static void add_branches(const schema_reader *r, schema_set rest, set_part choice, buffer *branches) {
    json_t *list = choice.schema;
    if (choice.kind == FIT_CONDITION) {
        json_t *condition = json_member(choice.schema, "if");
        schema_set holds = rest;
        set_forbid(r, &rest, condition);
        set_add(r, &rest, json_member(choice.schema, "else"));
        set_add(r, &holds, condition);
        set_add(r, &holds, json_member(choice.schema, "then"));
        add_branch(branches, &rest);
        add_branch(branches, &holds);
        return;
    }
    if (choice.kind == FIT_DEPENDENCIES) set_list_dependencies(r, &rest, choice.schema);
    if (choice.kind == FIT_NOT) rest.types = set_likely_types(&rest);
    if (choice.kind == FIT_DEPENDENCIES || (choice.kind == FIT_NOT && excludes(r, &rest, choice.schema, 0))) {
        add_branch(branches, &rest);
        return;
    }
    if (choice.kind == FIT_NOT) add_ways(&(ways){r, &rest, list = schema_keep(r, json_array())}, choice.schema);
    for (size_t i = 0; i < json_array_size(list) && !grammar_failed(r->g); i++)
        add_alternative(r, rest, list, i, choice.kind == FIT_ONE, branches);
    if (choice.kind == FIT_NOT && !branches->length)
        grammar_note_omission(r->g,
                              "gesso finds no way to meet a \"not\", or to tell the alternatives of a \"oneOf\" apart");
}

static part_kind take_choice(const schema_reader *r, const schema_set *set, buffer *branches) {
    size_t first = 0;
    for (size_t i = 0; i < set->count; i++)
        if (set->parts[first].kind == FIT || (set->parts[i].kind != FIT && set->parts[i].kind < set->parts[first].kind))
            first = i;
    schema_set rest = *set;
    memmove(rest.parts + first, rest.parts + first + 1, (--rest.count - first) * sizeof *rest.parts);
    if (++rest.choices > CHOICES_MAX) schema_refuse(r, "$ref", "leads back to itself with no object or array between");
    if (schema_spend(r, STEP_COST)) add_branches(r, rest, set->parts[first], branches);
    if (branches->failed) grammar_no_memory(r->g);
    return (part_kind)set->parts[first].kind;
}

static schema_set *branch_at(const buffer *branches, size_t index) {
    return (schema_set *)(void *)branches->data + index;
}

/* A quick look for a contradiction. It follows the choices of members, and not the set's own. */
static bool seems_possible(const schema_reader *r, const schema_set *set, size_t depth) {
    if (!set->types || !depth || grammar_failed(r->g)) return set->types;
    json_t *constants = set_constants(r, set), *names = set->types == TYPE_OBJECT ? set_names(r, set) : NULL, *value;
    bool possible = !constants;
    for (size_t i = 0; !possible && (value = json_array_get(constants, i)); i++)
        possible = set_allows(r, set, value, constants);
    const char *key;
    json_object_foreach (names, key, value) {
        if (!possible || !json_is_true(value)) continue;
        const schema_set member = set_of_member(r, set, (member_key){.name = key});
        possible = seems_possible(r, &member, depth - 1);
    }
    json_decref(constants);
    json_decref(names);
    if (!possible || depth == LOOK_DEPTH || !set_is_open(set)) return possible;
    buffer branches = {0};
    take_choice(r, set, &branches);
    possible = false;
    for (size_t i = 0; !possible && i < branches.length / sizeof *set; i++)
        possible = seems_possible(r, branch_at(&branches, i), depth - 1);
    buffer_free(&branches);
    return possible;
}

void set_branch(const schema_reader *r, const schema_set *set, bool first_only, buffer *branches) {
    const part_kind taken = take_choice(r, set, branches);
    const bool is_listed = taken == FIT_ANY || taken == FIT_ONE;
    const bool takes_one = first_only || set->breadth > (is_listed ? LISTED_BREADTH_MAX : BREADTH_MAX);
    const size_t count = branches->length / sizeof *set;
    size_t kept = 0;
    for (size_t i = 0; i < count && !(takes_one && kept); i++) {
        const bool possible = (is_listed && !takes_one) || seems_possible(r, branch_at(branches, i), LOOK_DEPTH);
        if (!grammar_recover(r->g) && possible) *branch_at(branches, kept++) = *branch_at(branches, i);
    }
    if (takes_one && count > 1) grammar_note_omission(r->g, "it has too many alternatives");
    buffer_truncate(branches, kept * sizeof *set);
    for (size_t i = 0; i < kept; i++)
        branch_at(branches, i)->breadth = (uint32_t)size_min(size_max(set->breadth, 1) * kept, UINT32_MAX);
}
