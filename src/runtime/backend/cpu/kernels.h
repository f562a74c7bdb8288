/* The inner loops that each instruction set supplies. They keep no state, and any thread may call them.
 *
 * An output never depends on how many rows share a call, so results do not change with the batch or the threads. */
#pragma once

#include "runtime/backend/backend.h"
#include "runtime/backend/cpu/panel_format.h"

enum {
    TILE_ROWS = 64, /* the most activation rows in one call */
    DOT_ROWS = 4,
    /* A GEMV is bound by memory, and a core's prefetcher runs only so far ahead in any one stream of addresses. So a
     * GEMV reads this many distant panels at once. More would leave threads waiting longer for the last one. */
    STREAMS = 2,
};

/* One call of a GEMM microkernel: out[t][j] = sum over c of x[t][c] * w[c][j], in float32 and in the order of c. */
typedef struct {
    const void *w; /* a panel */
    panel_format format;
    size_t depth;
    const void *const *x; /* [rows] of float [depth]; for codes, of what `quantize` wrote */
    size_t rows;
    size_t x_gap; /* floats to skip after each that is read; only with a float32 panel, and not with stream_bytes */
    float *out;   /* [rows, out_stride] */
    size_t out_stride;
    bool accumulate; /* the sums start from out, not from 0 */
    /* A panel like w that will be read soon, or NULL. It is prefetched evenly while the arithmetic goes on. */
    const void *next;
    /* If set, this is a GEMV over STREAMS panels this far apart, each with a row of out. Not with `accumulate`. */
    size_t stream_bytes;
} tile;

/* With d = z - top: the sums of e^d and of d e^d. */
typedef struct {
    double mass, moment;
} softmax_sums;

typedef struct {
    void (*multiply)(const tile *work);
    /* out[t * PANEL + j] = the dot product of x[t] and w[j], for w [DOT_ROWS, cols]. */
    void (*dot)(const float *w, size_t cols, const void *const *x, size_t rows, float *out);
} float_kernels;

/* Each kernel set quantizes activations in its own way, which may depend on the weights' codes. */
typedef struct {
    /* The size of `count` quantized activations, which are whole units. */
    size_t (*quantized_bytes)(code_kind kind, size_t count);
    /* Writes x [count], and then zeros up to `padded`. */
    void (*quantize)(const float *x, size_t count, size_t padded, code_kind kind, void *out);
    void (*multiply)(const tile *work);
} integer_kernels;

typedef struct {
    /* Writes x [count] as 16-bit integers, and then their scale. `count` is a multiple of PANEL. */
    void (*round_row)(const float *x, size_t count, void *out);
    /* Not with `accumulate` or `stream_bytes`. */
    void (*multiply)(const tile *work);
} int16_kernels;

/* Lines of PANEL codes from a quantized KV cache page, with float16 scales and biases. */
typedef struct {
    const uint8_t *codes;
    size_t bits, lines;
    const uint16_t *scales, *biases;
} code_lines;

/* One token in one head of gdn_op: state *= kept;  state += k^T (v - k state) * rate;  out = q state. */
typedef struct {
    size_t key_dim, value_dim;
    const float *q, *k, *v;
    float kept, rate;
    float *state; /* [key_dim, value_dim] */
    float *out;
} delta_step;

typedef struct {
    /* For each row of sums [rows, PANEL]: first half = kind(first half) * second half. */
    void (*gate)(float *sums, size_t rows, activation kind);
    /* The values and the derivatives of kind(x). */
    void (*activate)(const float *x, size_t count, activation kind, float *values, float *slopes);
    /* y = kind(x), of any kind, times `factors` unless that is NULL. y may be x. */
    void (*apply)(activation kind, const float *x, const float *factors, size_t count, float *y);
    /* x = cap * tanh(x / cap) */
    void (*cap)(float *x, size_t count, float cap);
    /* x /= divisor */
    void (*divide)(float *x, size_t count, float divisor);
    /* The largest value that is not NaN, or minus infinity. */
    float (*largest)(const float *x, size_t count);
    /* Writes the places of the values that reach `bar`, in order, and returns how many. `count` is under 2^16. */
    size_t (*find_at_least)(const float *x, size_t count, float bar, uint16_t *places);
    /* With `keep`, also z = e^(z - top). */
    softmax_sums (*exponentiate)(float *z, size_t count, float top, bool keep);
    /* Rounds to float16, saturating at its largest value. `out` has room for whole panels. */
    void (*narrow)(const float *x, size_t count, uint16_t *out);
    /* Dequantize to out [lines, PANEL]. Keys have a scale for each place in a line, and a byte holds codes of adjacent
     * lines. Values have a scale for each of PAGE_TOKENS lines, and a byte holds codes half a line apart. */
    void (*expand_keys)(const code_lines *from, float *out);
    void (*expand_values)(const code_lines *from, float *out);
    void (*delta_rule)(const delta_step *step);
} row_kernels;

typedef struct {
    const char *name;
    bool (*supported)(void);
    const float_kernels *floats;
    const integer_kernels *integers;
    const row_kernels *rows;
    const int16_kernels *int16; /* NULL where floats are as fast */
} kernel_set;

/* NULL or "auto" gives the best set that this CPU runs. */
gesso_status kernel_set_find(const char *name, const kernel_set **out, gesso_error *err);

extern const float_kernels portable_floats, avx2_floats, avx512_floats, neon_floats;
extern const integer_kernels portable_integers, avx2_integers, avx512_integers, neon_integers;
extern const int16_kernels avx2_int16, avx512_int16;
extern const row_kernels portable_rows, avx2_rows, avx512_rows, neon_rows;

/* Before version 16, Clang's arm_neon.h hides the dot product from functions that ask for it by attribute. */
#if defined(__aarch64__) && (defined(__ARM_FEATURE_DOTPROD) || !defined(__clang__) || __clang_major__ >= 16)
#define HAVE_NEON_KERNELS
#endif
