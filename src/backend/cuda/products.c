/* The operations that multiply by weights: which kernel takes each product, and on which queue. */
#include "backend/adapters.h"
#include "backend/cuda/card.h"

/* With more rows than this, the experts too are bound by arithmetic, and leave nothing for a product beside them. */
enum { BESIDE_EXPERTS_ROWS_MAX = 512 };

/* A router is too short to fill the card with tiles, whatever the rows. */
static bool has_few_rows(const product_job *job) { return job->rows <= (job->w.tiles == 1 ? 64 : 3) * MATVEC_ROWS; }

/* Returns how many parts of y it has left in `parts` instead, or 1. */
static int multiply_tiles(card *c, const product_job *job, device_bf16 *parts) {
    const bool fits_dense = c->queue.hopper && !job->route.counts && job->w.layout != LAYOUT_TILES_16 &&
                            (job->w.gate || job->y_pitch % 2 == 0);
    if (fits_dense && !has_few_rows(job)) return launch_dense_product(&c->queue, job, parts);
    (has_few_rows(job) ? launch_matvec : launch_tiled_product)(&c->queue, job);
    return 1;
}

product_job multiply_to_f32(card *c, const device_matrix *w, int rows, const device_bf16 *x, float *y, int pitch) {
    const product_job job = {.w = *w, .rows = rows, .x = x, .y = y, .y_pitch = pitch, .y_is_f32 = true};
    if (w->layout == LAYOUT_PLAIN)
        blas_multiply(c, &(blas_shape){.rows = rows, .inner = w->cols, .outputs = pitch, .y_is_f32 = true}, w->data, x,
                      y);
    else
        multiply_tiles(c, &job, NULL);
    return job;
}

/* Terms come before the gate, so a gated product that has some is first written whole, to `before_gate`. */
static void multiply_adapted_tiles(card *c, const matrix *m, const product_job *job, device_bf16 *before_gate) {
    if (!job->w.gate || !batch_adapts(c->work, m)) {
        multiply_tiles(c, job, NULL);
        adapt_product(c, m, job);
        return;
    }
    product_job whole = *job;
    whole.w.gate = ACTIVATION_NONE;
    whole.bias = NULL;
    whole.y = before_gate;
    whole.y_pitch = job->w.rows;
    multiply_tiles(c, &whole, NULL);
    whole.w.gate = job->w.gate;
    adapt_product(c, m, &whole);
    launch_gate_pairs(&c->queue, &job->w, job->bias, job->rows * (job->route.counts ? job->route.per_row : 1),
                      before_gate, job->y);
}

static void multiply_plain(card *c, const matrix *m, const product_job *job) {
    const device_matrix *w = &job->w;
    device_bf16 *product = w->gate ? c->scratch.before_gate : job->y;
    blas_multiply(c, &(blas_shape){.rows = job->rows, .inner = w->cols, .outputs = w->rows}, w->data, job->x, product);
    adapt_product(c, m,
                  &(product_job){.w.cols = w->cols, .rows = job->rows, .x = job->x, .y = product, .y_pitch = w->rows});
    if (job->bias || w->gate) launch_bias_and_gate(&c->queue, w, job->bias, job->rows, product, job->y);
}

void card_linear(backend *be, const linear_op *op) {
    card *c = card_of(be);
    const device_matrix *w = on_card(op->w);
    const product_job job = {.w = *w,
                             .bias = op->w->bias ? op->w->bias->data : NULL,
                             .rows = (int)op->rows,
                             .x = op->x,
                             .y = op->y,
                             .y_pitch = (int)matrix_width(op->w)};
    const bool tiles_alone = w->layout != LAYOUT_PLAIN && !batch_adapts(c->work, op->w);
    if (op->beside_experts && tiles_alone && !has_few_rows(&job) && op->rows <= BESIDE_EXPERTS_ROWS_MAX) {
        launch_tiled_product(fork_side(c), &job); /* whose blocks share processors with theirs */
        return;
    }
    if (op->beside_experts) join_side(c);
    if (w->layout == LAYOUT_PLAIN)
        multiply_plain(c, op->w, &job);
    else if (op->is_branch && tiles_alone && !w->gate)
        c->branch_parts = multiply_tiles(c, &job, c->scratch.branch_parts);
    else
        multiply_adapted_tiles(c, op->w, &job, c->scratch.before_gate);
}

void card_experts(backend *be, const experts_op *op) {
    card *c = card_of(be);
    const scratch *s = &c->scratch;
    pass_counters *counters = (pass_counters *)s->batch;
    const size_t turn = c->expert_layers++ % 2;
    const int rows = (int)op->rows, experts = (int)op->router->rows;
    const routing route = {
        counters->expert_counts[turn], s->expert_pairs, s->pair_weights, s->tiles_done, experts, (int)op->per_row};

    const product_job scores = multiply_to_f32(c, on_card(op->router), rows, op->router_x, s->router_scores, experts);
    adapt_product(c, op->router, &scores);
    launch_route(&c->queue, &(route_job){.scores = s->router_scores,
                                         .expert_scale = op->expert_scale ? op->expert_scale->data : NULL,
                                         .rows = rows,
                                         .route = route,
                                         .next_counts = counters->expert_counts[1 - turn],
                                         .touched = &counters->experts_touched,
                                         .softmax_of_all = op->softmax_of_all});
    const product_job gate_up = {.w = *on_card(op->gate_up),
                                 .rows = rows,
                                 .x = op->x,
                                 .y = s->expert_middle,
                                 .y_pitch = (int)op->down->cols,
                                 .route = route};
    const product_job down = {.w = *on_card(op->down),
                              .rows = rows,
                              .x = s->expert_middle,
                              .y = op->y,
                              .y_pitch = (int)op->down->rows,
                              .route = route,
                              .from_pairs = true};
    if (batch_adapts(c->work, op->gate_up) || batch_adapts(c->work, op->down)) {
        multiply_adapted_tiles(c, op->gate_up, &gate_up, op->gate_up->rows <= op->down->rows ? op->y : s->before_gate);
        multiply_adapted_tiles(c, op->down, &down, NULL);
        return;
    }
    if (rows > MATVEC_ROWS) {
        launch_tiled_experts(&c->queue, &gate_up, &down);
        return;
    }
    launch_matvec(&c->queue, &gate_up);
    launch_matvec(&c->queue, &down);
}
