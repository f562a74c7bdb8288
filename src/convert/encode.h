/* Turns a module's rows into their planned format, with any adapter added. */
#pragma once

#include "base/pool.h"
#include "checkpoint/affine.h"
#include "convert/plan.h"

static inline size_t encoded_row_bytes(const planned_module *m) {
    return m->from.in->cols * (m->bits ? m->bits : 8 * dtype_bytes(m->type)) / 8;
}

/* Of a row's scales, and again of its biases. */
static inline size_t factor_row_bytes(const planned_module *m) {
    return m->bits ? m->from.in->cols / m->group * dtype_bytes(m->type) : 0;
}

/* Where the first row of a run goes. */
typedef struct {
    unsigned char *values, *scales, *biases;
} encoded_rows;

gesso_status encode_rows(pool *team, const adapter *fused, const planned_module *m, size_t first, size_t count,
                         encoded_rows out, gesso_error *err);

/* ---- Its parts ---- */

/* Adds what the adapter adds to a row of the module: values [cols]. */
void encode_add_change(const adapter *fused, const planned_module *m, size_t row, float *values);
/* Quantizes the group that starts at column `first`, by the module's rule. */
affine_factors encode_group(const planned_module *m, const float *row, size_t first, uint8_t *codes);
