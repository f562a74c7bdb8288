/* The vision tower's place on the device. It borrows its memory from the cache's budget when an image comes, and gives
 * it back when pages are short, so that text alone has all the room that it would have without a tower. Used by the
 * engine's thread alone. */
#pragma once

#include "runtime/model/cache.h"
#include "runtime/model/vision.h"

typedef struct {
    vision_tower *tower;     /* NULL if the model has none */
    const tensor_set *files; /* that it is read from */
    size_t bytes;            /* borrowed; 0 while the tower is not loaded */
} tower_lease;

/* Loads the tower, unless it is loaded. GESSO_NO_MEMORY if pages are in the way, and GESSO_FAULT if its files have
 * changed. */
gesso_status tower_hold(tower_lease *lease, cache *pages, gesso_error *err);
/* Unloads the tower; false if it is not loaded. */
bool tower_evict(tower_lease *lease, cache *pages);
