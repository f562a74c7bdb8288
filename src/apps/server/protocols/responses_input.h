/* From the items and tools of a Responses request to a chat. */
#pragma once

#include "apps/server/exchange.h"

/* Opens the text of a compaction that gesso wrote. Only its maker can read any other. */
#define COMPACTION_MARK "gesso:"

/* A new array of the whole conversation: the items of any previous response, and then the input, with references
 * resolved. The settings that those items update are laid over the body's. */
json_t *responses_read_items(refusal *r, response_store *responses, json_t *body);

/* The empty object `offered` is filled as a tool_offer's is. The caller owns the result, which is incomplete if the
 * request is refused. */
json_t *responses_read_chat(refusal *r, const served_model *served, const json_t *body, const json_t *items,
                            json_t *offered);

void responses_refuse_missing(refusal *r, const char *id);
