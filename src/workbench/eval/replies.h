/* Offline batch generation: the calling thread has a model answer many prompts, with the server's continuous batching.
 * A new request starts whenever one ends, so a long reply holds up no other and the batch stays full. */
#pragma once

#include "api/chat/chat_model.h"

/* Both functions are called on the waiting thread, with rising indices. */
typedef struct {
    size_t count;
    gesso_request_options request; /* item i is sampled with its seed + i */
    void *context;
    gesso_status (*ask)(void *context, size_t index, prompt *out, gesso_error *err);
    /* `reply` is borrowed: {prompt, reasoning, reply, tool_calls: [{name, arguments}], finish_reason, tokens}. */
    gesso_status (*take)(void *context, size_t index, json_t *reply, gesso_error *err);
    gesso_progress watch;
} reply_series;

/* Stops at the first failure. If that was one item's, *failed gets its index. */
gesso_status replies_run(gesso_model *model, const reply_series *work, size_t *failed, gesso_error *err);

/* Appends {name, arguments} to an array. `arguments` is JSON text. False if memory runs out. */
bool append_tool_call(json_t *calls, const char *name, const char *arguments, size_t length);
