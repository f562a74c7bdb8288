/* The CUDA plug-in's entry point: its table of operations, opening and closing a GPU, and the scratch memory. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/carver.h"
#include "base/size.h"
#include "runtime/backend/cuda/gpu.h"
#include "runtime/backend/cuda_plugin.h"

enum { PREFILL_ROWS = 4096, SM86_SHARED_BYTES = 100 * 1024 };

gesso_status gpu_status(const gpu *c, cudaError_t result, const char *doing, gesso_error *err) {
    if (result == cudaSuccess) return GESSO_OK;
    cudaGetLastError();
    const gesso_status kind = result == cudaErrorMemoryAllocation ? GESSO_NO_MEMORY : GESSO_DEVICE;
    return error_set(err, kind, "%s failed while %s: %s", c->base.name, doing, cudaGetErrorString(result));
}

static size_t page_bytes(const backend *be, const attention_shape *shape) {
    (void)be;
    const size_t dim = shape->head_dim;
    const size_t token_bytes = shape->cache_bits
                                   ? dim * shape->cache_bits / 8 + dim / shape->cache_group * 2 * sizeof(uint16_t)
                                   : (size_t)cached_head_dim(dim) * sizeof(device_bf16);
    return shape->kv_heads * 2 * PAGE_TOKENS * token_bytes;
}

/* ---- Scratch ---- */

size_t logit_pitch(size_t vocabulary) { return round_up(vocabulary, TILE_ROWS); }

static scratch lay_out(const gpu *c, const backend_limits *l, char *memory) {
    const size_t pairs = l->rows * l->experts_per_row, pitch = logit_pitch(l->vocabulary);
    const size_t head_rows = size_min(l->rows, HEAD_ROWS), soft_rows = l->canvas_length ? head_rows : 0;
    const size_t split_queries = (size_t)c->queue.sm_count * 128; /* split-KV stops at one thread block an SM */
    const bool deterministic = c->deterministic && !l->for_sibling;
    /* More than STRIPES splits are stored only by decoding steps, and by launches that would not fill the GPU. */
    const size_t few_queries = size_min(l->rows * l->heads, size_max(l->spans * l->heads, split_queries));
    const size_t striped_queries =
        deterministic ? size_max(STRIPES * l->rows * l->heads, STRIPES_IN_REGISTERS * few_queries) : 0;
    carver parts = {.memory = memory, .alignment = 1024};
    scratch s = {0};
#define CARVE(member, count) s.member = carve(&parts, sizeof *s.member * (count))
    /* With LoRA, the experts' gate and up results are held in the MoE's output buffer, unless that is too narrow. */
    CARVE(before_gate,
          size_max(l->rows * l->widest_output, 2 * l->expert_width > l->hidden ? pairs * 2 * l->expert_width : 0));
    /* Split-K stops at one wave of the grouped GEMM or two of the dense one, except in deterministic mode, where it
     * ignores the row count. */
    const size_t wave = (size_t)c->queue.sm_count * GROUPED_TILES * TILE_ROWS;
    CARVE(parts, deterministic ? l->rows * size_min(wave, SPLITS_MAX * l->widest_output) : wave * DENSE_ROWS_MAX);
    CARVE(quantized.codes, c->int8 ? l->rows * size_max(l->widest_input, l->hidden) : 0);
    CARVE(quantized.scales, c->int8 ? l->rows + DENSE_ROWS_MAX : 0);
    CARVE(queries, l->rows * l->heads * l->head_dim);
    CARVE(partial_out, size_max(split_queries * 256, striped_queries * l->head_dim));
    CARVE(partial_lse, size_max(split_queries, striped_queries));
    CARVE(splits_done, split_queries);
    CARVE(convolved, l->rows * l->gdn_channels);
    CARVE(router_scores, l->rows * l->experts);
    CARVE(expert_pairs, l->rows * l->experts);
    CARVE(pair_weights, pairs);
    CARVE(expert_queue, 1 + l->experts + pairs / 64);
    CARVE(expert_middle, pairs * l->expert_width);
    CARVE(head_in, head_rows * l->hidden);
    CARVE(logits, head_rows * pitch);
    CARVE(segments, head_rows * div_up(l->vocabulary, HEAD_SEGMENT));
    CARVE(summaries, head_rows);
    CARVE(soft_weights, soft_rows * pitch);
    CARVE(group_weights, soft_rows * pitch / HEAD_GROUP);
    CARVE(kept_counts, soft_rows + 1);
    CARVE(mixed, soft_rows * l->hidden);
    CARVE(table_slice, l->lean && soft_rows ? size_min(pitch, TABLE_SLICE_ROWS) * l->hidden : 0);
    CARVE(streamed, l->host_layer_bytes);
    CARVE(batch, batch_bytes(l));
    CARVE(blas_workspace, BLAS_WORKSPACE_BYTES);
#undef CARVE
    s.bytes = parts.bytes;
    return s;
}

static size_t scratch_bytes(const backend *be, const backend_limits *limits) {
    return lay_out((const gpu *)be, limits, NULL).bytes;
}

static gesso_status accepts(const backend_limits *limits, const matrix *m, gesso_error *err) {
    if (limits->hidden > HIDDEN_MAX)
        return error_set(err, GESSO_UNSUPPORTED, "CUDA takes a hidden size of at most %d, not %zu; use the CPU",
                         HIDDEN_MAX, limits->hidden);
    if (limits->experts > ROUTE_EXPERTS_MAX || limits->experts_per_row > ROUTE_PER_ROW_MAX)
        return error_set(err, GESSO_UNSUPPORTED, "CUDA routes to at most %d of %d experts; use the CPU",
                         ROUTE_PER_ROW_MAX, ROUTE_EXPERTS_MAX);
    if (m->cols % 8 || m->cols > COLS_MAX)
        return error_set(err, GESSO_UNSUPPORTED,
                         "CUDA takes matrices whose width is a multiple of 8, up to %d, not %zu; use the CPU", COLS_MAX,
                         m->cols);
    return GESSO_OK;
}

static gesso_status reserve(backend *be, const backend_limits *limits, gesso_error *err) {
    gpu *c = gpu_of(be);
    c->limits = *limits;
    if (!(c->scratch_memory = gpu_allocate(be, scratch_bytes(be, limits))))
        return error_set(err, GESSO_NO_MEMORY, "%s has no room for passes of %zu tokens; lower the prefill step size",
                         be->name, limits->rows);
    c->scratch = lay_out(c, limits, c->scratch_memory);
    const size_t result_bytes = sizeof *c->results + limits->rows * sizeof(row_choice);
    for (staging_buffer *b = c->staging; b < c->staging + COUNT(c->staging); b++) {
        TRY(gpu_status(c, cudaMallocHost((void **)&b->memory, batch_bytes(limits)), "pinning memory", err));
        TRY(gpu_status(c, cudaEventCreateWithFlags(&b->sent, cudaEventDisableTiming), "starting", err));
    }
    TRY(gpu_status(c, cudaMallocHost((void **)&c->logprobs, limits->rows * sizeof *c->logprobs), "pinning memory",
                   err));
    TRY(gpu_status(c, cudaMallocHost((void **)&c->results, result_bytes), "pinning memory", err));
    return limits->host_experts ? host_experts_open(c, err) : GESSO_OK;
}

/* ---- Opening and closing ---- */

/* The FLOP that one SM's tensor cores do in a cycle, on dense bfloat16 with float32 sums. GeForce GPUs do the least. */
static double operations_per_cycle(const struct cudaDeviceProp *chip) {
    if (chip->major == 9 || chip->major == 10) return 4096;
    return chip->major == 8 && chip->minor == 0 ? 2048 : 512;
}

static device_facts describe(const backend *be) {
    const int device = ((const gpu *)be)->device;
    struct cudaDeviceProp chip = {0};
    int clock_khz = 0, memory_khz = 0;
    cudaGetDeviceProperties(&chip, device);
    cudaDeviceGetAttribute(&clock_khz, cudaDevAttrClockRate, device);
    cudaDeviceGetAttribute(&memory_khz, cudaDevAttrMemoryClockRate, device);
    device_facts facts = {.memory_bytes = chip.totalGlobalMem,
                          .runtime_bytes = CONTEXT_BYTES,
                          .bandwidth = 2e3 * memory_khz * chip.memoryBusWidth / 8, /* two transfers a cycle */
                          .flops = 1e3 * clock_khz * chip.multiProcessorCount * operations_per_cycle(&chip)};
    snprintf(facts.chip, sizeof facts.chip, "%.100s", chip.name);
    return facts;
}

/* A sticky error, which leaves the CUDA context unusable, is one that is returned again after it has been cleared. */
static gesso_status check_alive(backend *be, gesso_error *err) {
    const gpu *c = gpu_of(be);
    cudaSetDevice(c->device);
    cudaStreamSynchronize(c->queue.stream);
    cudaGetLastError();
    const cudaError_t again = cudaStreamSynchronize(c->queue.stream);
    return again == cudaSuccess ? GESSO_OK
                                : error_set(err, GESSO_DEVICE, "%s is lost: %s", be->name, cudaGetErrorString(again));
}

static void close_gpu(backend *be) {
    gpu *c = gpu_of(be);
    cudaSetDevice(c->device);
    gpu_finish_loading(c);
    host_experts_close(c);
    gpu_release(be, c->scratch_memory);
    free(c->own_ledger.entries);
    for (const staging_buffer *b = c->staging; b < c->staging + COUNT(c->staging); b++) {
        cudaFreeHost(b->memory);
        if (b->sent) cudaEventDestroy(b->sent);
    }
    cudaFreeHost(c->results);
    cudaFreeHost(c->logprobs);
    gpu_free_sampling(c);
    for (size_t i = 0; i < GRAPH_CACHE_SIZE; i++)
        if (c->graphs[i].graph) cudaGraphExecDestroy(c->graphs[i].graph);
    blas_free_plans(c);
    if (c->blas) cublasLtDestroy(c->blas);
    if (c->results_ready) cudaEventDestroy(c->results_ready);
    if (c->handover) cudaEventDestroy(c->handover);
    if (c->spare_stream) cudaStreamDestroy(c->spare_stream);
    if (c->side.stream) cudaStreamDestroy(c->side.stream);
    if (c->queue.stream) cudaStreamDestroy(c->queue.stream);
    free(c);
}

static gesso_status open_gpu(const backend_options *options, backend **out, gesso_error *err);

static gesso_status open_sibling(const backend *be, backend **out, gesso_error *err) {
    const gpu *c = (const gpu *)be;
    TRY(open_gpu(&(backend_options){.kernels = be->kernels, .threads = c->threads, .gpu = c->device}, out, err));
    gpu_of(*out)->ledger = c->ledger;
    return GESSO_OK;
}

static const backend_ops operations = {
    .close = close_gpu,
    .describe = describe,
    .check_alive = check_alive,
    .open_sibling = open_sibling,
    .link_rate = gpu_link_rate,
    .free_bytes = gpu_free_bytes,
    .peak_bytes = gpu_peak_bytes,
    .allocate = gpu_allocate,
    .release = gpu_release,
    .upload = gpu_copy,
    .download = gpu_copy,
    .copy = gpu_copy,
    .accepts = accepts,
    .scratch_bytes = scratch_bytes,
    .matrix_bytes = gpu_matrix_bytes,
    .page_bytes = page_bytes,
    .reserve = reserve,
    .load_matrix = gpu_load_matrix,
    .free_matrix = gpu_free_matrix,
    .run = gpu_run,
    .queue = gpu_queue,
    .run_ahead = gpu_run_ahead,
    .embed = gpu_embed,
    .residual = gpu_residual,
    .linear = gpu_linear,
    .attention = gpu_attention,
    .moe = gpu_moe,
    .keep_outputs = gpu_keep_outputs,
    .head = gpu_head,
    .patches = gpu_patches,
    .pool = gpu_pool,
    .layer_input = gpu_layer_input,
    .gdn = gpu_gdn,
    .short_conv = gpu_short_conv,
    .clip = gpu_clip,
    .encoder = &gpu_encoder,
    .training = &gpu_training,
};

static gesso_status choose_kernels(gpu *c, const char *wanted, const struct cudaDeviceProp *facts, gesso_error *err) {
    const bool is_hopper = facts->major == 9 && facts->minor == 0;
    if (facts->major < 8)
        return error_set(err, GESSO_UNSUPPORTED, "%s has compute capability %d.%d; gesso needs 8.0 or later",
                         c->base.name, facts->major, facts->minor);
    const bool hopper = wanted ? strcmp(wanted, "sm90") == 0 : is_hopper;
    const bool imitates = wanted && strcmp(wanted, "sm86") == 0;
    if (wanted && !hopper && !imitates && strcmp(wanted, "sm80") != 0)
        return error_set(err, GESSO_INVALID, "the kernels \"%s\" are not for CUDA, which has sm80, sm86 and sm90",
                         wanted);
    if (hopper && !is_hopper)
        return error_set(err, GESSO_UNSUPPORTED, "%s cannot run the sm90 kernels; use sm80", c->base.name);
    c->base.kernels = hopper ? "sm90" : imitates ? "sm86" : "sm80";
    const size_t shared_bytes = facts->sharedMemPerMultiprocessor;
    c->queue = c->side = (cuda_queue){.hopper = hopper,
                                      .sm_count = facts->multiProcessorCount,
                                      .real_shared_bytes = (int)shared_bytes,
                                      .shared_bytes = (int)(imitates ? SM86_SHARED_BYTES : shared_bytes)};
    return GESSO_OK;
}

static gesso_status start(gpu *c, const backend_options *options, gesso_error *err) {
    struct cudaDeviceProp facts;
    snprintf(c->base.name, sizeof c->base.name, "cuda:%d", c->device);
    TRY(gpu_status(c, cudaGetDeviceProperties(&facts, c->device), "starting", err));
    snprintf(c->base.name, sizeof c->base.name, "cuda:%d (%.100s)", c->device, facts.name);
    c->base.shares_host_memory = facts.integrated;
    TRY(choose_kernels(c, options->kernels, &facts, err));
    TRY(gpu_status(c, cudaSetDevice(c->device), "starting", err));
    TRY(gpu_status(c, cudaStreamCreateWithFlags(&c->queue.stream, cudaStreamNonBlocking), "starting", err));
    TRY(gpu_status(c, cudaEventCreateWithFlags(&c->results_ready, cudaEventDisableTiming), "starting", err));
    /* If the shared MLP may start early, a CUDA graph does not start the kernel after the experts early, which costs
     * 2 us a layer. */
    c->side.no_early_start = true;
    /* The side stream has priority, because the experts' persistent kernel never gives up an SM once it has it. */
    TRY(gpu_status(c, cudaStreamCreateWithPriority(&c->side.stream, cudaStreamNonBlocking, -1), "starting", err));
    TRY(gpu_status(c, cudaStreamCreateWithFlags(&c->spare_stream, cudaStreamNonBlocking), "starting", err));
    TRY(gpu_status(c, cudaEventCreateWithFlags(&c->handover, cudaEventDisableTiming), "starting", err));
    const cublasStatus_t blas = cublasLtCreate(&c->blas);
    if (blas == CUBLAS_STATUS_SUCCESS) return GESSO_OK;
    return error_set(err, GESSO_DEVICE, "%s cannot start cuBLASLt: %s", c->base.name, cublasLtGetStatusString(blas));
}

static gesso_status open_gpu(const backend_options *options, backend **out, gesso_error *err) {
    int gpus = 0;
    const cudaError_t found = cudaGetDeviceCount(&gpus);
    if (found != cudaSuccess)
        return error_set(err, GESSO_NOT_FOUND, "CUDA cannot start: %s", cudaGetErrorString(found));
    if (options->gpu >= gpus)
        return error_set(err, GESSO_NOT_FOUND, "there is no GPU cuda:%d; this machine has %d", options->gpu, gpus);
    if (options->precision == GESSO_PRECISION_EXACT)
        return error_set(err, GESSO_UNSUPPORTED, "exact precision runs on the CPU only");
    gpu *c = calloc(1, sizeof *c);
    if (!c) return error_no_memory(err);
    c->base = (backend){.ops = &operations, .activation_bytes = sizeof(device_bf16), .prefill_rows = PREFILL_ROWS};
    c->ledger = &c->own_ledger;
    c->device = options->gpu;
    c->threads = options->threads;
    c->int8 = options->int8;
    c->deterministic = options->deterministic;
    const gesso_status status = start(c, options, err);
    if (status == GESSO_OK)
        *out = &c->base;
    else
        close_gpu(&c->base);
    return status;
}

GESSO_API const cuda_plugin gesso_cuda_plugin = {GESSO_VERSION, open_gpu};
