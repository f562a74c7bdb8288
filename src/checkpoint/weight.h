/* Weight matrices as checkpoints store them, and readers that hide the difference between formats.
 * Any number of threads may read at once. */
#pragma once

#include <stdbool.h>

#include "checkpoint/tensor.h"

typedef enum {
    WEIGHT_FLOAT,  /* values: f32, f16 or bf16 */
    WEIGHT_AFFINE, /* MLX: value = scale * code + bias, by groups along a row; scales are often negative */
} weight_format;

/* Consecutive rows of one stored matrix. */
typedef struct {
    weight_format format;
    size_t first_row, rows, cols;
    size_t bits, group;    /* affine: 2, 3, 4, 5, 6 or 8; 32, 64 or 128, which divides cols */
    tensor values;         /* [stored rows, cols]; affine: U32 [stored rows, cols * bits / 32], lowest bit first */
    tensor scales, biases; /* affine: [stored rows, cols / group] */
} weight;

/* Weights of equal width, one below the other: q, k and v; gate and up; the experts of a layer. Their formats may
 * differ. The stack's own format is the smallest that holds every part exactly. */
typedef struct {
    weight *parts;
    size_t part_count;
    size_t rows, cols;
    weight_format format; /* affine only if every part is */
    size_t bits, group;   /* affine: the most bits and the smallest group of any part */
    dtype type;           /* of the values, or if affine of the scales; F32 if the parts differ */
} weight_stack;

/* The stack borrows `parts`. */
weight_stack weight_stack_of(weight *parts, size_t count);
/* The part that holds a row of the stack; *row becomes the row's number in that part's stored matrix. */
const weight *weight_stack_find(const weight_stack *stack, size_t *row);
/* One row's values: out [cols]. */
void weight_stack_read_floats(const weight_stack *stack, size_t row, float *out);
/* One row of an affine stack: codes [cols], a byte each; scales and biases [cols / stack->group]. */
void weight_stack_read_codes(const weight_stack *stack, size_t row, uint8_t *codes, float *scales, float *biases);
/* tensor_release for a range of the stack's rows. */
void weight_stack_release(const weight_stack *stack, size_t first_row, size_t rows);
