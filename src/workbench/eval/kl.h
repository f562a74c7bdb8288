/* The KL divergence of one model's predictions from another's. The two may be on different devices, so their logits
 * meet on the host, a slice of positions at a time. */
#pragma once

#include "workbench/eval/corpus.h"
#include "workbench/eval/measurement.h"

/* KL(softmax(reference) || softmax(candidate)), in nats. Equal logits give exactly 0. */
double kl_divergence(const float *reference, const float *candidate, size_t vocabulary);

typedef struct {
    const gesso_model *reference, *candidate; /* with a prefix cache, a long prompt's slices do not repeat its start */
    const passages *prompts;
    size_t threads;       /* for the sums; 0: all */
    size_t slice_bytes;   /* of each side's logits; 0: the default */
    gesso_progress watch; /* counts positions */
} kl_options;

/* An item is a prompt, and its score is its mean divergence. */
gesso_status kl_measure(const kl_options *options, measurement *out, gesso_error *err);
