#include "runtime/checkpoint/writer.h"

gesso_status checkpoint_write_json(const char *folder, const char *name, const json_t *value, gesso_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, name, err));
    const size_t flags = JSON_INDENT(2) | JSON_REAL_PRECISION(15);
    return json_dump_file(value, path, flags) == 0 ? GESSO_OK : error_from_errno(err, "write", path);
}

/* Where the shard that starts with tensor `first` ends. */
static size_t shard_end(const tensor_set *set, size_t first) {
    const size_t limit = ((size_t)5 << 30) - (16 << 20); /* with room for any header */
    size_t end = first;
    for (size_t bytes = 0; end < set->count; end++) {
        bytes += set->tensors[end].bytes;
        if (bytes > limit && end > first) break;
    }
    return end;
}

static gesso_status write_shards(const char *folder, const tensor_set *set, tensor_writer *write, void *context,
                                 json_t *weight_map, gesso_error *err) {
    size_t shards = 0;
    for (size_t first = 0; first < set->count; first = shard_end(set, first)) shards++;
    for (size_t number = 1, first = 0; number <= shards; number++) {
        char name[80] = SINGLE_SHARD_FILE, path[PATH_MAX];
        if (shards > 1) snprintf(name, sizeof name, "model-%05zu-of-%05zu.safetensors", number, shards);
        const size_t end = shard_end(set, first);
        TRY(path_join(path, folder, name, err));
        TRY(safetensors_write(path, set->tensors + first, end - first, write, context, err));
        for (; first < end; first++)
            if (json_object_set_new(weight_map, set->tensors[first].name, json_string(name)) != 0)
                return error_no_memory(err);
    }
    return GESSO_OK;
}

gesso_status checkpoint_write_tensors(const char *folder, const tensor_set *set, tensor_writer *write, void *context,
                                      gesso_error *err) {
    json_t *index =
        json_pack("{s:{s:I},s:{}}", "metadata", "total_size", (json_int_t)tensor_set_bytes(set), "weight_map");
    if (!index) return error_no_memory(err);
    gesso_status status = write_shards(folder, set, write, context, json_object_get(index, "weight_map"), err);
    if (status == GESSO_OK) status = checkpoint_write_json(folder, SHARD_INDEX_FILE, index, err);
    json_decref(index);
    return status;
}
