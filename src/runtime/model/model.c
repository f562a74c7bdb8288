/* Puts a described model on a backend. */
#include "runtime/model/model.h"

#include <stdlib.h>

#include "base/size.h"
#include "runtime/model/draft_head.h"
#include "runtime/model/pipeline.h"
#include "runtime/model/plan.h"
#include "runtime/model/vision.h"

backend_limits model_limits(const model *m, size_t rows, size_t spans, size_t context) {
    backend_limits limits = program_limits(&m->text, rows);
    limits.hidden = m->hidden;
    limits.spans = spans;
    limits.context = context + m->canvas_length; /* a last canvas may reach past the context */
    limits.canvas_length = m->canvas_length;
    limits.vocabulary = m->kind == GESSO_MODEL_ENCODER ? 0 : m->vocabulary; /* sizes the logits */
    if (m->draft_head) {
        program_raise_limits(&m->draft_head->own->text, &limits);
        limits.hidden = size_max(limits.hidden, m->draft_head->own->hidden);
    }
    return limits;
}

static void grow_pages(const backend *be, const program_step *s, size_t page[CACHE_POOLS]) {
    if (s->kind == STEP_GDN) page[CACHE_STATES] += gdn_state_floats(&s->gdn) * sizeof(float);
    if (s->kind == STEP_SHORT_CONV) page[CACHE_STATES] += (s->short_conv.taps - 1) * s->width * sizeof(float);
    if (!step_has_pages(s)) return;
    attention_shape a = s->attention;
    page[a.cache_kind] += be->ops->page_bytes(be, &a);
    a.cache_bits = 0;
    page[CACHE_KINDS + a.cache_kind] += be->ops->page_bytes(be, &a);
}

void layers_grow_pages(const program *p, size_t first, size_t end, const backend *be, size_t page[CACHE_POOLS]) {
    for (size_t i = 0; i < p->step_count; i++)
        if (p->steps[i]->layer >= first && p->steps[i]->layer < end) grow_pages(be, p->steps[i], page);
}

model_footprint model_measure(const model *m, const backend *be, const backend_limits *limits) {
    const program *text = &m->text;
    model_footprint bytes = {.weights = program_weight_bytes(text, be, limits),
                             .scratch = be->ops->scratch_bytes(be, limits) +
                                        exec_workspace_bytes(text->plan, be, limits->rows)};
    for (size_t i = 0; i < text->step_count; i++) grow_pages(be, text->steps[i], bytes.page);
    if (!m->draft_head) return bytes;
    const program *head = &m->draft_head->own->text;
    bytes.weights += program_weight_bytes(head, be, limits);
    bytes.scratch += draft_head_scratch_bytes(m->draft_head, be, limits);
    for (size_t i = 0; i < head->step_count; i++) grow_pages(be, head->steps[i], bytes.page);
    return bytes;
}

void layers_place_in_pages(const program *p, size_t first, size_t end, const backend *be, size_t page[CACHE_POOLS]) {
    for (size_t i = 0; i < p->step_count; i++) {
        program_step *s = p->steps[i];
        if (s->layer < first || s->layer >= end) continue;
        if (s->kind == STEP_GDN) s->gdn.state_offset = page[CACHE_STATES] / sizeof(float);
        if (s->kind == STEP_SHORT_CONV) s->short_conv.state_offset = page[CACHE_STATES] / sizeof(float);
        if (s->kind == STEP_ATTENTION) {
            attention_shape *a = &s->attention;
            const attention_shape *owner = s->kv_owner ? &s->kv_owner->attention : NULL;
            a->page_offset = owner ? owner->page_offset : page[a->cache_kind];
            a->plain_page_offset = owner ? owner->plain_page_offset : page[CACHE_KINDS + a->cache_kind];
        }
        grow_pages(be, s, page);
    }
}

gesso_status model_load(model *m, backend *be, const backend_limits *limits, gesso_error *err) {
    return model_load_first_layers(m, NO_LAYER, be, limits, err);
}

gesso_status model_load_first_layers(model *m, size_t end, backend *be, const backend_limits *limits,
                                     gesso_error *err) {
    m->be = be;
    m->limits = *limits;
    size_t page[CACHE_POOLS] = {0};
    layers_place_in_pages(&m->text, 0, end, be, page);
    if (m->draft_head) layers_place_in_pages(&m->draft_head->own->text, 0, NO_LAYER, be, page);
    if (m->kind == GESSO_MODEL_ENCODER &&
        !(m->results = calloc(limits->rows, program_output(&m->text)->width * sizeof(float))))
        return error_no_memory(err);
    TRY(be->ops->reserve(be, limits, err));
    if (!(m->text.workspace = be->ops->allocate(be, exec_workspace_bytes(m->text.plan, be, limits->rows))))
        return error_set(err, GESSO_NO_MEMORY, "%s has no room for passes of %zu tokens; lower the prefill step size",
                         be->name, limits->rows);
    exec_bind(m->text.plan, be, limits->rows, m->text.workspace);
    TRY(program_load_weights(&m->text, be, err));
    return m->draft_head ? draft_head_load(m, err) : GESSO_OK;
}

void model_unload(model *m) {
    if (m->be) program_unload(&m->text, m->be);
    pipeline_unload(m);
    free(m->results);
    m->results = NULL;
    m->be = NULL;
}

void model_free(model *m) {
    if (!m) return;
    vision_free(m->vision);
    draft_head_free(m->draft_head);
    model_unload(m);
    program_free(&m->text);
    checkpoint_close(&m->source);
    json_decref(m->sentences.settings);
    free(m->suppressed_ids);
    free(m);
}
