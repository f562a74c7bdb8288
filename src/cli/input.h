/* What the command reads: files and standard input, as people save them. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"

/* What errors call the path. Here and below, "-" is standard input. */
const char *input_name(const char *path);
/* Reads UTF-8, with or without a byte-order mark, or UTF-16 with one, into an empty buffer. */
gesso_status input_read_text(const char *path, buffer *out, gesso_error *err);
gesso_status input_read_json(const char *path, json_t **out, gesso_error *err);
/* Reads a chat template's variables: an object with `messages`, or just the array of messages. */
gesso_status input_read_chat(const char *path, json_t **out, gesso_error *err);
/* Gives an image file as a data: URL. */
gesso_status input_read_image(const char *path, json_t **out, gesso_error *err);
