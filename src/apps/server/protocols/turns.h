/* Builds chat messages from protocols that send an assistant's turn as separate blocks or items. Consecutive thoughts,
 * texts and calls go into one message, as the model wrote them. Arguments are borrowed, and may be NULL once the
 * request is refused. */
#pragma once

#include "apps/server/fields.h"

/* `content` is a string or a list of parts. */
void turns_add(refusal *r, json_t *messages, const char *role, json_t *content);
void turns_add_thought(refusal *r, json_t *messages, json_t *text);
void turns_add_text(refusal *r, json_t *messages, json_t *text);
/* `arguments` is an object, or one as JSON text. */
void turns_add_call(refusal *r, json_t *messages, json_t *id, json_t *name, json_t *arguments);
/* `content` is a string, a list of parts, or any other JSON. */
void turns_add_result(refusal *r, json_t *messages, json_t *call_id, json_t *content, bool failed);
/* What stands for the conversation before a compaction. NULL if that cannot be read. */
void turns_add_summary(refusal *r, json_t *messages, const char *summary);

/* The id of a call or a result, or JSON's null if it has none: their order then pairs them. */
json_t *turns_id(refusal *r, const json_t *item, const char *key);
/* A new string which says that a tool has gone. */
json_t *turns_withdrawal(const char *name);
