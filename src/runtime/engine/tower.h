/* Loads the vision tower on demand. The tower borrows its memory from the KV cache's budget when an image comes, and
 * gives it back when pages are short, so text-only requests lose no room to it. Only the engine's thread uses this. */
#pragma once

#include "runtime/model/kv_cache.h"
#include "runtime/model/vision.h"

typedef struct {
    vision_tower *tower;     /* NULL if the model has none */
    const tensor_set *files; /* that it is read from */
    size_t bytes;            /* borrowed; 0 while the tower is not loaded */
    backend *cpu;            /* if set, the tower runs there, and borrows nothing */
} tower_lease;

/* Loads the tower, unless it is loaded. GESSO_NO_MEMORY if the KV cache is too full, and GESSO_FAULT if its files have
 * changed. */
gesso_status tower_hold(tower_lease *lease, kv_cache *pages, gesso_error *err);
/* Unloads the tower; false if it is not loaded. */
bool tower_evict(tower_lease *lease, kv_cache *pages);
