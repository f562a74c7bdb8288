/* GPTQ's and AWQ's layouts. Both store a matrix transposed, with its codes and zero points packed into 32-bit words:
 *
 *   qweight  GPTQ: [cols * bits / 32, rows].  AWQ: [cols, rows * bits / 32]
 *   qzeros   [groups, rows * bits / 32]
 *   scales   [groups, rows]
 *   g_idx    GPTQ: [cols], each column's group
 *
 * A word of AWQ's holds its even rows first, and then its odd ones. Any number of threads may read at once. */
#pragma once

#include "runtime/checkpoint/weight.h"

enum { GPTQ_SCATTERED_GROUPS_MAX = 1024 };

static inline size_t gptq_stored_bits(const weight *w) { return w->scattered.of_columns ? w->scattered.bits : w->bits; }

/* For these, `w->packing` is set, and `row` is a stored row. */

/* codes [count], a byte each. `col` and `count` are multiples of 8. */
void gptq_read_codes(const weight *w, size_t row, size_t col, size_t count, uint8_t *codes);
/* scales and biases [count], of consecutive groups from column `col` on. */
void gptq_read_factors(const weight *w, size_t row, size_t col, size_t group, size_t count, float *scales,
                       float *biases);
/* The values of a matrix whose groups are scattered: out [count]. `col` and `count` are multiples of 8. */
void gptq_read_scattered(const weight *w, size_t row, size_t col, size_t count, float *out);
