/* What a tool's schema tells a reader of its calls: which types a value may have, and which keys an object. References
 * have been inlined. Alternatives count together, so a shape allows at least all that its schema does. A NULL schema
 * allows anything. */
#pragma once

#include "base/json.h"

enum {
    SHAPE_NULL = 1,
    SHAPE_BOOLEAN = 2,
    SHAPE_NUMBER = 4,
    SHAPE_STRING = 8,
    SHAPE_ARRAY = 16,
    SHAPE_OBJECT = 32,
    SHAPE_ANY = 63,
};

unsigned shape_types(const json_t *schema);
/* Whether the value is a string, or else null. */
static inline bool shape_is_text(const json_t *schema) { return (shape_types(schema) & ~SHAPE_NULL) == SHAPE_STRING; }

/* What one question about the schema may cost, in alternatives that are looked at. */
size_t shape_breadth(const json_t *schema);

typedef enum {
    KEY_DECLARED,
    KEY_FREE,      /* the schema expects keys that it does not name */
    KEY_UNLISTED,  /* it names others, and is silent on this one */
    KEY_FORBIDDEN, /* by additionalProperties */
} key_standing;

key_standing shape_key(const json_t *schema, const char *key);
/* These two may have to make a schema, which then belongs to the array `kept`. */
const json_t *shape_member(const json_t *schema, const char *key, json_t *kept);
const json_t *shape_item(const json_t *schema, json_t *kept);

/* Whether the keys for which `has` is true are all that some alternative requires. */
bool shape_is_complete(const json_t *schema, bool (*has)(const void *context, const char *key), const void *context);
/* Whether every alternative requires the key. */
bool shape_requires(const json_t *schema, const char *key);

/* A tool's function: itself, or what it wraps. */
json_t *tool_function(const json_t *tool);
