/* The decoder that gives what a model predicts along a text, and writes no reply. Results go to the caller's memory,
 * which must last until the listener's `end`. */
#pragma once

#include "runtime/decode/decoder.h"

/* Row i is the model's prediction of what follows tokens[i]. The outputs are the rows from `first_row` on. */
typedef struct {
    const int32_t *tokens;
    size_t count;
    size_t first_row;
    logprob_query logprobs;
    float *logits;       /* [outputs, vocabulary], or NULL */
    bool causal;         /* a diffusion model may score it, as it would decode causally */
    bool keep;           /* in the prefix cache, for later texts that start alike */
    size_t resume_point; /* as in gesso_request_options */
} score_request;

gesso_status score_new(const decoder_model *m, const score_request *request, const listener *to, decoder **out,
                       gesso_error *err);
