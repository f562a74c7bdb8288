/* Tools, calls and results as plain text: for a template that has no place for them, and for tools that come late. */
#pragma once

#include "base/json.h"
#include "text/reply/reply.h"

/* What tools there are, and how to call them in this notation. */
void tool_text_offer(const json_t *tools, call_notation calls, buffer *out);
/* That one more tool can be called from here on. `tool` is NULL if the model has seen it, or if it is unknown. */
void tool_text_announce(const char *name, const json_t *tool, buffer *out);
/* The tools as one JSON list. */
void tool_text_declare(const json_t *tools, buffer *out);
/* A message's calls, as the model would write them. */
void tool_text_calls(const json_t *calls, call_notation notation, buffer *out);
void tool_text_result(const json_t *content, buffer *out);

/* Whether the model is shown the tool only where a `tool_reference` names it. */
bool tool_is_deferred(const json_t *tool);
