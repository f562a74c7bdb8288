/* From the items and tools of a Responses request to a chat. */
#pragma once

#include "server/exchange.h"

/* `items` is the whole conversation, earlier responses included. The empty object `offered` gets, under the name by
 * which the model knows each function, an object with the client's `name` for it and any `namespace`. The caller owns
 * the result, which is incomplete if the request is refused. */
json_t *responses_read_chat(refusal *r, const served_model *served, const json_t *body, const json_t *items,
                            json_t *offered);
