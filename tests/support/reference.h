/* Random matrices in every stored format, and their matmuls in float64.
 *
 * A bound that adds up every rounding at its worst would, over thousands of terms, hide a dropped tail. Roundings are
 * independent, so they are added as the root of the sum of their squares, times MARGIN. One that is at most e has a
 * deviation of at most 0.58 e, which puts the bound at 7 deviations or more. */
#pragma once

#include "support/rig.h"

enum { MARGIN = 4 };

typedef struct {
    const char *name;
    struct {
        dtype type;         /* of the values, or of the scales; DTYPE_OTHER for GGUF's Q2_K, Q3_K, Q4_K and Q6_K */
        size_t bits, group; /* 0: floats */
        weight_format format;
    } parts[3];
    size_t part_count; /* each takes an equal share of an expert's rows */
} stored_format;

extern const stored_format format_f32, format_f16, format_bf16, format_4bit, format_8bit;
/* Those, and all the other widths, groups, types of scale and mixtures. Each suits columns in multiples of 128. */
extern const stored_format *const all_formats[];
extern const size_t all_format_count;
/* Every layout in which a GPU packs codes of 2, 3, 5 or 6 bits. Each suits columns in multiples of 256. */
extern const stored_format *const narrow_formats[];
extern const size_t narrow_format_count;

/* Fills in the source of a matrix with the given count, rows, cols, uses, gate and bias. Its outputs for inputs in
 * [-1, 1) have a deviation of about 1. It is not yet loaded. */
matrix *random_matrix(rig *r, const stored_format *format, matrix shape);
/* Makes two rows of a matrix of one part equal. */
void copy_matrix_row(matrix *m, size_t to, size_t from);
/* The most that a backend may change a weight of this matrix, as a share of the largest in its row. */
double weight_rounding(const rig *r, const matrix *m);
/* out [cols]; `row` counts through all the experts. */
void reference_row(const matrix *m, size_t row, double *out);

/* Values that carry no error. */
estimate *estimates_of(rig *r, const float *values, size_t count);
/* x [rows, cols] times one expert, with the bias and the gate: [rows, matrix_width]. */
estimate *reference_matmul(rig *r, const matrix *m, size_t expert, const estimate *x, size_t rows);
estimate reference_gate(const rig *r, activation kind, estimate g, estimate up);
/* x = RMSNorm(x), with the norm's weights if there are any. */
void reference_norm(double *x, size_t count, const vector *norm, double epsilon);

/* References are slow, so large cases repeat a few rows, in a period that divides no tile. */
size_t distinct_rows(size_t rows, size_t work_per_row);
/* [rows, cols] from values [period, cols]. */
float *repeat_rows(rig *r, const float *values, size_t period, size_t rows, size_t cols);
