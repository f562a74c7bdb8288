/* How much to draft: what a draft costs, and how likely it is to be accepted. The costs are estimates and not timings,
 * so a request drafts alike each time that it runs alone. */
#pragma once

#include <math.h>

#include "runtime/decode/draft.h"

/* How a pass's time grows with its rows, in decode steps of one request. */
typedef struct {
    float row;
    float experts; /* the share of a step that reads a MoE's experts */
    float chosen;  /* the share of the experts that a row chooses */
    float mixed;   /* a pass that has drafts is slower by this share, whatever their number */
} pass_costs;

static inline float pass_time(const pass_costs *c, size_t rows) {
    const float experts_read = c->experts > 0 ? (1 - powf(1 - c->chosen, (float)rows)) / c->chosen : 1;
    return 1 + c->row * (float)(rows - 1) + c->experts * (experts_read - 1);
}

/* A pass gives each of its requests a token, so any time that one request adds to it costs all of them. */
typedef struct {
    pass_costs costs;
    size_t requests;
} draft_load;

/* What this time costs, in tokens. */
static inline float tokens_lost(const draft_load *load, float steps) {
    return steps * (float)load->requests / pass_time(&load->costs, load->requests);
}

/* What these rows cost, in tokens. */
static inline float rows_cost(const draft_load *load, size_t rows) {
    const float plain = pass_time(&load->costs, load->requests);
    const float added = pass_time(&load->costs, load->requests + rows) - plain + load->costs.mixed * plain;
    return rows ? tokens_lost(load, added) : 0;
}

/* A round so far: the chance that all its drafts are accepted, the tokens that it should give, and its cost. */
typedef struct {
    float reach, tokens, cost;
} round_estimate;

/* Whether spending `cost` more on a token with this chance of being right raises the round's tokens for its cost. */
static inline bool round_gains(round_estimate r, float chance, float cost) {
    return r.reach * chance * r.cost > cost * r.tokens;
}

/* What a request has learned of its source. */
typedef struct {
    float of_level[CONFIDENCE_LEVELS], overall; /* how often its guesses are right */
    float credit; /* the tokens that drafting has gained lately, less its cost. A costly source rests while in debt */
} draft_record;

static inline draft_record draft_record_prior(void) {
    return (draft_record){.of_level = {0.1f, 0.3f, 0.6f, 0.9f}, .overall = 0.7f, .credit = 1};
}

/* Moving averages. A level's follows quickly, since a reply may begin or stop copying at any token. Guesses that were
 * not worth a row count too, so it shows for free when they become good. */
static inline void draft_record_guess(draft_record *r, draft_token guess, bool right) {
    r->of_level[guess.confidence] += ((float)right - r->of_level[guess.confidence]) / 8;
    r->overall += ((float)right - r->overall) / 16;
}

/* Each round earns an allowance, which bounds what trying a useless source again and again can cost. The cap bounds
 * what a source can waste after a good run. */
static inline void draft_record_round(draft_record *r, size_t accepted, float cost) {
    const float allowance = 0.005f, cap = 16;
    r->credit = fminf(r->credit + (float)accepted - cost + allowance, cap);
}
