/* Declares one of gesso's own tools to a model, as an OpenAI function with a JSON Schema. */
#pragma once

#include "base/json.h"

enum { TOOL_PARAMETERS_MAX = 3 };

typedef struct {
    const char *name, *type, *description;
    bool optional;
} tool_parameter;

/* Unused parameters have no name. NULL if memory runs out. */
static inline json_t *tool_definition_json(const char *name, const char *description,
                                           const tool_parameter parameters[TOOL_PARAMETERS_MAX]) {
    json_t *properties = json_object(), *required = json_array();
    for (const tool_parameter *p = parameters; p < parameters + TOOL_PARAMETERS_MAX && p->name; p++) {
        json_object_set_new(properties, p->name, json_pack("{ss ss}", "type", p->type, "description", p->description));
        if (!p->optional) json_push(&required, json_string(p->name));
    }
    return json_pack("{ss s{ss ss s{ss so so}}}", "type", "function", "function", "name", name, "description",
                     description, "parameters", "type", "object", "properties", properties, "required", required);
}
