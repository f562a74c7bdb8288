/* A row in whatever shape it was written, as one of three things: a text, a conversation, or a pair of either. */
#pragma once

#include "workbench/data/file.h"
#include "workbench/data/messages.h"

/* Release it with example_free, whether or not it was read. */
typedef struct {
    const char *shape; /* "messages", "prompt-completion", "text" or "preference" */
    size_t sides;      /* 2 for a preference: the chosen, and then the rejected */
    json_t *side[2];   /* each a string of plain text, or an array of OpenAI's messages */
    size_t prompt;     /* the messages at the start that are only context, even if an assistant's */
    json_t *tools;     /* or NULL */
} example;

/* These note in the file which columns they took. Their errors name the row. */
gesso_status example_read(data_file *file, size_t index, example *out, gesso_error *err);
void example_free(example *e);
/* The row's text, as a string that the caller owns. Of a conversation, that is its turns with blank lines between. */
gesso_status example_read_text(data_file *file, size_t index, json_t **out, gesso_error *err);

/* As a row of training data. NULL if memory runs out. */
json_t *example_json(const example *e);

/* The row as a decision's state, which the caller owns. The model is shown a state's names, so only a row that is a
 * known shape and nothing more is made plain, and none with `as_written`. Notes in the file which columns it took. */
gesso_status state_read(data_file *file, size_t index, bool as_written, json_t **out, gesso_error *err);
