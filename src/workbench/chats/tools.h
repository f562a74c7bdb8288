/* The tools that gesso's own chat offers: the file tools, the wiki's, and those of MCP servers. */
#pragma once

#include "workbench/chats/mcp/servers.h"

/* What the operator has given the chat. Either may be NULL. */
typedef struct {
    const char *workspace; /* a root from workspace_open */
    mcp_servers *mcp;
} toolbox;

/* Their definitions, as chat templates take them: an array, which is empty if the model's template takes no tools. */
gesso_status tools_offered(const gesso_model *model, toolbox box, json_t **out, gesso_error *err);
bool tool_needs_approval(toolbox box, const char *name);
/* Runs one of gesso's own tools, and appends what the model is to be told. An unknown name is an error. */
gesso_status tool_run(const char *workspace, const char *name, const json_t *arguments, buffer *out, gesso_error *err);
