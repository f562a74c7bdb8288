/* The fine operations that src/workbench/train builds its forward and backward passes from. Serving uses none of them.
 *
 * All work on float32 in device memory, outside `run`, on a backend that has reserved and loaded a model's weights.
 * "+=" marks a result that is added to what is there, as every gradient is. */
#pragma once

#include "runtime/backend/backend.h"

/* A matrix, or a part of one. */
typedef struct {
    float *data;
    size_t rows, width;
    size_t stride; /* from row to row */
} tensor_view;

static inline tensor_view dense_view(float *data, size_t rows, size_t width) {
    const tensor_view whole = {data, rows, width, width};
    return whole;
}

/* A view without data has only parts without. */
static inline tensor_view view_rows(tensor_view s, size_t first, size_t count) {
    if (s.data) s.data += first * s.stride;
    s.rows = count;
    return s;
}

static inline tensor_view view_columns(tensor_view s, size_t first, size_t count) {
    if (s.data) s.data += first;
    s.width = count;
    return s;
}

/* With W a run of one expert's rows: y = x W^T, with w's bias but not its gate; or `back`, x += y W. */
typedef struct {
    const matrix *w;
    size_t expert;
    size_t first_row; /* a multiple of PROJECT_STEP; the run has y.width rows, and all of a gated matrix's */
    tensor_view x, y; /* x has no gaps between its rows */
    bool back;
    void *scratch; /* of project_bytes */
} project_op;

enum { PROJECT_STEP = 128 };

/* The first of several equal views. */
typedef struct {
    tensor_view first;
    size_t step;     /* in floats, to the next */
    bool transposed; /* its transpose is meant */
} factor;

/* c = a b * scale, or with `add` c += that, `count` times. At most one of a and b is transposed, and c is not. */
typedef struct {
    factor a, b, c;
    size_t count;
    float scale;
    bool add;
} matmul_op;

/* out[i] = scale * the sum over j < terms of gains[i, j] * x[picks[i, j]], or with `add` += that. */
typedef struct {
    tensor_view x, out;
    size_t terms;
    const int32_t *picks; /* NULL: row i itself, and one term */
    const float *gains;   /* NULL: ones */
    float scale;
    bool add;
} combine_op;

/* out[i] = the dot product of a[i] and b[picks[i]] */
typedef struct {
    tensor_view a, b;
    const int32_t *picks;
    float *out;
} dots_op;

/* y = RMSNorm(x) * weights, in each run of `length` values of a row. With a gradient, y is only read, as dL/dy, and
 * gradient += dL/dx. */
typedef struct {
    tensor_view x, y, gradient;
    size_t length;
    const vector *weights; /* NULL: ones */
    float epsilon;
} norm_op;

/* y = gate(x) * u. With `back`, y is dL/dy, and each gradient that has data gains its part. */
typedef struct {
    activation gate;
    tensor_view x, u, y;
    bool back;
    tensor_view x_gradient, u_gradient;
} gate_op;

/* y = RoPE of each head of x, as in attention_shape, its first row being at `position`; or `back`, x += its transpose.
 */
typedef struct {
    tensor_view x, y;
    size_t head_dim, position;
    const vector *frequencies;
    query_gain gain;
    bool back;
} rope_op;

/* Each row of scores becomes its softmax. If `causal`, a row is 0 past column `diagonal + its number % period`, and
 * before the last `window` columns up to there. With a gradient, that then turns from dL/dsoftmax into dL/dscores. */
typedef struct {
    tensor_view scores, gradient;
    bool causal;
    size_t period, diagonal, window; /* a window of 0 has no limit */
} softmax_op;

/* y += x / (1 - rate), where dropout_keeps the value's place in a dense x. */
typedef struct {
    tensor_view x, y;
    float rate;
    uint32_t seed;
} dropout_op;

/* MurmurHash3's finalizer. A mask is drawn three times a step, where Threefry would cost as much as the matmuls. */
SHARED_INLINE bool dropout_keeps(uint32_t seed, uint32_t place, float rate) {
    uint32_t h = seed + place * 0x9E3779B9U;
    h = (h ^ h >> 16) * 0x85EBCA6BU;
    h = (h ^ h >> 13) * 0xC2B2AE35U;
    return (float)(int32_t)((h ^ h >> 16) >> 8) * 0x1p-24f >= rate;
}

/* What is known of a row's logits z. The target is kept apart, so that 1 - p(target) is never found by subtracting. */
typedef struct {
    float target;      /* its z */
    float top, others; /* of the other tokens: the largest z, and the sum of e^(z - top) */
} logit_summary;

/* Takes the next slice of the vocabulary into the summaries, which a slice at id 0 starts. With z = the capped logits,
 * the slice becomes e^(z - top), times dz/dlogit if `sloped`, and 0 for the target. When top rises, the row of `sums`
 * shrinks to match. */
typedef struct {
    tensor_view logits, sums; /* sums may have no data */
    size_t first_id;
    float cap;
    bool sloped;
    const int32_t *targets; /* [rows], or NULL for none */
    logit_summary *summaries;
} fold_op;

struct training_ops {
    /* For `outputs` of the matrix's rows, and `rows` of x. NULL if project needs no scratch. */
    size_t (*project_bytes)(size_t rows, size_t outputs, size_t cols);
    void (*clear)(backend *be, float *values, size_t count);
    /* out[i] = table[ids[i]] */
    void (*look_up)(backend *be, const matrix *table, const int32_t *ids, tensor_view out);
    void (*project)(backend *be, const project_op *op);
    void (*matmul)(backend *be, const matmul_op *op);
    void (*combine)(backend *be, const combine_op *op);
    void (*dots)(backend *be, const dots_op *op);
    void (*norm)(backend *be, const norm_op *op);
    void (*gate)(backend *be, const gate_op *op);
    void (*rope)(backend *be, const rope_op *op);
    void (*softmax)(backend *be, const softmax_op *op);
    void (*dropout)(backend *be, const dropout_op *op);
    void (*fold)(backend *be, const fold_op *op);
    /* The operations cannot fail; a device's fault is reported here. NULL if it has none. */
    gesso_status (*check)(backend *be, gesso_error *err);
};
