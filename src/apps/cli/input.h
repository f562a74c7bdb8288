/* What the command reads: files and standard input, as people save them. */
#pragma once

#include "apps/cli/flags.h"
#include "base/buffer.h"
#include "base/json.h"
#include "workbench/data/file.h"

/* What errors call the path. Here and below, "-" is standard input. */
const char *input_name(const char *path);
gesso_status input_read_bytes(const char *path, buffer *out, gesso_error *err);
/* Reads text, as text_from_saved takes it, into an empty buffer. */
gesso_status input_read_text(const char *path, buffer *out, gesso_error *err);
gesso_status input_read_json(const char *path, json_t **out, gesso_error *err);
/* Reads a chat template's variables: an object with `messages`, or just the array of messages. */
gesso_status input_read_chat(const char *path, json_t **out, gesso_error *err);
/* Reads a JSON Schema, which may stand in one of the wrappers that requests put around it. */
gesso_status input_read_schema(const char *path, json_t **out, gesso_error *err);

data_options data_options_from(const arguments *args);
/* Says how a file was read, once all its rows have been. */
void note_data(const data_file *file);
