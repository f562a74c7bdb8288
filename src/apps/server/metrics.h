/* What the server counts for Prometheus, and the text format that it reads. Any thread may call these. */
#pragma once

#include "apps/server/request_log.h"
#include "base/buffer.h"

typedef struct metrics metrics;

typedef enum { COUNT_PROMPT_TOKENS, COUNT_CACHED_TOKENS, COUNT_GENERATED_TOKENS, COUNT_ABANDONED, COUNTERS } counter;
typedef enum { FIRST_TOKEN_SECONDS, REQUEST_SECONDS, BLOCK_STEPS, STEP_SECONDS, HISTOGRAMS } histogram;

metrics *metrics_new(void);    /* NULL if memory runs out */
void metrics_free(metrics *m); /* accepts NULL */

void metrics_add(metrics *m, counter which, size_t amount);
void metrics_observe(metrics *m, histogram which, double value);
void metrics_count_answer(metrics *m, unsigned status);
/* Adds a request that has ended to its route's counts. */
void metrics_count_request(metrics *m, const request_record *r);

void metrics_write(metrics *m, buffer *out);
/* One value that is kept elsewhere. A name that ends in "_total" is a counter, and any other a gauge. */
void metrics_write_value(buffer *out, const char *name, const char *help, size_t value);
/* The same for a value that each model has: one heading, and then a line for each. */
void metrics_write_heading(buffer *out, const char *name, const char *help);
void metrics_write_of_model(buffer *out, const char *name, const char *model, size_t value);
