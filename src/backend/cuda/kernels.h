/* The CUDA kernels, as the C host code calls them. Each launch_* function queues work and returns. */
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "backend/training.h"

typedef uint16_t device_bf16;

typedef struct {
    cudaStream_t stream;
    bool hopper;       /* use wgmma, bulk copies and dependent launch */
    int processors;    /* on the card */
    cudaError_t fault; /* the first since the last check */
} cuda_queue;

static inline void queue_note(cuda_queue *q, cudaError_t result) {
    if (q->fault == cudaSuccess) q->fault = result;
}

/* ---- The batch, on the card. Kernels read all that changes from pass to pass here, so a recorded pass stays valid. */

typedef struct {
    bool wanted;
    int id_count, top_count;
    const int32_t *ids; /* [outputs, id_count] */
} device_query;

typedef struct {
    int first_row, rows, position;
    bool canvas, tentative;
    int first_output, outputs;
    int page_base[CACHE_KINDS]; /* a position's page is pages[page_base + position / PAGE_TOKENS] */
    sampling choose;            /* its pointers are the card's */
    const float *signal_in;
    float *signal_out, *recurrent_state;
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
    int tiles, steps; /* down and across one expert */
    int groups;       /* of scales in a step: 0, 1 or 2 */
    int strip_bytes;  /* a tile's step is TILE_STRIPS strips */
} device_matrix;

/* Rows of a checkpoint's matrix, copied to the card: its values or codes as they are stored. */
typedef struct {
    weight_format format;
    const void *values;
    const float *scales, *biases; /* [rows, cols / group] */
    dtype type;                   /* of floating-point values */
    int bits, group, rows;
    size_t first_row; /* in the stack */
} stored_rows;

void launch_repack(cuda_queue *q, const stored_rows *from, const device_matrix *to);

/* ---- Products with tiled weights ---- */

/* Which rows go to which expert. A pair is row * per_row + the rank of the choice. */
typedef struct {
    int *counts;     /* [experts] */
    int *pairs;      /* [experts, rows], in no particular order */
    float *weights;  /* [rows * per_row], by pair */
    int *tiles_done; /* [experts + rows * per_row / 64], by chunk of an expert's rows; zeroed by launch_route */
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

    routing route;   /* counts is NULL for a dense product */
    bool from_pairs; /* the experts' second product, whose results take the pairs' weights */
} product_job;

enum { MATVEC_ROWS = 8 };
void launch_matvec(cuda_queue *q, const product_job *job); /* suits a few times MATVEC_ROWS */
void launch_tiled_product(cuda_queue *q, const product_job *job);

/* For Hopper and quantized weights. It takes whole processors. Without a gate, y_pitch must be even.
 * Given `parts`, with room for processors * TILE_ROWS * DENSE_ROWS_MAX, it may write several [rows, y_pitch] there that
 * add up to y. Returns how many, or 1 if it has written y. */
enum { DENSE_ROWS_MAX = 256 };
int launch_dense_product(cuda_queue *q, const product_job *product, device_bf16 *parts);
/* The experts' two products. */
void launch_tiled_experts(cuda_queue *q, const product_job *gate_up, const product_job *down);

typedef struct {
    const float *scores; /* [rows, experts] */
    const float *expert_scale;
    int rows;
    routing route;    /* its counts must be zero */
    int *next_counts; /* zeroed, for the next layer */
    int *touched;
    bool softmax_of_all;
} route_job;

enum { ROUTE_EXPERTS_MAX = 1024, ROUTE_PER_ROW_MAX = 32 };
void launch_route(cuda_queue *q, const route_job *job);

/* What a library product leaves undone: y = gate(x + bias), with x [rows, w.rows]. */
void launch_bias_and_gate(cuda_queue *q, const device_matrix *w, const float *bias, int rows, const device_bf16 *x,
                          device_bf16 *y);

/* ---- Adapters ---- */

/* Adds one low_rank term to what `product` has written, in rows [first_row, end_row). */
typedef struct {
    product_job product; /* its w.gate is set if y holds each gate's output beside the one that it multiplies */
    int first_row, end_row;
    const float *down, *up; /* [experts, rank, cols] and [experts, outputs, rank] */
    int rank, first_output, outputs;
    const int *tokens; /* for a lookup: down(x) is the token's row of `down` [vocabulary, rank], times `scale` */
    float scale;
} term_job;

void launch_term(cuda_queue *q, const term_job *job);
/* y [rows, w.rows / 2] from x [rows, w.rows] in the tiles' order of rows. */
void launch_gate_pairs(cuda_queue *q, const device_matrix *w, const float *bias, int rows, const device_bf16 *x,
                       device_bf16 *y);

/* ---- Rows ---- */

enum { HIDDEN_MAX = 8192 };
/* `row_images` is NULL for text alone. Leaves op->features and op->copy to later launches. */
void launch_embed(cuda_queue *q, const device_batch *work, const device_matrix *table, const image_extent *row_images,
                  const embed_op *op);
/* op->branch holds `branch_parts` of [rows, hidden], which add up to the branch. */
void launch_residual(cuda_queue *q, const residual_op *op, int canvas_rows, int branch_parts);
void launch_layer_input(cuda_queue *q, const layer_input_op *op);
void launch_clip(cuda_queue *q, const clip_op *op);

/* For the spans that are tentative, or for those that are not. `convolved` is scratch for [rows, channels]. */
void launch_delta(cuda_queue *q, const device_batch *work, const delta_op *op, bool tentative, float *convolved);

/* ---- Attention ---- */

typedef struct {
    device_batch work;
    int heads, kv_heads, head_dim, window, cache_kind;
    int cache_bits, cache_group, plain_pages;
    size_t page_offset, plain_page_offset;
    float scale;
    device_bf16 *queries; /* [rows, heads, head_dim] */
    device_bf16 *out;
    /* When too few blocks would fill the card, each takes a share of the keys, and the shares are merged. */
    int splits;
    device_bf16 *shares;            /* [splits, rows, heads, head_dim] */
    float *share_logs;              /* [splits, rows, heads]: log2 of each share's sum of weights */
    const image_extent *row_images; /* [rows]; NULL if no row sees more for being of an image */
    bool whole_images;              /* IMAGES_WHOLE */
} attention_job;

/* The cache pads heads to a size that has a kernel. */
static inline int cached_head_dim(size_t head_dim) {
    return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : head_dim <= 256 ? 256 : 512;
}

/* How many (row, head) queries of one KV head a block takes. */
static inline int attention_block_queries(size_t head_dim) { return head_dim <= 256 ? 128 : 64; }

void launch_rotate_and_cache(cuda_queue *q, const attention_job *job, const attention_op *op);
/* `query_blocks` is the sum over spans of their queries for one KV head, in whole blocks. */
void launch_attention(cuda_queue *q, const attention_job *job, int query_blocks);
void launch_gate_heads(cuda_queue *q, int rows, const attention_op *op);

/* ---- Images ---- */

void launch_patches(cuda_queue *q, const device_matrix *positions, const patches_op *op);
void launch_pool(cuda_queue *q, const pool_op *op);
/* After launch_embed: overwrites the rows of images. */
void launch_splice_features(cuda_queue *q, const image_extent *row_images, int rows, int hidden, const embed_op *op);

/* ---- The head ---- */

enum { HEAD_SEGMENT = 8192 };

/* What a block found in its segment of a row. */
typedef struct {
    float top, sum, moment; /* max z; the sums of exp(z - top), and of that times (z - top) */
    float pick_score;
    int best, pick;
} segment_summary;

typedef struct {
    float top, log_sum; /* max z, and log of the sum of exp(z - top) */
    float shift;        /* the row's `weights` are exp(z - shift) */
} row_summary;

/* One slice of the batch's output rows. */
typedef struct {
    device_batch work;
    int first_output, rows;
    int vocabulary, pitch, hidden;
    float cap;
    const float *logits;       /* [rows, pitch], before the cap */
    segment_summary *segments; /* [rows, segments] */
    row_summary *summaries;    /* [rows] */
    row_choice *choices;       /* [rows], in host memory */
    device_bf16 *weights;      /* [rows, pitch] for the soft embedding, or NULL */
    bool bounded;              /* |z| <= HEAD_BOUND in every row */
    bool draws, filters;       /* some row has a temperature; and top-p or top-k */
} head_job;

/* With z this small, exp(z - 8) neither underflows nor overflows a sum over 2^24 tokens. */
#define HEAD_BOUND 78.0f

/* Finite, so that the sums over a row need no special case, and far below any edited logit. */
#define MASKED_LOGIT (-1e30f)

typedef struct {
    float of_ids[LOGPROB_IDS_MAX], of_pick;
    gesso_logprob top[GESSO_TOP_LOGPROBS_MAX];
} row_logprobs;

void launch_gather_outputs(cuda_queue *q, const head_job *job, const device_bf16 *x, device_bf16 *gathered);
/* Copies the slice's inputs, x [rows, hidden], to the spans' states_out. */
void launch_store_states(cuda_queue *q, const head_job *job, const device_bf16 *x);
/* Caps, masks and edits the job's logits in place. Later launches must take them as uncapped and unbounded. */
void launch_edit_logits(cuda_queue *q, const head_job *job, float *logits);
/* Fills in choices, summaries and weights. */
void launch_choose(cuda_queue *q, const head_job *job);
/* Draws again for the rows that have top-p or top-k. After launch_choose. */
void launch_filtered_pick(cuda_queue *q, const head_job *job);
/* Draws again for the rows that have min-p, XTC or a tone curve. After launch_filtered_pick. */
void launch_shaped_pick(cuda_queue *q, const head_job *job);
/* `answers` [rows] is in host memory. After the last draw. */
void launch_logprobs(cuda_queue *q, const head_job *job, row_logprobs *answers);
/* Normalizes `mixed`, the product weights @ table, into the spans' signal_out. */
void launch_store_signals(cuda_queue *q, const head_job *job, const float *mixed, float scale);

void launch_copy_word(cuda_queue *q, const int *from, int *to);

/* ---- Training ---- */

/* Each makes a bfloat16 matrix with no gaps. */
void launch_narrow_sheet(cuda_queue *q, sheet from, device_bf16 *to);
void launch_expand(cuda_queue *q, const device_matrix *w, int expert, int first_row, int rows, device_bf16 *to);
void launch_add_bias(cuda_queue *q, sheet y, const float *bias);

void launch_look_up(cuda_queue *q, const device_matrix *table, const int32_t *ids, sheet out);
void launch_combine(cuda_queue *q, const combine_op *op);
void launch_dots(cuda_queue *q, const dots_op *op);
void launch_norm(cuda_queue *q, const norm_op *op);
void launch_gate(cuda_queue *q, const gate_op *op);
void launch_turn(cuda_queue *q, const rotate_op *op);
void launch_softmax(cuda_queue *q, const softmax_op *op);
void launch_drop(cuda_queue *q, const drop_op *op);
void launch_fold(cuda_queue *q, const fold_op *op);

#ifdef __cplusplus
}
#endif
