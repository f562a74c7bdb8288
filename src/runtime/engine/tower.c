#include "runtime/engine/tower.h"

gesso_status tower_hold(tower_lease *lease, kv_cache *pages, gesso_error *err) {
    TRY(tensor_set_check(lease->files, err));
    if (lease->tower->be) return GESSO_OK;
    if (lease->cpu) return vision_load(lease->tower, lease->cpu, err);
    const size_t bytes = vision_bytes(lease->tower, pages->be);
    if (!kv_cache_give_up(pages, (size_t[DEVICES_MAX]){bytes}))
        return error_set(err, GESSO_NO_MEMORY,
                         "%s has no room for the vision tower's %.3g GB beside the prompt; raise the memory budget",
                         pages->be->name, (double)bytes / 1e9);
    lease->bytes = bytes;
    const gesso_status status = vision_load(lease->tower, pages->be, err);
    if (status != GESSO_OK) tower_evict(lease, pages);
    return status;
}

bool tower_evict(tower_lease *lease, kv_cache *pages) {
    if (!lease->bytes) return false;
    vision_unload(lease->tower);
    pages->budget += lease->bytes;
    lease->bytes = 0;
    return true;
}
