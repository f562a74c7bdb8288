/* How much to draft: what a draft costs, and how likely it is to be accepted. The costs are estimates and not timings,
 * so the same requests, one after another, draft alike each time. */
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

/* What a GPU's step costs for going without lookahead, in tokens. */
static inline float stall_cost(const draft_load *load) { return load->costs.mixed * (float)load->requests; }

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
} draft_record;

static inline draft_record draft_record_prior(void) {
    return (draft_record){.of_level = {0.1f, 0.3f, 0.6f, 0.9f}, .overall = 0.7f};
}

/* Moving averages. A level's follows quickly, since a reply may begin or stop copying at any token. Guesses that were
 * not worth a row count too, so it shows for free when they become good. */
static inline void draft_record_guess(draft_record *r, draft_token guess, bool right) {
    r->of_level[guess.confidence] += ((float)right - r->of_level[guess.confidence]) / 8;
    r->overall += ((float)right - r->overall) / 16;
}

/* ---- What drafting may lose ---- */

/* An account of a source, in tokens: what its drafts have gained lately, less their cost. The source rests while that
 * is below -DRAFT_OVERDRAFT. A request has an account, and so has the model for each kind of source, or else every
 * short reply would pay anew to learn that the source is useless. Both start from zero. */
typedef struct {
    float balance;
    float planned; /* of the model's: what other requests' tries will cost in the pass that is being planned */
} draft_account;

/* Each round writes off this much debt, which is thus the share of the time that a useless source can take. The model's
 * is the larger, so that one request's debt is soon out of the next one's way. */
static const float REQUEST_ALLOWANCE = 0.005f, MODEL_ALLOWANCE = 0.01f;
static const float DRAFT_OVERDRAFT = 1;
static const float DRAFT_SAVINGS_MAX = 15; /* bounds what a source can waste after a good run */

static inline void draft_account_round(draft_account *a, float gain, float allowance) {
    const float balance = a->balance + gain;
    a->balance = balance < 0 ? fminf(balance + allowance, 0) : fminf(balance, DRAFT_SAVINGS_MAX);
}

static inline bool draft_account_has_gained(const draft_account *a) { return a->balance > 0; }
static inline bool draft_account_is_open(const draft_account *a) { return a->balance - a->planned > -DRAFT_OVERDRAFT; }
