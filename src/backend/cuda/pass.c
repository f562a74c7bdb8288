/* Runs a pass: uploads the batch, issues the program or replays a CUDA graph of it, and hands back the results. */
#include <string.h>

#include "backend/adapters.h"
#include "backend/cuda/card.h"
#include "base/size.h"

/* ---- The batch on the card: counters, spans, tokens, each row's span, each output's row, page addresses, and
 * if it has images, each row's image ---- */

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

/* Appends the pages that the span can reach. Returns how many pages there now are. */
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

/* Appends each row's image, if there is any, to `bytes` of the staged batch. Returns how many there now are. */
static size_t stage_images(card *c, const batch *work, size_t bytes) {
    c->row_images = work->has_images ? (const image_extent *)(c->scratch.batch + bytes) : NULL;
    if (!work->has_images) return bytes;
    image_extent *rows = (image_extent *)(c->staged_batch + bytes);
    for (const span *s = work->spans; s < work->spans + work->count; s++)
        for (size_t row = 0; row < s->rows; row++) {
            const placed_image *own = span_image_at(s, row);
            rows[s->first_row + row] =
                own ? (image_extent){(int)own->position, (int)image_end(own)} : (image_extent){0};
        }
    return bytes + work->rows * sizeof *rows;
}

/* Returns the bytes staged. */
static size_t stage_batch(card *c, const batch *work) {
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
                            .canvas = s->mode == SPAN_CANVAS,
                            .tentative = s->tentative,
                            .first_output = (int)outputs,
                            .outputs = (int)s->outputs,
                            .choose = s->sampling,
                            .signal_in = s->signal_in,
                            .signal_out = s->signal_out,
                            .recurrent_state = s->recurrent_state,
                            .states_out = s->states_out};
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

/* ---- Recordings ---- */

/* Launches depend on the spans' positions and divisors only through these two coarse bounds. */
static void bound_batch(card *c, const batch *work) {
    c->key_bound = PAGE_TOKENS;
    c->least_divisor = 0.4f; /* where DiffusionGemma's schedule ends, so that one recording serves all of its steps */
    for (const span *s = work->spans; s < work->spans + work->count; s++) {
        while (c->key_bound < s->position + s->rows) c->key_bound *= 2;
        if (s->signal_out && s->sampling.divisor < c->least_divisor) c->least_divisor = 0;
    }
}

static uint64_t mixed_with(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9E3779B97F4A7C15U;
    return hash ^ hash >> 32;
}

/* Covers all that the operations read of the batch on the host. */
static uint64_t signature_of(const card *c, const batch *work, backend_program *program, const void *context) {
    uint64_t hash =
        mixed_with(mixed_with((uintptr_t)program, (uintptr_t)context), c->key_bound + (c->least_divisor > 0));
    for (const span *s = work->spans; s < work->spans + work->count; s++) {
        const sampling *how = &s->sampling;
        const bool facts[] = {s->mode == SPAN_CANVAS,
                              s->signal_out,
                              how->temperature > 0,
                              how->top_p > 0 || how->top_k,
                              sampling_edits_logits(how),
                              sampling_shapes_draw(how),
                              span_wants_logprobs(s),
                              s->states_out,
                              s->tentative};
        hash = mixed_with(mixed_with(mixed_with(hash, s->rows), s->outputs), s->adapter_count);
        for (size_t i = 0; i < s->adapter_count; i++) hash = mixed_with(hash, s->adapters[i]->serial);
        for (size_t i = 0; i < COUNT(facts); i++) hash = mixed_with(hash, facts[i]);
    }
    return hash;
}

/* NULL the first time: most prompts have a length that never comes again, and recording costs more than issuing. */
static recording *seen_before(card *c, uint64_t signature) {
    recording *oldest = c->recordings;
    for (recording *r = c->recordings; r < c->recordings + RECORDINGS; r++) {
        if (r->last_used && r->signature == signature) {
            r->last_used = c->passes;
            return r;
        }
        if (r->last_used < oldest->last_used) oldest = r;
    }
    if (oldest->graph) cudaGraphExecDestroy(oldest->graph);
    *oldest = (recording){.signature = signature, .last_used = c->passes};
    return NULL;
}

static void follow(card *c, cuda_queue *later, const cuda_queue *earlier) {
    queue_note(later, cudaEventRecord(c->handover, earlier->stream));
    queue_note(later, cudaStreamWaitEvent(later->stream, c->handover, 0));
}

cuda_queue *fork_side(card *c) {
    if (!c->side_is_busy) follow(c, &c->side, &c->queue);
    c->side_is_busy = true;
    return &c->side;
}

void join_side(card *c) {
    if (!c->side_is_busy) return;
    follow(c, &c->queue, &c->side);
    queue_note(&c->queue, c->side.fault);
    c->side.fault = cudaSuccess;
    c->side_is_busy = false;
}

void publish_results(card *c) {
    cuda_queue *q = &c->queue;
    join_side(c);
    launch_copy_word(q, &((pass_counters *)c->scratch.batch)->experts_touched, &c->results->experts_touched);
    queue_note(q, cudaEventRecordWithFlags(c->results_ready, q->stream,
                                           c->capturing ? cudaEventRecordExternal : cudaEventRecordDefault));
    c->published = true;
}

static void issue(card *c, backend_program *program, void *context) {
    c->expert_layers = 0;
    c->branch_parts = 1;
    c->published = false;
    program(&c->base, c->work, context);
    if (!c->published) publish_results(c);
}

static bool is_sound(const card *c) { return c->queue.fault == cudaSuccess && c->blas_fault == CUBLAS_STATUS_SUCCESS; }

static void record(card *c, recording *r, backend_program *program, void *context) {
    cuda_queue *q = &c->queue;
    cudaGraph_t graph = NULL;
    queue_note(q, cudaStreamBeginCapture(q->stream, cudaStreamCaptureModeRelaxed));
    c->capturing = true;
    issue(c, program, context);
    c->capturing = false;
    queue_note(q, cudaStreamEndCapture(q->stream, &graph));
    if (is_sound(c)) queue_note(q, cudaGraphInstantiate(&r->graph, graph, 0));
    if (graph) cudaGraphDestroy(graph);
}

/* ---- Running ---- */

gesso_status take_fault(card *c, gesso_error *err) {
    const cudaError_t fault = c->queue.fault;
    const cublasStatus_t blas = c->blas_fault;
    c->queue.fault = cudaSuccess;
    c->blas_fault = CUBLAS_STATUS_SUCCESS;
    TRY(card_status(c, fault, "running the model", err));
    if (blas == CUBLAS_STATUS_SUCCESS) return GESSO_OK;
    return error_set(err, GESSO_DEVICE, "%s failed in cuBLASLt: %s", c->base.name, cublasLtGetStatusString(blas));
}

gesso_status card_run(backend *be, batch *work, backend_program *program, void *context, gesso_error *err) {
    card *c = card_of(be);
    cuda_queue *q = &c->queue;
    cudaSetDevice(c->device);
    card_finish_loading(c);
    c->work = work;
    c->passes++;
    bound_batch(c, work);
    const size_t staged_bytes = stage_batch(c, work);
    TRY(extras_upload(c, (device_span *)(c->staged_batch + offsets_for(work->count, work->rows).spans), err));
    queue_note(q, cudaMemcpyAsync(c->scratch.batch, c->staged_batch, staged_bytes, cudaMemcpyHostToDevice, q->stream));

    bool replayable = work->replayable && !work->has_images;
    for (size_t i = 0; i < work->count; i++) replayable = replayable && !work->spans[i].logits;
    recording *r = replayable ? seen_before(c, signature_of(c, work, program, context)) : NULL;
    if (r && !r->graph) record(c, r, program, context);
    if (!r) issue(c, program, context);
    if (r && r->graph) queue_note(q, cudaGraphLaunch(r->graph, q->stream));
    queue_note(q, cudaEventSynchronize(c->results_ready));
    TRY(take_fault(c, err));

    const row_choice *choices = c->results->choices;
    for (const span *s = work->spans; s < work->spans + work->count; choices += s++->outputs)
        if (s->choices) memcpy(s->choices, choices, s->outputs * sizeof *choices);
    extras_deliver(c);
    work->experts_touched += (size_t)c->results->experts_touched;
    return GESSO_OK;
}
