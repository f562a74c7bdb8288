/* The routes of the wiki, which docs/memory.md describes. */
#pragma once

#include "apps/server/exchange.h"

/* It takes the view from its path, /api/memory/<view>. */
void route_memory_view(exchange *x);
void route_memory_init(exchange *x);
void route_synthesize(exchange *x);
