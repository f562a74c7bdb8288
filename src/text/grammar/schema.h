/* Turns a JSON Schema into rules. They match only valid values, but not every valid value: docs/structured-output.md
 * lists what is left out. After each of these, the grammar's `omission` says if that was more than usual. */
#pragma once

#include "text/grammar/grammar.h"
#include "text/reply/reply.h"

enum { SCHEMA_BYTES_MAX = 1 << 20, SCHEMA_VALUES_MAX = 100000, SCHEMA_NESTING_MAX = 64 };

/* A value, as JSON. */
rule_id schema_value(grammar *g, json_t *schema);

/* A call's arguments, as this notation spells them: in braces, or as XML elements. `as_read` is the schema by which the
 * reply parser types them. A NULL `schema` takes any arguments. */
rule_id schema_arguments(grammar *g, json_t *schema, const json_t *as_read, call_notation calls);

/* The schema at a pointer such as "#/$defs/A", or with that `$id` or `$anchor`. NULL if there is none. Adds the values
 * that it searched to *work, which may be NULL. */
json_t *schema_resolve(json_t *root, const char *reference, size_t *work);
