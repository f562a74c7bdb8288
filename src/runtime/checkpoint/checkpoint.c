#include "runtime/checkpoint/checkpoint.h"

#include <string.h>

#include "base/folder.h"
#include "base/model_folder.h"
#include "base/size.h"
#include "base/text.h"
#include "runtime/checkpoint/gguf_checkpoint.h"
#include "runtime/checkpoint/layouts.h"
#include "runtime/checkpoint/writer.h"

#define VISION_SIDECAR_FILE "optiq_vision.safetensors"

/* ---- Opening ---- */

static gesso_status read_config(checkpoint *c, gesso_error *err) {
    TRY(json_read_object(c->config_path, &c->config, err));
    if (!c->generation_config) c->generation_config = json_incref(json_member(c->config, "generation_config"));
    return layouts_check_config(c, err);
}

static gesso_status add_shard(checkpoint *c, const char *folder, const char *name, gesso_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, name, err));
    return tensor_set_add_file(&c->tensors, path, err);
}

/* OptiQ keeps the vision tower in a file of its own, which its index may or may not name. Its versions differ in where
 * they put it, and LM Studio moves it out of its subfolder. NULL if there is none. */
static const char *find_vision_sidecar(const char *folder) {
    static const char *const places[] = {"optiq/" VISION_SIDECAR_FILE, VISION_SIDECAR_FILE};
    for (size_t i = 0; i < COUNT(places); i++)
        if (path_exists_in(folder, places[i])) return places[i];
    return NULL;
}

static bool has_vision_tensors(const checkpoint *c) {
    for (const named_tensor *t = c->tensors.tensors; t < c->tensors.tensors + c->tensors.count; t++)
        if (strstr(t->name, "vision_tower.") || strstr(t->name, "vision_embedder.")) return true;
    return false;
}

static gesso_status add_indexed_shards(checkpoint *c, const char *folder, json_t *weight_map, json_t *seen,
                                       gesso_error *err) {
    if (!json_object_size(weight_map))
        return error_set(err, GESSO_INVALID, "%s/" SHARD_INDEX_FILE " has no \"weight_map\"", folder);
    const char *name = NULL;
    const json_t *value = NULL;
    json_object_foreach (weight_map, name, value) {
        const char *shard = json_string_value(value);
        if (!shard || !path_stays_inside(shard))
            return error_set(err, GESSO_INVALID,
                             "%s/" SHARD_INDEX_FILE " puts %s in \"%s\", which is no file of that folder", folder, name,
                             shard ? shard : "");
        if (json_object_get(seen, shard)) continue;
        if (json_object_set_new(seen, shard, json_true()) != 0) return error_no_memory(err);
        if (!text_ends_with(shard, VISION_SIDECAR_FILE) || !find_vision_sidecar(folder))
            TRY(add_shard(c, folder, shard, err));
    }
    return GESSO_OK;
}

/* Whether the index names shards, but none that is there. */
static bool is_stale(const char *folder, json_t *weight_map) {
    const char *name = NULL;
    const json_t *value = NULL;
    json_object_foreach (weight_map, name, value) {
        const char *shard = json_string_value(value);
        if (!shard || !path_stays_inside(shard)) return false;
        if (path_exists_in(folder, shard) && !text_ends_with(shard, VISION_SIDECAR_FILE)) return false;
    }
    return json_object_size(weight_map) > 0;
}

/* Some MLX checkpoints have shards and no index, or the index of the checkpoint that they were made from. */
static gesso_status add_unlisted_shards(checkpoint *c, const char *folder, gesso_error *err) {
    name_list files = {0};
    gesso_status status = folder_list(folder, &files, err);
    for (size_t i = 0; status == GESSO_OK && i < files.count; i++)
        if (text_starts_with(files.names[i], "model") && text_ends_with(files.names[i], ".safetensors"))
            status = add_shard(c, folder, files.names[i], err);
    name_list_free(&files);
    if (status != GESSO_OK || c->tensors.file_count) return status;
    return error_set(err, GESSO_NOT_FOUND, "%s has no " SINGLE_SHARD_FILE "; gesso reads safetensors weights only",
                     folder);
}

static gesso_status add_shards(checkpoint *c, const char *folder, gesso_error *err) {
    /* As in transformers, the single file wins: converters leave stale indexes behind. */
    if (path_exists_in(folder, SINGLE_SHARD_FILE)) return add_shard(c, folder, SINGLE_SHARD_FILE, err);
    json_t *index = NULL;
    TRY(json_read_optional(folder, SHARD_INDEX_FILE, &index, err));
    json_t *weight_map = json_object_get(index, "weight_map"), *seen = json_object();
    const gesso_status status = !index || is_stale(folder, weight_map)
                                    ? add_unlisted_shards(c, folder, err)
                                    : add_indexed_shards(c, folder, weight_map, seen, err);
    json_decref(seen);
    json_decref(index);
    return status;
}

static gesso_status open_folder(checkpoint *c, const char *folder, gesso_error *err) {
    *c = (checkpoint){0};
    TRY(path_join(c->config_path, folder, model_config_file(folder), err));
    TRY(json_read_optional(folder, "generation_config.json", &c->generation_config, err));
    TRY(read_config(c, err));
    TRY(add_shards(c, folder, err));
    const char *sidecar = find_vision_sidecar(folder);
    return sidecar && !has_vision_tensors(c) ? add_shard(c, folder, sidecar, err) : GESSO_OK;
}

gesso_status checkpoint_open(checkpoint *c, const char *path, gesso_error *err) {
    return gguf_is_file(path) ? gguf_checkpoint_open(c, path, err) : open_folder(c, path, err);
}

gesso_status checkpoint_open_config(checkpoint *c, const json_t *settings, gesso_error *err) {
    *c = (checkpoint){.synthetic = true, .config_path = "config.json", .config = json_deep_copy(settings)};
    if (!c->config) return error_no_memory(err);
    TRY(layouts_check_config(c, err));
    /* Not every format that can be read can be made up. */
    json_object_del(c->config, "quantization");
    json_object_del(c->config, "quantization_config");
    return GESSO_OK;
}

gesso_status checkpoint_open_synthetic(checkpoint *c, const char *config_path, size_t experts_touched,
                                       gesso_error *err) {
    *c = (checkpoint){.synthetic = true, .experts_touched = size_min(experts_touched, CONFIG_SIZE_MAX)};
    snprintf(c->config_path, sizeof c->config_path, "%s", config_path);
    return read_config(c, err);
}

void checkpoint_close(checkpoint *c) {
    tensor_set_free(&c->tensors);
    json_decref(c->config);
    json_decref(c->generation_config);
    json_decref(c->module_names);
    c->config = c->generation_config = c->module_names = NULL;
}

/* ---- Tensors ---- */

bool checkpoint_has(const checkpoint *c, const char *module) { return layouts_find_values(c, module) != NULL; }

gesso_status checkpoint_floats(checkpoint *c, const char *name, shape wanted, tensor *out, gesso_error *err) {
    if (c->synthetic) TRY(synthesize_floats(c, name, wanted, err));
    named_tensor *t = tensor_set_find(&c->tensors, name);
    if (!t) return error_set(err, GESSO_INVALID, "the checkpoint lacks tensor %s", name);
    return layouts_take_floats(t, wanted, out, err);
}

gesso_status checkpoint_weight(checkpoint *c, const char *module, shape wanted, weight *out, gesso_error *err) {
    if (!c->module_names) c->module_names = json_object();
    if (!json_object_get(c->module_names, module) && json_object_set_new(c->module_names, module, json_string(module)))
        return error_no_memory(err);
    if (c->synthetic) TRY(synthesize_weight(c, module, wanted, err));
    return layouts_read(c, json_text_or_null(c->module_names, module), wanted, out, err);
}

bool checkpoint_ignores(const named_tensor *t) {
    static const char *const endings[] = {
        "rotary_emb.inv_freq", "input_scale",  "input_global_scale", "input_zero_point", "activation_scale",
        "output_scale",        "weight_shape", ".q_scale",           ".k_scale",         ".v_scale",
        ".prob_scale",         "_proj_shape"};
    for (size_t i = 0; i < COUNT(endings); i++)
        if (text_ends_with(t->name, endings[i])) return true;
    return t->skipped && !t->used;
}

void checkpoint_skip(checkpoint *c, const char *prefix) {
    for (named_tensor *t = c->tensors.tensors; t < c->tensors.tensors + c->tensors.count; t++)
        t->skipped |= text_starts_with(t->name, prefix);
}

gesso_status checkpoint_check_all_used(const checkpoint *c, const char *prefix, gesso_error *err) {
    for (const named_tensor *t = c->tensors.tensors; t < c->tensors.tensors + c->tensors.count; t++)
        if (!t->used && !checkpoint_ignores(t) && strncmp(t->name, prefix, strlen(prefix)) == 0)
            return error_set(err, GESSO_UNSUPPORTED, "tensor %s has no place in the model that %s describes", t->name,
                             c->gguf ? "the file's metadata" : "config.json");
    return GESSO_OK;
}
