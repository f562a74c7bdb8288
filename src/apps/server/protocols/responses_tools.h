/* The tools of a Responses request, from `tools` and from the items that add more. */
#pragma once

#include "apps/server/fields.h"

typedef struct {
    json_t *tools; /* for the chat */
    /* Under the name by which the model knows each tool: the `type`, `name` and any `namespace` of a call's item. */
    json_t *offered;
    bool shows_deferred; /* deferred tools are shown at once, since the client runs no search to load them */
} tool_offer;

/* Offers the tools that a model can call. With `references`, an array, they come late: each is deferred, and gets a
 * tool_reference part there. */
void responses_offer(refusal *r, const tool_offer *offer, const json_t *given, json_t *references);
/* The name by which the model knows the tool of an earlier call. The caller owns it. */
json_t *responses_name_for_model(refusal *r, const tool_offer *offer, const json_t *call);
