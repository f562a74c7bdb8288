/* The ranks of a module's two pairs are laid end to end, and each scale goes into its own part of B. */
#include "workbench/train/merge.h"

#include <stdlib.h>

#include "base/size.h"
#include "base/staging.h"
#include "base/text.h"
#include "runtime/model/adapter.h"
#include "workbench/train/adapter_writer.h"

/* Each half is [experts, rank, length] if it is `rank_first`, else [experts, length, rank]. */
typedef struct {
    char module[TENSOR_NAME_MAX];
    const named_tensor *halves[2];
    bool rank_first[2];
    size_t experts, rank, lengths[2]; /* 0 experts: the halves are matrices */
    float scale;
} stored_pair;

typedef struct {
    json_t *settings;
    tensor_set tensors;
    stored_pair *pairs;
    size_t count, capacity;
    adapter_summary summary;
} source;

typedef struct {
    const merge_request *request;
    source sources[2];
    merge_result result;
} merging;

static gesso_status measure_pair(stored_pair *p, gesso_error *err) {
    const shape *a = &p->halves[0]->shape, *b = &p->halves[1]->shape;
    const size_t stacked = a->rank == 3;
    if (stacked) p->rank_first[0] = true;
    p->rank_first[1] = !p->rank_first[0];
    p->experts = stacked ? a->extent[0] : 0;
    p->rank = a->extent[stacked + !p->rank_first[0]];
    for (size_t i = 0; i < 2; i++) p->lengths[i] = p->halves[i]->shape.extent[stacked + p->rank_first[i]];
    const bool fits = (a->rank == 2 || stacked) && b->rank == a->rank && shape_elements(a) && shape_elements(b) &&
                      b->extent[stacked + !p->rank_first[1]] == p->rank && (!stacked || b->extent[0] == p->experts);
    if (fits && dtype_is_wide_float(p->halves[0]->values.type) && dtype_is_wide_float(p->halves[1]->values.type))
        return GESSO_OK;
    return error_set(err, GESSO_INVALID, "the tensors of %s, %s and %s, are no pair of floats", p->module,
                     shape_format(a).text, shape_format(b).text);
}

/* mlx-lm's layout cannot express a pair that acts only on lookups, or only in a diffusion model's encoder or decoder.
 */
static bool peft_pair_carries_over(const char *name) {
    return !strstr(name, ".experts") && !strstr(name, "encoder.") && !strstr(name, "decoder.");
}

static gesso_status add_pair(source *s, named_tensor *first, config settings, gesso_error *err) {
    const bool peft = text_ends_with(first->name, ".lora_A.weight");
    if (!peft && !text_ends_with(first->name, ".lora_a")) return GESSO_OK;
    const char *name =
        first->name + (text_starts_with(first->name, "base_model.model.") ? strlen("base_model.model.") : 0);
    const int ending = (int)strlen(peft ? ".lora_A.weight" : ".lora_a");
    stored_pair p = {.rank_first = {peft}};
    char other[2 * TENSOR_NAME_MAX];
    snprintf(p.module, sizeof p.module, "%.*s", (int)strlen(name) - ending, name);
    snprintf(other, sizeof other, "%.*s%s", (int)strlen(first->name) - ending, first->name,
             peft ? ".lora_B.weight" : ".lora_b");
    named_tensor *second = tensor_set_find(&s->tensors, other);
    if (!second || (peft && !peft_pair_carries_over(p.module))) return GESSO_OK;
    first->used = second->used = true;
    p.halves[0] = first;
    p.halves[1] = second;
    TRY(measure_pair(&p, err));
    p.scale = adapter_config_scale(settings, p.module, p.rank);
    if (!ARRAY_RESERVE(s->pairs, s->capacity, s->count + 1)) return error_no_memory(err);
    s->pairs[s->count++] = p;
    return GESSO_OK;
}

static gesso_status read_source(source *s, const char *folder, gesso_error *err) {
    TRY(adapter_summarize(folder, &s->summary, err));
    TRY(json_read_optional(folder, ADAPTER_CONFIG_FILE, &s->settings, err));
    TRY(adapter_map_tensors(folder, &s->tensors, err));
    first_error fault = {0};
    const config settings = {s->settings, ADAPTER_CONFIG_FILE, &fault};
    adapter_config_check(settings);
    for (size_t i = 0; i < s->tensors.count; i++) TRY(add_pair(s, &s->tensors.tensors[i], settings, err));
    for (size_t i = 0; i < s->tensors.count; i++)
        if (!s->tensors.tensors[i].used)
            fail_once(&fault, GESSO_UNSUPPORTED, "tensor %s is no half of a pair that mlx-lm's layout can hold",
                      s->tensors.tensors[i].name);
    if (!s->count) fail_once(&fault, GESSO_INVALID, "it has no tensors");
    return fault.kind == GESSO_OK ? GESSO_OK : error_set(err, fault.kind, "%s", fault.message);
}

static const stored_pair *find_pair(const source *s, const char *name) {
    for (const stored_pair *p = s->pairs; p < s->pairs + s->count; p++)
        if (strcmp(adapter_relative_name(p->module), adapter_relative_name(name)) == 0) return p;
    return NULL;
}

/* To ranks [first, first + p->rank) of `ranks`. mlx-lm stores matrices transposed, and experts not. */
static void copy_half(const stored_pair *p, size_t half, float scale, size_t first, size_t ranks, float *out) {
    const size_t length = p->lengths[half];
    const bool rank_first = (half == 0) == (p->experts > 0);
    for (size_t i = 0; i < shape_elements(&p->halves[half]->shape); i++) {
        const size_t expert = i / (p->rank * length), at = i % (p->rank * length);
        const size_t j = first + (p->rank_first[half] ? at / length : at % p->rank);
        const size_t k = p->rank_first[half] ? at % length : at / p->rank;
        float value;
        tensor_read_floats(&p->halves[half]->values, i, 1, &value);
        out[expert * ranks * length + (rank_first ? j * length + k : k * ranks + j)] = value * scale;
    }
}

/* `p` is one of `pairs`, and the other may be NULL. */
static gesso_status join(const merging *m, const stored_pair *p, const stored_pair *const pairs[2], adapter_writer *w,
                         size_t *widest, gesso_error *err) {
    size_t ranks = 0;
    for (size_t i = 0; i < 2; i++) {
        if (!pairs[i]) continue;
        ranks += pairs[i]->rank;
        if (pairs[i]->experts != p->experts || memcmp(pairs[i]->lengths, p->lengths, sizeof p->lengths) != 0)
            return error_set(err, GESSO_INVALID, "the adapters differ in the shape of %s; are they for one model?",
                             p->module);
    }
    if (ranks > LORA_RANK_MAX)
        return error_set(err, GESSO_UNSUPPORTED, "%s would have rank %zu; %d is the most", p->module, ranks,
                         LORA_RANK_MAX);
    *widest = size_max(*widest, ranks);
    const size_t in = p->lengths[0], out = p->lengths[1];
    const written_pair to =
        p->experts ? adapter_writer_add(w, p->module, SHAPE(p->experts, ranks, in), SHAPE(p->experts, out, ranks))
                   : adapter_writer_add(w, p->module, SHAPE(in, ranks), SHAPE(ranks, out));
    for (size_t i = 0, first = 0; to.a && i < 2; i++) {
        if (!pairs[i]) continue;
        copy_half(pairs[i], 0, 1, first, ranks, to.a);
        copy_half(pairs[i], 1, m->request->scales ? m->request->scales[i] : pairs[i]->scale, first, ranks, to.b);
        first += pairs[i]->rank;
    }
    return GESSO_OK;
}

static gesso_status write_merged(void *context, const char *folder, gesso_error *err) {
    merging *m = context;
    adapter_writer w = {0};
    adapter_heading heading = {.base = m->sources[!*m->sources->summary.base_model].summary.base_model, .scale = 1};
    gesso_status status = GESSO_OK;
    for (size_t side = 0; side < 2; side++)
        for (size_t i = 0; status == GESSO_OK && m->sources[side].pairs && i < m->sources[side].count; i++) {
            const stored_pair *p = &m->sources[side].pairs[i], *other = find_pair(&m->sources[!side], p->module);
            if (side && other) continue;
            ++*(other ? &m->result.in_both : &m->result.in_one);
            status = join(m, p, (const stored_pair *[]){side ? NULL : p, side ? p : other}, &w, &heading.rank, err);
        }
    for (size_t side = 0; status == GESSO_OK && side < 2; side++)
        status = tensor_set_check(&m->sources[side].tensors, err);
    if (status == GESSO_OK) return adapter_writer_finish(&w, heading, folder, err);
    adapter_writer_free(&w);
    return status;
}

gesso_status adapters_merge(const merge_request *r, merge_result *out, gesso_error *err) {
    merging m = {.request = r};
    gesso_status status = GESSO_OK;
    for (size_t i = 0; status == GESSO_OK && i < 2; i++)
        if ((status = read_source(&m.sources[i], r->folders[i], err)) != GESSO_OK)
            error_prefix(err, "cannot merge %s", r->folders[i]);
    if (status == GESSO_OK) status = staging_make_folder(r->output, write_merged, &m, err);
    for (size_t i = 0; i < 2; i++) {
        json_decref(m.sources[i].settings);
        tensor_set_free(&m.sources[i].tensors);
        free(m.sources[i].pairs);
    }
    *out = m.result;
    return status;
}
