/* One reader for each notation of tool calls. */
#pragma once

#include "base/json.h"
#include "text/reply/literal.h"

typedef struct {
    buffer name;
    buffer arguments; /* a JSON object */
} tool_call;

/* Reads from the call's opening marker. It leaves an outer closing marker, which models sometimes omit, unread. */
typedef bool call_reader(cursor *c, const json_t *tools, tool_call *call);

call_reader call_read_gemma;
call_reader call_read_tagged; /* JSON or Qwen's XML, whichever is inside <tool_call> */
call_reader call_read_param_xml;
call_reader call_read_llama;

/* A tool's function: itself, or what it wraps. */
json_t *tool_function(const json_t *tool);
/* Whether XML's readers take an argument with this simplified schema as a string, whatever it looks like. */
bool call_argument_is_text(const json_t *schema);
