/* Puts a described model on a backend. */
#include "runtime/model/model.h"

#include <stdlib.h>

#include "base/size.h"
#include "runtime/model/forward.h"
#include "runtime/model/vision.h"

enum { VECTOR_ALIGNMENT = 64 }; /* in floats */

backend_limits model_limits(const model *m, size_t rows, size_t spans, size_t context) {
    backend_limits limits = {.rows = rows,
                             .spans = spans,
                             .context = context + m->canvas_length, /* a last canvas may reach past the context */
                             .canvas_length = m->canvas_length,
                             .hidden = m->hidden,
                             .vocabulary = m->vocabulary,
                             .layer_inputs = m->layer_count * m->inputs.width};
    for (size_t i = 0; i < m->matrix_count; i++) {
        const matrix *w = m->matrices[i];
        if (!(w->uses & USE_LINEAR)) continue;
        limits.widest_input = size_max(limits.widest_input, w->cols);
        limits.widest_output = size_max(limits.widest_output, w->rows);
    }
    for (const layer *l = m->layers; l < m->layers + m->layer_count; l++) {
        limits.heads = size_max(limits.heads, l->attention.heads);
        limits.head_dim = size_max(limits.head_dim, l->attention.head_dim);
        limits.window = size_max(limits.window, l->attention.window);
        limits.gdn_channels = size_max(limits.gdn_channels, gdn_channels(&l->gdn));
        limits.gdn_heads = size_max(limits.gdn_heads, l->gdn.value_heads);
        limits.gdn_matrix = size_max(limits.gdn_matrix, l->gdn.key_dim * l->gdn.value_dim);
        if (!l->router) continue;
        limits.experts = size_max(limits.experts, l->router->rows);
        limits.experts_per_row = size_max(limits.experts_per_row, l->experts_per_row);
        limits.expert_width = size_max(limits.expert_width, l->experts.down->cols);
    }
    return limits;
}

static size_t vector_floats(const model *m) {
    size_t floats = 0;
    for (size_t i = 0; i < m->vector_count; i++) floats += round_up(m->vectors[i]->length, VECTOR_ALIGNMENT);
    return floats;
}

size_t model_weight_bytes(const model *m, const backend *be, const backend_limits *limits) {
    size_t bytes = vector_floats(m) * sizeof(float);
    for (size_t i = 0; i < m->matrix_count; i++) bytes += be->ops->matrix_bytes(be, limits, m->matrices[i]);
    return bytes;
}

/* Adds a layer to the sizes of its pages. */
static void grow_pages(const backend *be, const layer *l, size_t page[CACHE_POOLS]) {
    if (l->gdn_rates) page[CACHE_STATES] += gdn_state_floats(&l->gdn) * sizeof(float);
    if (!layer_has_pages(l)) return;
    attention_shape a = l->attention;
    page[a.cache_kind] += be->ops->page_bytes(be, &a);
    a.cache_bits = 0;
    page[CACHE_KINDS + a.cache_kind] += be->ops->page_bytes(be, &a);
}

model_footprint model_measure(const model *m, const backend *be, const backend_limits *limits) {
    model_footprint bytes = {.weights = model_weight_bytes(m, be, limits),
                             .scratch = be->ops->scratch_bytes(be, limits) + forward_workspace_bytes(be, limits)};
    for (const layer *l = m->layers; l < m->layers + m->layer_count; l++) grow_pages(be, l, bytes.page);
    return bytes;
}

static gesso_status load_vectors(model *m, gesso_error *err) {
    float *next = m->vector_memory;
    for (size_t i = 0; i < m->vector_count; i++) {
        vector *v = m->vectors[i];
        TRY(m->be->ops->upload(m->be, next, v->host, v->length * sizeof(float), err));
        v->data = next;
        next += round_up(v->length, VECTOR_ALIGNMENT);
    }
    return GESSO_OK;
}

gesso_status model_load_weights(model *m, backend *be, gesso_error *err) {
    m->be = be;
    if (!(m->vector_memory = be->ops->allocate(be, vector_floats(m) * sizeof(float))))
        return error_set(err, GESSO_NO_MEMORY, "%s has no room for the weights", be->name);
    TRY(load_vectors(m, err));
    for (size_t i = 0; i < m->matrix_count; i++) TRY(be->ops->load_matrix(be, m->matrices[i], err));
    return GESSO_OK;
}

static void place_in_pages(model *m) {
    size_t page[CACHE_POOLS] = {0};
    for (layer *l = m->layers; l < m->layers + m->layer_count; l++) {
        attention_shape *a = &l->attention;
        const attention_shape *owner = a->borrows_cache ? &m->layers[l->cache_owner].attention : NULL;
        a->page_offset = owner ? owner->page_offset : page[a->cache_kind];
        a->plain_page_offset = owner ? owner->plain_page_offset : page[CACHE_KINDS + a->cache_kind];
        l->gdn.state_offset = page[CACHE_STATES] / sizeof(float);
        grow_pages(m->be, l, page);
    }
}

gesso_status model_load(model *m, backend *be, const backend_limits *limits, gesso_error *err) {
    m->be = be;
    m->limits = *limits;
    place_in_pages(m);
    TRY(be->ops->reserve(be, limits, err));
    if (!(m->workspace = be->ops->allocate(be, forward_workspace_bytes(be, limits))))
        return error_set(err, GESSO_NO_MEMORY, "%s has no room for passes of %zu tokens; lower the prefill step size",
                         be->name, limits->rows);
    return model_load_weights(m, be, err);
}

void model_unload_weights(model *m) {
    if (!m->be) return;
    for (size_t i = 0; i < m->matrix_count; i++) m->be->ops->free_matrix(m->be, m->matrices[i]);
    m->be->ops->release(m->be, m->vector_memory);
    m->be->ops->release(m->be, m->workspace);
    m->vector_memory = m->workspace = NULL;
    m->be = NULL;
}

void model_free_description(model *m) {
    for (size_t i = 0; i < m->matrix_count; i++) {
        free(m->matrices[i]->source.parts);
        free(m->matrices[i]);
    }
    for (size_t i = 0; i < m->vector_count; i++) free(m->vectors[i]);
    free((void *)m->matrices);
    free((void *)m->vectors);
    free(m->layers);
    free(m->suppressed_ids);
}

void model_free(model *m) {
    if (!m) return;
    vision_free(m->vision);
    model_unload_weights(m);
    model_free_description(m);
    checkpoint_close(&m->source);
    free(m);
}
