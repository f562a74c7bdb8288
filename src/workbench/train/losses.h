/* The losses, as functions of log-probabilities. docs/training.md has the formulas. */
#pragma once

#include "workbench/train/options.h"

/* One sequence's outputs. */
typedef struct {
    const float *logprobs;
    const float *reference; /* the base's, for DPO */
    float *slopes;          /* gets dL/dlogprob */
    size_t count;
    size_t response;     /* the last so many; the others are the prompt's */
    const bool *learned; /* [count]: the outputs that SFT counts; NULL: all */
} scored;

/* Weighted sums over examples. Starts as {0}. */
typedef struct {
    double loss, accuracy, margin;
    size_t tokens; /* that went through the model */
} tally;

/* Adds an example's loss times `weight`: of each token for SFT, which has one side, and of the pair for the others. */
void loss_add(const train_options *o, const scored *sides, double weight, tally *sum);
