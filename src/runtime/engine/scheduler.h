/* The scheduler: continuous batching with chunked prefill. It decides what goes into each forward pass, and whose
 * pages are evicted when the KV cache is full. Only the engine's thread uses it.
 *
 * Decoding requests go first, and prefill chunks take the rows that are left. If that is under an eighth of the batch,
 * half of the next batch is reserved for prefill, so neither phase can starve the other. A chunk never splits an image,
 * so rows are also reserved for a prompt whose next image did not fit. Within a phase the clients take turns, and
 * within a client the request that has waited longest goes first. */
#pragma once

#include "base/account.h"
#include "runtime/decode/decoder.h"
#include "runtime/engine/mounts.h"
#include "runtime/engine/prefix_cache.h"
#include "runtime/engine/tower.h"
#include "runtime/model/lookahead.h"

enum { FORKS_MAX = 32 }; /* sequence forks in one pass */

typedef enum { DECODE, PREFILL, PHASES } phase;
/* A reply takes one of the max_requests batch slots. Packed requests, such as texts to embed or to score, are only
 * prefilled, and run beside those slots. */
typedef enum { UNPACKED, PACKED, REQUEST_KINDS } request_kind;

/* The unit of fairness. The scheduler owns the last three members, and runtime/engine/admission.h the others. */
struct gesso_client {
    gesso_client *next;
    const account *owner;    /* or NULL */
    size_t references;       /* from its requests, and from the callers that have joined it */
    size_t replies;          /* its requests that count against the queue */
    struct request *waiting; /* in order */
    size_t running[REQUEST_KINDS];
    uint64_t turn; /* orders clients for admission; renewed whenever one of its requests starts */
    size_t last_pass[PHASES];
    size_t served[PHASES]; /* the passes in which it has had rows */
    double planning_ms;    /* in the current pass */
};

static inline size_t client_running(const gesso_client *c) { return c->running[UNPACKED] + c->running[PACKED]; }

typedef struct request {
    struct request *next;
    gesso_client *client;
    uint64_t ticket;
    bool cancelled;
    bool counted; /* against the queue's capacity; a bulk job's requests count as one in all */
    holding memory;
    void *saved_soft_embedding; /* on the host, while it is preempted */
    decoder *decoder;
    adapter_stack adapters;
    kv_sequence pages;
    bool planned;        /* it has spans in the current batch */
    bool begun;          /* it has been in a pass */
    bool runs_alone;     /* its last batch ran out of memory, so it gets the next pass to itself */
    size_t restarted_at; /* its token count when it last freed its own pages to end fragmentation */
    size_t last_pass;    /* the number of the last pass that it was in, or that came before its admission */
    size_t last_offer;   /* the number of the last round in which it was offered room */
    size_t diverged_at;  /* where its prompt left the prefix cache's entries, if it could not resume there; else 0 */
} request;

typedef struct {
    prefix_cache prefixes; /* its `pages` are the KV cache */
    tower_lease vision;
    decoder_room room; /* the token budget of a whole pass; its `forks` is not read */
    /* An encoder's pass has room for its longest sequence, but takes no more once it has this many rows; else 0. */
    size_t enough_rows;
    request **running; /* oldest first */
    size_t count;
    size_t passes, rounds;
    size_t reserved_prefill_rows; /* in the next pass */
    bool clients_compete;         /* for the current pass */
    bool tower_needed;            /* the current pass runs the vision tower */
    kv_sequence forks[FORKS_MAX]; /* in the current pass */
    size_t fork_count;
    pass_costs costs;
    draft_account accounts[DRAFT_KINDS];
    bool tries_source;              /* some request does, in the current pass */
    bool layers_queued;             /* the next step's layers are running ahead, with one row for each request */
    bool looks_ahead;               /* a decode step also gets the page for the token that it will sample */
    bool overlaps_masks;            /* as forward_overlaps_masks */
    size_t steps, continuing_steps; /* the current pass's decode steps, and those of them that have that page */
    size_t hits, misses;            /* requests that began with some of their prompt cached, and with none */
} scheduler;

/* Fills `work`, whose spans have room for DECODER_SPANS_MAX a request and FORKS_MAX. When the KV cache is full, the
 * prefix cache is evicted first, and then an idle vision tower. After that, younger requests are preempted, and
 * recompute their tokens later, so the oldest always makes progress. A request that cannot fit even alone fails. With
 * `layers_queued`, drafts wait for the next pass, and so does prefill if any request can decode. */
batch_kind scheduler_plan(scheduler *s, bool layers_queued, batch *work);
/* Hands the pass's results, or its failure if that is not NULL, to the requests that were in it. One request's grammar
 * masks may be the cause of GESSO_NO_MEMORY, so each request is then retried alone. The layers may have run, so a
 * recurrent state is made anew for that. */
void scheduler_absorb(scheduler *s, const pass_report *report, const gesso_error *failure);
/* Frees the pages of a request that has ended or is preempted, after offering them to the prefix cache. */
void scheduler_release(scheduler *s, request *r);
