/* The CUDA backend's state, and what its host files call of each other. */
#pragma once

#include <cublasLt.h>

#include "backend/cuda/kernels.h"
#include "base/pool.h"

enum {
    HEAD_ROWS = 256,    /* output rows in a slice of the head; their logits are 268 MB on the 26B */
    COLS_MAX = 1 << 18, /* a stored row must fit the uploader's buffers */
    BLAS_PLANS = 64,
    RECORDINGS = 32,
};

/* A library product's shape, and the algorithm that cuBLASLt chose for it. */
typedef struct {
    int rows, inner, outputs; /* y [rows, outputs] = x [rows, inner] times w */
    int w_is_inner_major;     /* w is [inner, outputs], not [outputs, inner] */
    int y_is_f32;
} blas_shape;

typedef struct {
    blas_shape shape;
    cublasLtMatmulDesc_t product;
    cublasLtMatrixLayout_t w, x, y;
    cublasLtMatmulAlgo_t algorithm;
} blas_plan;

typedef struct {
    uint64_t signature;
    size_t last_used;
    cudaGraphExec_t graph; /* NULL until the signature is seen again */
} recording;

/* Written by kernels, in host memory. */
typedef struct {
    int experts_touched;
    row_choice choices[];
} pass_results;

/* The start of the batch on the card. Uploading the batch zeroes it. */
typedef struct {
    int experts_touched;
    int expert_counts[2][ROUTE_EXPERTS_MAX]; /* layers take turns, and each clears the other's */
} pass_counters;

typedef struct {
    device_bf16 *before_gate, *branch_parts, *queries, *shares, *expert_middle, *head_in, *mix_weights;
    float *share_logs, *router_scores, *pair_weights, *logits, *mixed, *convolved;
    int *expert_pairs, *tiles_done;
    segment_summary *segments;
    row_summary *summaries;
    char *blas_workspace, *batch;
    size_t bytes;
} scratch;

typedef struct uploader uploader;

typedef struct {
    backend base;
    int device;
    size_t threads;
    backend_limits limits;

    cuda_queue queue, side; /* the second, for what runs beside the experts */
    cudaEvent_t results_ready, handover;
    cublasLtHandle_t blas;
    cublasStatus_t blas_fault;
    blas_plan plans[BLAS_PLANS];
    size_t plans_made;

    void *scratch_memory;
    scratch scratch;
    uploader *uploader; /* from the first matrix to the first pass */
    char *staged_batch; /* pinned */
    pass_results *results;
    row_logprobs *logprobs;       /* pinned: [limits.rows], by output */
    char *extras, *staged_extras; /* on the card; pinned */
    size_t extras_capacity;

    /* The pass being issued. */
    const batch *work;
    device_batch device_work;
    const image_extent *row_images; /* on the card: [rows], or NULL for text alone */
    size_t key_bound;               /* a power of two that no span's end exceeds */
    size_t expert_layers;
    int branch_parts; /* that wait in scratch for the next residual, if above 1 */
    bool capturing, published, side_is_busy;
    float least_divisor; /* of the spans with a signal_out, rounded down to one of a few values */

    recording recordings[RECORDINGS];
    size_t passes;
} card;

static inline card *card_of(backend *be) { return (card *)be; }

/* backend.c */
gesso_status card_status(const card *c, cudaError_t result, const char *doing, gesso_error *err);
size_t logit_pitch(size_t vocabulary);

/* weights.c */
typedef struct {
    device_matrix w;
    device_matrix plain; /* for the soft embedding: a second copy, unless w is plain */
} card_matrix;

static inline const device_matrix *on_card(const matrix *m) { return &((const card_matrix *)m->packed)->w; }

size_t card_matrix_bytes(const backend *be, const backend_limits *limits, const matrix *m);
gesso_status card_load_matrix(backend *be, matrix *m, gesso_error *err);
void card_free_matrix(backend *be, matrix *m);
void card_finish_loading(card *c);

/* blas.c */
enum { BLAS_WORKSPACE_BYTES = 32 << 20 };
void blas_multiply(card *c, const blas_shape *shape, const void *w, const device_bf16 *x, void *y);
void blas_free_plans(card *c);

/* As a factor of backend/training.h, in either type. */
typedef struct {
    const void *data;
    size_t rows, width, stride, step;
    bool turned, is_bf16;
} blas_operand;

/* As multiply_op, for shapes that seldom come again. a and b have one type, and `to` is float32. */
void blas_multiply_any(card *c, blas_operand a, blas_operand b, blas_operand to, size_t count, float scale, bool add);

/* pass.c */
size_t batch_bytes(const backend_limits *limits);
gesso_status card_run(backend *be, batch *work, backend_program *program, void *context, gesso_error *err);
/* Reports and forgets the first fault since the last call. */
gesso_status take_fault(card *c, gesso_error *err);
/* Gives the side queue, whose work follows all that is queued so far; and makes the main queue wait for that work. */
cuda_queue *fork_side(card *c);
void join_side(card *c);
/* Lets card_run return once the work queued so far is done. What is queued later runs on behind it. */
void publish_results(card *c);

/* extras.c */
/* Copies what the pass's spans point to onto the card, and makes the staged spans point there. */
gesso_status extras_upload(card *c, device_span *staged, gesso_error *err);
/* Once the pass's choices have been handed back. */
void extras_deliver(const card *c);
void extras_free(card *c);

/* adapters.c: each adds to what has been written, and launches nothing for a batch without adapters. */
void adapt_product(card *c, const matrix *m, const product_job *product);
void adapt_logits(card *c, const matrix *m, const product_job *product, size_t first_output);
void adapt_embeddings(card *c, const embed_op *op);

/* training_ops.c */
extern const training_ops card_training;

/* products.c */
/* y [rows, pitch] in float32, for a matrix with no gate. A plain one may be read up to its padding. */
product_job multiply_to_f32(card *c, const device_matrix *w, int rows, const device_bf16 *x, float *y, int pitch);
void card_linear(backend *be, const linear_op *op);
void card_experts(backend *be, const experts_op *op);

/* operations.c */
void card_embed(backend *be, const embed_op *op);
void card_residual(backend *be, const residual_op *op);
void card_attention(backend *be, const attention_op *op);
void card_head(backend *be, const head_op *op);
void card_patches(backend *be, const patches_op *op);
void card_pool(backend *be, const pool_op *op);
void card_layer_input(backend *be, const layer_input_op *op);
void card_delta(backend *be, const delta_op *op);
void card_clip(backend *be, const clip_op *op);
