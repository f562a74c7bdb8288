/* Perplexity over rows of tokens. The backend reduces each position's logits to the next token's logprob, so memory
 * does not grow with the vocabulary. */
#pragma once

#include "workbench/eval/corpus.h"
#include "workbench/eval/measurement.h"

typedef struct {
    size_t sequence_length, num_samples; /* the `length` and `most` of corpus_rows */
    uint64_t seed;
    size_t batch_size; /* the rows that are queued at once */
    gesso_decoding decoding;
} perplexity_settings;

/* An item is a row, and its score is its mean loss. */
gesso_status perplexity_measure(gesso_model *model, data_file *text, perplexity_settings settings,
                                gesso_progress progress, measurement *out, gesso_error *err);
