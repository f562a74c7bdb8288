/* Compacting a Responses conversation: the model writes a summary, which later requests send back in its place. */
#pragma once

#include "apps/server/generation.h"

/* Submits the request for a summary of the items. */
void compaction_submit(generation *g, const json_t *items);
/* The item that holds the finished summary. */
json_t *compaction_item_json(generation *g);
/* A new array of the messages that are kept beside it: the instructions, and the user's latest. */
json_t *compaction_kept_json(generation *g, const json_t *items);
