/* Decides what goes into each pass: the running replies first, then prompt chunks in the rows that are left.
 * Used by the engine's thread alone. */
#pragma once

#include "decode/decoder.h"
#include "model/cache.h"

typedef struct request {
    struct request *next;
    uint64_t ticket;
    bool cancelled;
    decoder *decoder;
    cache_sequence pages;
    bool planned;     /* has spans in the current batch */
    size_t last_pass; /* the number of the last pass that it was in */
} request;

typedef struct {
    cache *pages;
    decoder_room room; /* of a whole pass */
    request **running; /* oldest first */
    size_t count;
    size_t passes;
} scheduler;

/* Fills `work`, whose spans have room for DECODER_SPANS_MAX a request. When the cache is full, younger requests give
 * up their pages and wait, so the oldest always moves on. A request that cannot go on is failed. */
void scheduler_plan(scheduler *s, batch *work);
/* Hands the pass's results, or its failure if that is not NULL, to the requests that were in it. */
void scheduler_absorb(scheduler *s, const pass_report *report, const gesso_error *failure);
