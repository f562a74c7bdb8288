#include "checkpoint/checkpoint.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "checkpoint/synthetic.h"

#define SUPPORTED_FORMATS                                                                                              \
    "gesso reads f32, f16, bf16, and MLX affine at 2, 3, 4, 5, 6 or 8 bits in groups of 32, 64 or 128"
#define INDEX_FILE "model.safetensors.index.json"
#define SINGLE_FILE "model.safetensors"

static bool ends_with(const char *text, const char *ending) {
    const size_t length = strlen(text), tail = strlen(ending);
    return length >= tail && strcmp(text + length - tail, ending) == 0;
}

static config quantization_of(const checkpoint *c, first_error *fault) {
    const config top = {c->config, c->config_path, fault};
    return config_section(top, config_has(top, "quantization") ? "quantization" : "quantization_config");
}

/* ---- Opening ---- */

static gesso_status check_quantization_method(const checkpoint *c, config settings, gesso_error *err) {
    const char *method = config_text(settings, "quant_method", NULL);
    if (!method || strcmp(method, "mlx") == 0) method = config_text(settings, "mode", "affine");
    if (settings.fault->kind != GESSO_OK) return error_set(err, settings.fault->kind, "%s", settings.fault->message);
    if (strcmp(method, "affine") == 0) return GESSO_OK;
    return error_set(err, GESSO_UNSUPPORTED, "%s: the quantization \"%s\" is not supported; " SUPPORTED_FORMATS,
                     c->config_path, method);
}

static gesso_status read_config(checkpoint *c, gesso_error *err) {
    TRY(json_read_object(c->config_path, &c->config, err));
    first_error fault = {0};
    if (!c->generation_config) c->generation_config = json_incref(json_member(c->config, "generation_config"));
    return check_quantization_method(c, quantization_of(c, &fault), err);
}

static gesso_status add_shard(checkpoint *c, const char *folder, const char *name, gesso_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, name, err));
    return tensor_set_add_file(&c->tensors, path, err);
}

static gesso_status add_indexed_shards(checkpoint *c, const char *folder, json_t *weight_map, json_t *seen,
                                       gesso_error *err) {
    if (!json_object_size(weight_map))
        return error_set(err, GESSO_INVALID, "%s/" INDEX_FILE " has no \"weight_map\"", folder);
    const char *name = NULL;
    const json_t *value = NULL;
    json_object_foreach (weight_map, name, value) {
        const char *shard = json_string_value(value);
        if (!shard || strchr(shard, '/'))
            return error_set(err, GESSO_INVALID, "%s/" INDEX_FILE " puts %s in \"%s\", which is no file of that folder",
                             folder, name, shard ? shard : "");
        if (json_object_get(seen, shard)) continue;
        if (json_object_set_new(seen, shard, json_true()) != 0) return error_no_memory(err);
        TRY(add_shard(c, folder, shard, err));
    }
    return GESSO_OK;
}

/* Whether the index names files, but none that is there. */
static bool is_stale(const char *folder, json_t *weight_map) {
    const char *name = NULL;
    const json_t *value = NULL;
    json_object_foreach (weight_map, name, value) {
        char path[PATH_MAX];
        const char *shard = json_string_value(value);
        if (!shard || strchr(shard, '/') || path_join(path, folder, shard, NULL) != GESSO_OK || path_exists(path))
            return false;
    }
    return json_object_size(weight_map) > 0;
}

static int is_shard(const struct dirent *entry) {
    return strncmp(entry->d_name, "model", 5) == 0 && ends_with(entry->d_name, ".safetensors");
}

/* Some MLX checkpoints have shards and no index, or the index of the checkpoint that they were made from. */
static gesso_status add_unlisted_shards(checkpoint *c, const char *folder, gesso_error *err) {
    struct dirent **entries = NULL;
    const int count = scandir(folder, &entries, is_shard, alphasort);
    if (count < 0) return error_from_errno(err, "list", folder);
    gesso_status status = GESSO_OK;
    if (count == 0)
        status =
            error_set(err, GESSO_NOT_FOUND, "%s has no " SINGLE_FILE "; gesso reads safetensors weights only", folder);
    for (int i = 0; i < count; i++) {
        if (status == GESSO_OK) status = add_shard(c, folder, entries[i]->d_name, err);
        free(entries[i]);
    }
    free((void *)entries);
    return status;
}

gesso_status checkpoint_open(checkpoint *c, const char *folder, gesso_error *err) {
    *c = (checkpoint){0};
    TRY(path_join(c->config_path, folder, "config.json", err));
    TRY(json_read_optional(folder, "generation_config.json", &c->generation_config, err));
    TRY(read_config(c, err));

    /* As in transformers, the single file wins: converters leave stale indexes behind. */
    char single[PATH_MAX];
    TRY(path_join(single, folder, SINGLE_FILE, err));
    if (path_exists(single)) return tensor_set_add_file(&c->tensors, single, err);
    json_t *index = NULL;
    TRY(json_read_optional(folder, INDEX_FILE, &index, err));
    json_t *weight_map = json_object_get(index, "weight_map"), *seen = json_object();
    const gesso_status status = !index || is_stale(folder, weight_map)
                                    ? add_unlisted_shards(c, folder, err)
                                    : add_indexed_shards(c, folder, weight_map, seen, err);
    json_decref(seen);
    json_decref(index);
    return status;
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
    c->config = c->generation_config = NULL;
}

/* ---- Tensors ---- */

static named_tensor *find(const checkpoint *c, const char *module, const char *suffix) {
    char name[TENSOR_NAME_MAX];
    snprintf(name, sizeof name, "%s%s", module, suffix);
    return tensor_set_find(&c->tensors, name);
}

bool checkpoint_has(const checkpoint *c, const char *module) {
    return find(c, module, "") || find(c, module, ".weight");
}

static gesso_status take(const checkpoint *c, const char *module, const char *suffix, bool packed, shape wanted,
                         tensor *out, gesso_error *err) {
    named_tensor *t = find(c, module, suffix);
    if (!t) return error_set(err, GESSO_INVALID, "the checkpoint lacks tensor %s%s", module, suffix);
    if (t->values.type == DTYPE_U32 && !packed)
        return error_set(err, GESSO_INVALID, "tensor %s holds packed codes, but has no scales", t->name);
    if (t->values.type == DTYPE_OTHER || (packed && t->values.type != DTYPE_U32))
        return error_set(err, GESSO_UNSUPPORTED, "tensor %s is %s%s; " SUPPORTED_FORMATS, t->name, t->type_name,
                         packed ? " with scales" : "");
    if (!shape_equal(&t->shape, &wanted))
        return error_set(err, GESSO_INVALID, "tensor %s has shape %s, but config.json implies %s", t->name,
                         shape_format(&t->shape).text, shape_format(&wanted).text);
    t->used = true;
    *out = t->values;
    return GESSO_OK;
}

gesso_status checkpoint_floats(checkpoint *c, const char *name, shape wanted, tensor *out, gesso_error *err) {
    if (c->synthetic) TRY(synthesize_floats(c, name, wanted, err));
    return take(c, name, "", false, wanted, out, err);
}

/* The module's own entry in the quantization map, else the map's default. Bits of 0 mean no quantization. */
static gesso_status affine_format(const checkpoint *c, const char *module, weight *w, gesso_error *err) {
    first_error fault = {0};
    config settings = quantization_of(c, &fault);
    const json_t *own = json_member(settings.object, module);
    w->bits = json_is_false(own) ? 0 : config_count(settings, "bits", 0);
    w->group = config_size(settings, "group_size", 64);
    if (json_is_object(own)) {
        settings.object = own;
        w->bits = config_size(settings, "bits", w->bits);
        w->group = config_size(settings, "group_size", w->group);
    }
    TRY(check_quantization_method(c, settings, err));
    const bool known_bits = (w->bits >= 2 && w->bits <= 6) || w->bits == 8;
    if (!w->bits || (known_bits && (w->group == 32 || w->group == 64 || w->group == 128))) return GESSO_OK;
    return error_set(err, GESSO_UNSUPPORTED, "%s has %zu bits in groups of %zu; " SUPPORTED_FORMATS, module, w->bits,
                     w->group);
}

gesso_status checkpoint_weight(checkpoint *c, const char *module, shape wanted, weight *out, gesso_error *err) {
    size_t *last = &wanted.extent[wanted.rank - 1];
    weight w = {.rows = wanted.extent[0] * (wanted.rank == 3 ? wanted.extent[1] : 1), .cols = *last};
    TRY(affine_format(c, module, &w, err));
    if (w.cols % w.group) w.bits = 0;
    if (c->synthetic) TRY(synthesize_weight(c, module, wanted, w.bits, w.group, err));

    if (!find(c, module, ".scales")) {
        *out = (weight){.format = WEIGHT_FLOAT, .rows = w.rows, .cols = w.cols};
        return take(c, module, find(c, module, "") ? "" : ".weight", false, wanted, &out->values, err);
    }
    if (!w.bits)
        return error_set(err, GESSO_INVALID, "%s has scales, but %s gives no quantization that fits it", module,
                         c->config_path);
    w.format = WEIGHT_AFFINE;
    *last = w.cols * w.bits / 32;
    TRY(take(c, module, ".weight", true, wanted, &w.values, err));
    *last = w.cols / w.group;
    TRY(take(c, module, ".scales", false, wanted, &w.scales, err));
    TRY(take(c, module, ".biases", false, wanted, &w.biases, err));
    if (w.scales.type != w.biases.type)
        return error_set(err, GESSO_INVALID, "the scales and the biases of %s differ in type", module);
    *out = w;
    return GESSO_OK;
}

gesso_status checkpoint_check_all_used(const checkpoint *c, const char *prefix, gesso_error *err) {
    for (const named_tensor *t = c->tensors.tensors; t < c->tensors.tensors + c->tensors.count; t++) {
        const bool derived = ends_with(t->name, "rotary_emb.inv_freq"); /* old checkpoints store it */
        if (!t->used && !derived && strncmp(t->name, prefix, strlen(prefix)) == 0)
            return error_set(err, GESSO_UNSUPPORTED, "tensor %s has no place in the model that config.json describes",
                             t->name);
    }
    return GESSO_OK;
}

/* ---- Writing ---- */

static gesso_status write_json(const char *folder, const char *name, const json_t *value, gesso_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, name, err));
    const size_t flags = JSON_INDENT(2) | JSON_REAL_PRECISION(15);
    return json_dump_file(value, path, flags) == 0 ? GESSO_OK : error_from_errno(err, "write", path);
}

/* Where the shard that starts with tensor `first` ends. */
static size_t shard_end(const tensor_set *set, size_t first) {
    const size_t limit = (size_t)5 << 30;
    size_t end = first;
    for (size_t bytes = 0; end < set->count; end++) {
        bytes += shape_elements(&set->tensors[end].shape) * dtype_bytes(set->tensors[end].values.type);
        if (bytes > limit && end > first) break;
    }
    return end;
}

static gesso_status write_shards(const tensor_set *set, const char *folder, json_t *weight_map, gesso_error *err) {
    size_t shards = 0;
    for (size_t first = 0; first < set->count; first = shard_end(set, first)) shards++;
    for (size_t number = 1, first = 0; number <= shards; number++) {
        char name[80] = SINGLE_FILE, path[PATH_MAX];
        if (shards > 1) snprintf(name, sizeof name, "model-%05zu-of-%05zu.safetensors", number, shards);
        const size_t end = shard_end(set, first);
        TRY(path_join(path, folder, name, err));
        TRY(safetensors_write(path, set->tensors + first, end - first, err));
        for (; first < end; first++)
            if (json_object_set_new(weight_map, set->tensors[first].name, json_string(name)) != 0)
                return error_no_memory(err);
    }
    return GESSO_OK;
}

gesso_status checkpoint_write(const checkpoint *c, const char *folder, gesso_error *err) {
    TRY(write_json(folder, "config.json", c->config, err));
    if (c->generation_config) TRY(write_json(folder, "generation_config.json", c->generation_config, err));
    json_t *index = json_pack("{s:{},s:{}}", "metadata", "weight_map");
    if (!index) return error_no_memory(err);
    gesso_status status = write_shards(&c->tensors, folder, json_object_get(index, "weight_map"), err);
    if (status == GESSO_OK) status = write_json(folder, INDEX_FILE, index, err);
    json_decref(index);
    return status;
}
