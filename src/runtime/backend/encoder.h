/* The operations that only encoders use, beside embed and linear. An encoder keeps no KV cache: each span is a whole
 * sequence, at position 0, whose rows all attend to each other. Pointers are as in backend.h. */
#pragma once

#include "runtime/backend/backend.h"

enum { ENCODER_HEAD_DIM_MAX = 128, NO_PADDING_ID = -1 };

/* For every row of the batch: residual += positions[the row's position] + segments[the row's segment id].
 * Positions count from padding_id + 1, as RoBERTa's do. A padding token is at padding_id, and is not counted. */
typedef struct {
    size_t hidden;
    const matrix *positions; /* or NULL */
    int32_t padding_id;
    const vector *segments; /* [any, hidden], or NULL. An id past the end takes the last row */
    float *residual;
} add_embeddings_op;

/* The fused residual add and LayerNorm:
 *     residual += branch;  out = (residual - mean) / sqrt(variance + epsilon) * weight + bias
 *     residual = out, if `in_place`, as a post-norm layer has it */
typedef struct {
    size_t rows, hidden;
    float epsilon;
    const vector *weight, *bias; /* the bias may be NULL */
    bool in_place;
    float *residual;
    const void *branch; /* activations [rows, hidden], or NULL */
    void *out;          /* activations [rows, hidden], or NULL */
} layer_norm_op;

/* y = kind(x), or if `gated`, kind(the first half of x) * (the second half). */
typedef struct {
    size_t rows, width; /* of y; the width is a multiple of 8 */
    activation kind;
    bool gated;
    const void *x; /* activations */
    void *y;       /* activations */
} activate_op;

/* Bidirectional attention within each span. */
typedef struct {
    size_t heads, head_dim; /* head_dim is a multiple of 8, up to ENCODER_HEAD_DIM_MAX */
    size_t radius;          /* a row sees this many rows on each side; 0: all */
    float scale;            /* of the scores */
    /* [positions, 2, head_dim / 2]: the cosines and the sines by which RoPE rotates dimensions i and i + head_dim / 2;
     * or NULL. */
    const vector *rotations;
    /* [heads, 2 * bias_reach + 1]: added to the scaled scores, by key - query + bias_reach; or NULL. Keys that are
     * further away take the last value on their side. */
    const vector *bias;
    size_t bias_reach;
    const void *qkv; /* activations [rows, 3, heads, head_dim] */
    void *out;       /* activations [rows, heads, head_dim] */
} encoder_attention_op;

typedef enum { REDUCE_FIRST, REDUCE_MEAN, REDUCE_MAX } row_reduction;

/* Reduces, for each output of each span, the rows from that output's row to the span's end. */
typedef struct {
    size_t hidden;
    row_reduction reduction;
    const float *residual; /* [rows, hidden] */
    float *out;            /* [outputs, hidden] */
} pool_rows_op;

/* y = kind(x w^T + bias), for a scoring head's few rows. It is all float32, since scores in bfloat16 would tie. */
typedef struct {
    size_t rows, cols, width;
    const vector *w, *bias; /* [width, cols]; and [width], or NULL */
    activation kind;
    const float *x; /* [rows, cols] */
    float *y;       /* [rows, y_stride], of which the first `width` are written */
    size_t y_stride;
} dense_op;

struct encoder_ops {
    void (*add_embeddings)(backend *be, const add_embeddings_op *op);
    void (*layer_norm)(backend *be, const layer_norm_op *op);
    void (*activate)(backend *be, const activate_op *op);
    void (*attention)(backend *be, const encoder_attention_op *op);
    void (*pool_rows)(backend *be, const pool_rows_op *op);
    void (*dense)(backend *be, const dense_op *op);
};
