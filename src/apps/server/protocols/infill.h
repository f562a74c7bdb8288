/* What /infill shares with a text completion's `suffix`. */
#pragma once

#include "api/chat/infill.h"
#include "apps/server/generation.h"

/* Adds the tokens that end a middle to the request's stop ids. */
void infill_add_stops(generation *g);
