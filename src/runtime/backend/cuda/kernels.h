/* The CUDA kernels, as the C host code calls them. Each launch_* function queues work on a stream and returns. */
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "runtime/backend/encoder.h"
#include "runtime/backend/training.h"

typedef uint16_t device_bf16;

typedef struct {
    cudaStream_t stream;
    bool hopper;         /* use wgmma, TMA bulk copies and programmatic dependent launch */
    bool no_early_start; /* leaves the last of those out */
    int sm_count;
    /* Shared memory on an SM: the GPU's, and what kernels are held to. The second is less to imitate a smaller GPU. */
    int real_shared_bytes, shared_bytes;
    cudaError_t fault; /* the first error since take_fault */
} cuda_queue;

/* A division by a number that only the host knows takes a kernel 20 instructions, and by this takes two. It is exact
 * while the dividend times the divisor is under 2^31. */
typedef struct {
    int value;
    uint32_t inverse;
} fast_divisor;

static inline fast_divisor fast_divisor_of(int value) {
    const fast_divisor d = {value, ((1U << 31) + (uint32_t)value - 1) / (uint32_t)value};
    return d;
}

static inline void queue_note(cuda_queue *q, cudaError_t result) {
    if (q->fault == cudaSuccess) q->fault = result;
}

/* ---- The batch. Kernels read all that changes from pass to pass from here, so a CUDA graph stays valid. ---- */

typedef struct {
    bool wanted;
    int id_count, top_count;
    const int32_t *ids; /* [outputs, id_count] */
} device_query;

typedef struct {
    int first_row, rows, position;
    int mask_block; /* span_mask_block: a power of two */
    bool tentative;
    int first_output, outputs;
    int page_base[CACHE_KINDS]; /* a position's page is pages[page_base + position / PAGE_TOKENS] */
    sampling choose;            /* its pointers are device addresses */
    const sampling *row_choose; /* [outputs], in place of `choose`; or NULL */
    const float *soft_embedding_in;
    float *soft_embedding_out, *recurrent_state;
    device_bf16 *states_out;
    device_query query;
    int segment, second_segment;
    int rope_shift;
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
    int places[3]; /* of any row: span_rope_places */
} image_extent;

/* ---- Weights ---- */

/* weight_tiles.cuh describes the tiled layouts. The low five bits of one's number are the width of its codes. */
typedef enum {
    LAYOUT_PLAIN,  /* bf16 [rows, cols], for cuBLASLt */
    LAYOUT_FLOATS, /* float32 [count, rows, cols], for adapters */
    LAYOUT_TILES_2,
    LAYOUT_TILES_3,
    LAYOUT_TILES_4,
    LAYOUT_TILES_5,
    LAYOUT_TILES_6,
    LAYOUT_TILES_8 = 8,
    LAYOUT_TILES_16 = 16,
    LAYOUT_FINE_2 = 32 + 2, /* a scale for every 16 columns */
    LAYOUT_FINE_3 = 32 + 3,
    LAYOUT_FINE_6 = 32 + 6,
    LAYOUT_TILES_E2M1 = 64 + 4,
    LAYOUT_TILES_E4M3 = 64 + 8,
    LAYOUT_TILES_INT8 = 64 + 16, /* int8.cu describes it */
} matrix_layout;

#define LAYOUT_IS_FINE(layout) ((layout) / 32 == 1)
/* The width of a code in memory, and in registers. */
#define CODE_BITS(layout) ((layout) < LAYOUT_TILES_2 ? 16 : (layout) % 32)
#define LAYOUT_BITS(layout) (CODE_BITS(layout) <= 4 ? 4 : CODE_BITS(layout) <= 8 ? 8 : 16)
/* Narrow codes run in the GEMM kernels of the width that they have in registers. */
#define KERNEL_LAYOUT(layout) (CODE_BITS(layout) % 4 ? (matrix_layout)LAYOUT_BITS(layout) : (layout))

enum { TILE_ROWS = 128, TILE_COLS = 64, TILE_STRIPS = 4 };

typedef struct {
    char *data;
    matrix_layout layout;
    int count, rows, cols;
    activation gate;
    int tiles, steps;  /* of one expert: its rows over TILE_ROWS, and its columns over TILE_COLS */
    int groups;        /* words of scales and biases in a row's step: 0, 1, 2 or 4 */
    int strip_bytes;   /* a tile's step is TILE_STRIPS strips */
    float *row_scales; /* LAYOUT_TILES_INT8: [tiles * TILE_ROWS], in the tiles' order of rows */
    /* [count]: where each expert starts, if some are not in `data`; else NULL. Read it only after await_inputs. */
    char *const *experts;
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

/* A GEMM's result, perhaps as split-K partial sums. The kernel that reads it adds the parts. */
typedef struct {
    const device_bf16 *data;
    int parts;
    size_t stride; /* from part to part */
} split_values;

/* ---- INT8 ---- */

enum { HADAMARD_COLS = 64 }; /* a matrix is quantized only if this divides its columns */

typedef struct {
    int8_t *codes; /* [rows, cols] */
    float *scales; /* [rows], with room for a multiple of DENSE_ROWS_MAX */
} int8_rows;

void launch_quantize_weights(cuda_queue *q, const device_matrix *from, const device_matrix *to);
void launch_quantize_rows(cuda_queue *q, const device_bf16 *x, int rows, int cols, int8_rows to);

/* ---- GEMM and GEMV with tiled weights ---- */

/* The MoE router's result. A "pair" is one row's choice of one expert, numbered row * per_row + the choice's rank. */
typedef struct {
    int *counts;    /* [experts] */
    int *pairs;     /* [experts, rows], in no particular order */
    float *weights; /* [rows * per_row], by pair */
    int experts, per_row;
} routing;

typedef struct {
    device_matrix w;
    const float *bias; /* [experts, w.rows], or NULL */
    int rows;
    const device_bf16 *x; /* [rows, cols]; by pair if `from_pairs` */
    void *y;              /* [rows, y_pitch]; by pair if routed */
    int y_pitch;
    bool y_is_f32;
    int splits;            /* split-K. Each split writes a [rows, y_pitch] of its own, and those add up to the result */
    const float *x_scales; /* [rows], with LAYOUT_TILES_INT8: x then holds the rows' codes */

    routing route;   /* counts is NULL for a dense GEMM */
    bool from_pairs; /* set for the experts' down projection, whose results are scaled by the pairs' weights */
} gemm_job;

/* Orders the work of an MLP's two GEMMs within one launch. It must start as zeros. */
typedef struct {
    int next;
    int done[]; /* by chunk of rows; a chunk holds 64 rows or more, unless it is an expert's last */
} work_queue;

enum { GEMV_ROWS = 8 };
void launch_gemv(cuda_queue *q, const gemm_job *job); /* for up to a few times GEMV_ROWS rows */

/* On Hopper, for a matrix whose columns are whole steps. It has the GEMMs' bits. */
enum { ORDERED_GEMV_ROWS = 16 };
void launch_ordered_gemv(cuda_queue *q, const gemm_job *job);

/* The mma.sync GEMM, for any GPU. An MLP's two matrices must have one KERNEL_LAYOUT, and its first GEMM takes no
 * split-K. */
enum { SPLITS_MAX = 8 };
void launch_tiled_gemm(cuda_queue *q, const gemm_job *job);
void launch_tiled_mlp(cuda_queue *q, const gemm_job *gate_up, const gemm_job *down, work_queue *queue);

/* The persistent wgmma GEMM, for Hopper. y_pitch must be a multiple of 4, or with a gate of 2. */
enum { GROUPED_TILES = 2, GROUPED_ROWS_MAX = 160 }; /* tiles of w and rows of x in one piece of work */
void launch_grouped_gemm(cuda_queue *q, const gemm_job *job);
void launch_grouped_mlp(cuda_queue *q, const gemm_job *gate_up, const gemm_job *down, work_queue *queue);

/* The wgmma GEMM for one quantized matrix and many rows, on Hopper. Without a gate, y_pitch must be even. */
enum { DENSE_ROWS_MAX = 256 };
void launch_dense_gemm(cuda_queue *q, const gemm_job *gemm);
/* The best split-K for that GEMM. Its partial sums fit in 2 * sm_count * TILE_ROWS * DENSE_ROWS_MAX values. */
int dense_gemm_splits(const cuda_queue *q, const gemm_job *gemm);

/* A MoE layer's counters. Layers alternate between two sets, and each layer's router zeroes the set of the next. */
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
    const float *sigmoid_bias; /* this and the rest are as in sigmoid_routing */
    int groups, kept_groups;
} moe_router_job;

void launch_moe_router(cuda_queue *q, const moe_router_job *job);
/* The same launch also computes `scores`, whose y it leaves unwritten. Returns false, having launched nothing, for a
 * router or a GPU that it does not take. */
bool launch_fused_router(cuda_queue *q, const gemm_job *scores, const moe_router_job *job);

/* The epilogue that a cuBLASLt GEMM lacks: y = gate(x + bias), with x [rows, w.rows]. */
void launch_bias_and_gate(cuda_queue *q, const device_matrix *w, const float *bias, int rows, const device_bf16 *x,
                          device_bf16 *y);

/* ---- LoRA ---- */

/* Adds one LoRA delta to the result that `gemm` has written, in rows [first_row, end_row). */
typedef struct {
    gemm_job gemm; /* its w.gate is set if y holds gate and up results interleaved, before the activation */
    int first_row, end_row;
    const float *down, *up; /* [experts, rank, cols] and [experts, outputs, rank] */
    int rank, first_output, outputs;
    const int *tokens; /* for a lookup: down(x) is the token's row of `down` [vocabulary, rank], times `scale` */
    float scale;
} lora_job;

void launch_lora_delta(cuda_queue *q, const lora_job *job);
/* Applies bias and gate to x [rows, w.rows], whose gate and up results are interleaved. y is [rows, w.rows / 2]. */
void launch_gate_pairs(cuda_queue *q, const device_matrix *w, const float *bias, int rows, const device_bf16 *x,
                       device_bf16 *y);

/* ---- Embedding, residual and RMSNorm, gates, Gated DeltaNet ---- */

enum { HIDDEN_MAX = 8192 };
/* `row_images` is NULL for text alone. Leaves op->features and op->copy to later launches. */
void launch_embed(cuda_queue *q, const device_batch *work, const device_matrix *table, const image_extent *row_images,
                  const embed_op *op);
/* `branch` is read in place of op->branch. Unless its codes are NULL, `quantized` gets the first reader's rows too. */
void launch_residual(cuda_queue *q, const residual_op *op, int canvas_rows, split_values branch, int8_rows quantized);
void launch_layer_input(cuda_queue *q, const layer_input_op *op);
void launch_clip(cuda_queue *q, const clip_op *op);

/* Runs only the spans whose `tentative` is as given. `convolved` is scratch for [rows, channels]. */
void launch_gdn(cuda_queue *q, const device_batch *work, const gdn_op *op, bool tentative, float *convolved);
void launch_short_conv(cuda_queue *q, const device_batch *work, const short_conv_op *op, bool tentative);

/* ---- Flash attention ---- */

/* Deterministic split-KV deals the keys out in stripes, so a key's split depends on its position alone. A long prompt
 * needs memory for all of its rows' splits, unless its kernel can merge them in registers. So that one gets more. */
enum { STRIPE_KEYS = 256, STRIPES = 8, STRIPES_IN_REGISTERS = 16 };

typedef struct {
    device_batch work;
    int first_span, first_row, rows; /* that attend in this launch */
    split_values qkv;
    int heads, kv_heads, head_dim, window, cache_kind;
    fast_divisor gqa_ratio; /* query heads for each KV head */
    int cache_bits, cache_group, plain_pages;
    size_t page_offset, plain_page_offset;
    float scale;
    const float *sinks;   /* [heads], or NULL. The first split of the keys counts them */
    device_bf16 *queries; /* [rows, heads, head_dim] */
    device_bf16 *out;
    /* Split-KV: when too few thread blocks would fill the GPU, each takes part of the keys, and a merge follows. */
    int splits;
    /* 0, or split s takes stripes s, s + stripes, ..., in place of an even share. If `splits` is then 1 though the keys
     * need more, each thread block takes them in turn, and merges them in registers. */
    int stripes;
    device_bf16 *partial_out;       /* [splits, rows, heads, head_dim] */
    float *partial_lse;             /* [splits, rows, heads]: log2 of each share's sum of weights */
    int *splits_done;               /* [rows, kv_heads] in decode attention; zeros between launches */
    const image_extent *row_images; /* [rows]; NULL if images are masked as text is */
    bool whole_images;              /* IMAGE_MASK_WHOLE */
    /* Outside the first ROTATED_DIMS of each half of a head, a key is its value times k_norm. The queries then take
     * that factor, and attention reads the values in place of those parts of the keys. */
    bool keys_from_values;
} attention_job;

enum { ROTATED_DIMS = 64 };

/* The KV cache pads heads to a size that has a kernel. */
static inline int cached_head_dim(size_t head_dim) {
    return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : head_dim <= 256 ? 256 : 512;
}

/* How many (row, head) queries of one KV head a thread block takes. */
static inline int attention_block_queries(size_t head_dim) { return head_dim <= 256 ? 128 : 64; }

/* Whether thread blocks run in clusters of two. A span takes whole thread blocks, and then whole clusters. */
static inline bool attends_in_pairs(const cuda_queue *q, const attention_job *job) {
    return q->hopper && !job->cache_bits;
}

static inline bool can_merge_in_registers(const cuda_queue *q, const attention_job *job) {
    return attends_in_pairs(q, job) && job->head_dim <= 128;
}

/* `row_images` is NULL for text alone. */
void launch_rope_and_cache(cuda_queue *q, const attention_job *job, const attention_op *op,
                           const image_extent *row_images);
/* `query_blocks` is the number of thread blocks that all the spans need for one KV head. */
void launch_attention(cuda_queue *q, const attention_job *job, int query_blocks);
void launch_paired_attention(cuda_queue *q, const attention_job *job, int query_blocks);
void launch_wide_attention(cuda_queue *q, const attention_job *job, int query_blocks);
void launch_merge_attention(cuda_queue *q, const attention_job *job);
/* Also quantizes the whole batch's outputs. Returns false, having launched nothing, if it cannot. */
bool launch_merge_and_quantize(cuda_queue *q, const attention_job *job, int8_rows quantized);
void launch_gate_heads(cuda_queue *q, const attention_job *job, const attention_op *op);

/* RoPE, the KV cache write, attention and the merge in one launch, for a batch of one causal row a sequence. */
enum { DECODE_SPLITS_MAX = 32, DECODE_QUERIES = 8 /* in a thread block, all of one KV head */ };
bool decode_attention_takes(const attention_op *op);
void launch_decode_attention(cuda_queue *q, const attention_job *job, const attention_op *op);
/* Attention and the merge for spans of a few rows, as in verifying drafts. It follows launch_rope_and_cache, for an
 * operation that launch_decode_attention takes. */
void launch_short_attention(cuda_queue *q, const attention_job *job);
/* launch_decode_attention on Hopper for striped keys, with the bits of launch_paired_attention. */
void launch_ordered_attention(cuda_queue *q, attention_job job, const attention_op *op);

/* ---- Images ---- */

void launch_patches(cuda_queue *q, const device_matrix *positions, const patches_op *op);
void launch_pool(cuda_queue *q, const pool_op *op);
/* Overwrites the embeddings of image rows with op->features. It follows launch_embed. */
void launch_splice_features(cuda_queue *q, const image_extent *row_images, int rows, int hidden, const embed_op *op);

/* ---- The LM head and sampling. z is a logit after its cap and edits, over the sampling's divisor. ---- */

enum { HEAD_SEGMENT = 8192, HEAD_GROUP = 32 };

/* What a thread block found in its segment of a row's logits. */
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
    bool draws, filters;       /* some row has a temperature: without top-p or top-k; with either */
} head_job;

/* Whether |z| is so small that exp(z - 8) neither underflows nor overflows a sum over 2^24 tokens. */
SHARED_INLINE bool logits_are_bounded(float cap, const sampling *how) {
    return cap > 0 && cap <= 78 * how->divisor && !sampling_edits_logits(how);
}

/* A masked token's logit. It is finite, so that sums over a row need no special case, and far below any other. */
#define MASKED_LOGIT (-1e30f)

typedef struct {
    float of_ids[LOGPROB_IDS_MAX], of_pick;
    gesso_logprob top[GESSO_TOP_LOGPROBS_MAX];
} row_logprobs;

void launch_keep_outputs(cuda_queue *q, const int *output_rows, int outputs, void *rows, int row_bytes);
void launch_gather_outputs(cuda_queue *q, const head_job *job, const device_bf16 *x, device_bf16 *gathered);
void launch_cluster_logits(cuda_queue *q, const device_matrix *w, const head_clusters *clusters, const device_bf16 *x,
                           float *logits);
/* Copies the slice's inputs, x [rows, hidden], to the spans' states_out. */
void launch_store_states(cuda_queue *q, const head_job *job, const device_bf16 *x);
/* Caps, masks and edits the job's logits in place. Later launches must have `edited` set. */
void launch_edit_logits(cuda_queue *q, const head_job *job, float *logits);
/* Fills in choices, summaries and weights. */
void launch_choose(cuda_queue *q, const head_job *job);
/* Samples again for the rows that have top-p or top-k. It follows launch_choose. */
void launch_filtered_pick(cuda_queue *q, const head_job *job);
/* Samples again for the rows that have min-p, XTC or a tone curve. It follows launch_filtered_pick. */
void launch_shaped_pick(cuda_queue *q, const head_job *job);
/* `answers` [rows] is pinned host memory. It follows the last launch that samples. */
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

/* Lists each row's likely tokens, and decides whether the slice needs the dense GEMM instead. The decision also sets
 * `need_dense`, the conditional handle of the CUDA graph being captured, unless that is NULL. */
void launch_select_tokens(cuda_queue *q, const head_job *job, sparse_rows to,
                          const cudaGraphConditionalHandle *need_dense);
/* Writes the spans' soft_embedding_out from the lists and `table` [vocabulary, hidden], or from `mixed`, which is the
 * GEMM weights @ table. */
void launch_store_soft_embeddings(cuda_queue *q, const head_job *job, sparse_rows from, const device_matrix *table,
                                  const float *mixed, float scale);
/* Writes some tiles of an ungated, quantized matrix as bfloat16 [tiles * TILE_ROWS, cols]. */
void launch_dequantize_tiles(cuda_queue *q, const device_matrix *w, int first_tile, int tiles, device_bf16 *to);

/* tokens[i] = choices[i].pick */
void launch_take_picks(cuda_queue *q, const row_choice *choices, int count, int *tokens);
void launch_copy_word(cuda_queue *q, const int *from, int *to);

/* ---- Encoders ---- */

/* `positions` is NULL if the operation has none. */
void launch_add_embeddings(cuda_queue *q, const device_batch *work, const device_matrix *positions,
                           const add_embeddings_op *op);
void launch_layer_norm(cuda_queue *q, const layer_norm_op *op, split_values branch);
void launch_activate(cuda_queue *q, const activate_op *op);
void launch_encoder_attention(cuda_queue *q, const device_batch *work, int longest_span,
                              const encoder_attention_op *op);
void launch_pool_rows(cuda_queue *q, const device_batch *work, int outputs, const pool_rows_op *op);
void launch_dense(cuda_queue *q, const dense_op *op);

/* ---- Training ---- */

/* The first two write a contiguous bfloat16 matrix: a converted view, or dequantized rows of w. */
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
