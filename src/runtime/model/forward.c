#include "runtime/model/forward.h"

#include <math.h>
#include <string.h>

#include "base/carver.h"
#include "base/float16.h"
#include "base/size.h"
#include "runtime/model/vision.h"

/* The buffers of a pass, all [rows, ...]. */
typedef struct {
    float *residual;
    void *normed, *experts_in, *router_in, *branch; /* [hidden] */
    void *qkv;                                      /* [widest_output] */
    void *inner;                                    /* [widest_input]: attention's output, or an MLP's middle */
    void *experts_out;                              /* [experts_per_row, hidden] */
    void *zeros;     /* [hidden], never written: the branch beside experts that have no dense MLP */
    void *gates;     /* [2, gdn_heads] for a recurrent layer, or [1] for a dense_gate */
    void *projected; /* [layer_inputs] */
    float *looked_up;
    size_t bytes;
} workspace;

static workspace lay_out(const backend *be, const backend_limits *limits, char *memory) {
    const size_t column = limits->rows * be->activation_bytes, expert_column = limits->experts ? column : 0;
    carver c = {.memory = memory, .alignment = BACKEND_ALIGNMENT};
    workspace w = {0};
    w.residual = carve(&c, limits->rows * limits->hidden * sizeof(float));
    w.normed = carve(&c, column * limits->hidden);
    w.branch = carve(&c, column * limits->hidden);
    w.qkv = carve(&c, column * limits->widest_output);
    w.inner = carve(&c, column * limits->widest_input);
    w.experts_in = carve(&c, expert_column * limits->hidden);
    w.router_in = carve(&c, expert_column * limits->hidden);
    w.experts_out = carve(&c, expert_column * limits->experts_per_row * limits->hidden);
    w.zeros = carve(&c, expert_column * limits->hidden);
    w.gates = carve(&c, column * size_max(2 * limits->gdn_heads, 1));
    w.projected = carve(&c, column * limits->layer_inputs);
    w.looked_up = carve(&c, limits->rows * limits->layer_inputs * sizeof(float));
    w.bytes = c.bytes;
    return w;
}

size_t forward_workspace_bytes(const backend *be, const backend_limits *limits) {
    return lay_out(be, limits, NULL).bytes;
}

typedef struct {
    backend *be;
    const model *m;
    const batch *work;
    workspace w;
} pass;

static void linear(const pass *p, const matrix *w, size_t rows, const void *x, void *y) {
    p->be->ops->linear(p->be, &(linear_op){.w = w, .rows = rows, .x = x, .y = y});
}

/* inner -> branch */
static linear_op to_branch(const pass *p, const matrix *w, size_t rows) {
    return (linear_op){.w = w, .rows = rows, .x = p->w.inner, .y = p->w.branch, .read_once = true};
}

/* normed -> inner */
static linear_op to_inner(const pass *p, const matrix *w, size_t rows) {
    return (linear_op){.w = w, .rows = rows, .x = p->w.normed, .y = p->w.inner};
}

static void project_branch(const pass *p, const matrix *w, size_t rows) {
    const linear_op op = to_branch(p, w, rows);
    p->be->ops->linear(p->be, &op);
}

/* normed -> branch */
static void dense_mlp(const pass *p, const mlp *weights, size_t rows) {
    linear(p, weights->gate_up, rows, p->w.normed, p->w.inner);
    project_branch(p, weights->down, rows);
}

/* Adds `branch` to every row, and leaves `next_norm` of the result in `normed`. Callers adjust it. */
static residual_op add_branch(const pass *p, const vector *next_norm) {
    return (residual_op){.rows = p->work->rows,
                         .hidden = p->m->hidden,
                         .epsilon = p->m->epsilon,
                         .residual = p->w.residual,
                         .branch = p->w.branch,
                         .scalar = {1, 1},
                         .readers = {{next_norm, p->w.normed}}};
}

/* normed, which holds the embeddings -> projected and looked_up */
static void embed_for_layers(const pass *p) {
    const layer_inputs *inputs = &p->m->inputs;
    linear(p, inputs->projection, p->work->rows, p->w.normed, p->w.projected);
    p->be->ops->embed(p->be, &(embed_op){.table = inputs->table,
                                         .scale = sqrtf((float)inputs->width),
                                         .residual = p->w.looked_up,
                                         .image_token = inputs->image_token});
}

static void embed(const pass *p) {
    const model *m = p->m;
    const size_t canvas_rows = p->work->canvas_rows;
    p->be->ops->embed(p->be, &(embed_op){.table = m->embeddings,
                                         .scale = m->embedding_scale,
                                         .epsilon = m->epsilon,
                                         .residual = p->w.residual,
                                         .self_conditioning_norm = canvas_rows ? m->self_conditioning.norm : NULL,
                                         .self_conditioning = p->w.normed,
                                         .features = p->w.branch,
                                         .copy = m->inputs.width ? p->w.normed : NULL});
    if (m->inputs.width) embed_for_layers(p);
    if (canvas_rows) { /* x = N(embedding + mlp(soft embedding)) */
        dense_mlp(p, &m->self_conditioning, canvas_rows);
        residual_op conditioned = add_branch(p, NULL);
        conditioned.rows = canvas_rows;
        conditioned.normalize = true;
        p->be->ops->residual(p->be, &conditioned);
    }
    residual_op first = add_branch(p, m->layers[0].input_norm);
    first.branch = NULL;
    p->be->ops->residual(p->be, &first);
}

/* normed -> the cache, and `out` unless that is NULL */
static void attend(const pass *p, const layer *l, void *out) {
    p->be->ops->linear(
        p->be, &(linear_op){.w = l->qkv, .rows = p->work->rows, .x = p->w.normed, .y = p->w.qkv, .read_once = true});
    p->be->ops->attention(
        p->be, &(attention_op){.shape = &l->attention, .epsilon = p->m->epsilon, .qkv = p->w.qkv, .out = out});
}

/* normed -> the recurrent state, and inner */
static void recur(const pass *p, const layer *l) {
    linear(p, l->qkv, p->work->rows, p->w.normed, p->w.qkv);
    linear(p, l->gdn_rates, p->work->rows, p->w.normed, p->w.gates);
    p->be->ops->gdn(
        p->be,
        &(gdn_op){
            .shape = &l->gdn, .epsilon = p->m->epsilon, .qkvz = p->w.qkv, .rates = p->w.gates, .out = p->w.inner});
}

static void attention_sublayer(const pass *p, const layer *l) {
    if (l->gdn_rates)
        recur(p, l);
    else
        attend(p, l, p->w.inner);
    project_branch(p, l->out, p->work->rows);
    residual_op sum = add_branch(p, l->dense.norm);
    sum.branch_norm = l->attention_out_norm;
    sum.readers[1].norm = l->experts.norm;
    sum.readers[1].out = p->w.experts_in;
    sum.readers[2].norm = l->router_norm;
    sum.readers[2].out = p->w.router_in;
    p->be->ops->residual(p->be, &sum);
}

/* Issues the MLPs, and returns the sum that they wait for. */
static residual_op feed_forward(const pass *p, const layer *l, const vector *next_norm) {
    residual_op sum = add_branch(p, next_norm);
    if (!l->dense.gate_up) sum.branch = p->w.zeros;
    if (l->dense_gate) {
        linear(p, l->dense_gate, p->work->rows, p->w.normed, p->w.gates);
        sum.branch_gate = p->w.gates;
    }
    if (l->router) {
        p->be->ops->moe(p->be, &(moe_op){.router = l->router,
                                         .gate_up = l->experts.gate_up,
                                         .down = l->experts.down,
                                         .expert_scale = l->expert_scale,
                                         .rows = p->work->rows,
                                         .per_row = l->experts_per_row,
                                         .softmax_of_all = l->softmax_of_all,
                                         .router_x = l->router_norm ? p->w.router_in : p->w.normed,
                                         .x = l->experts.norm ? p->w.experts_in : p->w.normed,
                                         .y = p->w.experts_out,
                                         .shared_gate_up = to_inner(p, l->dense.gate_up, p->work->rows),
                                         .shared_down = to_branch(p, l->dense.down, p->work->rows)});
        sum.experts = p->w.experts_out;
        sum.experts_per_row = l->experts_per_row;
        sum.experts_norm = l->experts.out_norm;
    } else if (l->dense.gate_up) {
        dense_mlp(p, &l->dense, p->work->rows);
    }
    sum.branch_norm = l->dense.out_norm;
    sum.sum_norm = l->feed_forward_out_norm;
    return sum;
}

/* normed, which holds the residual as it is -> branch. Returns the sum, likewise. */
static residual_op feed_layer_input(const pass *p, const layer *l, const vector *next_norm) {
    const model *m = p->m;
    const size_t first = (size_t)(l - m->layers) * m->inputs.width;
    linear(p, l->input_gate, p->work->rows, p->w.normed, p->w.inner);
    /* The projection is defined over sqrt(hidden), of which its norm leaves only an effect on epsilon. */
    p->be->ops->layer_input(p->be,
                            &(layer_input_op){.rows = p->work->rows,
                                              .width = m->inputs.width,
                                              .stride = m->limits.layer_inputs,
                                              .epsilon = m->epsilon * (float)m->hidden,
                                              .gate = m->inputs.gate,
                                              .norm = m->inputs.norm,
                                              .projected = (char *)p->w.projected + first * p->be->activation_bytes,
                                              .looked_up = p->w.looked_up + first,
                                              .x = p->w.inner});
    project_branch(p, l->input_up, p->work->rows);
    residual_op sum = add_branch(p, next_norm);
    sum.branch_norm = l->input_out_norm;
    return sum;
}

static void feed_forward_sublayers(const pass *p, const layer *l, const vector *next_norm) {
    residual_op sum = feed_forward(p, l, l->input_gate ? NULL : next_norm);
    if (l->input_gate) {
        sum.copy = p->w.normed;
        p->be->ops->residual(p->be, &sum);
        sum = feed_layer_input(p, l, next_norm);
    }
    sum.scalar[ROLE_CONTEXT] = l->scalar[ROLE_CONTEXT];
    sum.scalar[ROLE_DENOISE] = l->scalar[ROLE_DENOISE];
    p->be->ops->residual(p->be, &sum);
}

static void head(backend *be, const model *m, const void *x) {
    be->ops->head(
        be, &(head_op){
                .w = m->head, .table = m->embeddings, .table_scale = m->embedding_scale, .cap = m->logit_cap, .x = x});
}

static const layer *last_to_cache(const model *m) {
    const layer *l = m->layers + m->layer_count - 1;
    while (l->attention.borrows_cache) l--;
    return l;
}

/* Stops after the keys and values of `last_needed`, unless that is NULL. */
static void run_layers(backend *be, const model *m, const batch *work, const layer *last_needed) {
    const pass p = {be, m, work, lay_out(be, &m->limits, m->workspace)};
    embed(&p);
    for (const layer *l = m->layers, *last = l + m->layer_count - 1; l <= last; l++) {
        if (l == last_needed && layer_has_pages(l)) {
            attend(&p, l, NULL);
            return;
        }
        attention_sublayer(&p, l);
        feed_forward_sublayers(&p, l, l == last ? m->final_norm : l[1].input_norm);
    }
}

void forward_layers_pass(backend *be, const batch *work, void *context) { run_layers(be, context, work, NULL); }

void forward_head_pass(backend *be, const batch *work, void *context) {
    const model *m = context;
    if (work->outputs) head(be, m, lay_out(be, &m->limits, m->workspace).normed);
}

void forward_pass(backend *be, const batch *work, void *context) {
    /* Without outputs, nothing reads what follows the last keys and values. */
    run_layers(be, context, work, work->outputs || work->wants_states ? NULL : last_to_cache(context));
    forward_head_pass(be, work, context);
}

void forward_prepare(batch *work) {
    *work = (batch){.spans = work->spans, .count = work->count, .replayable = true};
    for (size_t i = 0, canvases = 0; i < work->count; i++) {
        if (work->spans[i].role != ROLE_DENOISE) continue;
        const span canvas = work->spans[i];
        work->spans[i] = work->spans[canvases];
        work->spans[canvases++] = canvas;
    }
    for (span *s = work->spans; s < work->spans + work->count; s++) {
        s->first_row = work->rows;
        work->rows += s->rows;
        work->outputs += s->outputs;
        if (s->role == ROLE_DENOISE) work->canvas_rows += s->rows;
        if (s->last_state) work->wants_states = true;
        if (s->image_count) work->has_images = true;
    }
    /* A CUDA graph is found by the batch's shape, which does not show that the last layer is needed. */
    if (work->wants_states) work->replayable = false;
}

static gesso_status fetch_last_state(const model *m, const span *s, gesso_error *err) {
    backend *be = m->be;
    const size_t bytes = m->hidden * be->activation_bytes;
    const char *normed = lay_out(be, &m->limits, m->workspace).normed;
    TRY(be->ops->download(be, s->last_state, normed + (s->first_row + s->rows - 1) * bytes, bytes, err));
    /* Widened in place, from the end. */
    for (size_t i = m->hidden; be->activation_bytes == sizeof(bf16) && i--;) {
        bf16 narrow = 0;
        memcpy(&narrow, (const char *)s->last_state + i * sizeof narrow, sizeof narrow);
        s->last_state[i] = bf16_to_f32(narrow);
    }
    return GESSO_OK;
}

static void states_pass(backend *be, const batch *work, void *context) { head(be, context, work->spans->states_in); }

/* Runs the spans that need only the head, each as a batch of its own, and takes them out of `work`. */
static gesso_status run_heads(const model *m, batch *work, gesso_error *err) {
    size_t others = 0;
    for (span *s = work->spans; s < work->spans + work->count; s++) {
        if (!s->states_in) {
            work->spans[others++] = *s;
            continue;
        }
        batch alone = {.spans = s, .count = 1, .rows = s->rows, .outputs = s->outputs};
        s->first_row = 0;
        TRY(m->be->ops->run(m->be, &alone, states_pass, (void *)m, err));
    }
    work->count = others;
    return GESSO_OK;
}

/* Leaves each image's features in its rows of `branch`, which is free until the embedding has read it. */
static gesso_status encode_images(const model *m, const span *s, gesso_error *err) {
    const size_t row_bytes = m->hidden * m->be->activation_bytes;
    char *rows = (char *)lay_out(m->be, &m->limits, m->workspace).branch + s->first_row * row_bytes;
    for (size_t i = 0; i < s->image_count; i++) {
        const placed_image *p = &s->images[i];
        const void *features = NULL;
        TRY(vision_encode(m->vision, p->image, &features, err));
        TRY(m->be->ops->copy(m->be, rows + (p->position - s->position) * row_bytes, features,
                             p->image->tokens * row_bytes, err));
    }
    return GESSO_OK;
}

gesso_status model_forward(const model *m, batch *work, gesso_error *err) {
    TRY(run_heads(m, work, err));
    forward_prepare(work);
    if (!work->count) return GESSO_OK;
    for (size_t i = 0; i < work->count; i++) TRY(encode_images(m, &work->spans[i], err));
    TRY(m->be->ops->run(m->be, work, forward_pass, (void *)m, err));
    for (const span *s = work->spans; s < work->spans + work->count; s++)
        if (s->last_state) TRY(fetch_last_state(m, s, err));
    return GESSO_OK;
}
