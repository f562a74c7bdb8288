/* Which layers quantize their KV cache, and how. */
#include <string.h>

#include "base/size.h"
#include "runtime/checkpoint/affine.h"
#include "runtime/model/model.h"

enum { USUAL_GROUP = 64 };

static gesso_status quantize_layer(model *m, size_t index, size_t bits, size_t group, gesso_error *err) {
    if (index >= m->text.layer_count)
        return error_set(err, GESSO_INVALID, "there is no layer %zu; the model has %zu", index, m->text.layer_count);
    program_step *s = program_find(&m->text, index, STEP_ATTENTION);
    if (!s || s->kv_owner) return GESSO_OK;
    attention_shape *a = &s->attention;
    if (a->cache_bits) return error_set(err, GESSO_INVALID, "layer %zu is listed twice", index);
    if ((bits != 4 && bits != 8) || !affine_format_is_known(bits, group))
        return error_set(err, GESSO_INVALID,
                         "the cache takes 4 or 8 bits in groups of 32, 64 or 128, not %zu in groups of %zu", bits,
                         group);
    if (a->head_dim % group)
        return error_set(err, GESSO_INVALID, "the cache's groups of %zu do not divide layer %zu's heads of %zu", group,
                         index, a->head_dim);
    a->cache_bits = bits;
    a->cache_group = group;
    return GESSO_OK;
}

static gesso_status apply_entries(model *m, const json_t *entries, const char *path, gesso_error *err) {
    if (!json_is_array(entries))
        return error_set(err, GESSO_INVALID, "%s must hold an array, with an entry for each quantized layer", path);
    for (size_t i = 0; i < json_array_size(entries); i++) {
        first_error fault = {0};
        char name[PATH_MAX + 32];
        snprintf(name, sizeof name, "%s, entry %zu", path, i + 1);
        const config c = {json_array_get(entries, i), name, &fault};
        if (!config_has(c, "layer_idx")) return error_set(err, GESSO_INVALID, "%s has no \"layer_idx\"", name);
        const size_t index = config_count(c, "layer_idx", 0), bits = config_size(c, "bits", 0);
        const size_t group = config_size(c, "group_size", USUAL_GROUP);
        if (fault.kind == GESSO_OK && quantize_layer(m, index, bits, group, &fault) != GESSO_OK)
            error_prefix(&fault, "%s", name);
        if (fault.kind != GESSO_OK) return error_set(err, fault.kind, "%s", fault.message);
    }
    return GESSO_OK;
}

static gesso_status apply_file(model *m, const char *path, gesso_error *err) {
    buffer text = {0};
    json_t *entries = NULL;
    gesso_status status = file_read_text(path, &text, err);
    if (status == GESSO_OK) status = json_parse(buffer_text(&text), text.length, path, &entries, err);
    if (status == GESSO_OK) status = apply_entries(m, entries, path, err);
    json_decref(entries);
    buffer_free(&text);
    return status;
}

gesso_status kv_quantization_apply(model *m, const gesso_model_options *o, gesso_error *err) {
    char own[PATH_MAX];
    const char *file = o->kv_config;
    if (file && strcmp(file, "auto") == 0) {
        TRY(path_join(own, o->path, "kv_config.json", err));
        file = path_exists(own) ? own : NULL;
    }
    m->cache_by_file = file != NULL;
    if (file) TRY(apply_file(m, file, err));
    for (size_t i = 0; !file && o->kv_bits && i < m->text.layer_count; i++)
        TRY(quantize_layer(m, i, o->kv_bits, o->kv_group_size ? o->kv_group_size : USUAL_GROUP, err));
    if (file || o->kv_bits) m->plain_pages = div_up(size_min(o->quantized_kv_start, CONFIG_SIZE_MAX), PAGE_TOKENS);
    kv_quantization_share(m);
    return GESSO_OK;
}

void kv_quantization_share(model *m) {
    for (size_t i = 0; i < m->text.step_count; i++) {
        program_step *s = m->text.steps[i];
        if (s->kind == STEP_ATTENTION) s->attention.plain_pages = m->plain_pages;
        if (s->kind != STEP_ATTENTION || !s->kv_owner) continue;
        s->attention.cache_bits = s->kv_owner->attention.cache_bits;
        s->attention.cache_group = s->kv_owner->attention.cache_group;
    }
}
