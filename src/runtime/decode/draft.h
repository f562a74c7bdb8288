/* The sources of speculative decoding's drafts. autoregressive.c verifies them, so a draft can change a reply's speed
 * but never its tokens. */
#pragma once

#include "base/error.h"
#include "runtime/backend/batch.h"

enum { DRAFT_KINDS = GESSO_DRAFT_MTP + 1 };
enum { NO_DRAFT = -1, CONFIDENCE_LEVELS = 4, VERIFIED_ROWS_MAX = GESSO_DRAFT_TOKENS_MAX + 1 };

struct decoder;
struct decoder_model;

typedef struct {
    int32_t token;     /* or NO_DRAFT */
    size_t confidence; /* below CONFIDENCE_LEVELS. A higher one should be accepted more often */
} draft_token;

static inline draft_token draft_with_probability(int32_t token, float p) {
    return (draft_token){token, (size_t)(p > 0.3f) + (p > 0.6f) + (p > 0.9f)};
}

/* Asks for the token after the decoder's own and after the drafts that follow those in its array. */
typedef struct {
    const struct decoder *d;
    size_t drafts;       /* so far. A grammar may have dictated some, which the source was not asked for */
    bool continues;      /* the source has been asked before in this round */
    const sampling *how; /* the target will sample that token */
} draft_query;

typedef struct draft_source draft_source;

/* The first member of each source's own struct. */
struct draft_source {
    draft_token (*next)(draft_source *s, const draft_query *q);
    /* The decoder, which had `count` tokens, has accepted some drafts and sampled one token more, which may have ended
     * it. May be NULL. */
    void (*commit)(draft_source *s, const struct decoder *d, size_t count, size_t accepted);
    /* Of a source that the target itself runs for, else NULL. It gives a span of `step_rows` rows for a pass without
     * drafts, and if that has run, `absorb_step` is called in place of `commit`. */
    span (*plan_step)(draft_source *s, const struct decoder *d);
    void (*absorb_step)(draft_source *s, const struct decoder *d);
    void (*free)(draft_source *s);

    size_t step_rows;
    bool samples;       /* it reads a query's `how`, so that row's mask must be written first */
    bool mid_draft;     /* its steps so far are wasted unless it gets another */
    size_t state_bytes; /* of a hidden state, if it reads those of the sampled rows from the decoder's `states` */
    size_t longest;     /* its longest draft, unless the request fixes the length */
    float cost;         /* of a call of `next`, in decode steps of the target */
    size_t bytes;       /* of host memory */
};

/* Prompt lookup: drafts what followed the sequence's last tokens earlier in it, or in the request's prediction. */
gesso_status ngram_source_new(const gesso_request_options *options, draft_source **out, gesso_error *err);
/* A diffusion model drafts for its own causal decoding. */
gesso_status canvas_source_new(const struct decoder_model *m, const gesso_request_options *options, draft_source **out,
                               gesso_error *err);
