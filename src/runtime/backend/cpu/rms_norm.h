/* RMSNorm of one row. */
#pragma once

#include <math.h>

#include "runtime/backend/backend.h"

static inline float dot_product(const float *a, const float *b, size_t count) {
    enum { CHAINS = 16 }; /* independent sums, which the compiler may keep in vectors */
    float sums[CHAINS] = {0}, total = 0;
    size_t i = 0;
    for (; i + CHAINS <= count; i += CHAINS)
        for (size_t j = 0; j < CHAINS; j++) sums[j] += a[i + j] * b[i + j];
    for (; i < count; i++) total += a[i] * b[i];
    for (size_t j = 0; j < CHAINS; j++) total += sums[j];
    return total;
}

static inline float inverse_rms(const float *x, size_t count, float epsilon) {
    return 1 / sqrtf(dot_product(x, x, count) / (float)count + epsilon);
}

static inline void add_row(float *restrict sum, const float *restrict x, size_t count) {
    for (size_t i = 0; i < count; i++) sum[i] += x[i];
}

static inline void scale_row(float *out, const float *x, size_t count, float gain) {
    for (size_t i = 0; i < count; i++) out[i] = x[i] * gain;
}

static inline void weigh_row(float *out, const float *x, size_t count, float gain, const float *weights) {
    for (size_t i = 0; i < count; i++) out[i] = x[i] * gain * weights[i];
}

/* out = RMSNorm(x) with these weights, or a copy of x if `norm` is NULL. `out` may be `x`. */
static inline void rms_norm(float *out, const float *x, size_t count, const vector *norm, float epsilon) {
    if (norm)
        weigh_row(out, x, count, inverse_rms(x, count, epsilon), norm->data);
    else
        scale_row(out, x, count, 1);
}
