/* The output head, for training. It goes through the vocabulary once, a slice at a time, with a running softmax. On the
 * way it sums the head's rows under that softmax, which is all that the gradient needs, so no logit is kept. */
#pragma once

#include "runtime/model/model.h"
#include "workbench/train/autograd.h"

enum { VOCABULARY_SLICE = 16 * PROJECT_STEP };

/* Its owner gives it memory for `rows`, the most that a pass has. */
typedef struct {
    const model *m;
    size_t rows;                          /* of the current pass */
    float *states, *sums;                 /* [rows, hidden] */
    float *logits;                        /* [rows, VOCABULARY_SLICE] */
    int32_t *targets;                     /* [rows] */
    float *gains, *host_gains;            /* [2, rows] */
    logit_summary *known, *known_on_host; /* [rows] */
} head;

/* From `states`: each row's log-probability of its target. Both are host arrays. */
void head_score(head *h, graph *g, const int32_t *targets, bool for_gradient, float *logprobs);
/* After that, from each dL/dlogprob: dL/dstates, in `sums`. */
void head_differentiate(head *h, graph *g, const float *slopes);
/* From `states`: the soft embedding for self-conditioning, in `sums`. */
void head_mix(head *h, graph *g);
