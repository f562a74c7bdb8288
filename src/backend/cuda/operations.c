/* The backend's operations, as launches. What these read of the batch on the host must be in pass.c's signature. */
#include <math.h>

#include "backend/cuda/card.h"
#include "base/size.h"

void card_embed(backend *be, const embed_op *op) {
    card *c = card_of(be);
    const size_t rows = c->work->rows, width = op->table->cols;
    launch_embed(&c->queue, &c->device_work, on_card(op->table), c->row_images, op);
    adapt_embeddings(c, op);
    if (c->row_images && op->features) launch_splice_features(&c->queue, c->row_images, (int)rows, (int)width, op);
    if (op->copy) launch_narrow_sheet(&c->queue, (sheet){op->residual, rows, width, width}, op->copy);
}

void card_patches(backend *be, const patches_op *op) {
    launch_patches(&card_of(be)->queue, on_card(op->positions), op);
}

void card_pool(backend *be, const pool_op *op) { launch_pool(&card_of(be)->queue, op); }

void card_residual(backend *be, const residual_op *op) {
    card *c = card_of(be);
    residual_op own = *op;
    if (c->branch_parts > 1) own.branch = c->scratch.branch_parts;
    join_side(c);
    launch_residual(&c->queue, &own, (int)c->work->canvas_rows, c->branch_parts);
    c->branch_parts = 1;
}

void card_layer_input(backend *be, const layer_input_op *op) { launch_layer_input(&card_of(be)->queue, op); }

void card_clip(backend *be, const clip_op *op) { launch_clip(&card_of(be)->queue, op); }

/* Tentative spans start from the state that their sequence's other span leaves, so they get a second round. */
void card_delta(backend *be, const delta_op *op) {
    card *c = card_of(be);
    bool any_tentative = false;
    for (size_t i = 0; i < c->work->count; i++) any_tentative |= c->work->spans[i].tentative;
    launch_delta(&c->queue, &c->device_work, op, false, c->scratch.convolved);
    if (any_tentative) launch_delta(&c->queue, &c->device_work, op, true, c->scratch.convolved);
}

/* ---- Attention ---- */

void card_attention(backend *be, const attention_op *op) {
    card *c = card_of(be);
    const attention_shape *shape = op->shape;
    size_t query_blocks = 0, widest = 0;
    for (const span *s = c->work->spans; s < c->work->spans + c->work->count; s++) {
        query_blocks +=
            div_up(s->rows * (shape->heads / shape->kv_heads), (size_t)attention_block_queries(shape->head_dim));
        widest = size_max(widest, s->rows);
    }
    const size_t keys = shape->window ? size_min(c->key_bound, shape->window + widest) : c->key_bound;
    const size_t splits =
        size_min((size_t)c->queue.processors / size_max(query_blocks * shape->kv_heads, 1), keys / (2 * PAGE_TOKENS));
    const attention_job job = {.work = c->device_work,
                               .heads = (int)shape->heads,
                               .kv_heads = (int)shape->kv_heads,
                               .head_dim = (int)shape->head_dim,
                               .window = (int)shape->window,
                               .cache_kind = (int)shape->cache_kind,
                               .cache_bits = (int)shape->cache_bits,
                               .cache_group = (int)shape->cache_group,
                               .plain_pages = (int)shape->plain_pages,
                               .page_offset = shape->page_offset,
                               .plain_page_offset = shape->plain_page_offset,
                               .scale = shape->scale,
                               .queries = c->scratch.queries,
                               .out = op->out,
                               .splits = (int)size_max(splits, 1),
                               .shares = c->scratch.shares,
                               .share_logs = c->scratch.share_logs,
                               .row_images = shape->images == IMAGES_CAUSAL ? NULL : c->row_images,
                               .whole_images = shape->images == IMAGES_WHOLE};
    launch_rotate_and_cache(&c->queue, &job, op);
    if (!op->out) return;
    launch_attention(&c->queue, &job, (int)query_blocks);
    if (shape->gated) launch_gate_heads(&c->queue, (int)c->work->rows, op);
}

/* ---- The head ---- */

/* Raw logits are for tests and measurements, so their cap is left to the host. */
static void download_logits(card *c, const head_job *job, size_t first, size_t rows, float *to) {
    const size_t row_bytes = (size_t)job->vocabulary * sizeof *to;
    queue_note(&c->queue, cudaMemcpy2DAsync(to, row_bytes, job->logits + first * job->pitch, job->pitch * sizeof *to,
                                            row_bytes, rows, cudaMemcpyDeviceToHost, c->queue.stream));
    queue_note(&c->queue, cudaStreamSynchronize(c->queue.stream));
    for (size_t i = 0; job->cap > 0 && i < rows * job->vocabulary; i++) to[i] = job->cap * tanhf(to[i] / job->cap);
}

/* The steps that a slice takes only if one of its spans asks. */
typedef struct {
    bool states, edits, shapes, logprobs;
} head_extras;

/* Notes what the spans with outputs in the slice ask for, and fetches the logits that they want. */
static head_extras serve_spans(card *c, head_job *job) {
    head_extras extras = {0};
    const size_t slice_first = (size_t)job->first_output, slice_end = slice_first + (size_t)job->rows;
    size_t span_first = 0;
    for (const span *s = c->work->spans; s < c->work->spans + c->work->count; span_first += s++->outputs) {
        const size_t first = size_max(span_first, slice_first), end = size_min(span_first + s->outputs, slice_end);
        if (first >= end) continue;
        const bool draws = s->sampling.temperature > 0;
        job->draws |= draws;
        job->filters |= draws && (s->sampling.top_p > 0 || s->sampling.top_k);
        extras.states |= s->states_out != NULL;
        extras.edits |= sampling_edits_logits(&s->sampling);
        extras.shapes |= sampling_shapes_draw(&s->sampling);
        extras.logprobs |= span_wants_logprobs(s);
        if (s->signal_out) job->weights = c->scratch.mix_weights;
        if (s->logits)
            download_logits(c, job, first - slice_first, end - first,
                            s->logits + (first - span_first) * job->vocabulary);
    }
    return extras;
}

static void soft_embedding(card *c, const head_job *job, const head_op *op) {
    blas_multiply(
        c,
        &(blas_shape){
            .rows = job->rows, .inner = job->pitch, .outputs = job->hidden, .w_is_inner_major = true, .y_is_f32 = true},
        ((const card_matrix *)op->table->packed)->plain.data, job->weights, c->scratch.mixed);
    launch_store_signals(&c->queue, job, c->scratch.mixed, op->table_scale);
}

void card_head(backend *be, const head_op *op) {
    card *c = card_of(be);
    const scratch *s = &c->scratch;
    for (size_t first = 0; first < c->work->outputs; first += HEAD_ROWS) {
        head_job job = {.work = c->device_work,
                        .first_output = (int)first,
                        .rows = (int)size_min(HEAD_ROWS, c->work->outputs - first),
                        .vocabulary = (int)op->w->rows,
                        .pitch = (int)logit_pitch(op->w->rows),
                        .hidden = (int)op->w->cols,
                        .cap = op->cap,
                        .logits = s->logits,
                        .segments = s->segments,
                        .summaries = s->summaries,
                        .choices = c->results->choices + first,
                        .bounded = op->cap > 0 && op->cap <= HEAD_BOUND * c->least_divisor};
        const device_bf16 *x = (const device_bf16 *)op->x + first * op->w->cols;
        if (c->work->outputs < c->work->rows) {
            launch_gather_outputs(&c->queue, &job, op->x, s->head_in);
            x = s->head_in;
        }
        const product_job logits = multiply_to_f32(c, on_card(op->w), job.rows, x, s->logits, job.pitch);
        adapt_logits(c, op->w, &logits, first);
        const head_extras extras = serve_spans(c, &job);
        if (extras.states) launch_store_states(&c->queue, &job, x);
        if (extras.edits) {
            launch_edit_logits(&c->queue, &job, s->logits);
            job.cap = 0;
            job.bounded = false;
        }
        launch_choose(&c->queue, &job);
        if (job.filters) launch_filtered_pick(&c->queue, &job);
        if (extras.shapes) launch_shaped_pick(&c->queue, &job);
        if (extras.logprobs) launch_logprobs(&c->queue, &job, c->logprobs + first);
        /* The host samples, and queues the next pass, while the card makes the last soft embedding. */
        if (first + HEAD_ROWS >= c->work->outputs) publish_results(c);
        if (job.weights) soft_embedding(c, &job, op);
    }
}
