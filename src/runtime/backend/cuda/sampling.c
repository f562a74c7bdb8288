/* Uploads the variable-length inputs of sampling (grammar masks, logit biases, tone curves, logprob queries), and hands
 * the logprobs back. A pass that has none of them copies nothing. */
#include <string.h>

#include "base/size.h"
#include "runtime/backend/cuda/gpu.h"

/* Above this temperature a kernel could sample a masked token. Clamping to it changes no other token's chance. */
static const float MASKED_TEMPERATURE_MAX = 1e24f;

typedef struct {
    char *host, *device; /* NULL while the bytes are only counted */
    size_t bytes;
} staging;

/* Returns where the copy will be on the GPU. */
static const void *stage(staging *to, const void *from, size_t bytes) {
    if (!from || !bytes) return NULL;
    const size_t at = to->bytes;
    to->bytes += round_up(bytes, 16);
    if (!to->host) return NULL;
    memcpy(to->host + at, from, bytes);
    return to->device + at;
}

/* Returns the sampling with the GPU's pointers. */
static sampling stage_sampling(staging *to, sampling how, size_t vocabulary) {
    if (how.allowed) how.temperature = fminf(how.temperature, MASKED_TEMPERATURE_MAX);
    how.edits = stage(to, how.edits, how.edit_count * sizeof *how.edits);
    how.allowed = stage(to, how.allowed, token_set_words(vocabulary) * sizeof *how.allowed);
    how.xtc_exempt = stage(to, how.xtc_exempt, how.xtc_exempt_count * sizeof *how.xtc_exempt);
    how.tone = stage(to, how.tone, sizeof *how.tone);
    return how;
}

static void stage_span(staging *to, const span *s, size_t vocabulary, device_span *out) {
    const logprob_query *query = &s->logprobs;
    out->choose = stage_sampling(to, s->sampling, vocabulary);
    const size_t rows_at = to->bytes;
    out->row_choose = stage(to, s->row_sampling, s->outputs * sizeof *s->row_sampling);
    for (size_t i = 0; s->row_sampling && i < s->outputs; i++) {
        const sampling how = stage_sampling(to, s->row_sampling[i], vocabulary);
        if (to->host) memcpy(to->host + rows_at + i * sizeof how, &how, sizeof how);
    }
    out->query = (device_query){.wanted = span_wants_logprobs(s),
                                .id_count = (int)query->id_count,
                                .top_count = (int)query->top_count,
                                .ids = stage(to, query->ids, s->outputs * query->id_count * sizeof *query->ids)};
}

void gpu_free_sampling(gpu *c) {
    cudaFree(c->sampling);
    cudaFreeHost(c->staged_sampling);
    c->sampling = c->staged_sampling = NULL;
    c->sampling_capacity = 0;
}

/* Keeps the old buffers if it fails. */
static cudaError_t resize(gpu *c, size_t capacity) {
    char *device = NULL, *host = NULL;
    cudaError_t result = cudaMalloc((void **)&device, capacity);
    if (result == cudaSuccess) result = cudaMallocHost((void **)&host, capacity);
    if (result != cudaSuccess) {
        cudaFree(device);
        cudaGetLastError();
        return result;
    }
    gpu_free_sampling(c);
    c->sampling = device;
    c->staged_sampling = host;
    c->sampling_capacity = capacity;
    return cudaSuccess;
}

/* The buffers grow on demand, out of memory.c's headroom, because the worst case is far larger than any real pass.
 * Nothing of the pass has been queued yet, so a failure leaves every sequence as it was. */
static gesso_status make_room(gpu *c, size_t bytes, gesso_error *err) {
    if (bytes <= c->sampling_capacity) return GESSO_OK;
    TRY(gpu_status(c, cudaStreamSynchronize(c->queue.stream), "running the model", err));
    if (resize(c, size_max(2 * bytes, 1 << 20)) == cudaSuccess) return GESSO_OK;
    return gpu_status(c, resize(c, bytes), "making room for masks and biases", err);
}

gesso_status gpu_upload_sampling(gpu *c, device_span *staged, gesso_error *err) {
    const batch *work = c->work;
    staging counted = {0};
    for (size_t i = 0; i < work->count; i++) stage_span(&counted, &work->spans[i], c->limits.vocabulary, &staged[i]);
    if (!counted.bytes) return GESSO_OK;
    TRY(make_room(c, counted.bytes, err));
    staging to = {c->staged_sampling, c->sampling, 0};
    for (size_t i = 0; i < work->count; i++) stage_span(&to, &work->spans[i], c->limits.vocabulary, &staged[i]);
    queue_note(&c->queue, cudaMemcpyAsync(to.device, to.host, to.bytes, cudaMemcpyHostToDevice, c->queue.stream));
    return GESSO_OK;
}

static void deliver_row(const span *s, size_t output, const row_logprobs *answer) {
    const logprob_query *q = &s->logprobs;
    if (q->id_count) memcpy(q->of_ids + output * q->id_count, answer->of_ids, q->id_count * sizeof *q->of_ids);
    if (q->top_count) memcpy(q->top + output * q->top_count, answer->top, q->top_count * sizeof *q->top);
    if (q->of_picks) q->of_picks[output] = answer->of_pick;
}

void gpu_deliver_logprobs(const gpu *c, const batch *work) {
    const row_logprobs *answers = c->logprobs;
    for (const span *s = work->spans; s < work->spans + work->count; answers += s++->outputs) {
        for (size_t i = 0; span_wants_logprobs(s) && i < s->outputs; i++) deliver_row(s, i, &answers[i]);
        /* The kernels see a fully masked row as one of equal logits, so it is marked as invalid here. */
        for (size_t i = 0; s->choices && i < s->outputs; i++) {
            row_choice *choice = &s->choices[i];
            const uint32_t *allowed = span_sampling(s, i)->allowed;
            if (allowed && !isnan(choice->entropy) && !token_set_has(allowed, (uint32_t)choice->best))
                choice->entropy = NAN;
        }
    }
}
