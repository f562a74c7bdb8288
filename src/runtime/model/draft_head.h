/* A draft head guesses a token from the token before it, and from its target's last hidden state before that one. It
 * is a small model that runs on its target's backend, and whose attention uses its target's KV cache pages:
 *
 * - Gemma 4's assistant has no keys or values. It reads those of the target's layers.
 * - Qwen3.5's multi-token prediction (MTP) head has its own, which the pages hold as one more layer. So the prefix
 *   cache, preemption and the memory budget cover them.
 *
 * Used by the thread that runs the target. */
#pragma once

#include <string.h>

#include "runtime/model/model.h"

/* An assistant may group the vocabulary into clusters, and then scores only the tokens of the best few. */
typedef struct {
    const matrix *centroids; /* [clusters, hidden], or NULL */
    size_t kept;
    uint32_t *tokens; /* [clusters, vocabulary / clusters] */

    /* On the device. */
    uint32_t *device_tokens;
    void *scores; /* activations [clusters] */
} token_clusters;

struct draft_head {
    gesso_draft_kind kind;
    model *own;               /* its program's input is the hidden states, as activations [rows, the target's hidden] */
    const matrix *projection; /* turns its output into its next step's input; NULL if that is the output itself */
    token_clusters clusters;

    /* Of an MTP head: the batch that follows its target's. */
    span *spans;
    int32_t *tokens;
};

static inline bool model_has_mtp(const model *m) { return m->draft_head && m->draft_head->kind == GESSO_DRAFT_MTP; }

static inline bool options_refuse_draft_head(const gesso_model_options *o) {
    return o->draft_model && strcmp(o->draft_model, "none") == 0;
}

/* Whether the options that described `m` name a draft model that runs as a model of its own. */
static inline bool options_name_draft_model(const gesso_model_options *o, const model *m) {
    return o->draft_model && !options_refuse_draft_head(o) && !m->draft_head;
}

/* The parts of model_measure, model_load and model_free. The target's matrices must be loaded first. */
size_t draft_head_scratch_bytes(const draft_head *h, const backend *be, const backend_limits *limits);
gesso_status draft_head_load(const model *target, gesso_error *err);
void draft_head_free(draft_head *h); /* accepts NULL */

/* Runs one row. Its token is the one after `row->position`, and `state` is the target's hidden state at that position,
 * on the device. With a NULL state it goes on from its last step: an assistant at the same position, and an MTP head
 * at the next. */
gesso_status draft_head_step(const model *target, const void *state, span *row, gesso_error *err);
/* Runs a prepared batch of a target that has an MTP head, and caches that head's keys and values for every row. */
gesso_status draft_head_run_with_target(const model *target, batch *work, backend_pass *pass, gesso_error *err);
