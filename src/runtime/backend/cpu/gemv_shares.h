/* How threads share a GEMV, so that memory stays busy between one and the next. Each thread has a fixed share of every
 * matrix, and takes from the others' when its own is done. So it knows what it will read first in the next GEMV, and
 * prefetches that while it waits: for the last thread, a norm, or attention. Passes repeat their matmuls in the same
 * order, which tells which matrix is next. Only gemv_shares_claim and gemv_shares_upcoming run on the workers. */
#pragma once

#include <stdalign.h>
#include <stdatomic.h>

#include "base/thread_pool.h"

/* A GEMV kernel takes a set of STREAMS panels: set i has the panels i, i + sets, i + 2 * sets and so on. */
typedef struct {
    uintptr_t address; /* of the first panel. It is only prefetched, so the matrix may have been freed */
    size_t panel_bytes, sets;
} gemv_weights;

enum { REMEMBERED_MATMULS = 1024 };

/* Starts as zeros. */
typedef struct {
    size_t matmuls; /* so far in this pass */
    gemv_weights order[REMEMBERED_MATMULS + 1];
    gemv_weights upcoming;
    size_t threads, sets;
    struct {
        alignas(64) atomic_size_t set;
    } next[]; /* [threads]: each share's first unclaimed set */
} gemv_shares;

static inline size_t gemv_shares_bytes(size_t threads) {
    return sizeof(gemv_shares) + threads * sizeof((gemv_shares *)NULL)->next[0];
}

static inline void gemv_shares_begin_pass(gemv_shares *s) { s->matmuls = 0; }
/* For every matmul of a pass. One that would not be shared in this way, even with one row, has no sets. */
void gemv_shares_note(gemv_shares *s, gemv_weights weights);
void gemv_shares_divide(gemv_shares *s, size_t sets, size_t threads);
/* Takes the next set of this thread's share; false if none is left. Any thread may call it. */
bool gemv_shares_claim(gemv_shares *s, size_t owner, size_t *set);
/* The start of this thread's share of the next matmul, or nothing if that is not known. */
read_ahead gemv_shares_upcoming(const gemv_shares *s, size_t owner);
