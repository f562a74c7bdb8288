/* Speculative decoding's drafts: where they come from, and how many are worth verifying. autoregressive.c verifies
 * them, so a draft can change a reply's speed but never its tokens. */
#pragma once

#include "base/error.h"
#include "runtime/sample/sampling.h"

enum { NO_DRAFT = -1, CONFIDENCE_LEVELS = 4 };

typedef struct {
    int32_t token;     /* or NO_DRAFT */
    size_t confidence; /* below CONFIDENCE_LEVELS. A higher one should be accepted more often */
} draft_token;

typedef struct draft_source draft_source;

/* The first member of each source's own struct. */
struct draft_source {
    /* Guesses the token after these, the last of which may be its own guesses. `how` is how the target will sample. */
    draft_token (*next)(draft_source *s, const int32_t *tokens, size_t count, const sampling *how);
    /* Only the first `count` of the tokens that it was last given are in the sequence. May be NULL. */
    void (*commit)(draft_source *s, size_t count);
    void (*free)(draft_source *s);
    size_t longest; /* its longest draft, unless the request fixes the length */
    float cost;     /* of a call of `next`, in decode steps of the target */
    size_t bytes;   /* of host memory */
};

/* Prompt lookup: drafts what followed the sequence's last tokens earlier in it, or in the request's prediction. */
gesso_status ngram_source_new(const gesso_request_options *options, draft_source **out, gesso_error *err);

/* Learns how often a request's guesses are right. It also hears of guesses that were not worth a row, so it notices
 * for free when they become good. */
typedef struct {
    float of_level[CONFIDENCE_LEVELS], overall;
    size_t idle_rounds; /* since the last guess */
} acceptance;

acceptance acceptance_prior(void);
void acceptance_update(acceptance *a, draft_token guess, bool right);

/* A round so far: the chance that all its drafts are accepted, the tokens that it should give, and its cost in steps.
 */
typedef struct {
    float reach, tokens, cost;
} round_estimate;

/* Whether spending `cost` more on a token with this chance of being right raises the round's tokens per step. */
static inline bool round_gains(round_estimate r, float chance, float cost) {
    return r.reach * chance * r.cost > cost * r.tokens;
}
