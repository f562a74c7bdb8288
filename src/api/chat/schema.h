/* Tool schemas in the plain form that simple readers expect: Gemma's template, and the reply parser. */
#pragma once

#include "api/chat/traits.h"
#include "base/json.h"

/* Copies `tools`, with local references inlined and each "T or null" turned into T with `nullable`. A reference to a
 * schema that encloses it becomes that schema's type alone. */
gesso_status tools_simplify(const json_t *tools, json_t **out, gesso_error *err);

/* Gemma's template writes a property's type, description and members, and a string's `enum`. This copies simplified
 * tools, with every other keyword that says something, such as `anyOf`, `minimum` or `default`, moved into the
 * description as JSON. With `flat_schemas` the members move too. NULL if memory runs out. */
json_t *tools_describe_keywords(const json_t *tools, template_traits traits);
