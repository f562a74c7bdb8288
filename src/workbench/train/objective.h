/* The loss of some examples, and its gradient: packs them into passes, without padding, and runs those. */
#pragma once

#include "workbench/train/examples.h"
#include "workbench/train/losses.h"
#include "workbench/train/network.h"

/* The rows that a pass needs for these examples. */
size_t objective_rows(const model *m, const train_options *o, const example_list *data);
/* The most rows that go through the model for all of them, once. */
size_t objective_tokens(const model *m, const example_list *data);

typedef struct {
    const model *m;
    const train_options *options;
    network *net;
    lora *adapter;
    int32_t pad; /* fills a canvas after the reply */
    size_t rows; /* of a pass */

    /* The current pass, which tests may read after the last one. Each array has room for `rows`. */
    training_pass pass;
    span *spans;
    bool *conditioned;
    int32_t *tokens, *targets;
    float *logprobs, *reference, *slopes;
    scored *sides;
    size_t outputs, side_count;
} objective;

/* Once the members down to `rows` are set, and the others are zero. Free it whether or not this succeeds. */
gesso_status objective_init(objective *o, gesso_error *err);
void objective_free(objective *o);

typedef struct {
    const example_list *data;
    const size_t *chosen; /* examples' numbers */
    size_t count;
    random_key key; /* of the noise and the dropout */
    bool learn;     /* with dropout, and leaving the gradient in the adapter */
    /* Optional: asked before each pass. If it says so, the run ends early with GESSO_OK, and its results are void. */
    bool (*stop)(void *context);
    void *context;
} minibatch;

gesso_status objective_run(objective *o, const minibatch *b, tally *out, gesso_error *err);

/* ---- Diffusion ---- */

typedef struct {
    size_t start, width; /* of the canvas, in its sequence */
    float noise;         /* the chance that a token is replaced */
    bool conditioned;
    random_key key;
} noisy_block;

/* The block is the one that follows the prompt. */
noisy_block noise_choose(const model *m, const sequence *s, random_key key);
/* The most rows that any choice takes. */
size_t noise_most_rows(const model *m, const sequence *s);
/* Writes [width] of each. `ids` are the sequence's. */
void noise_fill(const model *m, const noisy_block *b, const int32_t *ids, size_t length, int32_t pad, int32_t *canvas,
                int32_t *targets);
