/* Reduces one row of logits to a row_choice. Any thread may call this. */
#pragma once

#include "backend/cpu/kernels.h"

/* `z` [vocabulary] is output number `output` of the span, capped and divided. If the span has a signal_out, z becomes
 * softmax(z). */
row_choice choose_token(const row_kernels *kernels, const span *s, size_t output, float *z, size_t vocabulary);
