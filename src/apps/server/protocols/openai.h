/* What OpenAI's chat and text completions share: the object around their choices, usage, and how a stream ends. */
#pragma once

#include "apps/server/generation.h"

typedef struct {
    const char *id_prefix, *whole_type, *chunk_type;
} completion_kind;

/* Reads the shared fields, `n` and `stop`. The kind becomes the generation's `state`, for the functions below. */
void openai_read(generation *g, const completion_kind *kind);

/* Adds a choice's index, finish reason and the like to `members`, whose reference it passes through. */
json_t *openai_choice(generation *g, const choice *c, json_t *members);
/* These three take the reference to their last argument. */
json_t *openai_whole(generation *g, json_t *choices);
void openai_send_choice(generation *g, const choice *c, json_t *members);
void openai_send_draft(generation *g, json_t *draft);

void openai_finish(generation *g);
void openai_fail(generation *g, const refusal *why);
