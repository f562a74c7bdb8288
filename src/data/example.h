/* A row in whatever shape it was written, as one of three things: a text, a conversation, or a pair of either. */
#pragma once

#include "data/file.h"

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

static inline bool message_is_from(const json_t *message, const char *role) {
    return json_is_text(json_member(message, "role"), role);
}
/* Whether the value is a list that starts with a message. */
bool holds_messages(const json_t *value);
/* Appends the text of messages [0, count), with blank lines between them. */
void messages_append_text(buffer *out, const json_t *messages, size_t count);
