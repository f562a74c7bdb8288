/* The public functions on adapters, and on the room in the memory budget that they share with a loan. */
#include "api/chat/chat_model.h"
#include "runtime/engine/mounts.h"

gesso_status gesso_adapter_mount(gesso_model *m, const char *id, const char *path, gesso_error *err) {
    return mounts_add(engine_mounts(m->engine), id, path, false, err);
}

gesso_status gesso_adapter_unmount(gesso_model *m, const char *id, gesso_error *err) {
    return mounts_remove(engine_mounts(m->engine), id, err);
}

gesso_status gesso_adapter_list(gesso_model *m, gesso_adapter_info ***out, size_t *count, gesso_error *err) {
    return mounts_list(engine_mounts(m->engine), out, count, err);
}

size_t gesso_model_lend(gesso_model *m, size_t bytes) { return mounts_lend(engine_mounts(m->engine), bytes); }
