/* A mean and its standard error, gathered one value at a time by Welford's method. */
#pragma once

#include <math.h>
#include <stddef.h>

/* Starts as {0}. */
typedef struct {
    size_t count;
    double mean;
    double squares; /* of the distances from the mean */
} moments;

static inline void moments_add(moments *m, double value) {
    const double distance = value - m->mean;
    m->mean += distance / (double)++m->count;
    m->squares += distance * (value - m->mean);
}

/* sd / sqrt(n), where sd divides by n - 1; 0 for a single value. */
static inline double standard_error(moments m) {
    return m.count < 2 ? 0 : sqrt(m.squares / (double)(m.count - 1) / (double)m.count);
}
