/* What the model is asked. No prompt holds a sample answer, which a small model would repeat, and chat text is always
 * quoted. `messages` are rows of state_messages. */
#pragma once

#include "workbench/wiki/article.h"

/* Appends the user's two files in Meta/, as a prompt shows them. */
gesso_status policy_read(const char *root, buffer *out, gesso_error *err);

void prompt_to_extract(buffer *out, const char *policy, const json_t *messages);
void prompt_to_write(buffer *out, const char *policy, const json_t *messages, const char *title, const article *a);
void prompt_for_lead(buffer *out, const char *title, const article *a);
