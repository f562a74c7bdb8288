/* The CUDA kernels, as the C host code calls them. Each launch_* function queues work and returns. */
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "runtime/backend/training.h"

typedef uint16_t device_bf16;

typedef struct {
    cudaStream_t stream;
    bool hopper;       /* use wgmma, bulk copies and dependent launch */
    int sm_count;      /* on the GPU */
    cudaError_t fault; /* the first since the last check */
} cuda_queue;

static inline void queue_note(cuda_queue *q, cudaError_t result) {
    if (q->fault == cudaSuccess) q->fault = result;
}

/* ---- The batch, on the GPU. Kernels read all that changes from pass to pass here, so a recorded pass stays valid. */

typedef struct {
    bool wanted;
    int id_count, top_count;
    const int32_t *ids; /* [outputs, id_count] */
} device_query;

typedef struct {
    int first_row, rows, position;
    int mask_block; /* span_mask_block */
    bool tentative;
    int first_output, outputs;
    int page_base[CACHE_KINDS]; /* a position's page is pages[page_base + position / PAGE_TOKENS] */
    sampling choose;            /* its pointers are the GPU's */
    const sampling *row_choose; /* [outputs], in place of `choose`; or NULL */
    const float *soft_embedding_in;
    float *soft_embedding_out, *recurrent_state;
    device_bf16 *states_out;
    device_query query;
} device_span;

typedef struct {
    const device_span *spans;
    const int *tokens, *row_spans; /* [rows] */
    const int *output_rows;        /* [outputs] */
    char *const *pages;
    int span_count, rows, canvas_rows;
} device_batch;

/* The positions of the image that a row belongs to; zeros for a row of text. */
typedef struct {
    int first, end;
} image_extent;

/* ---- Weights ---- */

typedef enum {
    LAYOUT_PLAIN,   /* bf16 [rows, cols], for cuBLASLt */
    LAYOUT_FLOATS,  /* float32 [count, rows, cols], for adapters */
    LAYOUT_TILES_4, /* tiles.cuh describes this and the rest */
    LAYOUT_TILES_8,
    LAYOUT_TILES_16,
    LAYOUT_TILES_E2M1,
    LAYOUT_TILES_E4M3,
    LAYOUT_TILES_INT8, /* int8.cu describes it */
} matrix_layout;

#define LAYOUT_BITS(layout)                                                                                            \
    ((layout) == LAYOUT_TILES_4 || (layout) == LAYOUT_TILES_E2M1   ? 4                                                 \
     : (layout) == LAYOUT_TILES_8 || (layout) == LAYOUT_TILES_E4M3 ? 8                                                 \
                                                                   : 16)

enum { TILE_ROWS = 128, TILE_COLS = 64, TILE_STRIPS = 4 };

typedef struct {
    char *data;
    matrix_layout layout;
    int count, rows, cols;
    activation gate;
    int tiles, steps;  /* down and across one expert */
    int groups;        /* of scales in a step: 0, 1 or 2 */
    int strip_bytes;   /* a tile's step is TILE_STRIPS strips */
    float *row_scales; /* LAYOUT_TILES_INT8: [tiles * TILE_ROWS], in the tiles' order of rows */
} device_matrix;

/* Rows of a checkpoint's matrix, copied to the GPU: its values or codes as they are stored. */
typedef struct {
    weight_format format;
    const void *values;
    const float *scales, *biases; /* [rows, cols / group] */
    dtype type;                   /* of floating-point values */
    int bits, group, rows;
    size_t first_row; /* in the stack */
} stored_rows;

void launch_repack(cuda_queue *q, const stored_rows *from, const device_matrix *to);

/* Activations that a GEMM may have left as several parts, one for each split of its columns. They add up. */
typedef struct {
    const device_bf16 *data;
    int parts;
    size_t stride; /* from part to part */
} split_values;

/* ---- INT8 ---- */

enum { HADAMARD_COLS = 64 }; /* divides the columns of all that is quantized */

typedef struct {
    int8_t *codes; /* [rows, cols] */
    float *scales; /* [rows], with room for a multiple of DENSE_ROWS_MAX */
} int8_rows;

void launch_quantize_weights(cuda_queue *q, const device_matrix *from, const device_matrix *to);
void launch_quantize_rows(cuda_queue *q, const device_bf16 *x, int rows, int cols, int8_rows to);

/* ---- Products with tiled weights ---- */

/* Which rows go to which expert. A pair is row * per_row + the rank of the choice. */
typedef struct {
    int *counts;    /* [experts] */
    int *pairs;     /* [experts, rows], in no particular order */
    float *weights; /* [rows * per_row], by pair */
    int experts, per_row;
} routing;

typedef struct {
    device_matrix w;
    const float *bias;
    int rows;
    const device_bf16 *x; /* [rows, cols]; by pair if `from_pairs` */
    void *y;              /* [rows, y_pitch]; by pair if routed */
    int y_pitch;
    bool y_is_f32;
    int splits; /* of the columns. Each writes a [rows, y_pitch] of its own, and those add up to the result */
    const float *x_scales; /* [rows], with LAYOUT_TILES_INT8: x then holds the rows' codes */

    routing route;   /* counts is NULL for a dense product */
    bool from_pairs; /* the experts' second product, whose results take the pairs' weights */
} gemm_job;

/* Orders the work of an MLP's two GEMMs within one launch. It starts as zeros. */
typedef struct {
    int next;
    int done[]; /* by chunk of rows; a chunk holds 64 rows or more, unless it is an expert's last */
} work_queue;

enum { GEMV_ROWS = 8 };
void launch_gemv(cuda_queue *q, const gemm_job *job); /* suits a few times GEMV_ROWS */

/* For any GPU. An MLP's two matrices have one layout, and its first takes no splits. */
enum { SPLITS_MAX = 8 };
void launch_tiled_gemm(cuda_queue *q, const gemm_job *job);
void launch_tiled_mlp(cuda_queue *q, const gemm_job *gate_up, const gemm_job *down, work_queue *queue);

/* Their kin for Hopper, which take whole SMs. y_pitch must be a multiple of 4, or with a gate of 2. */
enum { GROUPED_TILES = 2, GROUPED_ROWS_MAX = 160 }; /* of w and of x, in a piece of work */
void launch_grouped_gemm(cuda_queue *q, const gemm_job *job);
void launch_grouped_mlp(cuda_queue *q, const gemm_job *gate_up, const gemm_job *down, work_queue *queue);

/* For Hopper, quantized weights and many rows. Without a gate, y_pitch must be even. */
enum { DENSE_ROWS_MAX = 256 };
void launch_dense_gemm(cuda_queue *q, const gemm_job *gemm);
/* The splits that suit it. Their results fit in processors * TILE_ROWS * DENSE_ROWS_MAX values. */
int dense_gemm_splits(const cuda_queue *q, const gemm_job *gemm);

/* What a MoE layer counts in. Layers take turns with two of these, and each clears the other's. */
enum { ROUTE_EXPERTS_MAX = 1024, ROUTE_PER_ROW_MAX = 32, SHARED_MLP_ROWS_MAX = 4096 };
typedef struct {
    int expert_rows[ROUTE_EXPERTS_MAX];
    int shared_queue[1 + SHARED_MLP_ROWS_MAX / 32]; /* a work_queue */
} moe_counters;

typedef struct {
    const float *scores; /* [rows, experts] */
    const float *expert_scale;
    int rows;
    routing route;      /* its counts must be zero */
    work_queue *queue;  /* is zeroed, for the experts */
    moe_counters *next; /* is zeroed, for the next layer */
    int *touched;
    bool softmax_of_all;
} moe_router_job;

void launch_moe_router(cuda_queue *q, const moe_router_job *job);

/* What a library product leaves undone: y = gate(x + bias), with x [rows, w.rows]. */
void launch_bias_and_gate(cuda_queue *q, const device_matrix *w, const float *bias, int rows, const device_bf16 *x,
                          device_bf16 *y);

/* ---- Adapters ---- */

/* Adds one lora_delta to what `product` has written, in rows [first_row, end_row). */
typedef struct {
    gemm_job gemm; /* its w.gate is set if y holds each gate's output beside the one that it multiplies */
    int first_row, end_row;
    const float *down, *up; /* [experts, rank, cols] and [experts, outputs, rank] */
    int rank, first_output, outputs;
    const int *tokens; /* for a lookup: down(x) is the token's row of `down` [vocabulary, rank], times `scale` */
    float scale;
} lora_job;

void launch_lora_delta(cuda_queue *q, const lora_job *job);
/* y [rows, w.rows / 2] from x [rows, w.rows] in the tiles' order of rows. */
void launch_gate_pairs(cuda_queue *q, const device_matrix *w, const float *bias, int rows, const device_bf16 *x,
                       device_bf16 *y);

/* ---- Rows ---- */

enum { HIDDEN_MAX = 8192 };
/* `row_images` is NULL for text alone. Leaves op->features and op->copy to later launches. */
void launch_embed(cuda_queue *q, const device_batch *work, const device_matrix *table, const image_extent *row_images,
                  const embed_op *op);
/* `branch` stands for op->branch. Unless its codes are NULL, `quantized` gets the first reader's rows too. */
void launch_residual(cuda_queue *q, const residual_op *op, int canvas_rows, split_values branch, int8_rows quantized);
void launch_layer_input(cuda_queue *q, const layer_input_op *op);
void launch_clip(cuda_queue *q, const clip_op *op);

/* For the spans that are tentative, or for those that are not. `convolved` is scratch for [rows, channels]. */
void launch_gdn(cuda_queue *q, const device_batch *work, const gdn_op *op, bool tentative, float *convolved);

/* ---- Attention ---- */

typedef struct {
    device_batch work;
    int first_span, first_row, rows; /* that attend in this launch */
    split_values qkv;
    int heads, kv_heads, head_dim, window, cache_kind;
    int cache_bits, cache_group, plain_pages;
    size_t page_offset, plain_page_offset;
    float scale;
    device_bf16 *queries; /* [rows, heads, head_dim] */
    device_bf16 *out;
    /* When too few blocks would fill the GPU, each takes a share of the keys, and the shares are merged. */
    int splits;
    device_bf16 *partial_out;       /* [splits, rows, heads, head_dim] */
    float *partial_lse;             /* [splits, rows, heads]: log2 of each share's sum of weights */
    int *splits_done;               /* [rows, kv_heads] in decode attention; zeros between launches */
    const image_extent *row_images; /* [rows]; NULL if no row sees more for being of an image */
    bool whole_images;              /* IMAGE_MASK_WHOLE */
} attention_job;

/* The cache pads heads to a size that has a kernel. */
static inline int cached_head_dim(size_t head_dim) {
    return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : head_dim <= 256 ? 256 : 512;
}

/* How many (row, head) queries of one KV head a block takes. */
static inline int attention_block_queries(size_t head_dim) { return head_dim <= 256 ? 128 : 64; }

/* A span takes whole blocks of queries, and in Hopper's kernel whole pairs of them. */
static inline bool attends_in_pairs(const cuda_queue *q, const attention_job *job) {
    return q->hopper && !job->cache_bits;
}

void launch_rope_and_cache(cuda_queue *q, const attention_job *job, const attention_op *op);
/* `query_blocks` is the sum over the spans of their blocks for one KV head. */
void launch_attention(cuda_queue *q, const attention_job *job, int query_blocks);
void launch_paired_attention(cuda_queue *q, const attention_job *job, int query_blocks);
void launch_wide_attention(cuda_queue *q, const attention_job *job, int query_blocks);
void launch_merge_attention(cuda_queue *q, const attention_job *job);
void launch_gate_heads(cuda_queue *q, const attention_job *job, const attention_op *op);

/* All of the first three in one, for a batch in which each sequence has one causal row. */
enum { DECODE_SPLITS_MAX = 32 };
bool decode_attention_takes(const attention_op *op);
void launch_decode_attention(cuda_queue *q, const attention_job *job, const attention_op *op);

/* ---- Images ---- */

void launch_patches(cuda_queue *q, const device_matrix *positions, const patches_op *op);
void launch_pool(cuda_queue *q, const pool_op *op);
/* After launch_embed: overwrites the rows of images. */
void launch_splice_features(cuda_queue *q, const image_extent *row_images, int rows, int hidden, const embed_op *op);

/* ---- The head ---- */

enum { HEAD_SEGMENT = 8192, HEAD_GROUP = 32 };

/* What a block found in its segment of a row. */
typedef struct {
    float top, sum, moment; /* max z; the sums of exp(z - top), and of that times (z - top) */
    float pick_score;
    int best, pick;
} segment_summary;

typedef struct {
    float top, log_sum; /* max z, and log of the sum of exp(z - top) */
    float shift;        /* the row's `weights` are exp(z - shift) */
    float entropy;
} row_summary;

/* One slice of the batch's output rows. */
typedef struct {
    device_batch work;
    int first_output, rows;
    int vocabulary, pitch, hidden;
    float cap;
    bool edited;               /* launch_edit_logits has capped the logits */
    const float *logits;       /* [rows, pitch], before the cap */
    segment_summary *segments; /* [rows, segments] */
    row_summary *summaries;    /* [rows] */
    row_choice *choices;       /* [rows], in host memory */
    device_bf16 *weights;      /* [rows, pitch] for the soft embedding, or NULL */
    float *group_weights;      /* [rows, pitch / HEAD_GROUP]: their sums */
    bool bounded;              /* logits_are_bounded holds in every row that has a soft_embedding_out */
    bool draws, filters;       /* some row has a temperature; and top-p or top-k */
} head_job;

/* Whether |z| is so small that exp(z - 8) neither underflows nor overflows a sum over 2^24 tokens. */
SHARED_INLINE bool logits_are_bounded(float cap, const sampling *how) {
    return cap > 0 && cap <= 78 * how->divisor && !sampling_edits_logits(how);
}

/* Finite, so that the sums over a row need no special case, and far below any edited logit. */
#define MASKED_LOGIT (-1e30f)

typedef struct {
    float of_ids[LOGPROB_IDS_MAX], of_pick;
    gesso_logprob top[GESSO_TOP_LOGPROBS_MAX];
} row_logprobs;

void launch_gather_outputs(cuda_queue *q, const head_job *job, const device_bf16 *x, device_bf16 *gathered);
/* Copies the slice's inputs, x [rows, hidden], to the spans' states_out. */
void launch_store_states(cuda_queue *q, const head_job *job, const device_bf16 *x);
/* Caps, masks and edits the job's logits in place. Later launches must have `edited` set. */
void launch_edit_logits(cuda_queue *q, const head_job *job, float *logits);
/* Fills in choices, summaries and weights. */
void launch_choose(cuda_queue *q, const head_job *job);
/* Draws again for the rows that have top-p or top-k. After launch_choose. */
void launch_filtered_pick(cuda_queue *q, const head_job *job);
/* Draws again for the rows that have min-p, XTC or a tone curve. After launch_filtered_pick. */
void launch_shaped_pick(cuda_queue *q, const head_job *job);
/* `answers` [rows] is in host memory. After the last draw. */
void launch_logprobs(cuda_queue *q, const head_job *job, row_logprobs *answers);

/* ---- The soft embedding ---- */

typedef struct {
    int token;
    float weight;
} kept_token;

typedef struct {
    int row_capacity;
    kept_token *kept; /* [rows, row_capacity], by rising token */
    int *counts;      /* [rows] */
    int *is_dense;    /* for the whole slice */
} sparse_rows;

/* Lists each row's likely tokens, and decides whether the lists will do. If they will not, it sets `need_dense` too,
 * which is that of the CUDA graph being captured, or NULL. */
void launch_select_tokens(cuda_queue *q, const head_job *job, sparse_rows to,
                          const cudaGraphConditionalHandle *need_dense);
/* Writes the spans' soft_embedding_out from the lists and `table` [vocabulary, hidden], or from `mixed`, which is the
 * GEMM weights @ table. */
void launch_store_soft_embeddings(cuda_queue *q, const head_job *job, sparse_rows from, const device_bf16 *table,
                                  const float *mixed, float scale);

/* tokens[i] = choices[i].pick */
void launch_take_picks(cuda_queue *q, const row_choice *choices, int count, int *tokens);
void launch_copy_word(cuda_queue *q, const int *from, int *to);

/* ---- Training ---- */

/* Each makes a bfloat16 matrix with no gaps. */
void launch_narrow_view(cuda_queue *q, tensor_view from, device_bf16 *to);
void launch_expand(cuda_queue *q, const device_matrix *w, int expert, int first_row, int rows, device_bf16 *to);
void launch_add_bias(cuda_queue *q, tensor_view y, const float *bias);

void launch_look_up(cuda_queue *q, const device_matrix *table, const int32_t *ids, tensor_view out);
void launch_combine(cuda_queue *q, const combine_op *op);
void launch_dots(cuda_queue *q, const dots_op *op);
void launch_norm(cuda_queue *q, const norm_op *op);
void launch_gate(cuda_queue *q, const gate_op *op);
void launch_rope(cuda_queue *q, const rope_op *op);
void launch_softmax(cuda_queue *q, const softmax_op *op);
void launch_dropout(cuda_queue *q, const dropout_op *op);
void launch_fold(cuda_queue *q, const fold_op *op);

#ifdef __cplusplus
}
#endif
