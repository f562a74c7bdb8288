/* Answers a span's logprob_query for one row of logits. Any thread may call this. */
#pragma once

#include "backend/cpu/kernels.h"

/* `logits` [vocabulary] is output number `output` of the span, before the divisor. It is left as it is. */
void answer_logprobs(const row_kernels *kernels, const logprob_query *query, size_t output, float *logits,
                     size_t vocabulary);
