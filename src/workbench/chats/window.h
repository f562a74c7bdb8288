/* Fits a saved chat into a model's context, by leaving its oldest turns out of the prompt. */
#pragma once

#include "base/json.h"

typedef struct {
    const gesso_model *model;
    json_t *variables; /* for the template, or NULL */
    json_t *tools;
    const char *system; /* or NULL */
    const json_t *messages;
    size_t max_tokens; /* of the reply, or 0 */
} chat_window;

/* The caller owns *out. *left_out counts the messages that it lacks, which are whole turns and never the last turn.
 * GESSO_TOO_LONG if even that one does not fit. */
gesso_status window_prompt(const chat_window *w, gesso_prompt **out, size_t *left_out, gesso_error *err);
