/* Runs a grammar as a pushdown automaton over bytes, and caches its transitions as a lazily built DFA.
 *
 * A thread is one way to read the text so far: a rule that takes bytes, on a stack of the rules that are open around
 * it. A state is a set of threads. Stacks and states are interned, so a transition is worked out once, and is then one
 * look-up. Every state but DEAD can still reach the grammar's end. One thread of the program at a time may use it. */
#pragma once

#include "text/grammar/grammar.h"

typedef uint32_t state_id;

enum { DEAD = 0 };

/* Starts as {.g = ...}. */
typedef struct {
    const grammar *g;
    interner frames, states;
    uint32_t *rows; /* [row_count, 256]: one more than the state after a byte, or 0 if that is not known yet */
    size_t row_count, row_capacity;
    uint32_t *threads; /* of the state being made */
    size_t thread_count, thread_capacity;
    size_t work; /* of the transitions so far, in threads that went on; it bounds their time and their memory */
    bool failed; /* memory ran out, and what was DEAD since then may not be */
} automaton;

state_id automaton_start(automaton *a);
void automaton_free(automaton *a);

state_id automaton_add_transition(automaton *a, state_id from, unsigned char byte);

static inline state_id automaton_next(automaton *a, state_id from, unsigned char byte) {
    const uint32_t known = a->rows[(size_t)from * 256 + byte];
    return known ? known - 1 : automaton_add_transition(a, from, byte);
}

/* Whether the text may end here. */
bool automaton_accepts(const automaton *a, state_id state);
/* Whether the state takes any run of up to *room plain characters, and no longer one. A ready-made mask then serves. */
bool automaton_takes_any_plain(const automaton *a, state_id state, uint32_t *room);

size_t automaton_bytes(const automaton *a);
/* A new automaton that knows only these states, which get new numbers. */
automaton automaton_extract(const automaton *a, state_id *kept, size_t count);
