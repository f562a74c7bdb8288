/* Runs a forward pass: uploads the batch, launches the operations or their CUDA graph, and collects the results. */
#include <string.h>

#include "base/size.h"
#include "runtime/backend/cuda/gpu.h"

/* ---- Staging: counters, spans, tokens, each row's span, each output's row, KV page addresses, images ---- */

typedef struct {
    size_t spans, tokens, row_spans, output_rows, pages;
} batch_offsets;

static batch_offsets offsets_for(size_t spans, size_t rows) {
    const size_t row_bytes = round_up(rows * sizeof(int), 16);
    batch_offsets at = {.spans = round_up(sizeof(pass_counters), 16)};
    at.tokens = at.spans + spans * sizeof(device_span);
    at.row_spans = at.tokens + row_bytes;
    at.output_rows = at.row_spans + row_bytes;
    at.pages = at.output_rows + row_bytes;
    return at;
}

size_t batch_bytes(const backend_limits *limits) {
    const size_t pages = limits->spans * CACHE_KINDS * div_up(limits->context, PAGE_TOKENS);
    return offsets_for(limits->spans, limits->rows).pages + pages * sizeof(void *) +
           limits->rows * sizeof(image_extent);
}

/* Appends the addresses of the span's KV cache pages to `pages` [count], and returns the new count. */
static size_t stage_pages(const span *s, device_span *to, void **pages, size_t count) {
    for (size_t kind = 0; kind < CACHE_KINDS; kind++) {
        if (!s->pages[kind]) continue;
        const size_t end = div_up(s->position + s->rows, PAGE_TOKENS);
        size_t first = end;
        while (first && s->pages[kind][first - 1]) first--;
        to->page_base[kind] = (int)count - (int)first;
        for (size_t i = first; i < end; i++) pages[count++] = s->pages[kind][i];
    }
    return count;
}

/* If the batch has images, appends each row's image_extent after `bytes` of the staged batch. Returns the new size. */
static size_t stage_images(gpu *c, const batch *work, size_t bytes) {
    c->row_images = work->has_images ? (const image_extent *)(c->scratch.batch + bytes) : NULL;
    if (!work->has_images) return bytes;
    image_extent *rows = (image_extent *)(c->staged_batch + bytes);
    for (const span *s = work->spans; s < work->spans + work->count; s++)
        for (size_t row = 0; row < s->rows; row++) {
            const placed_image *own = span_image_at(s, row);
            image_extent *to = &rows[s->first_row + row];
            *to = (image_extent){.first = own ? (int)own->position : 0, .end = own ? (int)image_end(own) : 0};
            span_rope_places(s, row, to->places);
        }
    return bytes + work->rows * sizeof *rows;
}

/* Returns the bytes staged. */
static size_t stage_batch(gpu *c, const batch *work) {
    const batch_offsets at = offsets_for(work->count, work->rows);
    char *host = c->staged_batch, *device = c->scratch.batch;
    int *tokens = (int *)(host + at.tokens), *row_spans = (int *)(host + at.row_spans);
    int *output_rows = (int *)(host + at.output_rows);
    memset(host, 0, sizeof(pass_counters));
    size_t outputs = 0, pages = 0;
    for (size_t i = 0; i < work->count; i++) {
        const span *s = &work->spans[i];
        device_span *to = (device_span *)(host + at.spans) + i;
        *to = (device_span){.first_row = (int)s->first_row,
                            .rows = (int)s->rows,
                            .position = (int)s->position,
                            .mask_block = (int)span_mask_block(s),
                            .tentative = s->tentative,
                            .first_output = (int)outputs,
                            .outputs = (int)s->outputs,
                            .soft_embedding_in = s->soft_embedding_in,
                            .soft_embedding_out = s->soft_embedding_out,
                            .recurrent_state = s->recurrent_state,
                            .states_out = s->states_out,
                            .rope_shift = (int)s->rope_shift,
                            .segment = (int)s->segment,
                            .second_segment = (int)s->second_segment};
        pages = stage_pages(s, to, (void **)(host + at.pages), pages);
        if (s->tokens) memcpy(tokens + s->first_row, s->tokens, s->rows * sizeof *tokens);
        for (size_t row = 0; row < s->rows; row++) row_spans[s->first_row + row] = (int)i;
        for (size_t output = 0; output < s->outputs; output++) output_rows[outputs++] = (int)span_output_row(s, output);
    }
    c->device_work = (device_batch){.spans = (const device_span *)(device + at.spans),
                                    .tokens = (const int *)(device + at.tokens),
                                    .row_spans = (const int *)(device + at.row_spans),
                                    .output_rows = (const int *)(device + at.output_rows),
                                    .pages = (char *const *)(device + at.pages),
                                    .span_count = (int)work->count,
                                    .rows = (int)work->rows,
                                    .canvas_rows = (int)work->canvas_rows};
    return stage_images(c, work, at.pages + pages * sizeof(void *));
}

/* Launches depend on the spans' positions and divisors only through these bounds, so that CUDA graphs are reused. */
static void bound_batch(gpu *c, const batch *work) {
    c->key_bound = PAGE_TOKENS;
    c->only_decodes = !work->has_images;
    c->least_divisor = 0.4f; /* where DiffusionGemma's schedule ends, so that one CUDA graph serves all its steps */
    for (const span *s = work->spans; s < work->spans + work->count; s++) {
        while (c->key_bound < s->position + s->rows) c->key_bound *= 2;
        if (s->soft_embedding_out && s->sampling.divisor < c->least_divisor) c->least_divisor = 0;
        const bool follows = s > work->spans && memcmp(s->pages, s[-1].pages, sizeof s->pages) == 0;
        if (s->rows != 1 || s->mask != MASK_CAUSAL || s->tentative || follows) c->only_decodes = false;
    }
}

/* ---- Streams ---- */

static void follow(gpu *c, cuda_queue *later, const cuda_queue *earlier) {
    queue_note(later, cudaEventRecord(c->handover, earlier->stream));
    queue_note(later, cudaStreamWaitEvent(later->stream, c->handover, 0));
}

cuda_queue *fork_side(gpu *c) {
    if (!c->side_is_busy) follow(c, &c->side, &c->queue);
    c->side_is_busy = true;
    return &c->side;
}

void join_side(gpu *c) {
    if (!c->side_is_busy) return;
    follow(c, &c->queue, &c->side);
    queue_note(&c->queue, c->side.fault);
    c->side.fault = cudaSuccess;
    c->side_is_busy = false;
}

void publish_results(gpu *c) {
    cuda_queue *q = &c->queue;
    join_side(c);
    launch_copy_word(q, &((pass_counters *)c->scratch.batch)->experts_touched, &c->results->experts_touched);
    queue_note(q, cudaEventRecordWithFlags(c->results_ready, q->stream,
                                           c->capturing ? cudaEventRecordExternal : cudaEventRecordDefault));
    c->published = true;
}

void issue_pass(gpu *c, backend_pass *pass, void *context) {
    c->moe_layers = 0;
    c->parts = 1;
    c->quantized_of = NULL;
    c->published = c->turn != PASS_AWAITED; /* no one reads the others' results */
    if (c->turn == PASS_AFTER_PICKS)
        launch_take_picks(&c->queue, c->results->choices, (int)c->work->rows, (int *)c->device_work.tokens);
    pass(&c->base, c->work, context);
    if (!c->published) publish_results(c);
}

/* ---- Running ---- */

gesso_status take_fault(gpu *c, gesso_error *err) {
    const cudaError_t fault = c->queue.fault;
    const cublasStatus_t blas = c->blas_fault;
    c->queue.fault = cudaSuccess;
    c->blas_fault = CUBLAS_STATUS_SUCCESS;
    TRY(gpu_status(c, fault, "running the model", err));
    if (blas == CUBLAS_STATUS_SUCCESS) return GESSO_OK;
    return error_set(err, GESSO_DEVICE, "%s failed in cuBLASLt: %s", c->base.name, cublasLtGetStatusString(blas));
}

/* Queues a pass without waiting for it. If it fails, it has queued nothing. */
static gesso_status queue_pass(gpu *c, const batch *work, pass_turn turn, backend_pass *pass, void *context,
                               gesso_error *err) {
    cuda_queue *q = &c->queue;
    cudaSetDevice(c->device);
    gpu_finish_loading(c);
    host_experts_wake(c);
    c->work = work;
    c->turn = turn;
    const staging_buffer *buffer = &c->staging[++c->passes % COUNT(c->staging)];
    queue_note(q, cudaEventSynchronize(buffer->sent));
    c->staged_batch = buffer->memory;
    bound_batch(c, work);
    const size_t staged_bytes = stage_batch(c, work);
    TRY(gpu_upload_sampling(c, (device_span *)(c->staged_batch + offsets_for(work->count, work->rows).spans), err));
    queue_note(q, cudaMemcpyAsync(c->scratch.batch, c->staged_batch, staged_bytes, cudaMemcpyHostToDevice, q->stream));
    queue_note(q, cudaEventRecord(buffer->sent, q->stream));
    launch_pass(c, pass, context);
    return GESSO_OK;
}

static gesso_status collect(gpu *c, batch *work, gesso_error *err) {
    queue_note(&c->queue, cudaEventSynchronize(c->results_ready));
    TRY(take_fault(c, err));

    const row_choice *choices = c->results->choices;
    for (const span *s = work->spans; s < work->spans + work->count; choices += s++->outputs)
        if (s->choices) memcpy(s->choices, choices, s->outputs * sizeof *choices);
    gpu_deliver_logprobs(c, work);
    host_experts_count(c);
    work->experts_touched += (size_t)c->results->experts_touched;
    return GESSO_OK;
}

gesso_status gpu_run(backend *be, batch *work, backend_pass *pass, void *context, gesso_error *err) {
    TRY(queue_pass(gpu_of(be), work, PASS_AWAITED, pass, context, err));
    return collect(gpu_of(be), work, err);
}

gesso_status gpu_queue(backend *be, batch *work, backend_pass *pass, void *context, gesso_error *err) {
    return queue_pass(gpu_of(be), work, PASS_QUEUED, pass, context, err);
}

gesso_status gpu_run_ahead(backend *be, batch *work, backend_pass *pass, const batch *next, backend_pass *next_pass,
                           void *context, gesso_error *err) {
    TRY(queue_pass(gpu_of(be), work, PASS_AWAITED, pass, context, err));
    TRY(queue_pass(gpu_of(be), next, PASS_AFTER_PICKS, next_pass, context, err));
    return collect(gpu_of(be), work, err);
}
