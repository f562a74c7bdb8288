/* Every stage has a whole workspace and all the vectors, which are small beside the matrices. So one plan serves them
 * all: it is pointed at a stage's copies before that stage runs. */
#include "runtime/model/pipeline.h"

#include <stdlib.h>

#include "base/size.h"
#include "runtime/model/draft_head.h"
#include "runtime/model/forward.h"
#include "runtime/model/plan.h"

enum { OP_MATRICES_MAX = 5 };

typedef struct {
    const exec_plan *plan;
    backend *be;
    size_t first_op, end_op;
    void *workspace, *vectors; /* the first stage's are the program's own */
} loaded_stage;

struct pipeline {
    loaded_stage stages[DEVICES_MAX];
    size_t count;
    span *spans;     /* [limits.spans]: a batch's, as one stage sees them */
    void **pages;    /* and their KV cache pages */
    float *crossing; /* on the host: the values that pass from one stage to the next */
};

/* ---- Cutting ---- */

static bool mixes_layer(const planned_op *op, const program_step *s) {
    return (op->kind == OP_ATTENTION && op->attention.shape == &s->attention) ||
           (op->kind == OP_GDN && op->gdn.shape == &s->gdn) ||
           (op->kind == OP_SHORT_CONV && op->short_conv.shape == &s->short_conv);
}

/* A layer starts after the residual operation that ends the one before, which has also computed its first RMSNorm.
 * Nothing is pending there, such as split-K partial sums. Gives 0 for a layer that has no such start. */
static size_t first_op_of(const program *p, size_t layer) {
    const exec_plan *plan = p->plan;
    if (layer == p->layer_count) return plan->op_count;
    const program_step *mixer = program_find(p, layer, STEP_ATTENTION);
    if (!mixer) mixer = program_find(p, layer, STEP_GDN);
    if (!mixer) mixer = program_find(p, layer, STEP_SHORT_CONV);
    for (size_t i = 0, start = 0; layer && mixer && i < plan->op_count; i++) {
        if (mixes_layer(&plan->ops[i], mixer)) return start;
        if (plan->ops[i].kind == OP_RESIDUAL) start = i + 1;
    }
    return 0;
}

bool pipeline_can_cut(const model *m, size_t layer) {
    const program *text = &m->text, *head = m->draft_head ? &m->draft_head->own->text : NULL;
    if (m->kind == GESSO_MODEL_ENCODER || layer >= text->layer_count || !first_op_of(text, layer)) return false;
    for (size_t i = 0; i < text->step_count; i++) {
        const program_step *s = text->steps[i];
        if (s->kind == STEP_ATTENTION && s->kv_owner && s->kv_owner->layer < layer && s->layer >= layer) return false;
    }
    for (size_t i = 0; head && i < head->step_count; i++) {
        const program_step *s = head->steps[i];
        if (s->kind == STEP_ATTENTION && s->kv_owner && s->kv_owner->layer >= layer) return false;
    }
    return true;
}

/* Returns how many there are. */
static size_t matrices_of(const planned_op *op, const matrix *out[OP_MATRICES_MAX]) {
    if (op->kind == OP_LINEAR) return out[0] = op->linear.w, 1;
    if (op->kind != OP_MOE) return 0;
    const moe_op *moe = &op->moe;
    out[0] = moe->router, out[1] = moe->gate_up, out[2] = moe->down;
    out[3] = moe->shared_gate_up.w, out[4] = moe->shared_down.w;
    return moe->shared_gate_up.w ? 5 : 3;
}

static bool multiplies_by(const planned_op *op, const matrix *w) {
    const matrix *used[OP_MATRICES_MAX];
    for (size_t i = matrices_of(op, used); i--;)
        if (used[i] == w) return true;
    return false;
}

size_t pipeline_layer_of(const model *m, const matrix *w) {
    const exec_plan *plan = m->text.plan;
    size_t op = 0;
    while (op < plan->op_count && !multiplies_by(&plan->ops[op], w)) op++;
    for (size_t layer = m->text.layer_count; op < plan->op_count && layer--;) {
        const size_t start = first_op_of(&m->text, layer);
        if (start && start <= op) return layer;
    }
    return 0;
}

static size_t layer_weight_bytes(const program *p, size_t first, size_t end, const backend *be,
                                 const backend_limits *limits) {
    const matrix *used[OP_MATRICES_MAX];
    size_t bytes = 0;
    for (size_t op = first_op_of(p, first), end_op = first_op_of(p, end); op < end_op; op++)
        for (size_t i = matrices_of(&p->plan->ops[op], used); i--;) bytes += be->ops->matrix_bytes(be, limits, used[i]);
    return bytes;
}

model_footprint pipeline_measure(const model *m, const pipeline_stage *stage, const backend_limits *limits) {
    const program *text = &m->text;
    const backend *be = stage->be;
    if (stage->first_layer) {
        model_footprint bytes = {
            .weights =
                program_vector_bytes(text) + layer_weight_bytes(text, stage->first_layer, stage->end_layer, be, limits),
            .scratch = be->ops->scratch_bytes(be, limits) + exec_workspace_bytes(text->plan, be, limits->rows)};
        layers_grow_pages(text, stage->first_layer, stage->end_layer, be, bytes.page);
        return bytes;
    }
    model_footprint bytes = model_measure(m, be, limits);
    size_t elsewhere[CACHE_POOLS] = {0};
    layers_grow_pages(text, stage->end_layer, text->layer_count, be, elsewhere);
    bytes.weights -= layer_weight_bytes(text, stage->end_layer, text->layer_count, be, limits);
    /* A page exists on the first device even if all its layers are on others, since that is where pages are counted. */
    for (size_t pool = 0; pool < CACHE_POOLS; pool++)
        if (elsewhere[pool]) bytes.page[pool] = size_max(bytes.page[pool] - elsewhere[pool], BACKEND_ALIGNMENT);
    return bytes;
}

/* ---- Loading ---- */

/* Whether an operation before `op` writes the buffer, and a later one reads it. The planner's zeros are everywhere. */
static bool crosses(const plan_buffer *b, size_t op) {
    return b->first_op < op && op <= b->last_op && b->last_op != SIZE_MAX;
}

static size_t crossing_width(const exec_plan *plan, size_t op) {
    size_t width = 0;
    for (const plan_buffer *b = plan->buffers; b < plan->buffers + plan->buffer_count; b++)
        width += crosses(b, op) ? b->width : 0;
    return width;
}

static void point_at(const model *m, const loaded_stage *s) {
    exec_bind(m->text.plan, s->be, m->limits.rows, s->workspace);
    program_point_vectors(&m->text, s->vectors);
}

static gesso_status prepare_stage(model *m, const pipeline_stage *from, loaded_stage *s, const backend_limits *limits,
                                  gesso_error *err) {
    const matrix *used[OP_MATRICES_MAX];
    backend *be = s->be;
    for (size_t op = s->first_op; op < s->end_op; op++)
        for (size_t i = matrices_of(&s->plan->ops[op], used); i--;) m->text.matrices[used[i]->number]->device = be;
    layers_place_in_pages(&m->text, from->first_layer, from->end_layer, be, (size_t[CACHE_POOLS]){0});
    TRY(be->ops->reserve(be, limits, err));
    if (!(s->workspace = be->ops->allocate(be, exec_workspace_bytes(s->plan, be, limits->rows))))
        return error_set(err, GESSO_NO_MEMORY, "%s has no room for passes of %zu tokens; lower the prefill step size",
                         be->name, limits->rows);
    return program_load_vectors(&m->text, be, &s->vectors, err);
}

gesso_status pipeline_load(model *m, const pipeline_stage *stages, size_t count, const backend_limits *limits,
                           gesso_error *err) {
    if (count == 1) return model_load(m, stages->be, limits, err);
    pipeline *p = m->pipeline = calloc(1, sizeof *p);
    if (!p) return error_no_memory(err);
    const program *text = &m->text;
    size_t widest = size_max(m->hidden, 1);
    for (size_t i = 0; i < count; i++) {
        loaded_stage *s = &p->stages[p->count++];
        *s = (loaded_stage){.plan = text->plan,
                            .be = stages[i].be,
                            .first_op = first_op_of(text, stages[i].first_layer),
                            .end_op = first_op_of(text, stages[i].end_layer)};
        widest = size_max(widest, crossing_width(text->plan, s->end_op));
        if (i) TRY(prepare_stage(m, &stages[i], s, limits, err));
    }
    p->spans = calloc(limits->spans, sizeof *p->spans);
    p->pages = (void **)calloc(limits->spans * CACHE_KINDS * div_up(limits->context, PAGE_TOKENS), sizeof *p->pages);
    p->crossing = calloc(limits->rows * widest, sizeof *p->crossing);
    if (!p->spans || !p->pages || !p->crossing) return error_no_memory(err);
    TRY(model_load_first_layers(m, stages->end_layer, stages->be, limits, err));
    p->stages->workspace = text->workspace;
    p->stages->vectors = text->vector_memory;
    return GESSO_OK;
}

void pipeline_unload(model *m) {
    pipeline *p = m->pipeline;
    if (!p) return;
    for (const loaded_stage *s = p->stages + 1; s < p->stages + p->count; s++) {
        s->be->ops->release(s->be, s->workspace);
        s->be->ops->release(s->be, s->vectors);
    }
    free(p->spans);
    free((void *)p->pages);
    free(p->crossing);
    free(p);
    m->pipeline = NULL;
}

/* ---- Running ---- */

static void run_ops(const loaded_stage *s, const batch *work, bool cache_only) {
    const exec_pass pass = {{[ROWS_ALL] = work->rows, [ROWS_CANVAS] = work->canvas_rows}, .cache_only = cache_only};
    exec_run_range(s->plan, s->first_op, s->end_op, s->be, &pass);
}

/* These are two functions because a CUDA graph is found by its pass's address. */
static void whole_pass(backend *be, const batch *work, void *stage) { (void)be, run_ops(stage, work, false); }
static void cache_pass(backend *be, const batch *work, void *stage) { (void)be, run_ops(stage, work, true); }

/* The batch with no outputs, and with the pages of one stage. */
static batch batch_for_stage(const pipeline *p, size_t stage, const batch *work) {
    batch own = *work;
    own.spans = p->spans;
    own.outputs = own.experts_touched = 0;
    void **pages = p->pages;
    for (size_t i = 0; i < work->count; i++) {
        span *s = &own.spans[i];
        *s = work->spans[i];
        s->outputs = 0;
        s->sampling = (sampling){0};
        s->row_sampling = NULL;
        s->logprobs = (logprob_query){0};
        s->logits = s->soft_embedding_out = s->states_out = NULL;
        if (stage) pages += kv_cache_attach_part(s, stage, pages);
    }
    return own;
}

/* Moves the values that are alive at the end of `from` to the same buffers of `to`, by way of the host. */
static gesso_status hand_over(const model *m, const loaded_stage *from, const loaded_stage *to, size_t rows,
                              gesso_error *err) {
    const plan_buffer *first = from->plan->buffers, *end = first + from->plan->buffer_count;
    const bool converts = from->be->activation_bytes != to->be->activation_bytes;
    for (int side = 0; side < 2; side++) {
        backend *be = side ? to->be : from->be;
        float *host = m->pipeline->crossing;
        if (side) point_at(m, to);
        for (const plan_buffer *b = first; b < end; b++) {
            if (!crosses(b, from->end_op)) continue;
            const size_t count = rows * b->width, bytes = count * exec_element_bytes(b, be);
            char *device = b->slot->data;
            if (converts && b->type == ELEMENT_ACTIVATION)
                TRY(side ? forward_upload(be, host, count, device, err)
                         : forward_download(be, device, count, host, err));
            else
                TRY(side ? be->ops->upload(be, device, host, bytes, err)
                         : be->ops->download(be, host, device, bytes, err));
            host += count;
        }
    }
    return GESSO_OK;
}

static gesso_status run_stages(const model *m, batch *work, bool cache_only, gesso_error *err) {
    pipeline *p = m->pipeline;
    for (size_t i = 0; i < p->count; i++) {
        loaded_stage *s = &p->stages[i];
        batch own = batch_for_stage(p, i, work);
        TRY(s->be->ops->run(s->be, &own, cache_only ? cache_pass : whole_pass, s, err));
        work->experts_touched += own.experts_touched;
        if (cache_only && s->plan->last_cache_write < s->end_op) break;
        TRY(hand_over(m, s, &p->stages[(i + 1) % p->count], work->rows, err));
    }
    return GESSO_OK;
}

gesso_status pipeline_run_layers(const model *m, batch *work, bool cache_only, gesso_error *err) {
    const gesso_status status = run_stages(m, work, cache_only, err);
    point_at(m, m->pipeline->stages);
    return status;
}
