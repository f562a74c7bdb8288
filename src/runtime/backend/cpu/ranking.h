/* Finds a row's best tokens for top-k and top-p without sorting. A sample of the row suggests a threshold (the "bar")
 * that a few thousand tokens reach, one SIMD scan lists them, and a quickselect works on that list. The bar is lowered
 * only if the list runs out. Each thread uses a ranking of its own. */
#pragma once

#include <float.h>

#include "runtime/backend/cpu/kernels.h"

typedef struct {
    uint32_t id;
    float value;
    float mass; /* e^(value - top), where a search needs it */
} candidate;

/* The caller sets the first five members, and zeroes the rest. */
typedef struct {
    const row_kernels *kernels;
    const float *z; /* [vocabulary], with no NaN */
    size_t vocabulary;
    float top;
    candidate *list; /* room for the vocabulary */
    size_t count;    /* 0, or the number of tokens that reach `bar`: the list holds them in no order */
    float bar;
} ranking;

static inline bool ranks_before(candidate a, candidate b) {
    return (a.value > b.value) | ((a.value == b.value) & (a.id < b.id));
}

/* Every token that is not masked ranks before this one. */
#define AFTER_ALL_LIVE ((candidate){.id = UINT32_MAX, .value = -FLT_MAX})

/* The last live token that has fewer than `most_tokens`, and less than `most_mass`, before it. */
candidate ranking_last(ranking *r, size_t most_tokens, double most_mass);
/* Leaves in the list just the tokens up to `last`. Set `count` to 0 before any further search. */
void ranking_cut(ranking *r, candidate last);
/* Makes sure that the list holds every token that reaches `bar`. */
void ranking_reach(ranking *r, float bar);
