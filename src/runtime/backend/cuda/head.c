/* The LM head, sampling and the soft embedding, as launches, for a slice of the output rows at a time. */
#include <math.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/size.h"
#include "runtime/backend/cuda/gpu.h"

enum { KEPT_TOKENS_MAX = 16384 }; /* in one row's sparse soft embedding, which one thread block sums */

/* Only tests and measurements download logits, so their soft cap is applied on the host. */
static void download_logits(gpu *c, const head_job *job, size_t first, size_t rows, float *to) {
    const size_t row_bytes = (size_t)job->vocabulary * sizeof *to;
    queue_note(&c->queue, cudaMemcpy2DAsync(to, row_bytes, job->logits + first * job->pitch, job->pitch * sizeof *to,
                                            row_bytes, rows, cudaMemcpyDeviceToHost, c->queue.stream));
    queue_note(&c->queue, cudaStreamSynchronize(c->queue.stream));
    for (size_t i = 0; i < rows * job->vocabulary; i++) {
        if (job->cap > 0) to[i] = job->cap * tanhf(to[i] / job->cap);
        if (to[i] == MASKED_LOGIT) to[i] = -INFINITY;
    }
}

/* The optional kernels. A slice launches each only if one of its spans needs it. */
typedef struct {
    bool states, edits, shapes, logprobs;
} head_extras;

/* Notes what the spans with outputs in the slice ask for, and fetches the logits that they want. */
static head_extras serve_spans(gpu *c, head_job *job) {
    head_extras extras = {0};
    const size_t slice_first = (size_t)job->first_output, slice_end = slice_first + (size_t)job->rows;
    size_t span_first = 0;
    for (const span *s = c->work->spans; s < c->work->spans + c->work->count; span_first += s++->outputs) {
        const size_t first = size_max(span_first, slice_first), end = size_min(span_first + s->outputs, slice_end);
        if (first >= end) continue;
        for (size_t row = first; row < (s->row_sampling ? end : first + 1); row++) {
            const sampling *how = span_sampling(s, row - span_first);
            const bool filtered = how->top_p > 0 || how->top_k;
            job->draws |= how->temperature > 0 && !filtered;
            job->filters |= how->temperature > 0 && filtered;
            extras.edits |= sampling_edits_logits(how);
            extras.shapes |= sampling_shapes_draw(how);
        }
        extras.states |= s->states_out != NULL;
        extras.logprobs |= span_wants_logprobs(s);
        if (s->soft_embedding_out) job->weights = c->scratch.soft_weights;
        if (s->soft_embedding_out && sampling_edits_logits(&s->sampling)) job->bounded = false;
        if (s->logits)
            download_logits(c, job, first - slice_first, end - first,
                            s->logits + (first - span_first) * job->vocabulary);
    }
    return extras;
}

/* mixed = weights @ table. A table with no bfloat16 copy is dequantized a slice at a time. */
static void mix_densely(gpu *c, const head_job *job, const device_matrix *table) {
    const scratch *s = &c->scratch;
    const size_t rows = (size_t)job->rows, hidden = (size_t)job->hidden, pitch = (size_t)job->pitch;
    const blas_shape whole = {
        .rows = job->rows, .inner = job->pitch, .outputs = job->hidden, .w_is_inner_major = true, .y_is_f32 = true};
    if (table->layout == LAYOUT_PLAIN) blas_gemm(c, &whole, table->data, job->weights, s->mixed);
    for (size_t first = 0; table->layout != LAYOUT_PLAIN && first < pitch; first += TABLE_SLICE_ROWS) {
        const size_t tokens = size_min(pitch - first, TABLE_SLICE_ROWS);
        blas_operand weights = bf16_operand(job->weights + first, rows, tokens, false);
        weights.stride = pitch;
        launch_dequantize_tiles(&c->queue, table, (int)first / TILE_ROWS, (int)tokens / TILE_ROWS, s->table_slice);
        blas_batched_gemm(c, weights, bf16_operand(s->table_slice, tokens, hidden, false),
                          (blas_operand){.data = s->mixed, .rows = rows, .width = hidden, .stride = hidden}, 1, 1,
                          first > 0);
    }
}

struct warm_up {
    gpu c; /* with a stream, plans and faults of its own. A fault is left for the first step to meet again */
    head_job job;
    device_matrix table;
    pthread_t thread;
};

static void *run_warm_up(void *context) {
    warm_up *w = context;
    cudaSetDevice(w->c.device);
    mix_densely(&w->c, &w->job, &w->table);
    cudaStreamSynchronize(w->c.queue.stream);
    blas_free_plans(&w->c);
    return NULL;
}

gesso_status warm_up_begin(gpu *c, const matrix *table, gesso_error *err) {
    const backend_limits *l = &c->limits;
    if (c->warm_up || !l->canvas_length || l->vocabulary != table->rows) return GESSO_OK; /* the head is elsewhere */
    warm_up *w = malloc(sizeof *w);
    if (!w) return error_no_memory(err);
    *w = (warm_up){.c = {.device = c->device, .queue = c->queue, .blas = c->blas, .scratch = c->scratch},
                   .job = {.rows = (int)size_min(size_min(l->canvas_length, l->rows), HEAD_ROWS),
                           .pitch = (int)logit_pitch(table->rows),
                           .hidden = (int)table->cols,
                           .weights = c->scratch.soft_weights},
                   .table = ((const gpu_matrix *)table->packed)->plain};
    w->c.queue.stream = c->spare_stream;
    if (pthread_create(&w->thread, NULL, run_warm_up, w) != 0) {
        free(w);
        return error_no_memory(err);
    }
    c->warm_up = w;
    return GESSO_OK;
}

void warm_up_end(gpu *c) {
    if (!c->warm_up) return;
    pthread_join(c->warm_up->thread, NULL);
    free(c->warm_up);
    c->warm_up = NULL;
}

/* The lists of kept tokens overwrite the logits, which no later kernel reads. */
static void soft_embedding(gpu *c, const head_job *job, const head_op *op) {
    const scratch *s = &c->scratch;
    const device_matrix *table = &((const gpu_matrix *)op->table->packed)->plain;
    const sparse_rows lists = {.row_capacity = (int)size_min(KEPT_TOKENS_MAX, (size_t)job->pitch / 2),
                               .kept = (kept_token *)s->logits,
                               .counts = s->kept_counts + 1,
                               .is_dense = s->kept_counts};
    launch_select_tokens(&c->queue, job, lists, graph_condition(c));
    graph_begin_if(c);
    mix_densely(c, job, table);
    graph_end_if(c);
    launch_store_soft_embeddings(&c->queue, job, lists, table, s->mixed, op->table_scale);
}

/* A soft embedding is sparse or dense for a whole slice, and the dense GEMM's rounding depends on the row count. So in
 * deterministic mode a span that has a soft embedding gets slices of its own. */
static size_t slice_rows(const gpu *c, size_t first) {
    size_t end = size_min(first + HEAD_ROWS, c->work->outputs), start = 0;
    for (const span *s = c->work->spans; c->deterministic && start < end; start += s++->outputs)
        if (s->soft_embedding_out && start + s->outputs > first)
            end = size_min(end, start > first ? start : start + s->outputs);
    return end - first;
}

void gpu_keep_outputs(backend *be, void *rows, size_t row_bytes) {
    gpu *c = gpu_of(be);
    c->quantized_of = NULL;
    launch_keep_outputs(&c->queue, c->device_work.output_rows, (int)c->work->outputs, rows, (int)row_bytes);
}

void gpu_head(backend *be, const head_op *op) {
    gpu *c = gpu_of(be);
    const scratch *s = &c->scratch;
    for (size_t first = 0, rows; first < c->work->outputs; first += rows) {
        rows = slice_rows(c, first);
        head_job job = {.work = c->device_work,
                        .first_output = (int)first,
                        .rows = (int)rows,
                        .vocabulary = (int)op->w->rows,
                        .pitch = (int)logit_pitch(op->w->rows),
                        .hidden = (int)op->w->cols,
                        .cap = op->cap,
                        .logits = s->logits,
                        .segments = s->segments,
                        .summaries = s->summaries,
                        .choices = c->results->choices + first,
                        .group_weights = s->group_weights,
                        .bounded = logits_are_bounded(op->cap, &(sampling){.divisor = c->least_divisor})};
        const device_bf16 *x = (const device_bf16 *)op->x + first * op->w->cols;
        if (c->work->outputs < c->work->rows && !op->compact) {
            launch_gather_outputs(&c->queue, &job, op->x, s->head_in);
            x = s->head_in;
        }
        if (op->clusters) {
            launch_cluster_logits(&c->queue, on_gpu(op->w), op->clusters, x, s->logits);
        } else {
            const gemm_job logits = matmul_to_f32(c, op->w, job.rows, x, s->logits, job.pitch);
            lora_logits(c, op->w, &logits, first);
        }
        const head_extras extras = serve_spans(c, &job);
        if (extras.states) launch_store_states(&c->queue, &job, x);
        if (extras.edits) {
            launch_edit_logits(&c->queue, &job, s->logits);
            job.edited = true;
        }
        launch_choose(&c->queue, &job);
        if (job.filters) launch_filtered_pick(&c->queue, &job);
        if (extras.shapes) launch_shaped_pick(&c->queue, &job);
        if (extras.logprobs) launch_logprobs(&c->queue, &job, c->logprobs + first);
        /* The host samples, and queues the next pass, while the GPU makes the last soft embedding. */
        if (first + rows == c->work->outputs) publish_results(c);
        if (job.weights) soft_embedding(c, &job, op);
    }
}
