/* Tools, calls and results as plain text: for a template that has no place for them, and for tools that come late. */
#pragma once

#include "base/json.h"
#include "text/reply/reply.h"

/* What tools there are, and how to call them in this notation. */
void tool_text_offer(const json_t *tools, call_notation calls, buffer *out);
/* That one more tool can be called from here on. `tool` is NULL if the model has seen it, or if it is unknown. */
void tool_text_announce(const char *name, const json_t *tool, buffer *out);
/* A call, so that the reply parser would read it back. `function` has a `name`, and `arguments` as an object. */
void tool_text_call(const json_t *function, call_notation calls, buffer *out);
void tool_text_result(const json_t *content, buffer *out);

/* Whether the model is shown the tool only where a `tool_reference` names it. */
bool tool_is_deferred(const json_t *tool);
