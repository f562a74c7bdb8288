/* From the body of an Anthropic request to a chat. */
#pragma once

#include "apps/server/exchange.h"

/* The caller owns the result, which is incomplete if the request is refused. */
json_t *messages_read_chat(refusal *r, const served_model *served, const json_t *body);
