/* The sampling parameters of one row of logits, in a form that both the CPU and the GPU can apply. A request's sampler
 * writes these, and a backend's head reads them. Shared by host code and CUDA kernels. */
#pragma once

#include "runtime/sample/tone.h"
#include "text/token_set.h"

/* What the bias and the penalties do to one token's logit. */
typedef struct {
    int32_t id;
    float bias, repetition, penalty;
} logit_edit;

/* No edit takes a logit further from 0 than this, so that the sums over a row stay finite. */
#define EDITED_LOGIT_MAX 1e20f

SHARED_INLINE float logit_edit_apply(logit_edit edit, float logit) {
    const float biased = logit + edit.bias;
    const float x = (biased < 0 ? biased * edit.repetition : biased / edit.repetition) - edit.penalty;
    return isfinite(logit) ? fminf(fmaxf(x, -EDITED_LOGIT_MAX), EDITED_LOGIT_MAX) : logit;
}

/* All that is 0 or NULL is off; pointers are the host's. */
typedef struct sampling {
    /* z = mask(edit(cap(logits))) / divisor. A masked token is minus infinity, and no later step revives it. */
    const logit_edit *edits; /* [edit_count], with distinct ids */
    uint32_t edit_count;
    const uint32_t *allowed; /* a set of tokens; the others are masked. Needs a divisor of 1 */
    float divisor;

    /* 0 is greedy. Otherwise the Gumbel-max trick picks the v with the largest z[v] / temperature + Gumbel noise. For
     * output row r, that noise comes from random word r * vocabulary + v in a draw of outputs * vocabulary. */
    float temperature;
    random_key key;
    /* Where the entropies of the span's more certain rows add up to more than this, the entropy-bound sampler discards
     * the pick. So a backend need not draw that row. */
    float entropy_bound;

    /* The filters, in this order, narrow what may be picked. Equal values rank by lower id first. */
    float top_p; /* in (0, 1): the tokens that have less than this mass of softmax(z) before them */
    float min_p; /* those with at least this share of the best one's probability, or among the min_kept best */
    uint32_t min_kept;
    /* Of those with more than xtc_threshold of the mass that is left, only the least likely and the exempt stay. Not
     * with a soft_embedding_out. */
    bool xtc;
    float xtc_threshold;
    const int32_t *xtc_exempt; /* [xtc_exempt_count] */
    uint32_t xtc_exempt_count;
    uint32_t top_k; /* this many best of those left */

    const tone_curve *tone; /* its scores take the place of z / temperature and of the filters */
} sampling;

SHARED_INLINE bool sampling_edits_logits(const sampling *how) { return how->edit_count || how->allowed; }

/* Whether the draw takes more than a temperature, top-p and top-k. */
SHARED_INLINE bool sampling_shapes_draw(const sampling *how) {
    return how->temperature > 0 && (how->min_p > 0 || how->xtc || how->tone);
}

SHARED_INLINE bool sampling_exempts(const sampling *how, int32_t id) {
    for (uint32_t i = 0; i < how->xtc_exempt_count; i++)
        if (how->xtc_exempt[i] == id) return true;
    return false;
}
