#include "runtime/model/vision.h"

#include <stdlib.h>

#include "base/size.h"
#include "runtime/model/plan.h"

static backend_limits limits_of(const vision_tower *t) {
    const image_budget *budget = &t->format.budget;
    backend_limits limits = program_limits(&t->program, budget->most_tokens * budget->pool * budget->pool);
    limits.hidden = t->projection->cols;
    limits.for_sibling = true;
    return limits;
}

/* The workspace holds the plan's buffers, and then the pages. */
typedef struct {
    size_t pages_at, page_count, page_bytes, bytes;
} workspace;

static workspace lay_out(const vision_tower *t, const backend *be) {
    if (t->embedder.dense) return (workspace){.bytes = patch_embedder_workspace_bytes(t, be)};
    const size_t rows = limits_of(t).rows;
    if (t->inputs.positions) return (workspace){.bytes = exec_workspace_bytes(t->program.plan, be, rows)};
    workspace w = {.pages_at = exec_workspace_bytes(t->program.plan, be, rows),
                   .page_count = div_up(rows, PAGE_TOKENS),
                   .page_bytes = be->ops->page_bytes(be, &program_find(&t->program, 0, STEP_ATTENTION)->attention)};
    w.bytes = w.pages_at + w.page_count * w.page_bytes;
    return w;
}

size_t vision_bytes(const vision_tower *t, const backend *be) {
    const backend_limits limits = limits_of(t);
    return program_weight_bytes(&t->program, be, &limits) + be->ops->scratch_bytes(be, &limits) + lay_out(t, be).bytes;
}

static gesso_status load(vision_tower *t, const backend *beside, gesso_error *err) {
    program *p = &t->program;
    const backend_limits limits = limits_of(t);
    for (size_t i = 0; beside->ops->accepts && i < p->matrix_count; i++)
        TRY(beside->ops->accepts(&limits, p->matrices[i], err));
    TRY(beside->ops->open_sibling(beside, &t->be, err));
    backend *be = t->be;
    TRY(be->ops->reserve(be, &limits, err));
    TRY(program_load_weights(p, be, err));
    const workspace w = lay_out(t, be);
    if (!(p->workspace = be->ops->allocate(be, w.bytes)))
        return error_set(err, GESSO_NO_MEMORY, "%s has no room to run it", be->name);
    if (t->embedder.dense) return patch_embedder_load(t, err);
    exec_bind(p->plan, be, limits.rows, p->workspace);
    if (!(t->pages = (void **)calloc(w.page_count + 1, sizeof *t->pages))) return error_no_memory(err);
    for (size_t i = 0; i < w.page_count; i++) t->pages[i] = (char *)p->workspace + w.pages_at + i * w.page_bytes;
    return GESSO_OK;
}

gesso_status vision_load(vision_tower *t, const backend *beside, gesso_error *err) {
    const gesso_status status = load(t, beside, err);
    if (status == GESSO_OK) return GESSO_OK;
    vision_unload(t);
    error_prefix(err, "the vision tower");
    return status;
}

void vision_unload(vision_tower *t) {
    if (t->be) program_unload(&t->program, t->be);
    if (t->be) t->be->ops->close(t->be);
    free((void *)t->pages);
    free(t->embedder.positions);
    t->embedder.positions = NULL;
    t->be = NULL;
    t->pages = NULL;
}

void vision_free(vision_tower *t) {
    if (!t) return;
    vision_unload(t);
    program_free(&t->program);
    free(t);
}

typedef struct {
    const exec_plan *plan;
    exec_pass pass;
} image_pass;

static void issue_pass(backend *be, const batch *work, void *context) {
    (void)work;
    const image_pass *p = context;
    exec_run(p->plan, be, &p->pass);
}

gesso_status vision_encode(const vision_tower *t, const image *picture, const void **features, gesso_error *err) {
    if (t->embedder.dense) return patch_embedder_encode(t, picture, features, err);
    const bitmap *b = &picture->pixels;
    const patch_grid grid = {b->width / t->format.budget.patch, b->height / t->format.budget.patch};
    span all = {.mask = MASK_BIDIRECTIONAL,
                .rows = grid.across * grid.down,
                .pages[CACHE_FULL] = t->inputs.positions ? NULL : t->pages};
    image_pass p = {t->program.plan, {.rows = {[ROWS_ALL] = all.rows, [ROWS_POOLED] = picture->tokens}, .grid = grid}};
    TRY(t->inputs.positions ? patch_inputs_write(t, picture, err)
                            : t->be->ops->upload(t->be, p.plan->input, b->rgb, b->width * b->height * CHANNELS, err));
    *features = p.plan->output;
    return t->be->ops->run(t->be, &(batch){.spans = &all, .count = 1, .rows = all.rows}, issue_pass, &p, err);
}
