/* Synthesis: folds saved chats into the wiki's articles. docs/memory.md has its stages and its guarantees. A run
 * belongs to one thread at a time. */
#pragma once

#include "base/json.h"

enum { SYNTHESIS_DEFAULT_LIMIT = 20 };

typedef struct synthesis synthesis;

typedef struct {
    bool dry;         /* calls no model, and writes nothing */
    int64_t since_ms; /* earlier messages wait for another run */
    size_t limit;     /* of new articles */

    /* Puts the model's reply in an empty buffer, and leaves that empty if the reply reached `max_tokens`. */
    gesso_status (*ask)(void *context, const char *prompt, size_t max_tokens, buffer *reply, gesso_error *err);
    void (*emit)(void *context, json_t *event); /* the event is borrowed */
    bool (*should_stop)(void *context);         /* asked between articles */
    void *context;
} synthesis_options;

/* Takes the wiki's lock: GESSO_BUSY during another run. On failure *out is NULL. */
gesso_status synthesis_open(const synthesis_options *options, synthesis **out, gesso_error *err);
/* Emits every event but that of an error. Once for each synthesis_open. */
gesso_status synthesis_run(synthesis *s, gesso_error *err);
void synthesis_close(synthesis *s); /* accepts NULL */

/* An `ask`, given a model. `variables` and `watch` are chat_answer's. */
gesso_status synthesis_ask(gesso_model *model, const json_t *variables, const char *question, size_t max_tokens,
                           gesso_progress watch, buffer *reply, gesso_error *err);
