/* JSON Schema's `$ref`, within one document. */
#pragma once

#include "base/json.h"

/* The schema at a pointer such as "#/$defs/A", or with that `$id` or `$anchor`. NULL if there is none. Adds the values
 * that it searched to *work, which may be NULL. */
json_t *schema_resolve(json_t *root, const char *reference, size_t *work);
