/* The MCP servers that an administrator has set up, and their tools, which a model knows as <server>__<tool>. Once
 * they are open, any thread may use them. NULL stands for none, everywhere. */
#pragma once

#include <stdatomic.h>

#include "base/json.h"

typedef struct mcp_servers mcp_servers;

/* Reads a file of `mcpServers`, connects to each, and lists its tools. */
gesso_status mcp_open(const char *path, mcp_servers **out, gesso_error *err);
void mcp_close(mcp_servers *m);

/* Appends the tools' definitions, as json_push does. */
void mcp_push_tools(const mcp_servers *m, json_t **tools);
bool mcp_has_tool(const mcp_servers *m, const char *name);

/* A call runs on a thread of its own, so that its turn can go on telling its reader that it is alive. */
typedef struct mcp_call mcp_call;

/* The tool must be one of theirs. `arguments` and `stop` are borrowed until the call is freed. */
gesso_status mcp_call_start(mcp_servers *m, const char *name, json_t *arguments, const atomic_bool *stop,
                            mcp_call **out, gesso_error *err);
/* NULL unless it ends within timeout_ms. Then it is what the model is to be told, until the call is freed. */
const buffer *mcp_call_wait(mcp_call *call, int timeout_ms, bool *failed);
/* The call must have ended. */
void mcp_call_free(mcp_call *call);
