/* The tools that let a chat read the wiki. None writes, so none needs approval. Any thread may call these. */
#pragma once

#include "base/json.h"

/* Their definitions, as a chat's `tools`, which the caller owns. NULL if there is no wiki. */
json_t *wiki_tools(void);
bool wiki_is_tool(const char *name);
/* Appends the result. A failure is a result too, worded so that the model can try again. */
void wiki_run_tool(const char *name, const json_t *arguments, buffer *out);
