#include "text/reply/shape.h"

#include <string.h>

#include "base/size.h"

static const char *const alternatives[] = {"anyOf", "oneOf"};
static const char *const combiners[] = {"anyOf", "oneOf", "allOf"};

json_t *tool_function(const json_t *tool) {
    json_t *wrapped = json_member(tool, "function");
    return wrapped ? wrapped : (json_t *)tool;
}

/* ---- Types ---- */

static unsigned type_of(const json_t *value) {
    return json_is_null(value)      ? SHAPE_NULL
           : json_is_boolean(value) ? SHAPE_BOOLEAN
           : json_is_number(value)  ? SHAPE_NUMBER
           : json_is_string(value)  ? SHAPE_STRING
           : json_is_array(value)   ? SHAPE_ARRAY
                                    : SHAPE_OBJECT;
}

static unsigned type_named(const json_t *name) {
    static const char *const names[] = {"null", "boolean", "number", "string", "array", "object"};
    for (size_t i = 0; i < COUNT(names); i++)
        if (json_is_text(name, names[i])) return 1U << i;
    return json_is_text(name, "integer") ? SHAPE_NUMBER : SHAPE_ANY;
}

static unsigned union_over(const json_t *list, unsigned (*types_of)(const json_t *)) {
    unsigned types = json_array_size(list) ? 0 : SHAPE_ANY;
    for (size_t i = 0; i < json_array_size(list); i++) types |= types_of(json_array_get(list, i));
    return types;
}

unsigned shape_types(const json_t *schema) {
    const json_t *type = json_member(schema, "type"), *constant = json_member(schema, "const");
    const json_t *all = json_member(schema, "allOf");
    unsigned types = json_is_array(type) ? union_over(type, type_named) : type_named(type);
    types &= constant ? type_of(constant) : union_over(json_member(schema, "enum"), type_of);
    for (size_t i = 0; i < COUNT(alternatives); i++)
        types &= union_over(json_member(schema, alternatives[i]), shape_types);
    for (size_t i = 0; i < json_array_size(all); i++) types &= shape_types(json_array_get(all, i));
    return types | (json_is_true(json_member(schema, "nullable")) ? SHAPE_NULL : 0);
}

/* ---- Members and items ---- */

typedef void visitor(const json_t *part, const char *key, void *found);

static void visit_parts(const json_t *schema, visitor *visit, const char *key, void *found) {
    visit(schema, key, found);
    for (size_t i = 0; i < COUNT(combiners); i++) {
        const json_t *parts = json_member(schema, combiners[i]);
        for (size_t j = 0; j < json_array_size(parts); j++) visit_parts(json_array_get(parts, j), visit, key, found);
    }
}

static void note_breadth(const json_t *part, const char *key, void *found) {
    static const char *const lists[] = {"type", "enum", "required", "items", "prefixItems"};
    enum { VALUES_PER_PART = 16 }; /* a value in a list is looked at much more quickly */
    (void)key;
    size_t values = 0;
    for (size_t i = 0; i < COUNT(lists); i++) values += json_array_size(json_member(part, lists[i]));
    *(size_t *)found += 1 + values / VALUES_PER_PART;
}

size_t shape_breadth(const json_t *schema) {
    size_t breadth = 0;
    visit_parts(schema, note_breadth, NULL, &breadth);
    return breadth;
}

static void note_standing(const json_t *part, const char *key, void *found) {
    const json_t *properties = json_member(part, "properties"), *others = json_member(part, "additionalProperties");
    unsigned *standings = found;
    if (json_object_get(properties, key))
        *standings |= 1U << KEY_DECLARED;
    else if ((others && !json_is_false(others)) || json_member(part, "patternProperties"))
        *standings |= 1U << KEY_FREE;
    else if (others || json_object_size(properties))
        *standings |= 1U << (others ? KEY_FORBIDDEN : KEY_UNLISTED);
}

key_standing shape_key(const json_t *schema, const char *key) {
    unsigned standings = 0;
    visit_parts(schema, note_standing, key, &standings);
    return standings ? (key_standing)__builtin_ctz(standings) : KEY_FREE;
}

static void note_member(const json_t *part, const char *key, void *found) {
    json_t *own = json_member(json_member(part, "properties"), key),
           *others = json_member(part, "additionalProperties");
    if (own || json_is_object(others)) json_array_append(found, own ? own : others);
}

static void note_items(const json_t *part, const char *key, void *found) {
    (void)key;
    json_t *items = json_member(part, "items");
    json_array_extend(found, json_is_array(items) ? items : json_member(part, "prefixItems"));
    if (json_is_object(items)) json_array_append(found, items);
}

static const json_t *any_of(const json_t *schema, visitor *visit, const char *key, json_t *kept) {
    if (!schema) return NULL;
    json_t *found = json_array();
    visit_parts(schema, visit, key, found);
    const json_t *result = json_array_get(found, 0);
    if (json_array_size(found) > 1) {
        json_t *joined = json_pack("{sO}", "anyOf", found);
        result = json_array_append_new(kept, joined) == 0 ? joined : NULL;
    }
    json_decref(found);
    return result;
}

const json_t *shape_member(const json_t *schema, const char *key, json_t *kept) {
    return any_of(schema, note_member, key, kept);
}

const json_t *shape_item(const json_t *schema, json_t *kept) { return any_of(schema, note_items, NULL, kept); }

/* ---- Required keys ---- */

bool shape_is_complete(const json_t *schema, bool (*has)(const void *context, const char *key), const void *context) {
    const json_t *required = json_member(schema, "required"), *all = json_member(schema, "allOf");
    for (size_t i = 0; i < json_array_size(required); i++) {
        const char *key = json_string_value(json_array_get(required, i));
        if (key && !has(context, key)) return false;
    }
    for (size_t i = 0; i < json_array_size(all); i++)
        if (!shape_is_complete(json_array_get(all, i), has, context)) return false;
    for (size_t i = 0; i < COUNT(alternatives); i++) {
        const json_t *choices = json_member(schema, alternatives[i]);
        bool any = !json_array_size(choices);
        for (size_t j = 0; j < json_array_size(choices) && !any; j++)
            any = shape_is_complete(json_array_get(choices, j), has, context);
        if (!any) return false;
    }
    return true;
}

static bool is_another(const void *absent, const char *key) { return strcmp(absent, key) != 0; }

bool shape_requires(const json_t *schema, const char *key) { return !shape_is_complete(schema, is_another, key); }
