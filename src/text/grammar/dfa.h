/* NFAs and DFAs over code points, which enforce a string's regular expressions. */
#pragma once

#include "base/error.h"

enum { CODE_POINT_MAX = 0x10FFFF };

/* What an edge that reads no character has for its `low`. */
enum { EDGE_FREE = -1, EDGE_AT_START = -2, EDGE_AT_END = -3 };

typedef struct {
    uint32_t from, to;
    int32_t low, high;
} nfa_edge;

/* State 0 is the start. Once `goal` is reached, the text is accepted whatever follows. */
typedef struct {
    nfa_edge *edges;
    size_t edge_count, edge_capacity;
    uint32_t state_count, goal;
} nfa;

/* State 0 is the start. A class is a run of code points that every state treats alike. */
typedef struct {
    uint32_t *bounds; /* [class_count + 1], rising: where each class starts */
    size_t class_count, state_count;
    uint32_t *next; /* [state_count, class_count] */
    bool *accepts;  /* [state_count] */
} dfa;

/* An automaton can be exponentially larger than its description, so these two draw on `*budget`, in simple steps, and
 * fail when it runs out. On failure *out holds nothing. dfa_from_nfa reorders the NFA's edges. */
gesso_status dfa_from_nfa(nfa *n, size_t *budget, dfa *out, gesso_error *err);
gesso_status dfa_intersect(const dfa *a, const dfa *b, size_t *budget, dfa *out, gesso_error *err);
void dfa_negate(dfa *d);
void dfa_free(dfa *d);

size_t dfa_class_of(const dfa *d, uint32_t code);

static inline uint32_t dfa_next(const dfa *d, uint32_t state, size_t column) {
    return d->next[state * d->class_count + column];
}

/* Takes `cost` from the budget, or empties it and returns false. */
static inline bool budget_spend(size_t *budget, size_t cost) {
    *budget = cost < *budget ? *budget - cost : 0;
    return *budget > 0;
}
