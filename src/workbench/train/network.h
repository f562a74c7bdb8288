/* A frozen model and its adapter on a device: the forward pass gives log-probabilities, and the backward pass the
 * adapter's gradient.
 *
 * As in gradient checkpointing, each layer's input is kept, and up to 200 MB of matmuls' results. The backward pass
 * computes the rest again, layer by layer.
 */
#pragma once

#include "base/memory_claim.h"
#include "workbench/train/stages.h"

typedef struct network network;

/* Chooses a device as serving does, and loads the model there, for passes of up to `rows`. It borrows the model and the
 * adapter. */
gesso_status network_open(model *m, lora *adapter, const gesso_model_options *where, memory_source memory, size_t rows,
                          network **out, gesso_error *err);
void network_close(network *n); /* accepts NULL */
backend *network_backend(const network *n);

/* A span's outputs are its last rows, and all of a canvas's. */
typedef struct {
    span_list work;
    const int32_t *tokens;   /* [rows] */
    const int32_t *targets;  /* one for each output */
    const bool *conditioned; /* for each span: a canvas that sees a first pass's prediction */
    adaptation with;
    bool for_gradient;
} training_pass;

/* Takes the adapter's values from the host, and zeroes its gradient. */
gesso_status network_begin_step(network *n, gesso_error *err);
/* Each output's log-probability of its target. */
gesso_status network_forward(network *n, const training_pass *p, float *logprobs, gesso_error *err);
/* Straight after that: adds to the gradient, from each output's dL/dlogprob. */
gesso_status network_backward(network *n, const training_pass *p, const float *slopes, gesso_error *err);
/* Hands the gradient to the host. */
gesso_status network_end_step(network *n, gesso_error *err);
