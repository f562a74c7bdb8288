/* Tools as every protocol offers them to a chat. */
#pragma once

#include "apps/server/fields.h"

/* A tool as chat templates take it. `parameters` and `description` may be NULL. */
json_t *function_tool_json(const char *name, json_t *description, json_t *parameters, bool strict);

/* OpenAI's custom tool takes free text. To the model it is a function with one string, `input`. */
json_t *custom_tool_json(refusal *r, const char *name, const json_t *custom);
/* The arguments that stand for a call's input. */
json_t *custom_arguments_json(json_t *input);
/* The input in a call's arguments. Of arguments that are still being written, as much of it as is known. */
json_t *custom_input_json(const buffer *arguments, bool whole);

/* Whether the tools ask the vendor's server to search among the deferred ones. Then all are shown at once. */
bool tools_have_hosted_search(const json_t *given);
/* Refuses a request that has tools, if none is left to offer. Its model would make up what a hosted tool had found. */
void tools_refuse_if_hosted(refusal *r, const json_t *given, const json_t *offered);
/* Puts any protocol's `tool_choice` into the chat. */
void tools_read_choice(refusal *r, const json_t *body, json_t *chat);
