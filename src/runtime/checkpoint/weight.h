/* Weight matrices as checkpoints store them, and readers that hide the difference between formats.
 * Any number of threads may read at once. */
#pragma once

#include <stdbool.h>

#include "runtime/checkpoint/tensor.h"

/* A code is the stored bits of one quantized value, which dequantizes to scale * (what the code stands for) + bias.
 * Scales are often negative. "Factors" are the scales and the biases together. */
typedef enum {
    WEIGHT_FLOAT,  /* f32, f16 or bf16, with no scale */
    WEIGHT_AFFINE, /* INT2 to INT8, unsigned: MLX affine, compressed-tensors' INT4 and INT8, and most of GGUF */
    WEIGHT_E2M1,   /* FP4, with no bias: NVFP4 and MXFP4 */
    WEIGHT_E4M3,   /* FP8, with no bias: per tensor, channel or block, and MXFP8 */
} weight_format;

/* One scale or bias for each block of a stored matrix. Each expert's blocks start afresh, and its last ones may be cut
 * short.
 */
typedef struct {
    tensor values;
    size_t block_rows, block_cols; /* 0: there are no such numbers */
    size_t across;                 /* blocks in a row */
    size_t expert_rows, expert_stride;
} block_grid;

/* A grid with a number for each `group` columns of every row. */
static inline block_grid grid_of_groups(tensor values, size_t cols, size_t group) {
    return (block_grid){values, 1, group, cols / group, 1, cols / group};
}

typedef enum {
    BIAS_NONE,
    BIAS_STORED,      /* `biases` lie as the scales do */
    BIAS_CENTRE,      /* the code 2^(bits - 1) stands for zero */
    BIAS_ZERO_POINTS, /* `biases` are the codes that stand for zero, packed down the columns of the scales */
} bias_kind;

typedef enum {
    PACKING_ROWS,
    /* The rest lie as gptq.h says. */
    PACKING_GPTQ, /* its zero points are stored less 1 */
    PACKING_GPTQ_V2,
    PACKING_AWQ,
} weight_packing;

/* Consecutive rows of one stored matrix. */
typedef struct {
    const char *module; /* its name, which belongs to the checkpoint */
    weight_format format;
    size_t experts; /* of the stored matrix, if it has that axis; else 0 */
    size_t first_row, rows, cols;
    size_t bits;   /* of a code */
    tensor values; /* [stored rows, cols]; codes are one stream of bits, the lowest first */
    weight_packing packing;
    /* GPTQ's g_idx, if a group's columns are not side by side. No kernel takes that, so the readers of codes quantize
     * the values again, and `bits` is 8 whatever the stored codes have. */
    struct {
        const unsigned char *of_columns;
        size_t bits;
    } scattered;
    block_grid scales;
    /* Scales are times global_gain * global, or with `global_divides` over it. It is constant along a row. */
    block_grid global;
    float global_gain;
    bool global_divides;
    bias_kind bias;
    tensor biases;
    /* GGUF's quantized types: `values` are the bytes of blocks, which hold their own factors. The members above then
     * describe the codes and factors that the readers below make of them. */
    const struct block_format *blocks;
} weight;

/* Weights of equal width that one matmul takes as a single matrix: fused QKV, fused gate and up, or an MoE layer's
 * experts. Their formats may differ. The stack's own format is the smallest that holds every part exactly, and that
 * kernels can tile. GGUF's blocks alone are held less exactly: their factors as f16, or if they are stacked with
 * another format, their values. */
typedef struct {
    weight *parts;
    size_t part_count;
    size_t rows, cols;
    weight_format format; /* quantized only if every part is so in the same way */
    size_t bits;          /* the most of any part */
    size_t group;         /* columns that share a scale in every part: 32, 64 or 128, or for E2M1 also 16 */
    dtype type;           /* of the values, or of an affine stack's scales and biases; F32 if nothing less will do */
} weight_stack;

/* The most columns, up to 128, that every scale covers whole and that divide the row. */
size_t weight_group(const weight *w);
/* How many of the elements of `values` make a row. */
size_t weight_row_elements(const weight *w);
/* A row's floats in their stored type, or its codes as one stream of bits, take this many bytes. */
static inline size_t weight_packed_bytes(const weight *w) {
    return w->format == WEIGHT_FLOAT ? w->cols * dtype_bytes(w->values.type) : w->cols * w->bits / 8;
}
/* Stored rows in that form: out [rows, weight_packed_bytes]. If they are quantized, also their scales and biases
 * [rows, cols / weight_group]. */
void weight_read_packed(const weight *w, size_t row, size_t rows, void *out, float *scales, float *biases);

/* The stack borrows `parts`. */
weight_stack weight_stack_of(weight *parts, size_t count);
/* The part that holds a row of the stack; *row becomes the row's number in that part's stored matrix. */
const weight *weight_stack_find(const weight_stack *stack, size_t *row);
/* One row's values: out [cols]. */
void weight_stack_read_floats(const weight_stack *stack, size_t row, float *out);
/* One row of a quantized stack: codes [cols], a byte each; scales and biases [cols / stack->group]. */
void weight_stack_read_codes(const weight_stack *stack, size_t row, uint8_t *codes, float *scales, float *biases);
/* tensor_release for a range of the stack's rows. */
void weight_stack_release(const weight_stack *stack, size_t first_row, size_t rows);
