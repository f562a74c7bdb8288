#include "api/chat/schema.h"

#include <ctype.h>
#include <string.h>

#include "base/python_json.h"
#include "base/size.h"
#include "text/grammar/schema.h"
#include "text/reply/shape.h"

/* References that share parts can double a schema at every level. */
enum { MAX_SCHEMAS = 100000, MAX_DEPTH = 128 };

typedef struct {
    json_t *root;
    const json_t *open[MAX_DEPTH]; /* the schemas that enclose this one */
    size_t depth, count;
    template_traits traits;
    bool too_large, failed;
} walk;

static json_t *simplify(walk *w, json_t *schema);

/* Takes the reference to `value`. */
static void put(walk *w, json_t *object, const char *key, json_t *value) {
    w->failed |= json_object_set_new(object, key, value) != 0;
}

/* Replaces the member `key` with the members of `inner`, whose reference it takes. The schema's own words win. */
static void absorb(walk *w, json_t *schema, const char *key, json_t *inner) {
    json_object_del(schema, key);
    w->failed |= json_object_update_missing(schema, inner) != 0;
    json_decref(inner);
}

static void inline_reference(walk *w, json_t *schema) {
    json_t *target = schema_resolve(w->root, json_string_value(json_member(schema, "$ref")), NULL);
    if (!json_is_object(target)) return;
    bool encloses = false;
    for (size_t i = 0; i < w->depth; i++) encloses |= w->open[i] == target;
    absorb(w, schema, "$ref", encloses ? json_pack("{sO*}", "type", json_member(target, "type")) : simplify(w, target));
}

/* Takes null out of a list of alternatives, and dissolves the list if one is left. */
static void dissolve(walk *w, json_t *schema, const char *key) {
    json_t *choices = json_member(schema, key);
    const bool types = strcmp(key, "type") == 0;
    for (size_t i = 0; i < json_array_size(choices) && json_array_size(choices) > 1; i++) {
        const json_t *choice = json_array_get(choices, i);
        if (!json_is_text(types ? choice : json_member(choice, "type"), "null")) continue;
        json_array_remove(choices, i);
        put(w, schema, "nullable", json_true());
    }
    if (json_array_size(choices) != 1) return;
    json_t *only = json_array_get(choices, 0);
    if (types)
        put(w, schema, key, json_incref(only));
    else if (json_is_object(only))
        absorb(w, schema, key, json_incref(only));
}

/* A list or a map of schemas. */
static json_t *simplify_each(walk *w, json_t *schemas) {
    json_t *copy = json_copy(schemas), *member;
    const char *key;
    size_t index;
    json_array_foreach (schemas, index, member) w->failed |= json_array_set_new(copy, index, simplify(w, member)) != 0;
    json_object_foreach (schemas, key, member) put(w, copy, key, simplify(w, member));
    return copy;
}

static json_t *simplify(walk *w, json_t *schema) {
    static const char *const single[] = {"items", "additionalProperties"};
    static const char *const several[] = {"properties", "prefixItems", "anyOf", "oneOf", "allOf"};
    static const char *const alternatives[] = {"type", "anyOf", "oneOf", "allOf"};
    w->too_large |= ++w->count > MAX_SCHEMAS || w->depth == MAX_DEPTH;
    if (!json_is_object(schema) || w->too_large) return json_incref(schema);
    w->open[w->depth++] = schema;
    json_t *copy = json_copy(schema), *member;
    json_object_del(copy, "$defs");
    json_object_del(copy, "definitions");
    if ((member = json_member(schema, "type"))) put(w, copy, "type", json_copy(member)); /* `dissolve` edits it */
    for (size_t i = 0; i < COUNT(single); i++)
        if ((member = json_member(schema, single[i]))) put(w, copy, single[i], simplify(w, member));
    for (size_t i = 0; i < COUNT(several); i++)
        if ((member = json_member(schema, several[i]))) put(w, copy, several[i], simplify_each(w, member));
    for (size_t i = 0; i < COUNT(alternatives); i++) dissolve(w, copy, alternatives[i]);
    inline_reference(w, copy);
    w->depth--;
    return copy;
}

gesso_status tools_simplify(const json_t *tools, json_t **out, gesso_error *err) {
    json_t *copy = json_deep_copy(tools);
    walk w = {.failed = !copy};
    for (size_t i = 0; i < json_array_size(copy); i++) {
        json_t *function = tool_function(json_array_get(copy, i));
        if ((w.root = json_member(function, "parameters"))) put(&w, function, "parameters", simplify(&w, w.root));
    }
    *out = w.failed || w.too_large ? NULL : copy;
    if (*out) return GESSO_OK;
    json_decref(copy);
    if (w.failed) return error_no_memory(err);
    return error_set(err, GESSO_INVALID, "with references inlined, the tools have over %d schemas or %d levels",
                     MAX_SCHEMAS, MAX_DEPTH);
}

/* ---- What the template would leave out ---- */

/* Whether the template writes this keyword. Of a tool's whole `parameters` it writes only the members. */
static bool is_written(const walk *w, const json_t *schema, const char *keyword) {
    const json_t *type = json_member(schema, "type");
    if (!strcmp(keyword, "type")) return true;
    if (!strcmp(keyword, "properties") || !strcmp(keyword, "required"))
        return schema == w->root || (json_is_text(type, "object") && !w->traits.flat_schemas);
    if (schema == w->root) return false;
    if (!strcmp(keyword, "items")) {
        const json_t *items = json_member(schema, keyword);
        const bool only_a_type = json_object_size(items) == 1 && json_member(items, "type");
        return json_is_text(type, "array") && json_is_object(items) && (only_a_type || !w->traits.flat_schemas);
    }
    if (!strcmp(keyword, "enum")) return json_is_text(type, "string");
    return !strcmp(keyword, "description") || (w->traits.reads_nullable && !strcmp(keyword, "nullable"));
}

/* Whether two names differ only in case, spaces and underscores, as "File Path" and "file_path" do. */
static bool is_same_name(const char *a, const char *b) {
    for (;; a++, b++) {
        a += strspn(a, " _");
        b += strspn(b, " _");
        if (!*a || tolower((unsigned char)*a) != tolower((unsigned char)*b)) return !*a && !*b;
    }
}

/* Schema generators add these to nearly every schema, and they tell the model nothing. `name` is the property's, or
 * NULL for a whole `parameters`. */
static bool is_boilerplate(const char *name, const json_t *described, const char *keyword, const json_t *value) {
    if (!strcmp(keyword, "title"))
        return !name || (json_is_string(value) && is_same_name(json_string_value(value), name));
    if (!strcmp(keyword, "description")) return json_equal(value, json_member(described, keyword));
    if (!strcmp(keyword, "additionalProperties")) return json_is_boolean(value);
    if (!strcmp(keyword, "default")) return json_is_null(value);
    return !strcmp(keyword, "$schema") || !strcmp(keyword, "$id");
}

static void describe_keywords(walk *w, const char *name, json_t *schema, json_t *described) {
    const char *key;
    json_t *moved = json_object(), *value;
    void *next;
    json_object_foreach_safe(schema, next, key, value) {
        if (is_written(w, schema, key) || is_boilerplate(name, described, key, value)) continue;
        put(w, moved, key, json_incref(value));
        json_object_del(schema, key);
    }
    /* The template writes the other keywords of `items` itself. */
    json_object_foreach (json_member(json_member(schema, "items"), "properties"), key, value)
        describe_keywords(w, key, value, value);
    json_object_foreach (json_member(schema, "properties"), key, value) describe_keywords(w, key, value, value);
    if (json_object_size(moved)) {
        buffer text = {0};
        buffer_append_string(&text, json_text(described, "description"));
        if (text.length) buffer_append_byte(&text, '\n');
        python_json_append(&text, moved, (python_style){0});
        put(w, described, "description", text.failed ? NULL : json_stringn_nocheck(text.data, text.length));
        buffer_free(&text);
    }
    json_decref(moved);
}

json_t *tools_describe_keywords(const json_t *tools, template_traits traits) {
    json_t *copy = json_deep_copy(tools);
    walk w = {.traits = traits};
    for (size_t i = 0; i < json_array_size(copy); i++) {
        json_t *function = tool_function(json_array_get(copy, i));
        w.root = json_member(function, "parameters");
        describe_keywords(&w, NULL, w.root, function);
        if (traits.needs_description && json_is_object(function) &&
            !json_is_string(json_member(function, "description")))
            put(&w, function, "description", json_string(""));
    }
    if (!w.failed) return copy;
    json_decref(copy);
    return NULL;
}
