/* Decides what goes into each pass, and whose pages give way when the cache is full. Used by the engine's thread alone.
 *
 * Replies go first, and prompt chunks take the rows that are left. If that is under an eighth of the pass, prompts
 * have first call on half of the next one, so neither side can starve the other. A chunk never splits an image, so a
 * prompt that lacks the rows for one has first call on those. Within a side the parties take turns, and within a party
 * whoever has waited longest goes first. */
#pragma once

#include "base/account.h"
#include "runtime/decode/decoder.h"
#include "runtime/engine/mounts.h"
#include "runtime/engine/prefix_cache.h"
#include "runtime/engine/tower.h"
#include "runtime/model/lookahead.h"

enum { FORKS_MAX = 32 }; /* in a pass */

typedef enum { REPLIES, PROMPTS, SIDES } side;
typedef enum { UNPACKED, PACKED, REQUEST_KINDS } request_kind; /* by its decoder's `packed` */

/* The requests of one client's call. See runtime/engine/admission.h, which owns all but the last three. */
struct gesso_client {
    gesso_client *next;
    const account *owner;    /* or NULL */
    size_t members;          /* its requests, and the callers that have joined it */
    size_t replies;          /* its requests that count against the queue */
    struct request *waiting; /* in order */
    size_t running[REQUEST_KINDS];
    uint64_t turn; /* its number in line, drawn anew whenever one of its requests starts */
    size_t last_pass[SIDES];
    size_t served[SIDES]; /* in passes */
    double planning_ms;   /* of the pass in hand */
};

static inline size_t client_running(const gesso_client *p) { return p->running[UNPACKED] + p->running[PACKED]; }

typedef struct request {
    struct request *next;
    gesso_client *client;
    uint64_t ticket;
    bool cancelled;
    bool counted; /* against the queue. A series bounds its own, and counts as one */
    holding memory;
    void *saved_soft_embedding; /* on the host, while it is preempted */
    decoder *decoder;
    adapter_stack adapters;
    cache_sequence pages;
    bool planned;       /* has spans in the current batch */
    bool begun;         /* has been in a pass */
    bool suspect;       /* was in a pass that lacked memory, and so gets the next to itself */
    bool restarted;     /* gave up its own pages once, to have them laid out afresh */
    size_t last_pass;   /* the number of the last pass that it was in, or that came before its admission */
    size_t last_offer;  /* the number of the last round in which it was offered room */
    size_t parted_from; /* where its prompt left the kept ones, if it could not resume there; else 0 */
} request;

typedef struct {
    prefix_cache prefixes; /* and through it, the pages */
    tower_lease vision;
    decoder_room room; /* of a whole pass; its forks are not read */
    request **running; /* oldest first */
    size_t count;
    size_t passes, rounds;
    size_t owed_rows;                /* of the next pass, to prompts */
    bool clients_compete;            /* for the pass in hand */
    bool tower_needed;               /* by the pass in hand */
    cache_sequence forks[FORKS_MAX]; /* of the pass in hand */
    size_t fork_count;
    bool looks_ahead;       /* steps also get the page for the token that they will draw */
    size_t steps, going_on; /* of the pass in hand: its steps, and those of them that have that page */
    size_t hits, misses;    /* requests that began with some of their prompt cached, and with none */
} scheduler;

/* Fills `work`, whose spans have room for DECODER_SPANS_MAX a request and FORKS_MAX. When the cache is full, kept
 * prefixes go first, and an idle vision tower. Then younger requests give up their pages and wait, so the oldest always
 * moves on. One that cannot is failed. With `replies_first`, prompts wait for the next pass if any reply can go. */
batch_kind scheduler_plan(scheduler *s, bool replies_first, batch *work);
/* Hands the pass's results, or its failure if that is not NULL, to the requests that were in it. GESSO_NO_MEMORY
 * means that nothing ran. One request's masks may have caused it, so each then tries alone. */
void scheduler_absorb(scheduler *s, const pass_report *report, const gesso_error *failure);
/* Takes the pages of a request that has ended or is preempted, and keeps what it had cached for later prompts. */
void scheduler_release(scheduler *s, request *r);
