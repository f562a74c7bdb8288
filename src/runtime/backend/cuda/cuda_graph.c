/* CUDA graphs. A pass is captured the second time that its batch's shape is seen, and replayed from then on. So
 * anything that an operation reads from the batch on the host, to choose or size a launch, must be in graph_key_of. */
#include "base/size.h"
#include "runtime/backend/adapters.h"
#include "runtime/backend/cuda/gpu.h"

static uint64_t hash_with(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9E3779B97F4A7C15U;
    return hash ^ hash >> 32;
}

/* One bit for each of the head's optional kernels that a sampling needs. */
static unsigned sampling_kernels(const sampling *how) {
    return (how->temperature > 0) | (how->top_p > 0 || how->top_k) << 1 | sampling_edits_logits(how) << 2 |
           sampling_shapes_draw(how) << 3;
}

/* Two batches with the same key cause the same launches. */
static uint64_t graph_key_of(const gpu *c, const batch *work, backend_pass *pass, const void *context) {
    uint64_t hash = hash_with(hash_with((uintptr_t)pass, (uintptr_t)context),
                              c->key_bound + (c->least_divisor > 0) + 2 * c->only_decodes);
    hash = hash_with(hash, work->rows);
    for (const span *s = work->spans; s < work->spans + work->count; s++) {
        const bool facts[] = {s->role == ROLE_DENOISE, s->soft_embedding_out, span_wants_logprobs(s), s->states_out,
                              s->tentative};
        for (size_t i = 0; i < span_sampling_count(s); i++)
            hash = hash_with(hash, sampling_kernels(span_sampling(s, i)));
        hash = hash_with(hash_with(hash_with(hash, s->rows), s->outputs), s->adapter_count);
        for (size_t i = 0; i < s->adapter_count; i++) hash = hash_with(hash, s->adapters[i]->serial);
        for (size_t i = 0; i < COUNT(facts); i++) hash = hash_with(hash, facts[i]);
    }
    return hash;
}

/* Looks the key up in an LRU cache. A new key is only noted, and gives NULL: most prompts have a length that never
 * comes again, and capturing costs more than launching. */
static cached_graph *find_graph(gpu *c, uint64_t key) {
    cached_graph *oldest = c->graphs;
    for (cached_graph *entry = c->graphs; entry < c->graphs + GRAPH_CACHE_SIZE; entry++) {
        if (entry->last_used && entry->key == key) {
            entry->last_used = c->passes;
            return entry;
        }
        if (entry->last_used < oldest->last_used) oldest = entry;
    }
    if (oldest->graph) cudaGraphExecDestroy(oldest->graph);
    *oldest = (cached_graph){.key = key, .last_used = c->passes};
    return NULL;
}

static void capture(gpu *c, cached_graph *entry, backend_pass *pass, void *context) {
    cuda_queue *q = &c->queue;
    cudaGraph_t graph = NULL;
    queue_note(q, cudaStreamBeginCapture(q->stream, cudaStreamCaptureModeRelaxed));
    c->capturing = true;
    issue_pass(c, pass, context);
    c->capturing = false;
    queue_note(q, cudaStreamEndCapture(q->stream, &graph));
    if (q->fault == cudaSuccess && c->blas_fault == CUBLAS_STATUS_SUCCESS)
        queue_note(q, cudaGraphInstantiate(&entry->graph, graph, cudaGraphInstantiateFlagUseNodePriority));
    if (graph) cudaGraphDestroy(graph);
}

void launch_pass(gpu *c, backend_pass *pass, void *context) {
    const batch *work = c->work;
    bool replayable = work->replayable && !work->has_images;
    for (size_t i = 0; i < work->count; i++) replayable = replayable && !work->spans[i].logits;
    cached_graph *entry = replayable ? find_graph(c, graph_key_of(c, work, pass, context)) : NULL;
    if (!entry) issue_pass(c, pass, context);
    if (entry && !entry->graph) capture(c, entry, pass, context);
    if (entry && entry->graph) queue_note(&c->queue, cudaGraphLaunch(entry->graph, c->queue.stream));
}

/* ---- Conditional nodes ---- */

/* CUDA 13 gave these calls the arguments of their later versions. */
#if CUDART_VERSION < 13000
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaGraphAddNode cudaGraphAddNode_v2
#define cudaStreamUpdateCaptureDependencies cudaStreamUpdateCaptureDependencies_v2
#endif

const cudaGraphConditionalHandle *graph_condition(gpu *c) {
    if (!c->capturing) return NULL;
    enum cudaStreamCaptureStatus status;
    cudaGraph_t graph = NULL;
    queue_note(&c->queue, cudaStreamGetCaptureInfo(c->queue.stream, &status, NULL, &graph, NULL, NULL, NULL));
    queue_note(&c->queue, cudaGraphConditionalHandleCreate(&c->condition, graph, 0, 0));
    return &c->condition;
}

/* A conditional node's body must be captured from another stream, so a spare one replaces the main one meanwhile. */
static void swap_streams(gpu *c) {
    cudaStream_t main = c->queue.stream;
    c->queue.stream = c->spare_stream;
    c->spare_stream = main;
}

void graph_begin_if(gpu *c) {
    if (!c->capturing) return;
    cuda_queue *q = &c->queue;
    enum cudaStreamCaptureStatus status;
    cudaGraph_t graph = NULL;
    const cudaGraphNode_t *before = NULL;
    const cudaGraphEdgeData *edges = NULL;
    size_t count = 0;
    cudaGraphNode_t node = NULL;
    struct cudaGraphNodeParams conditional = {
        .type = cudaGraphNodeTypeConditional,
        .conditional = {.handle = c->condition, .type = cudaGraphCondTypeIf, .size = 1}};
    queue_note(q, cudaStreamGetCaptureInfo(q->stream, &status, NULL, &graph, &before, &edges, &count));
    queue_note(q, cudaGraphAddNode(&node, graph, before, NULL, count, &conditional));
    queue_note(q, cudaStreamUpdateCaptureDependencies(q->stream, &node, NULL, 1, cudaStreamSetCaptureDependencies));
    swap_streams(c);
    if (q->fault == cudaSuccess)
        queue_note(q, cudaStreamBeginCaptureToGraph(q->stream, conditional.conditional.phGraph_out[0], NULL, NULL, 0,
                                                    cudaStreamCaptureModeRelaxed));
}

void graph_end_if(gpu *c) {
    if (!c->capturing) return;
    cudaGraph_t body = NULL;
    queue_note(&c->queue, cudaStreamEndCapture(c->queue.stream, &body));
    swap_streams(c);
}
