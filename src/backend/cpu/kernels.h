/* The inner loops that each instruction set supplies. They keep no state, and any thread may call them.
 *
 * An output never depends on how many rows share a call, so results do not change with the batch or the threads. */
#pragma once

#include "backend/backend.h"

enum {
    PANEL = 32,     /* weight rows that are multiplied together */
    TILE_ROWS = 64, /* the most activation rows in one call */
    DOT_ROWS = 4,
};

/* out[t][j] = sum over c of x[t][c] * w[c][j], by one chain of float32 multiply-adds in the order of c. */
typedef struct {
    const void *w; /* [depth, PANEL] */
    dtype type;
    size_t depth;
    const void *const *x; /* [rows] of float [depth] */
    size_t rows;
    float *out; /* [rows, out_stride] */
    size_t out_stride;
    bool accumulate; /* the chain starts from out, not from 0 */
} float_tile;

/* With d = z - top: the sums of e^d and of d e^d. */
typedef struct {
    double mass, moment;
} softmax_sums;

typedef struct {
    void (*multiply)(const float_tile *tile);
    /* out[t * PANEL + j] = the dot product of x[t] and w[j], for w [DOT_ROWS, cols]. */
    void (*dot)(const float *w, size_t cols, const void *const *x, size_t rows, float *out);
} float_kernels;

typedef struct {
    /* For each row of a tile [rows, PANEL]: first half = kind(first half) * second half. */
    void (*gate)(float *tile, size_t rows, activation kind);
    /* x = cap * tanh(x / cap) */
    void (*cap)(float *x, size_t count, float cap);
    /* x /= divisor */
    void (*divide)(float *x, size_t count, float divisor);
    /* The largest value that is not NaN, or minus infinity. */
    float (*largest)(const float *x, size_t count);
    /* With `keep`, also z = e^(z - top). */
    softmax_sums (*exponentiate)(float *z, size_t count, float top, bool keep);
} row_kernels;

typedef struct {
    const char *name;
    bool (*supported)(void);
    const float_kernels *floats;
    const row_kernels *rows;
} kernel_set;

/* NULL or "auto" gives the best set that this processor runs. */
gesso_status kernel_set_find(const char *name, const kernel_set **out, gesso_error *err);

extern const float_kernels portable_floats, avx2_floats;
extern const row_kernels portable_rows, avx2_rows;
