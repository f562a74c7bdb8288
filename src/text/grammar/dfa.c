#include "text/grammar/dfa.h"

#include <stdlib.h>
#include <string.h>

#include "text/grammar/intern.h"

enum { TRANSITION_COST = 16 };

size_t dfa_class_of(const dfa *d, uint32_t code) {
    size_t first = 0;
    for (size_t count = d->class_count; count > 1; count -= count / 2)
        if (d->bounds[first + count / 2] <= code) first += count / 2;
    return first;
}

void dfa_negate(dfa *d) {
    for (size_t state = 0; state < d->state_count; state++) d->accepts[state] = !d->accepts[state];
}

void dfa_free(dfa *d) {
    free(d->bounds);
    free(d->next);
    free(d->accepts);
    *d = (dfa){0};
}

/* A table that is being filled in. Each state is found as a key, and gets its row when its turn comes. */
typedef struct {
    dfa *d;
    interner keys;
    size_t next_capacity, accepts_capacity;
    size_t *budget;
    bool failed;
} table;

/* Returns the row of the next state that has none, or NULL when the work is over. */
static uint32_t *add_row(table *t) {
    dfa *d = t->d;
    if (t->failed || t->keys.failed || d->state_count == t->keys.count) return NULL;
    if (!budget_spend(t->budget, d->class_count * TRANSITION_COST)) return NULL;
    t->failed = !ARRAY_RESERVE(d->next, t->next_capacity, (d->state_count + 1) * d->class_count) ||
                !ARRAY_RESERVE(d->accepts, t->accepts_capacity, d->state_count + 1);
    return t->failed ? NULL : d->next + d->state_count * d->class_count;
}

static gesso_status finish_table(table *t, gesso_error *err) {
    const bool failed = t->failed || t->keys.failed;
    interner_free(&t->keys);
    if (!failed && *t->budget) return GESSO_OK;
    dfa_free(t->d);
    return failed ? error_no_memory(err) : error_set(err, GESSO_UNSUPPORTED, "it needs too large an automaton");
}

/* ---- The subset construction ---- */

typedef struct {
    const nfa *n;
    size_t *first_edge; /* [states + 1] */
    uint32_t *marks;    /* [states]: the last round in which a state was added */
    uint32_t round;
    uint32_t *members; /* [states], the set in hand */
    size_t count;
    uint32_t *key; /* [states + 1]: whether the set accepts, then its members that read a character */
} subsets;

static int by_origin(const void *left, const void *right) {
    const nfa_edge *a = left, *b = right;
    return (a->from > b->from) - (a->from < b->from);
}

static void add_member(subsets *s, uint32_t state) {
    if (s->marks[state] != s->round) s->members[s->count++] = state;
    s->marks[state] = s->round;
}

/* Returns the edges that it looked at. */
static size_t close_set(subsets *s, bool at_start, bool at_end) {
    size_t work = 0;
    for (size_t i = 0; i < s->count; i++)
        for (size_t at = s->first_edge[s->members[i]]; at < s->first_edge[s->members[i] + 1]; at++, work++) {
            const nfa_edge *e = &s->n->edges[at];
            if (e->low == EDGE_FREE || (e->low == EDGE_AT_START && at_start) || (e->low == EDGE_AT_END && at_end))
                add_member(s, e->to);
        }
    return work;
}

static bool reads_a_character(const subsets *s, uint32_t state) {
    for (size_t at = s->first_edge[state]; at < s->first_edge[state + 1]; at++)
        if (s->n->edges[at].low >= 0) return true;
    return false;
}

/* Closes the set in hand, and gives the number of its state. */
static uint32_t state_of_set(subsets *s, table *t, bool at_start) {
    const size_t work = close_set(s, at_start, false);
    size_t length = 0;
    if (s->marks[s->n->goal] == s->round) /* nothing else matters any more */
        s->key[++length] = s->n->goal;
    else
        for (size_t i = 0; i < s->count; i++)
            if (reads_a_character(s, s->members[i])) s->key[++length] = s->members[i];
    sort_distinct(s->key + 1, length);
    budget_spend(t->budget, work + close_set(s, at_start, true) + length * TRANSITION_COST);
    s->key[0] = s->marks[s->n->goal] == s->round;
    return intern(&t->keys, s->key, (length + 1) * sizeof *s->key);
}

static uint32_t follow(subsets *s, table *t, uint32_t state, int32_t code) {
    const uint32_t *key = interned(&t->keys, state), *end = key + interned_length(&t->keys, state) / sizeof *key;
    s->round++;
    s->count = 0;
    for (const uint32_t *member = key + 1; member < end; member++) {
        if (*member == s->n->goal) add_member(s, *member);
        for (size_t at = s->first_edge[*member]; at < s->first_edge[*member + 1]; at++)
            if (s->n->edges[at].low <= code && code <= s->n->edges[at].high) add_member(s, s->n->edges[at].to);
        budget_spend(t->budget, s->first_edge[*member + 1] - s->first_edge[*member]);
    }
    return state_of_set(s, t, false);
}

static void construct(subsets *s, table *t) {
    const nfa *n = s->n;
    dfa *d = t->d;
    size_t bounds = 0;
    d->bounds[bounds++] = 0;
    d->bounds[bounds++] = CODE_POINT_MAX + 1;
    for (const nfa_edge *e = n->edges; e < n->edges + n->edge_count; e++) {
        s->first_edge[e->from + 1]++;
        if (e->low < 0) continue;
        d->bounds[bounds++] = (uint32_t)e->low;
        d->bounds[bounds++] = (uint32_t)e->high + 1;
    }
    for (size_t state = 0; state < n->state_count; state++) s->first_edge[state + 1] += s->first_edge[state];
    d->class_count = sort_distinct(d->bounds, bounds) - 1;

    add_member(s, 0);
    state_of_set(s, t, true);
    for (uint32_t *row; (row = add_row(t)); d->state_count++) {
        const uint32_t state = (uint32_t)d->state_count;
        d->accepts[state] = *(const uint32_t *)interned(&t->keys, state);
        for (size_t column = 0; column < d->class_count && *t->budget; column++)
            row[column] = follow(s, t, state, (int32_t)d->bounds[column]);
    }
}

gesso_status dfa_from_nfa(nfa *n, size_t *budget, dfa *out, gesso_error *err) {
    qsort(n->edges, n->edge_count, sizeof *n->edges, by_origin);
    *out = (dfa){.bounds = calloc(2 * n->edge_count + 2, sizeof *out->bounds)};
    subsets s = {.n = n,
                 .first_edge = calloc(n->state_count + 1, sizeof *s.first_edge),
                 .marks = calloc(n->state_count, sizeof *s.marks),
                 .round = 1,
                 .members = calloc(n->state_count, sizeof *s.members),
                 .key = calloc(n->state_count + 1, sizeof *s.key)};
    table t = {.d = out, .budget = budget, .failed = !out->bounds || !s.first_edge || !s.marks || !s.members || !s.key};
    if (!t.failed && budget_spend(budget, n->edge_count * TRANSITION_COST)) construct(&s, &t);
    free(s.first_edge);
    free(s.marks);
    free(s.members);
    free(s.key);
    return finish_table(&t, err);
}

/* ---- Intersection, by the product construction ---- */

gesso_status dfa_intersect(const dfa *a, const dfa *b, size_t *budget, dfa *out, gesso_error *err) {
    const size_t bounds = a->class_count + b->class_count + 1;
    *out = (dfa){.bounds = calloc(bounds, sizeof *out->bounds)};
    if (!out->bounds) return error_no_memory(err);
    memcpy(out->bounds, a->bounds, a->class_count * sizeof *a->bounds);
    memcpy(out->bounds + a->class_count, b->bounds, (b->class_count + 1) * sizeof *b->bounds);
    out->class_count = sort_distinct(out->bounds, bounds) - 1;

    table t = {.d = out, .budget = budget};
    uint32_t pair[2] = {0, 0};
    intern(&t.keys, pair, sizeof pair);
    for (uint32_t *row; (row = add_row(&t)); out->state_count++) {
        memcpy(pair, interned(&t.keys, (uint32_t)out->state_count), sizeof pair);
        out->accepts[out->state_count] = a->accepts[pair[0]] && b->accepts[pair[1]];
        for (size_t column = 0; column < out->class_count; column++) {
            const uint32_t code = out->bounds[column];
            const uint32_t next[2] = {dfa_next(a, pair[0], dfa_class_of(a, code)),
                                      dfa_next(b, pair[1], dfa_class_of(b, code))};
            row[column] = intern(&t.keys, next, sizeof next);
        }
    }
    return finish_table(&t, err);
}
