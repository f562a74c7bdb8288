#include "workbench/train/adapter_writer.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/account.h"
#include "base/folder.h"
#include "base/staging.h"
#include "runtime/model/adapter.h"

static float *add_half(adapter_writer *w, const char *name, const char *ending, shape s) {
    char whole[2 * TENSOR_NAME_MAX];
    snprintf(whole, sizeof whole, "%s.%s", name, ending);
    named_tensor t = tensor_named(whole, DTYPE_F32, s);
    float *values = account_charge(t.bytes) ? calloc(1, t.bytes) : NULL;
    t.values = (tensor){.type = DTYPE_F32, .data = (const unsigned char *)values, .unmapped = true};
    if (values && tensor_set_add(&w->tensors, &t, NULL) == GESSO_OK) return values;
    free(values);
    return NULL;
}

/* mlx-lm looks for a key in each layer, and in the whole model. */
static const char *key_of(const char *name) {
    const char *layers = strstr(name, "layers."), *dot = layers ? strchr(layers + strlen("layers."), '.') : NULL;
    return dot ? dot + 1 : name;
}

written_pair adapter_writer_add(adapter_writer *w, const char *name, shape a, shape b) {
    if (!w->keys) w->keys = json_object();
    const written_pair pair = {add_half(w, name, "lora_a", a), add_half(w, name, "lora_b", b)};
    w->failed |= !pair.a || !pair.b || json_object_set_new(w->keys, key_of(name), json_true()) != 0;
    return w->failed ? (written_pair){0} : pair;
}

gesso_status tensors_replace(const char *folder, const char *name, const named_tensor *tensors, size_t count,
                             gesso_error *err) {
    char path[PATH_MAX], partial[PATH_MAX], partial_name[64];
    snprintf(partial_name, sizeof partial_name, "%s" STAGING_MARK "%d", name, (int)getpid());
    TRY(path_join(path, folder, name, err));
    TRY(path_join(partial, folder, partial_name, err));
    TRY(make_parent_folders(path, err));
    unlink(partial);
    gesso_status status = safetensors_write(partial, tensors, count, tensor_write_stored, NULL, err);
    const int file = status == GESSO_OK ? open(partial, O_RDONLY | O_CLOEXEC) : -1;
    if (status == GESSO_OK && (file < 0 || fsync(file) != 0 || rename(partial, path) != 0))
        status = error_from_errno(err, "write", path);
    if (file >= 0) close(file);
    if (status != GESSO_OK) unlink(partial);
    return status;
}

static json_t *config_of(const adapter_writer *w, adapter_heading h) {
    json_t *keys = json_array(), *unused;
    const char *key;
    json_object_foreach (w->keys, key, unused) json_push(&keys, json_string(key));
    return json_pack("{ss so* sI s{sI so sf so}}", "fine_tune_type", "lora", "model",
                     *h.base ? text_json(h.base) : NULL, "num_layers", h.layers ? (json_int_t)h.layers : -1,
                     "lora_parameters", "rank", (json_int_t)h.rank, "scale", float_json(h.scale), "dropout", 0.0,
                     "keys", keys);
}

gesso_status adapter_writer_finish(adapter_writer *w, adapter_heading heading, const char *folder, gesso_error *err) {
    char path[PATH_MAX];
    json_t *settings = w->failed ? NULL : config_of(w, heading);
    char *text = json_to_text(settings, JSON_INDENT(2) | JSON_REAL_PRECISION(9));
    gesso_status status = text ? path_join(path, folder, ADAPTER_CONFIG_FILE, err) : error_no_memory(err);
    if (status == GESSO_OK)
        status = tensors_replace(folder, ADAPTER_WEIGHTS_FILE, w->tensors.tensors, w->tensors.count, err);
    if (status == GESSO_OK) status = file_replace(path, text, strlen(text), 0666, err);
    free(text);
    json_decref(settings);
    adapter_writer_free(w);
    return status;
}

void adapter_writer_free(adapter_writer *w) {
    for (size_t i = 0; i < w->tensors.count; i++) free((void *)w->tensors.tensors[i].values.data);
    tensor_set_free(&w->tensors);
    json_decref(w->keys);
    *w = (adapter_writer){0};
}
