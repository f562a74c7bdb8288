/* Quantizes or casts a module's rows to their planned format, with any LoRA delta added. */
#pragma once

#include "base/thread_pool.h"
#include "workbench/convert/plan.h"

static inline size_t encoded_row_bytes(const planned_module *m) {
    return m->from.in->cols * (m->bits ? m->bits : 8 * dtype_bytes(m->type)) / 8;
}

/* The bytes of one row's scales. Its biases take as many again. */
static inline size_t factor_row_bytes(const planned_module *m) {
    return m->bits ? m->from.in->cols / m->group * dtype_bytes(m->type) : 0;
}

/* Where the first row of a run goes. */
typedef struct {
    unsigned char *values, *scales, *biases;
} encoded_rows;

gesso_status quantize_rows(thread_pool *team, const adapter *fused, const planned_module *m, size_t first, size_t count,
                           encoded_rows out, gesso_error *err);

/* ---- Its parts ---- */

/* Adds what the adapter adds to a row of the module: values [cols]. */
void encode_add_change(const adapter *fused, const planned_module *m, size_t row, float *values);
/* Encodes the module's row `number` from row [2, cols], whose first half holds it. Both halves are overwritten. False
 * if a value is not finite. */
bool quantize_row(const planned_module *m, size_t number, float *row, encoded_rows out);
/* Encoded rows as a weight that can be read or loaded. */
weight quantized_weight(const planned_module *m, encoded_rows at, size_t rows);
