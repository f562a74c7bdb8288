#include "runtime/model/draft_head.h"

#include <float.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "runtime/model/forward.h"
#include "runtime/model/plan.h"

/* ---- Loading ---- */

static size_t most_rows(const draft_head *h, const backend_limits *limits) {
    return h->kind == GESSO_DRAFT_MTP ? limits->rows : 1;
}

size_t draft_head_scratch_bytes(const draft_head *h, const backend *be, const backend_limits *limits) {
    return exec_workspace_bytes(h->own->text.plan, be, most_rows(h, limits)) +
           (h->clusters.centroids ? h->own->vocabulary * sizeof *h->clusters.tokens : 0);
}

static gesso_status load_clusters(token_clusters *c, const model *own, gesso_error *err) {
    backend *be = own->be;
    c->scores = be->ops->allocate(be, c->centroids->rows * be->activation_bytes);
    c->device_tokens = be->ops->allocate(be, own->vocabulary * sizeof *c->tokens);
    if (!c->scores || !c->device_tokens) return error_no_memory(err);
    return be->ops->upload(be, c->device_tokens, c->tokens, own->vocabulary * sizeof *c->tokens, err);
}

gesso_status draft_head_load(const model *target, gesso_error *err) {
    draft_head *h = target->draft_head;
    model *own = h->own;
    backend *be = own->be = target->be;
    own->limits = target->limits;
    const size_t rows = most_rows(h, &own->limits);
    h->spans = calloc(own->limits.spans, sizeof *h->spans);
    h->tokens = calloc(rows, sizeof *h->tokens);
    if (!h->spans || !h->tokens) return error_no_memory(err);
    if (!(own->text.workspace = be->ops->allocate(be, exec_workspace_bytes(own->text.plan, be, rows))))
        return error_set(err, GESSO_NO_MEMORY, "%s has no room for the draft head", be->name);
    exec_bind(own->text.plan, be, rows, own->text.workspace);
    if (h->clusters.centroids) TRY(load_clusters(&h->clusters, own, err));
    TRY(program_load_weights(&own->text, be, err));
    return tensor_set_check(&own->source.tensors, err);
}

void draft_head_free(draft_head *h) {
    if (!h) return;
    backend *be = h->own ? h->own->be : NULL;
    if (be) be->ops->release(be, h->clusters.scores);
    if (be) be->ops->release(be, h->clusters.device_tokens);
    model_free(h->own);
    free(h->clusters.tokens);
    free(h->spans);
    free(h->tokens);
    free(h);
}

/* ---- Drafting ---- */

/* Copies hidden states to the head's input within a pass, so that a GPU does not wait for the host. */
static void take_states(backend *be, const model *target, const void *states, size_t rows) {
    be->ops->clip(be, &(clip_op){.rows = rows,
                                 .width = target->hidden,
                                 .low = -FLT_MAX,
                                 .high = FLT_MAX,
                                 .x = states,
                                 .y = target->draft_head->own->text.plan->input,
                                 .y_stride = target->hidden});
}

static void clustered_head(backend *be, const draft_head *h) {
    const token_clusters *c = &h->clusters;
    const void *x = h->own->text.plan->output;
    be->ops->linear(be, &(linear_op){c->centroids, 1, .x = x, .y = c->scores});
    const head_clusters scored = {c->centroids->rows, c->kept, c->device_tokens, c->scores};
    be->ops->head(be, &(head_op){.w = h->own->head, .x = x, .clusters = &scored});
}

static void step_pass(backend *be, const batch *work, void *context) {
    const model *target = context;
    const draft_head *h = target->draft_head;
    const exec_plan *plan = h->own->text.plan;
    forward_layers_pass(be, work, h->own);
    if (h->projection)
        be->ops->linear(be, &(linear_op){h->projection, 1, .x = plan->output, .y = plan->input});
    else
        take_states(be, target, plan->output, 1);
    if (h->clusters.centroids && work->outputs)
        clustered_head(be, h);
    else
        forward_head_pass(be, work, h->own);
}

gesso_status draft_head_step(const model *target, const void *state, span *row, gesso_error *err) {
    const draft_head *h = target->draft_head;
    backend *be = target->be;
    if (state) TRY(be->ops->copy(be, h->own->text.plan->input, state, target->hidden * be->activation_bytes, err));
    batch work = {.spans = row, .count = 1};
    forward_prepare(&work);
    return be->ops->run(be, &work, step_pass, (void *)target, err);
}

/* ---- An MTP head's KV cache ---- */

static void follow_pass(backend *be, const batch *work, void *context) {
    const model *target = context;
    take_states(be, target, target->text.plan->output, work->rows);
    exec_run(target->draft_head->own->text.plan, be, &(exec_pass){.rows[ROWS_ALL] = work->rows, .cache_only = true});
}

static bool is_followed_by_its_pick(const span *s, size_t row) {
    return s->row_sampling || (row + 1 == s->rows && !s->continues && s->choices && s->outputs && !s->output_rows);
}

/* A row that nothing follows repeats its token. Such an entry, or the last one of a cached prefix that another prompt
 * continues differently, can only make drafts a little worse. */
static int32_t token_after(const span *s, size_t row, size_t vocabulary) {
    if (!is_followed_by_its_pick(s, row)) return s->tokens[row + (row + 1 < s->rows || s->continues)];
    const int32_t pick = s->choices[row + s->outputs - s->rows].pick;
    return (size_t)pick < vocabulary ? pick : 0;
}

gesso_status draft_head_run_with_target(const model *target, batch *work, backend_pass *pass, gesso_error *err) {
    const draft_head *h = target->draft_head;
    backend *be = target->be;
    bool only_picks = true;
    for (size_t i = 0; i < work->count; i++) {
        const span *s = &work->spans[i];
        h->spans[i] = (span){.tokens = h->tokens + s->first_row, .rows = s->rows, .position = s->position};
        memcpy((void *)h->spans[i].pages, (const void *)s->pages, sizeof s->pages);
        only_picks = only_picks && is_followed_by_its_pick(s, 0);
    }
    batch next = {.spans = h->spans, .count = work->count};
    forward_prepare(&next);
    /* Between decode steps, a GPU fills the cache while the host reads the picks. */
    if (only_picks && be->ops->run_ahead)
        return be->ops->run_ahead(be, work, pass, &next, follow_pass, (void *)target, err);

    TRY(be->ops->run(be, work, pass, (void *)target, err));
    for (const span *s = work->spans; s < work->spans + work->count; s++)
        for (size_t row = 0; row < s->rows; row++)
            h->tokens[s->first_row + row] = token_after(s, row, target->vocabulary);
    next.replayable = false; /* the CUDA graph of this shape would take its tokens from the picks */
    return be->ops->run(be, &next, follow_pass, (void *)target, err);
}
