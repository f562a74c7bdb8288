/* The files that go with a user's message. Each is kept as {name, text}. */
#pragma once

#include "base/json.h"

/* From the bytes of a text file or a PDF, which may be changed. The caller owns *out. */
gesso_status attachment_read(const char *name, buffer *file, json_t **out, gesso_error *err);
/* Appends the files as a model is shown them, each followed by a blank line. */
void attachments_write(buffer *out, const json_t *files);
/* Appends a Markdown code block, with a fence that the text cannot close. */
void append_fenced(buffer *out, const char *text);
