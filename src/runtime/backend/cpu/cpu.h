/* The CPU backend's state, and its operations: one file each. The engine's thread calls them, and they share out their
 * work over the pool. Activations are float32. */
#pragma once

#include <math.h>

#include "base/thread_pool.h"
#include "runtime/backend/cpu/gemv_shares.h"
#include "runtime/backend/cpu/kernels.h"
#include "runtime/backend/cpu/memory.h"
#include "runtime/backend/cpu/ranking.h"
#include "runtime/backend/encoder.h"
#include "runtime/backend/training.h"

enum {
    HEAD_DIM_MAX = 512,
    HEAD_SLICE = TILE_ROWS, /* output rows whose logits are held at once */
    MIX_DEPTH = 1024,       /* rows of the embedding table that a dense soft embedding takes at a time */
};

/* The run of a MoE matmul's sorted slots that one expert serves. */
typedef struct {
    size_t expert, first, count;
} segment;

/* Allocated once, by reserve. Memory that no pass touches never becomes resident. A "slot" is one row's choice of one
 * expert, numbered row * experts_per_row + the choice's rank. */
typedef struct {
    float *workers; /* [threads, worker_floats] */
    size_t worker_floats;
    unsigned char *quantized; /* the current matmul's quantized input */
    float *queries;           /* [rows, heads * head_dim], after RMSNorm, RoPE and scale */
    float *partials;          /* [partial_floats], for attention that is split by keys */
    size_t partial_floats;
    float *scores;          /* [rows, experts] */
    uint32_t *chosen;       /* [slots]: the expert */
    float *gains;           /* [slots]: its weight */
    uint32_t *order;        /* [slots], sorted by expert */
    segment *segments;      /* [experts] */
    float *expert_hidden;   /* [slots, expert_width] */
    float *head_input;      /* [HEAD_SLICE, hidden] */
    float *logits;          /* [HEAD_SLICE, vocabulary] */
    candidate *candidates;  /* [threads, vocabulary] */
    float *table_panels;    /* [hidden / PANEL, MIX_DEPTH, PANEL] */
    float *mixed;           /* [HEAD_SLICE, hidden rounded up to PANEL] */
    float *ranks;           /* [slots, LORA_RANK_MAX]: an adapter's down(x) */
    float *before_gate;     /* [slots, a gated matrix's rows]: the sum of its LoRA deltas */
    segment *lora_segments; /* [experts] */
    float *convolved;       /* [rows, gdn_channels] */
} cpu_scratch;

typedef struct {
    backend base;
    const kernel_set *kernels;
    bool exact;
    thread_pool *team;
    gemv_shares *shares;
    arena weights;
    void *scratch_memory;
    cpu_scratch scratch;
    batch *work; /* during a run */
} cpu_backend;

static inline cpu_backend *cpu_of(backend *be) { return (cpu_backend *)be; }

static inline float *worker_scratch(const cpu_backend *cpu, size_t worker) {
    return cpu->scratch.workers + worker * cpu->scratch.worker_floats;
}

static inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }

static inline const span *span_of_row(const batch *work, size_t row) {
    const span *s = work->spans;
    while (row >= s->first_row + s->rows) s++;
    return s;
}

void cpu_embed(backend *be, const embed_op *op);
void cpu_residual(backend *be, const residual_op *op);
void cpu_linear(backend *be, const linear_op *op);
void cpu_attention(backend *be, const attention_op *op);
void cpu_moe(backend *be, const moe_op *op);
void cpu_keep_outputs(backend *be, void *rows, size_t row_bytes);
void cpu_head(backend *be, const head_op *op);
void cpu_patches(backend *be, const patches_op *op);
void cpu_pool(backend *be, const pool_op *op);
void cpu_layer_input(backend *be, const layer_input_op *op);
void cpu_gdn(backend *be, const gdn_op *op);
void cpu_short_conv(backend *be, const short_conv_op *op);
void cpu_clip(backend *be, const clip_op *op);
void cpu_project(backend *be, const project_op *op);
void cpu_matmul(backend *be, const matmul_op *op);
void cpu_encoder_attention(backend *be, const encoder_attention_op *op);
extern const encoder_ops cpu_encoder;
extern const training_ops cpu_training;

size_t cpu_page_bytes(const backend *be, const attention_shape *shape);
/* The scratch that one worker needs for attention. */
size_t cpu_attention_floats(size_t head_dim);
size_t cpu_encoder_attention_floats(size_t head_dim, size_t rows);
/* And what all of them share, to split one token's keys. */
size_t cpu_attention_partial_floats(const backend_limits *limits);

/* out [hidden] = p [vocabulary] times the table, over the tokens that runtime/backend/sparse_soft_embedding.h keeps.
 * Returns false, and writes nothing, if they are so many that soft_embedding_dense is quicker. */
bool soft_embedding_sparse(const cpu_backend *cpu, const matrix *table, const float *p, float *out, size_t worker);

/* scratch.mixed = the first `rows` rows of scratch.logits, which hold probabilities, times the table. */
void soft_embedding_dense(const cpu_backend *cpu, const matrix *table, size_t rows);
