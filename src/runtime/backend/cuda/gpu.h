/* The CUDA backend's state, and the functions that its host files share. */
#pragma once

#include <cublasLt.h>
#include <stdatomic.h>

#include "base/thread_pool.h"
#include "runtime/backend/cuda/kernels.h"

enum {
    HEAD_ROWS = 256,          /* output rows that the LM head takes at a time; their logits are 268 MB on the 26B */
    COLS_MAX = 1 << 18,       /* a stored row must fit the uploader's buffers */
    TABLE_SLICE_ROWS = 16384, /* of a quantized embedding table, that a lean soft embedding dequantizes at a time */
    BLAS_PLANS = 64,
    GRAPH_CACHE_SIZE = 96,
    /* An allowance for CUDA's context, which a GPU cannot report apart from other programs' memory. */
    CONTEXT_BYTES = 640 << 20,
};

/* A cuBLASLt GEMM's shape. Its plan holds the descriptors and the algorithm that cuBLASLt chose for that shape. */
typedef struct {
    int rows, inner, outputs; /* y [rows, outputs] = x [rows, inner] times w */
    int w_is_inner_major;     /* w is [inner, outputs], not [outputs, inner] */
    int y_is_f32;
} blas_shape;

typedef struct {
    blas_shape shape;
    cublasLtMatmulDesc_t desc;
    cublasLtMatrixLayout_t w, x, y;
    cublasLtMatmulAlgo_t algorithm;
} blas_plan;

typedef struct {
    uint64_t key;
    size_t last_used;
    cudaGraphExec_t graph; /* NULL until the key is seen a second time */
} cached_graph;

/* Kernels write these straight to pinned host memory. */
typedef struct {
    int experts_touched;
    row_choice choices[];
} pass_results;

/* These counters lie at the start of the batch on the GPU, so uploading a batch zeroes them. */
typedef struct {
    int experts_touched;
    moe_counters layers[2];
} pass_counters;

typedef struct {
    device_bf16 *before_gate, *parts, *queries, *partial_out, *expert_middle, *head_in, *soft_weights, *table_slice;
    float *partial_lse, *router_scores, *pair_weights, *logits, *group_weights, *mixed, *convolved;
    int *expert_pairs, *expert_queue, *splits_done, *kept_counts;
    int8_rows quantized;
    segment_summary *segments;
    row_summary *summaries;
    char *blas_workspace, *batch;
    char *streamed; /* one layer's experts from host memory */
    size_t bytes;
} scratch;

typedef struct {
    void *memory;
    size_t bytes;
} allocation;

typedef struct {
    allocation *entries;
    size_t count, capacity, held_bytes;
    atomic_size_t peak_bytes; /* any thread may read it */
} memory_ledger;

/* A pinned copy of a batch. Two buffers alternate, since a pass may be queued before the previous upload has run. */
typedef struct {
    char *memory; /* pinned */
    cudaEvent_t sent;
} staging_buffer;

typedef enum {
    PASS_AWAITED,
    PASS_QUEUED,      /* the host goes on without it */
    PASS_AFTER_PICKS, /* likewise, and its tokens are the picks of the pass before */
} pass_turn;

typedef struct uploader uploader;
typedef struct warm_up warm_up;
typedef struct host_experts host_experts;
typedef struct host_matrix host_matrix;

typedef struct {
    backend base;
    int device;
    size_t threads;
    bool int8, deterministic;
    backend_limits limits;

    cuda_queue queue, side; /* the side stream runs a shared MLP concurrently with the MoE router */
    cudaStream_t spare_stream;
    cudaEvent_t results_ready, handover;
    cublasLtHandle_t blas;
    cublasStatus_t blas_fault;
    blas_plan plans[BLAS_PLANS];
    size_t plans_made;

    memory_ledger own_ledger, *ledger; /* a sibling backend records its allocations in its parent's ledger */
    void *scratch_memory;
    scratch scratch;
    uploader *uploader;         /* exists from the first matrix loaded until the first pass */
    warm_up *warm_up;           /* NULL from the first pass on */
    host_experts *host_experts; /* NULL if all are on the GPU */
    staging_buffer staging[2];
    char *staged_batch; /* the staging buffer of this pass */
    pass_results *results;
    row_logprobs *logprobs;           /* pinned: [limits.rows], by output */
    char *sampling, *staged_sampling; /* masks, biases and queries: on the GPU, and pinned */
    size_t sampling_capacity;

    /* The pass being issued. */
    const batch *work;
    device_batch device_work;
    const image_extent *row_images; /* on the GPU: [rows], or NULL for text alone */
    size_t key_bound;               /* a power of two that no span's end exceeds */
    size_t moe_layers;
    int parts; /* above 1: the last GEMM left that many split-K partial sums in scratch, not in y */
    /* The activations that the last operation also left in scratch.quantized, or NULL. What changes activations in
     * place clears it. */
    const void *quantized_of;
    bool only_decodes; /* each sequence has one causal row */
    cudaGraphConditionalHandle condition;
    pass_turn turn;
    bool capturing, published, side_is_busy;
    float least_divisor; /* among the spans with a soft_embedding_out, rounded down to 0.4 or 0 */

    cached_graph graphs[GRAPH_CACHE_SIZE];
    size_t passes;
} gpu;

static inline gpu *gpu_of(backend *be) { return (gpu *)be; }

/* backend.c */
gesso_status gpu_status(const gpu *c, cudaError_t result, const char *doing, gesso_error *err);
size_t logit_pitch(size_t vocabulary);

/* memory.c */
size_t gpu_free_bytes(backend *be);
size_t gpu_peak_bytes(backend *be);
void *gpu_allocate(backend *be, size_t bytes);
void gpu_release(backend *be, void *memory);
/* Copies between any two of host and GPU, after the work that is queued, and waits. */
gesso_status gpu_copy(backend *be, void *to, const void *from, size_t bytes, gesso_error *err);

/* weights.c */
typedef struct {
    device_matrix w;
    device_matrix plain; /* for the soft embedding: a second copy, unless w is plain or the limits are lean */
    device_matrix int8;  /* a copy for INT8 activations; its data is NULL if there is none */
    host_matrix *host;   /* the experts that w.data leaves out, or NULL */
} gpu_matrix;

static inline const device_matrix *on_gpu(const matrix *m) { return &((const gpu_matrix *)m->packed)->w; }

size_t gpu_matrix_bytes(const backend *be, const backend_limits *limits, const matrix *m);
gesso_status gpu_load_matrix(backend *be, matrix *m, gesso_error *err);
void gpu_free_matrix(backend *be, matrix *m);
void gpu_finish_loading(gpu *c);

/* host_experts.c. Unless limits.host_experts is set, it is not opened, and the last five do nothing. */
double gpu_link_rate(backend *be);
gesso_status host_experts_open(gpu *c, gesso_error *err);
/* Between these two the matrix is written through m->w, whose data holds the resident experts. */
gesso_status host_matrix_begin(gpu *c, gpu_matrix *m, size_t expert_bytes, gesso_error *err);
gesso_status host_matrix_end(gpu *c, const gpu_matrix *m, gesso_error *err);
void host_matrix_free(host_matrix *w); /* accepts NULL */
void host_experts_close(gpu *c);
/* Before a pass is queued, and after it has run. */
void host_experts_wake(gpu *c);
void host_experts_count(gpu *c);
/* Before and after the experts' GEMMs. */
void host_experts_fetch(gpu *c, const moe_op *op, routing route);
void host_experts_collect(gpu *c, const moe_op *op, routing route);

/* cublas.c */
enum { BLAS_WORKSPACE_BYTES = 32 << 20 };
void blas_gemm(gpu *c, const blas_shape *shape, const void *w, const device_bf16 *x, void *y);
void blas_free_plans(gpu *c);

/* A row-major matrix in bfloat16 or float32. In a batched GEMM, the next matrix starts `step` values later. */
typedef struct {
    const void *data;
    size_t rows, width, stride, step;
    bool transposed, is_bf16;
} blas_operand;

static inline blas_operand bf16_operand(const device_bf16 *data, size_t rows, size_t width, bool transposed) {
    return (blas_operand){data, rows, width, width, 0, transposed, true};
}

/* Computes a matmul_op without caching its plan. a and b have the same type, and `to` is float32. */
void blas_batched_gemm(gpu *c, blas_operand a, blas_operand b, blas_operand to, size_t count, float scale, bool add);

/* pass.c */
size_t batch_bytes(const backend_limits *limits);
gesso_status gpu_run(backend *be, batch *work, backend_pass *pass, void *context, gesso_error *err);
gesso_status gpu_queue(backend *be, batch *work, backend_pass *pass, void *context, gesso_error *err);
gesso_status gpu_run_ahead(backend *be, batch *work, backend_pass *pass, const batch *next, backend_pass *next_pass,
                           void *context, gesso_error *err);
/* Makes every launch of the pass, for the batch that has been staged. */
void issue_pass(gpu *c, backend_pass *pass, void *context);
/* Reports and clears the first CUDA or cuBLASLt error since the last call. */
gesso_status take_fault(gpu *c, gesso_error *err);
/* fork_side returns the side stream, ordered after all work so far. join_side makes the main stream wait for it. */
cuda_queue *fork_side(gpu *c);
void join_side(gpu *c);
/* Lets gpu_run return once the work queued so far is done. Later launches run on after it has returned. */
void publish_results(gpu *c);

/* cuda_graph.c */
/* Replays the pass's CUDA graph if the batch's shape has been seen before, and otherwise issues the pass. */
void launch_pass(gpu *c, backend_pass *pass, void *context);
/* During capture, the launches between graph_begin_if and graph_end_if become a conditional node, which runs only if
 * a kernel has set the handle from graph_condition. Outside capture the handle is NULL, and the launches always run. */
const cudaGraphConditionalHandle *graph_condition(gpu *c);
void graph_begin_if(gpu *c);
void graph_end_if(gpu *c);

/* sampling.c */
/* Uploads the spans' masks, biases and logprob queries, and points the staged spans at the copies. */
gesso_status gpu_upload_sampling(gpu *c, device_span *staged, gesso_error *err);
/* Call it after the pass's choices have been copied to the spans. */
void gpu_deliver_logprobs(const gpu *c, const batch *work);
void gpu_free_sampling(gpu *c);

/* head.c */
/* Runs the dense soft embedding once, on whatever the scratch holds, on a thread beside the rest of loading. cuBLASLt's
 * first GEMM takes as long as several denoising steps, which would otherwise stall every request that is running. */
gesso_status warm_up_begin(gpu *c, const matrix *table, gesso_error *err);
/* Waits for that. It must come before a pass, and before the table is freed. */
void warm_up_end(gpu *c);

/* lora.c: each adds the spans' LoRA deltas to a result that is already written. Without adapters, none launches. */
void lora_matmul(gpu *c, const matrix *m, const gemm_job *gemm);
void lora_logits(gpu *c, const matrix *m, const gemm_job *gemm, size_t first_output);
void lora_embeddings(gpu *c, const embed_op *op);

/* matmul.c */
typedef enum {
    KERNEL_GEMV,
    KERNEL_ORDERED_GEMV,
    KERNEL_TILED,
    KERNEL_GROUPED,
    KERNEL_DENSE,
    KERNEL_SKINNY
} gemm_kernel;
gemm_kernel choose_gemm(const gpu *c, const gemm_job *job, bool may_split);
static inline const float *bias_of(const matrix *m) { return m->bias ? m->bias->data : NULL; }
gemm_job gemm_job_of(const linear_op *op);
void matmul_tiles_with_lora(gpu *c, const matrix *m, const gemm_job *job, device_bf16 *before_gate);
/* Writes y [rows, pitch] in float32, for an ungated matrix. cuBLASLt also multiplies the matrix's padding rows. */
gemm_job matmul_to_f32(gpu *c, const matrix *m, int rows, const device_bf16 *x, float *y, int pitch);
/* Where the last GEMM's result is: in `y` [values], or in scratch as split-K partial sums. */
split_values take_parts(gpu *c, const void *y, size_t values);
bool takes_int8(const gpu *c, size_t rows);

/* The operations, in attention.c, encoder_ops.c, head.c, matmul.c, moe.c, operations.c and training.c */
void gpu_embed(backend *be, const embed_op *op);
void gpu_residual(backend *be, const residual_op *op);
void gpu_linear(backend *be, const linear_op *op);
void gpu_attention(backend *be, const attention_op *op);
void gpu_moe(backend *be, const moe_op *op);
void gpu_keep_outputs(backend *be, void *rows, size_t row_bytes);
void gpu_head(backend *be, const head_op *op);
void gpu_patches(backend *be, const patches_op *op);
void gpu_pool(backend *be, const pool_op *op);
void gpu_layer_input(backend *be, const layer_input_op *op);
void gpu_gdn(backend *be, const gdn_op *op);
void gpu_short_conv(backend *be, const short_conv_op *op);
void gpu_clip(backend *be, const clip_op *op);
extern const encoder_ops gpu_encoder;
extern const training_ops gpu_training;
