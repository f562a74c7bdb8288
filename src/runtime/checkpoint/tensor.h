/* A run of stored values: part of a mapped file, or synthetic values that are computed as they are read.
 * Reading changes nothing, so any number of threads may read at once. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum {
    DTYPE_F32,
    DTYPE_F16,
    DTYPE_BF16,
    DTYPE_E4M3,
    DTYPE_E8M0,
    DTYPE_U8,
    DTYPE_U32, /* or I32: both hold packed codes */
    DTYPE_OTHER,
} dtype;

static inline bool dtype_is_wide_float(dtype type) { return type <= DTYPE_BF16; }

static inline size_t dtype_bytes(dtype type) {
    return type == DTYPE_F32 || type == DTYPE_U32 ? 4 : type == DTYPE_F16 || type == DTYPE_BF16 ? 2 : 1;
}

/* Synthetic U8 and U32 values are random, or U8 ones all the mean if there is one. Synthetic BF16 and E4M3 values are
 * gain * (mean + spread * u), with u uniform in [-1, 1). The gain is 1, except in a skewed MoE router, where it falls
 * with the row's rank. */
typedef struct {
    uint64_t seed;
    float mean, spread;
    uint32_t skewed_rows; /* the number of rows that keep a useful gain; 0: no skew */
    bool zipf;            /* the skew is that of a vocabulary, and not of a router */
    uint32_t rows, row_length;
} tensor_recipe;

/* How a converter has moved rows or columns, which reading undoes. From value `start` on, readers get runs of `unit`
 * values as [any, outer, inner], which are stored as [any, inner, outer]. A unit of 0 means that nothing has moved. */
typedef struct {
    size_t start, unit, outer, inner;
} tensor_order;

/* Readers get [any, rows, cols], and these are the distances in storage, in values. Without rows it is all dense. */
typedef struct {
    size_t rows, cols;
    size_t matrix_stride, row_stride, col_stride;
} tensor_strides;

typedef struct {
    dtype type;
    const unsigned char *data; /* possibly unaligned; NULL when synthetic */
    bool unmapped;             /* `data` is ordinary memory, which cannot be released and read again */
    tensor_recipe recipe;
    tensor_order order;
    tensor_strides view;
} tensor;

/* The place in storage of the value that readers get as this number. */
static inline size_t tensor_stored_index(const tensor *t, size_t index) {
    const tensor_order *o = &t->order;
    if (!o->unit || index < o->start) return index;
    const size_t run = (index - o->start) / o->unit % (o->outer * o->inner);
    return index - run * o->unit + (run % o->inner * o->outer + run / o->inner) * o->unit;
}

/* Copies `count` values, from number `first` on, in their stored type. For DTYPE_OTHER both count bytes,
 * as they are stored. */
void tensor_read(const tensor *t, size_t first, size_t count, void *out);
/* The same, widened to float32. Not for packed codes. */
void tensor_read_floats(const tensor *t, size_t first, size_t count, float *out);
/* Rounds values to f32, f16 or bf16, and stores them as that. `out` may be `values`. */
void floats_narrow(const float *values, size_t count, dtype type, void *out);
/* Says that these values have been copied elsewhere, so their pages need not stay resident. */
void tensor_release(const tensor *t, size_t first, size_t count);
