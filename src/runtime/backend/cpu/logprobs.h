/* Answers a span's logprob_query for one row of logits. Any thread may call this. */
#pragma once

#include "runtime/backend/cpu/kernels.h"

/* The two are subtracted from a logit one after the other, so that a large logit costs its logprob no precision. */
typedef struct {
    float peak, log_mass;
} log_softmax;

static inline float logprob_of(log_softmax scale, float logit) { return logit - scale.peak - scale.log_mass; }

/* Fills in all of the query but of_picks. `logits` [vocabulary] is output number `output` of the span, before the
 * divisor, and is not changed. */
log_softmax answer_logprobs(const row_kernels *kernels, const logprob_query *query, size_t output, float *logits,
                            size_t vocabulary);
