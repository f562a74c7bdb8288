/* What any measurement of quality yields: the figures for the user, and what is needed to compare it with another. */
#pragma once

#include <math.h>

#include "base/json.h"

/* Starts as {0}; release it with measurement_free, however the measurement ended. */
typedef struct {
    const char *task; /* a task's name, "perplexity", "kl" or "capability" */
    size_t count;     /* of the items that were scored */
    json_t *report;
    json_t *files;   /* the SHA-256 of each data file, by its name */
    json_t *scores;  /* each item's, by its key */
    json_t *repeats; /* how often each content has occurred */
} measurement;

/* An item's key is a digest of its content. So two runs pair up on just the items that they share, wherever those
 * stood and however their files were saved. */
gesso_status measurement_add_item(measurement *m, const void *content, size_t bytes, double score, gesso_error *err);
/* A pipe cannot be read again, so its digest is null. */
gesso_status measurement_add_file(measurement *m, const char *path, const char *name, gesso_error *err);
/* Takes the reference. NULL, which a failed json_pack gives, is reported as lack of memory. */
gesso_status measurement_report(measurement *m, json_t *figures, gesso_error *err);
void measurement_free(measurement *m);

/* A mean and its standard error, gathered one value at a time by Welford's method. Starts as {0}. */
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
