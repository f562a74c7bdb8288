/* Builds chat messages from protocols that send an assistant's turn as separate blocks or items. Consecutive thoughts,
 * texts and calls go into one message, as the model wrote them. Arguments are borrowed, and may be NULL once the
 * request is refused. */
#pragma once

#include "server/fields.h"

/* `content` is a string or a list of parts. */
void turns_add(refusal *r, json_t *messages, const char *role, json_t *content);
void turns_add_thought(refusal *r, json_t *messages, json_t *text);
void turns_add_text(refusal *r, json_t *messages, json_t *text);
/* `arguments` is an object, or one as JSON text. */
void turns_add_call(refusal *r, json_t *messages, json_t *id, json_t *name, json_t *arguments);
void turns_add_result(refusal *r, json_t *messages, json_t *call_id, json_t *content);
