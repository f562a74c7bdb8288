/* Conversations as data sets write them, made into OpenAI's messages. */
#pragma once

#include "base/json.h"

bool is_message(const json_t *value);
/* Whether it is a text of "\n\nHuman: " and "\n\nAssistant: " turns. */
bool is_transcript(const json_t *value);

/* These append to the array `messages`. Errors call a list `key`. */
gesso_status messages_add(json_t *messages, json_t *written, gesso_error *err);
gesso_status messages_add_list(json_t *messages, const json_t *list, const char *key, gesso_error *err);
gesso_status messages_add_turn(json_t *messages, const char *role, const char *text, size_t length, gesso_error *err);
gesso_status messages_add_transcript(json_t *messages, const char *text, gesso_error *err);
/* Changes the list in place. Accepts NULL. */
gesso_status tools_wrap_functions(json_t *tools, gesso_error *err);

static inline bool message_is_from(const json_t *message, const char *role) {
    return json_is_text(json_member(message, "role"), role);
}
/* Whether the value is a list that starts with a message. */
bool holds_messages(const json_t *value);
/* Appends its content, or the text of its parts. */
void message_append_text(buffer *out, const json_t *message);
/* Appends the text of messages [0, count), with blank lines between them. */
void messages_append_text(buffer *out, const json_t *messages, size_t count);

/* Gives an image file as a chat holds it, a data: URL. It is also decoded here, so that a fault is reported with the
 * file's name. */
gesso_status image_file_read(const char *path, json_t **out, gesso_error *err);
