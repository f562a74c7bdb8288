/* Answers a span's logprob_query for one row of logits. Any thread may call this. */
#pragma once

#include "runtime/backend/cpu/kernels.h"

/* Subtracted in turn, so that a large logit costs its logprob no precision. */
typedef struct {
    float peak, log_mass;
} log_softmax;

static inline float logprob_of(log_softmax scale, float logit) { return logit - scale.peak - scale.log_mass; }

/* Answers all but of_picks. `logits` [vocabulary] is output number `output` of the span, before the divisor. It is left
 * as it is. */
log_softmax answer_logprobs(const row_kernels *kernels, const logprob_query *query, size_t output, float *logits,
                            size_t vocabulary);
