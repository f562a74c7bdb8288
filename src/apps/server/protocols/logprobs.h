/* A reply's logprobs, in the two forms that OpenAI's protocols have for them. */
#pragma once

#include "apps/server/fields.h"

typedef struct {
    gesso_logprob token; /* its logprob is NaN if nothing came before it */
    bool in_text;
    size_t top_count;
    gesso_logprob top[GESSO_TOP_LOGPROBS_MAX];
} logprob_entry;

/* Starts as {0}; free `entries`. */
typedef struct {
    logprob_entry *entries;
    size_t count, capacity;
    size_t sent;       /* of a stream: the entries that have gone out, ... */
    size_t characters; /* ... and the characters that their tokens spell */
} logprob_list;

/* `top` has `top_count` entries, of which those with the id -1 are left out. */
void logprobs_push(refusal *r, logprob_list *list, gesso_logprob token, bool in_text, const gesso_logprob *top,
                   size_t top_count);
/* Adds the logprobs of a GESSO_EVENT_TOKENS, if it has any. */
void logprobs_add(refusal *r, logprob_list *list, const gesso_event *event);

/* Entries `first` to `end`, or those of them that are in the text, as [{token, bytes, logprob, top_logprobs}]. */
json_t *logprobs_content_json(refusal *r, const gesso_model *model, const logprob_list *list, size_t first, size_t end,
                              bool only_text);
/* The entries that have not been sent, as a completion's {tokens, token_logprobs, top_logprobs, text_offset}. */
json_t *logprobs_completion_json(refusal *r, const gesso_model *model, logprob_list *list);
