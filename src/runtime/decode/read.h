/* The decoder that reads what a model makes of several continuations of one prompt, and writes no reply. They share the
 * prompt's cache, and a pass, and none sees another. */
#pragma once

#include "runtime/decode/decoder.h"

/* A continuation: a canvas for a diffusion model, else a few causal tokens. Only its slots go through the head. */
typedef struct {
    int32_t *tokens; /* [rows] */
    size_t rows;
    const uint32_t *slots; /* [slot_count] rows, rising */
    size_t slot_count;
    logprob_query logprobs; /* of the slots */
} probe;

typedef struct {
    const int32_t *tokens; /* what the probes follow. As far as it extends the last round's, the cache is kept */
    size_t count;
    const probe *probes; /* canvases are of one width */
    size_t probe_count;
} read_round;

typedef struct {
    read_round first;
    /* Passes over each canvas. After each but the last, its slots take their best tokens, and the next is conditioned
     * on it. 1 unless the model self-conditions. */
    size_t steps;
    size_t resume_point; /* as in gesso_request_options */
    /* Called on the engine's thread when a round's logprobs are in. It sets the next round, or leaves it zero. */
    gesso_status (*next)(void *context, read_round *out, gesso_error *err);
    void *context;
} read_script;

/* A round's probes are borrowed until `next`, or the listener's `end`. */
gesso_status read_new(const decoder_model *m, const read_script *script, const listener *to, decoder **out,
                      gesso_error *err);
