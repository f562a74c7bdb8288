#include "workbench/train/lora.h"

#include <stdlib.h>

#include "base/size.h"
#include "base/text.h"
#include "runtime/model/adapter.h"
#include "runtime/model/mlx_names.h"
#include "runtime/sample/random.h"
#include "workbench/train/adapter_writer.h"

enum { ALIGNMENT = 64 }; /* in floats */

/* ---- Choosing ---- */

static bool name_ends_with(const char *name, const char *ending) {
    return text_ends_with(name, ending) && (!strcmp(name, ending) || name[strlen(name) - strlen(ending) - 1] == '.');
}

static bool is_target(const train_options *o, const char *name) {
    static const char *const usual[] = {"q_proj",  "k_proj",    "v_proj",   "o_proj",      "gate_proj",
                                        "up_proj", "down_proj", "qkv_proj", "gate_up_proj"};
    for (size_t i = 0; i < (o->target_modules ? json_array_size(o->target_modules) : COUNT(usual)); i++)
        if (name_ends_with(name,
                           o->target_modules ? json_string_value(json_array_get(o->target_modules, i)) : usual[i]))
            return true;
    return false;
}

static float scale_at(const train_options *o, size_t rank) { return o->scale / (o->rs_lora ? sqrtf((float)rank) : 1); }

static gesso_status add_pair(lora *l, const model *m, const module *from, const train_options *o, gesso_error *err) {
    const bool by_bits = o->rank_scaling == RANK_BY_BITS && from->stored->format != WEIGHT_FLOAT;
    const size_t rank =
        by_bits ? size_min(size_max(2, div_up(o->rank * from->stored->bits, 4)), LORA_RANK_MAX) : o->rank;
    if (!ARRAY_RESERVE(l->pairs, l->capacity, l->count + 1)) return error_no_memory(err);
    lora_pair *p = &l->pairs[l->count++];
    *p = (lora_pair){.target = from->in,
                     .first_row = from->first_row,
                     .rows = from->rows,
                     .rank = rank,
                     .scale = scale_at(o, rank),
                     .a = l->floats};
    mlx_name(m, from->name, p->name);
    p->b = p->a + round_up(rank * from->in->cols, ALIGNMENT);
    l->floats = p->end = p->b + round_up(rank * from->rows, ALIGNMENT);
    return GESSO_OK;
}

static gesso_status choose_modules(lora *l, const model *m, const train_options *o, gesso_error *err) {
    module_list all = {0};
    gesso_status status = modules_list(&m->text, &all, err);
    for (size_t i = 0; status == GESSO_OK && i < all.count; i++) {
        const module *one = &all.modules[i];
        const size_t number = module_layer(one->name);
        if (one->in->uses & USE_LINEAR && number >= l->first_layer && number < m->text.layer_count &&
            is_target(o, one->name))
            status = add_pair(l, m, one, o, err);
    }
    free(all.modules);
    TRY(status);
    for (size_t i = 0; i < json_array_size(o->target_modules); i++) {
        const char *wanted = json_string_value(json_array_get(o->target_modules, i));
        size_t found = 0;
        while (found < l->count && !name_ends_with(l->pairs[found].name, wanted)) found++;
        if (found == l->count)
            return error_set(err, GESSO_INVALID,
                             "no module of the chosen layers is called \"%.80s\"; experts and routers are not trained",
                             wanted);
    }
    return GESSO_OK;
}

/* ---- First values ---- */

static void draw(lora *l, uint64_t seed) {
    for (size_t i = 0; i < l->count; i++) {
        const lora_pair *p = &l->pairs[i];
        const random_key key = threefry(random_seed(seed), (uint32_t)i, UINT32_MAX);
        const uint32_t count = (uint32_t)(p->rank * p->target->cols);
        const float bound = 1 / sqrtf((float)p->target->cols);
        for (uint32_t j = 0; j < count; j++)
            l->values[p->a + j] = (2 * random_uniform(random_word_at(key, j, count)) - 1) * bound;
    }
}

/* Without the zeros that pad it. */
static size_t stored_rank(const adapter_pair *p) {
    size_t used = p->rank * p->target->cols;
    while (used && p->a[used - 1] == 0) used--;
    return div_up(used, p->target->cols);
}

/* Ranks beyond the old adapter's keep their fresh values, and so add nothing yet. Without values it only checks. */
static gesso_status take_pair(lora *l, const adapter_pair *from, gesso_error *err) {
    const lora_pair *p = l->pairs, *end = p + l->count;
    while (p < end && (p->target != from->target || p->first_row != from->first_row || p->rows != from->rows)) p++;
    if (p == end)
        return error_set(err, GESSO_INVALID, "it adapts %s, which target_modules and num_layers leave out", from->name);
    if (from->roles != EVERY_ROLE)
        return error_set(err, GESSO_UNSUPPORTED, "%s acts in only one of the encoder and the decoder", from->name);
    if (!l->values) return GESSO_OK;
    const size_t rank = stored_rank(from);
    if (rank > p->rank)
        return error_set(err, GESSO_INVALID, "%s has rank %zu, more than this run's %zu", from->name, rank, p->rank);
    memcpy(l->values + p->a, from->a, rank * p->target->cols * sizeof(float));
    for (size_t j = 0; j < rank; j++)
        for (size_t row = 0; row < p->rows; row++)
            l->values[p->b + j * p->rows + row] = from->b[row * from->rank + j] / p->scale;
    return GESSO_OK;
}

static gesso_status warm_start(lora *l, const model *m, const char *folder, gesso_error *err) {
    adapter *old = NULL;
    TRY((l->values ? adapter_read : adapter_open)(m, folder, &old, err));
    gesso_status status = GESSO_OK;
    for (size_t i = 0; status == GESSO_OK && i < old->pair_count; i++) status = take_pair(l, &old->pairs[i], err);
    if (status != GESSO_OK) error_prefix(err, "cannot start from %s", folder);
    adapter_free(old);
    return status;
}

gesso_status lora_choose(lora *l, const model *m, const train_options *o, gesso_error *err) {
    l->layers = o->num_layers ? size_min(o->num_layers, m->text.layer_count) : m->text.layer_count;
    l->first_layer = m->text.layer_count - l->layers;
    l->rank = o->rank;
    l->scale = scale_at(o, o->rank);
    TRY(choose_modules(l, m, o, err));
    if (!l->floats) return error_set(err, GESSO_INVALID, "the chosen layers have no module to train");
    return o->warm_start_adapter ? warm_start(l, m, o->warm_start_adapter, err) : GESSO_OK;
}

gesso_status lora_fill(lora *l, const model *m, const train_options *o, gesso_error *err) {
    if (!(l->values = calloc(2 * l->floats, sizeof(float)))) return error_no_memory(err);
    l->gradients = l->values + l->floats;
    draw(l, o->seed);
    return o->warm_start_adapter ? warm_start(l, m, o->warm_start_adapter, err) : GESSO_OK;
}

void lora_free(lora *l) {
    free(l->pairs);
    free(l->values);
    *l = (lora){0};
}

gesso_status lora_save(const lora *l, const float *values, const char *base, const char *folder, gesso_error *err) {
    adapter_writer w = {0};
    for (const lora_pair *p = l->pairs; p < l->pairs + l->count; p++) {
        const size_t cols = p->target->cols;
        const written_pair to = adapter_writer_add(&w, p->name, SHAPE(cols, p->rank), SHAPE(p->rank, p->rows));
        if (!to.a) break;
        for (size_t i = 0; i < p->rank * cols; i++) to.a[i % cols * p->rank + i / cols] = values[p->a + i];
        for (size_t i = 0; i < p->rank * p->rows; i++) to.b[i] = values[p->b + i] * (p->scale / l->scale);
    }
    return adapter_writer_finish(&w, (adapter_heading){base, l->layers, l->rank, l->scale}, folder, err);
}
