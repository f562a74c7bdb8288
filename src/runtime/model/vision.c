#include "runtime/model/vision.h"

#include <stdlib.h>

#include "base/carver.h"
#include "base/size.h"

static backend_limits limits_of(const vision_tower *t) {
    const image_budget *budget = &t->format.budget;
    const size_t patches = budget->most_tokens * budget->pool * budget->pool;
    return model_limits(&t->encoder, patches, 1, patches);
}

/* ---- Memory ---- */

/* The buffers of a pass, whose rows are patches. */
typedef struct {
    uint8_t *pixels;
    float *residual;
    void *normed, *branch;   /* [hidden] */
    void *qkv;               /* [attention_input_width] */
    void *inner;             /* [widest_input]: a patch's values, attention's output, or the MLP's middle */
    void *features;          /* [tokens, the text model's hidden] */
    void *clipped, *product; /* a clipped product's input and output */
    char *pages;
    size_t page_count, page_bytes, bytes;
} workspace;

static workspace lay_out(const vision_tower *t, const backend *be, char *memory) {
    const backend_limits limits = limits_of(t);
    const size_t hidden = t->encoder.hidden, column = limits.rows * be->activation_bytes;
    carver c = {.memory = memory, .alignment = BACKEND_ALIGNMENT};
    workspace w = {.page_count = div_up(limits.rows, PAGE_TOKENS),
                   .page_bytes = be->ops->page_bytes(be, &t->encoder.layers->attention)};
    w.pages = carve(&c, w.page_count * w.page_bytes);
    w.pixels = carve(&c, limits.rows * t->patch_projection->cols);
    w.residual = carve(&c, limits.rows * hidden * sizeof(float));
    w.normed = carve(&c, column * hidden);
    w.branch = carve(&c, column * hidden);
    w.qkv = carve(&c, column * attention_input_width(&t->encoder.layers->attention));
    w.inner = carve(&c, column * limits.widest_input);
    const size_t clipped_column = t->encoder.layers->clipped->w ? column : 0;
    w.clipped = carve(&c, clipped_column * limits.widest_input);
    w.product = carve(&c, clipped_column * limits.widest_output);
    w.features = carve(&c, t->format.budget.most_tokens * t->projection->rows * be->activation_bytes);
    w.bytes = c.bytes;
    return w;
}

static size_t workspace_bytes(const vision_tower *t, const backend *be) {
    return t->embedder.dense ? patch_embedder_workspace_bytes(t, be) : lay_out(t, be, NULL).bytes;
}

size_t vision_bytes(const vision_tower *t, const backend *be) {
    const backend_limits limits = limits_of(t);
    return model_weight_bytes(&t->encoder, be, &limits) + be->ops->scratch_bytes(be, &limits) + workspace_bytes(t, be);
}

static gesso_status load(vision_tower *t, const backend *beside, gesso_error *err) {
    model *m = &t->encoder;
    const backend_limits limits = limits_of(t);
    for (size_t i = 0; beside->ops->accepts && i < m->matrix_count; i++)
        TRY(beside->ops->accepts(&limits, m->matrices[i], err));
    TRY(beside->ops->open_sibling(beside, &t->be, err));
    backend *be = t->be;
    TRY(be->ops->reserve(be, &limits, err));
    TRY(model_load_weights(m, be, err));
    if (!(m->workspace = be->ops->allocate(be, workspace_bytes(t, be))))
        return error_set(err, GESSO_NO_MEMORY, "%s has no room to run it", be->name);
    if (t->embedder.dense) return patch_embedder_load(t, err);
    const workspace w = lay_out(t, be, m->workspace);
    if (!(t->pages = (void **)calloc(w.page_count, sizeof *t->pages))) return error_no_memory(err);
    for (size_t i = 0; i < w.page_count; i++) t->pages[i] = w.pages + i * w.page_bytes;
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
    model_unload_weights(&t->encoder);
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
    model_free_description(&t->encoder);
    free(t);
}

/* ---- The pass ---- */

typedef struct {
    const vision_tower *t;
    patch_grid grid;
    size_t tokens;
    workspace w;
} pass;

static void project(backend *be, const matrix *w, size_t rows, const void *x, void *y) {
    be->ops->linear(be, &(linear_op){.w = w, .rows = rows, .x = x, .y = y});
}

/* residual += branch_norm(branch); normed = next_norm(residual) */
static void add_branch(backend *be, const pass *p, const vector *branch_norm, const vector *next_norm) {
    be->ops->residual(be, &(residual_op){.rows = p->grid.across * p->grid.down,
                                         .hidden = p->t->encoder.hidden,
                                         .epsilon = p->t->encoder.epsilon,
                                         .residual = p->w.residual,
                                         .branch = p->w.branch,
                                         .branch_norm = branch_norm,
                                         .scalar = {1, 1},
                                         .readers = {{next_norm, p->w.normed}}});
}

/* Each of `count` products of x, side by side in y; or with a gate, gate(the first) * the second. */
static void project_clipped(backend *be, const pass *p, const clipped_product *first, size_t count, activation gate,
                            const void *x, void *y) {
    const size_t rows = p->grid.across * p->grid.down;
    size_t stride = 0, offset = 0;
    for (size_t i = 0; i < (gate ? 1 : count); i++) stride += first[i].w->rows;
    for (const clipped_product *c = first; c < first + count; offset += gate ? 0 : c->w->rows, c++) {
        be->ops->clip(
            be, &(clip_op){rows, c->w->cols, c->input_min, c->input_max, ACTIVATION_NONE, x, p->w.clipped, c->w->cols});
        project(be, c->w, rows, p->w.clipped, p->w.product);
        be->ops->clip(be,
                      &(clip_op){rows, c->w->rows, c->output_min, c->output_max, c == first ? ACTIVATION_NONE : gate,
                                 p->w.product, (char *)y + offset * be->activation_bytes, stride});
    }
}

/* One of a layer's matrices, or if it has none, the clipped products [first, last] that stand for it. */
static void project_layer(backend *be, const pass *p, const layer *l, const matrix *w, size_t first, size_t last,
                          const void *x, void *y) {
    if (w)
        project(be, w, p->grid.across * p->grid.down, x, y);
    else
        project_clipped(be, p, &l->clipped[first], last - first + 1,
                        first == CLIPPED_GATE ? l->clipped_gate : ACTIVATION_NONE, x, y);
}

static void vision_pass(backend *be, const batch *work, void *context) {
    const pass *p = context;
    const vision_tower *t = p->t;
    const model *m = &t->encoder;
    const workspace *w = &p->w;
    be->ops->patches(be, &(patches_op){.grid = p->grid,
                                       .side = t->format.budget.patch,
                                       .pixels = w->pixels,
                                       .positions = t->positions,
                                       .values = w->inner,
                                       .residual = w->residual});
    project(be, t->patch_projection, work->rows, w->inner, w->branch);
    add_branch(be, p, NULL, m->layers->input_norm);
    for (const layer *l = m->layers, *last = l + m->layer_count - 1; l <= last; l++) {
        project_layer(be, p, l, l->qkv, CLIPPED_Q, CLIPPED_V, w->normed, w->qkv);
        be->ops->attention(be, &(attention_op){.shape = &l->attention,
                                               .epsilon = m->epsilon,
                                               .qkv = w->qkv,
                                               .out = w->inner,
                                               .grid_across = p->grid.across});
        project_layer(be, p, l, l->out, CLIPPED_OUT, CLIPPED_OUT, w->inner, w->branch);
        add_branch(be, p, l->attention_out_norm, l->dense.norm);
        project_layer(be, p, l, l->dense.gate_up, CLIPPED_GATE, CLIPPED_UP, w->normed, w->inner);
        project_layer(be, p, l, l->dense.down, CLIPPED_DOWN, CLIPPED_DOWN, w->inner, w->branch);
        add_branch(be, p, l->dense.out_norm, l == last ? NULL : l[1].input_norm);
    }
    be->ops->pool(be, &(pool_op){.grid = p->grid,
                                 .side = t->format.budget.pool,
                                 .hidden = m->hidden,
                                 .epsilon = m->epsilon,
                                 .residual = w->residual,
                                 .bias = t->pooled_bias,
                                 .scale = t->pooled_scale,
                                 .out = w->normed});
    project(be, t->projection, p->tokens, w->normed, w->features);
}

gesso_status vision_encode(const vision_tower *t, const image *picture, const void **features, gesso_error *err) {
    if (t->embedder.dense) return patch_embedder_encode(t, picture, features, err);
    backend *be = t->be;
    const bitmap *b = &picture->pixels;
    const size_t patch = t->format.budget.patch;
    pass p = {t, {b->width / patch, b->height / patch}, picture->tokens, lay_out(t, be, t->encoder.workspace)};
    /* As on a canvas, every row sees every other. */
    span all = {.mask = MASK_BIDIRECTIONAL, .rows = p.grid.across * p.grid.down, .pages[CACHE_FULL] = t->pages};
    batch work = {.spans = &all, .count = 1, .rows = all.rows};
    TRY(be->ops->upload(be, p.w.pixels, b->rgb, b->width * b->height * CHANNELS, err));
    *features = p.w.features;
    return be->ops->run(be, &work, vision_pass, &p, err);
}
