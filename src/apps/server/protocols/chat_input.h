/* From the body of a chat completion to a chat. Its messages are nearly in the form that chat templates take. */
#pragma once

#include "apps/server/exchange.h"

/* The caller owns the result, which is incomplete if the request is refused. */
json_t *chat_read(refusal *r, const served_model *served, const json_t *body);
