/* The tools that gesso's own chat runs. `workspace` is a root from workspace_open, or NULL for none. */
#pragma once

#include "base/json.h"

/* Their definitions, as chat templates take them: an array, which is empty if the model's template takes no tools. */
gesso_status tools_offered(const gesso_model *model, const char *workspace, json_t **out, gesso_error *err);
bool tool_needs_approval(const char *workspace, const char *name);
/* Appends what the model is to be told. An unknown name is an error. */
gesso_status tool_run(const char *workspace, const char *name, const json_t *arguments, buffer *out, gesso_error *err);
