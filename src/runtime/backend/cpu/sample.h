/* Samples one row of logits, giving a row_choice. Any thread may call these, with a list of its own. */
#pragma once

#include "runtime/backend/cpu/ranking.h"

/* Applies the bias, the penalties and the mask to capped logits [vocabulary]. */
void edit_logits(const sampling *how, float *logits, size_t vocabulary);

/* `z` [vocabulary] is output number `output` of the span, edited and divided; `list` is scratch [vocabulary]. The
 * tokens that XTC drops are masked in z. */
row_choice choose_token(const row_kernels *kernels, const span *s, size_t output, float *z, size_t vocabulary,
                        candidate *list);

/* The filters of choose_token: lists the tokens that may be picked, each with its score before Gumbel noise as its
 * value, and returns how many there are. `sums` are the softmax sums of z. */
size_t score_tokens(ranking *r, const sampling *how, float *z, softmax_sums sums);
