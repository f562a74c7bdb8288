/* What the model is asked. No prompt holds a sample answer, which a small model would repeat, and chat text is always
 * quoted. `messages` are rows of state_messages. */
#pragma once

#include "workbench/wiki/article.h"

/* The user's two files in Meta/. Starts as {0}. */
typedef struct {
    buffer guidelines, ignored_topics;
} policy;

gesso_status policy_read(const char *root, policy *out, gesso_error *err);
void policy_free(policy *p);

void prompt_to_extract(buffer *out, const policy *p, const json_t *messages);
void prompt_to_write(buffer *out, const policy *p, const json_t *messages, const char *title, const article *a);
void prompt_for_lead(buffer *out, const char *title, const article *a);
